//! The forward pass of the gated delta rule, token by token. A task takes one value head of one run.

use std::mem::take;
use std::ops::Range;

use rollgraph_device::DeltaInputs;
use rollgraph_numerics::{DeltaHeads, L2_NORM_EPSILON, Scan};

use super::panel::{Lanes, Panel, panels};
use crate::math::{dot, exp, sigmoid};
use crate::{Cpu, HostBuffer, rows_per_task};

/// The rule's inputs as the recurrence reads them.
pub(super) struct Prepared<'a> {
    pub(super) heads: DeltaHeads,
    pub(super) x: DeltaInputs<&'a [f32]>,
    /// The normalised queries and keys.
    q: HostBuffer,
    k: HostBuffer,
    /// For each token and value head.
    gates: Vec<Gates>,
}

/// How one token changes one value head's state.
#[derive(Clone, Copy, Default)]
pub(super) struct Gates {
    pub(super) decay: f32,
    pub(super) log_decay: f32,
    /// The derivative of `log_decay` with respect to `a`.
    pub(super) log_decay_derivative: f32,
    /// The write strength.
    pub(super) beta: f32,
}

/// One token as one value head sees it.
pub(super) struct Token<'a> {
    pub(super) q: &'a [f32],
    pub(super) k: &'a [f32],
    pub(super) v: &'a [f32],
    pub(super) gates: Gates,
}

/// What a scan gives for each token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Output {
    /// What the query reads from the new state.
    Result,
    /// What the key reads from the decayed state, before the write.
    Recalled,
}

/// The factor that gives `x` the length 1.
#[inline(always)]
pub(super) fn inverse_length(x: &[f32]) -> f32 {
    (dot(x, x) + L2_NORM_EPSILON).sqrt().recip()
}

pub(super) fn query_length(heads: DeltaHeads) -> f32 {
    (heads.key_dim as f32).sqrt().recip()
}

impl Gates {
    fn new(rate: f32, step: f32, b: f32) -> Self {
        // As in PyTorch's softplus, which is exact in f32 above 20.
        let softplus = if step > 20.0 { step } else { exp(step).ln_1p() };
        let log_decay = -rate * softplus;
        // A decay this strong changes no result, and its products could be slow subnormals.
        let decay = if log_decay < -50.0 { 0.0 } else { exp(log_decay) };
        Self { decay, log_decay, log_decay_derivative: -rate * sigmoid(step), beta: sigmoid(b) }
    }
}

impl<'a> Prepared<'a> {
    pub(super) fn new(
        cpu: &Cpu,
        heads: DeltaHeads,
        a_log: &[f32],
        dt_bias: &[f32],
        x: DeltaInputs<&'a [f32]>,
    ) -> Self {
        let [mut q, mut k] = [(); 2].map(|()| cpu.memory.scratch(x.q.len()));
        let mut gates = vec![Gates::default(); x.a.len()];
        let rates = Vec::from_iter(a_log.iter().copied().map(exp));
        let task = rows_per_task(heads.keys * heads.key_dim);
        let task_len = task * heads.keys * heads.key_dim;
        let tasks = q.chunks_mut(task_len).zip(k.chunks_mut(task_len));
        cpu.each(
            tasks.zip(gates.chunks_mut(task * heads.values())).enumerate(),
            #[inline(always)]
            |(index, ((q, k), gates))| {
                for (to, from, length) in [(q, x.q, query_length(heads)), (k, x.k, 1.0)] {
                    let from = from[index * task_len..].chunks_exact(heads.key_dim);
                    for (to, from) in to.chunks_exact_mut(heads.key_dim).zip(from) {
                        let factor = length * inverse_length(from);
                        to.iter_mut().zip(from).for_each(|(to, from)| *to = from * factor);
                    }
                }
                for (at, gates) in (index * task * heads.values()..).zip(gates) {
                    let head = at % heads.values();
                    *gates = Gates::new(rates[head], x.a[at] + dt_bias[head], x.b[at]);
                }
            },
        );
        Self { heads, x, q, k, gates }
    }

    #[inline(always)]
    pub(super) fn token(&self, row: usize, head: usize) -> Token<'_> {
        let DeltaHeads { group, key_dim, value_dim, .. } = self.heads;
        let at = row * self.heads.values() + head;
        Token {
            q: &self.q[at / group * key_dim..][..key_dim],
            k: &self.k[at / group * key_dim..][..key_dim],
            v: &self.x.v[at * value_dim..][..value_dim],
            gates: self.gates[at],
        }
    }

    /// The part of a sequence's state that belongs to a value `head`.
    pub(super) fn of_head(&self, head: usize) -> Range<usize> {
        let len = self.heads.key_dim * self.heads.value_dim;
        head * len..(head + 1) * len
    }
}

/// One value head of one node of a scan, with its part of each row of an output.
pub(super) struct HeadRun<'a> {
    pub(super) node: usize,
    pub(super) head: usize,
    pub(super) rows: Vec<&'a mut [f32]>,
}

/// Divides `output`, which is `[token][head][dim]`, among the heads of the nodes of `scan`, in order.
pub(super) fn head_runs<'a>(
    scan: &Scan,
    heads: usize,
    dim: usize,
    output: &'a mut [f32],
) -> Vec<HeadRun<'a>> {
    let mut parts = Vec::from_iter(output.chunks_exact_mut(dim));
    let mut runs = Vec::new();
    for (node, own) in scan.nodes().iter().enumerate() {
        for head in 0..heads {
            let rows = own.rows.clone().map(|row| take(&mut parts[row * heads + head])).collect();
            runs.push(HeadRun { node, head, rows });
        }
    }
    runs
}

impl Cpu {
    /// Runs the recurrence, a level at a time. `states` are all those of `scan`, by their index.
    pub(super) fn scan_states(
        &self,
        scan: &Scan,
        prepared: &Prepared,
        mut states: Vec<&mut [f32]>,
        output: Output,
        y: &mut [f32],
    ) {
        let heads = prepared.heads;
        let mut runs = head_runs(scan, heads.values(), heads.value_dim, y);
        for level in scan.levels() {
            let nodes = &scan.nodes()[level.clone()];
            let taken = nodes.iter().map(|node| node.end.map(|end| take(&mut states[end])));
            let mut ends = Vec::from_iter(taken);
            let ends_of_heads = ends.iter_mut().flat_map(|end| {
                let len = prepared.of_head(0).len();
                let mut parts = end.as_mut().map(|end| end.chunks_exact_mut(len));
                (0..heads.values()).map(move |_| parts.as_mut().and_then(Iterator::next))
            });
            self.each(
                ends_of_heads.zip(&mut runs[level.start * heads.values()..]),
                #[inline(always)]
                |(mut end, run)| {
                    let node = &scan.nodes()[run.node];
                    let mut panel = Panel::zeros(heads.key_dim);
                    for cols in panels(heads.value_dim) {
                        match (node.start, &end) {
                            (None, _) => panel.clear(),
                            (start, Some(end)) if start == node.end => panel.load(end, &cols),
                            (Some(start), _) => {
                                panel.load(&states[start][prepared.of_head(run.head)], &cols);
                            }
                        }
                        for (row, y) in node.rows.clone().zip(&mut run.rows) {
                            let token = prepared.token(row, run.head);
                            step(&mut panel, &token, &cols, output).write(&mut y[cols.clone()]);
                        }
                        if let Some(end) = &mut end {
                            panel.store(end, &cols);
                        }
                    }
                },
            );
            for (node, end) in nodes.iter().zip(ends) {
                if let Some((index, end)) = node.end.zip(end) {
                    states[index] = end;
                }
            }
        }
    }
}

/// Takes the columns `cols` of a state through one token.
#[inline(always)]
fn step(panel: &mut Panel, token: &Token, cols: &Range<usize>, output: Output) -> Lanes {
    let Gates { decay, beta, .. } = token.gates;
    let recalled = panel.read(token.k).times(decay);
    let mut error = Lanes::of(&token.v[cols.clone()]);
    error.add_scaled(-1.0, &recalled);
    let result = panel.update(decay, token.k, &error.times(beta), token.q);
    if output == Output::Result { result } else { recalled }
}
