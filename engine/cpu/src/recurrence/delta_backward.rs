//! The backward pass of the gated delta rule, which holds no state for each token.
//!
//! For one token, let `P` be the decayed state, `m = Pᵀk` what the key recalls, `δ = β(v − m)` what is
//! written, and `E` the gradient that later tokens give the new state `P + kδᵀ`. Then
//!
//! ```text
//! dδ = (E + q·dyᵀ)ᵀk        dm = −β·dδ        the earlier token's E = decay · (E + q·dyᵀ + k·dmᵀ)
//! dq = P·dy + k(δ·dy)       dk = Eδ + P·dm + q(δ·dy)
//! ```
//!
//! No product needs `P` and `E` at once, so sweeps forward recompute `P` and sweeps backward carry `E`,
//! which sums over a node's children. The exception is the gradient of the log-decay. That is the inner
//! product of `E` and the state before a run, and from each token to the next it changes by
//! `k·Eδ − q·P·dy − dm·m`. Each of those terms shrinks with the decay, as the gradient does, so nothing
//! large cancels.

use rollgraph_device::DeltaInputs;
use rollgraph_numerics::Scan;

use super::delta_rule::{Output, Prepared, Token, head_runs, inverse_length, query_length};
use super::panel::{Lanes, Panel, panels};
use crate::math::dot;
use crate::{Cpu, HostBuffer, rows_per_task};

/// The number of rows between two flushes of `E`.
const FLUSH_ROWS: usize = 16;

/// The fixed parts of one backward pass.
#[derive(Clone, Copy)]
struct Backward<'a> {
    cpu: &'a Cpu,
    scan: &'a Scan,
    prepared: &'a Prepared<'a>,
    dy: &'a [f32],
}

/// What the sweeps along the columns of the states leave.
struct Sweeps {
    /// The state at each fork.
    forks: HostBuffer,
    /// For each node that has a parent, the `E` that it hands that.
    handed: HostBuffer,
    /// `δ` and `dm`, as `[token][value head][value_dim]`.
    delta: HostBuffer,
    drecalled: HostBuffer,
}

/// For one token and value head.
#[derive(Clone, Copy, Default)]
struct Scalars {
    /// `δ·dy`.
    overlap: f32,
    /// The change of the log-decay's gradient from this token to the next.
    change: f32,
    db: f32,
}

impl Cpu {
    /// The gradients of the rule's inputs, and the rows of that of `a_log`.
    pub(super) fn delta_gradients(
        &self,
        scan: &Scan,
        prepared: &Prepared,
        dy: &[f32],
    ) -> (DeltaInputs<HostBuffer>, HostBuffer) {
        assert!(scan.kept_states() == 0 && dy.len() == prepared.x.v.len());
        let backward = Backward { cpu: self, scan, prepared, dy };
        let len = prepared.heads.state_len();
        let mut sweeps = Sweeps {
            forks: self.memory.scratch(scan.fork_states() * len),
            handed: self.memory.scratch((scan.nodes().len() - scan.roots()) * len),
            delta: self.memory.scratch(dy.len()),
            drecalled: self.memory.scratch(dy.len()),
        };
        let forks = sweeps.forks.chunks_exact_mut(len).collect();
        self.scan_states(scan, prepared, forks, Output::Recalled, &mut sweeps.delta);
        backward.sweep_columns(&mut sweeps.handed, &mut sweeps.drecalled);

        let mut dx = prepared.x.map(|x| self.memory.scratch(x.len()));
        let mut scalars = vec![Scalars::default(); dx.a.len()];
        backward.values(&mut sweeps, &mut dx.v, &mut scalars);
        let products = backward.sweep_rows(&sweeps);
        backward.queries_and_keys(&products, &mut dx, &mut scalars);
        let a_log_rows = backward.gates(&sweeps, &scalars, &mut dx);
        (dx, a_log_rows)
    }
}

impl Backward<'_> {
    /// A token's and value head's part of `values`, which are as wide as the rule's values.
    #[inline(always)]
    fn part(self, values: &[f32], row: usize, head: usize) -> &[f32] {
        let heads = self.prepared.heads;
        &values[(row * heads.values() + head) * heads.value_dim..][..heads.value_dim]
    }

    /// A value head's part of the state at `index` among `states`.
    #[inline(always)]
    fn state(self, states: &[f32], index: usize, head: usize) -> &[f32] {
        &states[index * self.prepared.heads.state_len()..][self.prepared.of_head(head)]
    }

    /// Carries `E` from the leaves to the roots, and gives `dδ`.
    fn sweep_columns(self, handed: &mut [f32], ddelta: &mut [f32]) {
        let Self { scan, prepared, .. } = self;
        let heads = prepared.heads;
        let mut runs = head_runs(scan, heads.values(), heads.value_dim, ddelta);
        for level in scan.levels().iter().rev() {
            let start_of = |node: usize| node.saturating_sub(scan.roots()) * heads.state_len();
            let (own, later) = handed.split_at_mut(start_of(level.end));
            let later = &*later;
            // The roots hand nothing on.
            let mut own = own[start_of(level.start)..].chunks_exact_mut(prepared.of_head(0).len());
            let runs = &mut runs[level.start * heads.values()..level.end * heads.values()];
            self.cpu.each(
                runs.iter_mut().map(|run| (run, own.next())),
                #[inline(always)]
                |(run, mut handed)| {
                    let node = &scan.nodes()[run.node];
                    let mut panel = Panel::zeros(heads.key_dim);
                    for cols in panels(heads.value_dim) {
                        panel.clear();
                        for child in node.children.clone() {
                            panel.add(self.state(later, child - level.end, run.head), &cols);
                        }
                        for (row, to) in node.rows.clone().zip(&mut run.rows).rev() {
                            let Token { q, k, gates, .. } = prepared.token(row, run.head);
                            let dy = Lanes::of(&self.part(self.dy, row, run.head)[cols.clone()]);
                            let ddelta = panel.update(1.0, q, &dy, k);
                            ddelta.write(&mut to[cols.clone()]);
                            let decayed = ddelta.times(-gates.beta * gates.decay);
                            panel.update(gates.decay, k, &decayed, k);
                            if row % FLUSH_ROWS == 0 {
                                panel.flush();
                            }
                        }
                        if let Some(handed) = &mut handed {
                            panel.store(handed, &cols);
                        }
                    }
                },
            );
        }
    }

    /// Turns `m` into `δ` and `dδ` into `dm`, and gives the gradients of `v` and `b`.
    fn values(self, sweeps: &mut Sweeps, dv: &mut [f32], scalars: &mut [Scalars]) {
        let heads = self.prepared.heads;
        let width = heads.values() * heads.value_dim;
        let rows = sweeps.delta.chunks_mut(width).zip(sweeps.drecalled.chunks_mut(width));
        self.cpu.each(
            rows.zip(dv.chunks_mut(width)).zip(scalars.chunks_mut(heads.values())).enumerate(),
            #[inline(always)]
            |(row, (((recalled, ddelta), dv), scalars))| {
                for (head, scalars) in scalars.iter_mut().enumerate() {
                    let own = head * heads.value_dim..(head + 1) * heads.value_dim;
                    let m = &mut recalled[own.clone()];
                    let d = &mut ddelta[own.clone()];
                    let Token { v, gates, .. } = self.prepared.token(row, head);
                    // `queries_and_keys` adds `k·(Eδ + P·dm)`, which has one `dm·m` too many.
                    scalars.change = 2.0 * gates.beta * dot(d, m);
                    m.iter_mut().zip(v).for_each(|(m, v)| *m = gates.beta * (v - *m));
                    scalars.overlap = dot(m, self.part(self.dy, row, head));
                    scalars.db = (1.0 - gates.beta) * dot(m, d);
                    for (dv, d) in dv[own].iter_mut().zip(d) {
                        *dv = gates.beta * *d;
                        *d = -*dv;
                    }
                }
            },
        );
    }

    /// `P·dy` and `Eδ + P·dm`, as `[token][value head][the two][key_dim]`. The panels are of transposed
    /// states, and every node can start at once.
    fn sweep_rows(self, sweeps: &Sweeps) -> HostBuffer {
        let Self { scan, prepared, .. } = self;
        let heads = prepared.heads;
        let mut products = self.cpu.memory.scratch(prepared.x.a.len() * 2 * heads.key_dim);
        self.cpu.each(
            head_runs(scan, heads.values(), 2 * heads.key_dim, &mut products).into_iter(),
            #[inline(always)]
            |mut run| {
                let node = &scan.nodes()[run.node];
                let head = run.head;
                let all = [self.dy, &sweeps.delta[..], &sweeps.drecalled[..]];
                let mut panel = Panel::zeros(heads.value_dim);
                for keys in panels(heads.key_dim) {
                    let second = heads.key_dim + keys.start..heads.key_dim + keys.end;
                    panel.clear();
                    if let Some(start) = node.start {
                        panel.add_transposed(heads, self.state(&sweeps.forks, start, head), &keys);
                    }
                    for (row, to) in node.rows.clone().zip(&mut run.rows) {
                        let [dy, delta, dm] = all.map(|values| self.part(values, row, head));
                        let Token { k, gates, .. } = prepared.token(row, head);
                        panel.read(dy).times(gates.decay).write(&mut to[keys.clone()]);
                        panel.read(dm).times(gates.decay).write(&mut to[second.clone()]);
                        panel.update(gates.decay, delta, &Lanes::of(&k[keys.clone()]), delta);
                    }
                    panel.clear();
                    for child in node.children.clone() {
                        let handed = self.state(&sweeps.handed, child - scan.roots(), head);
                        panel.add_transposed(heads, handed, &keys);
                    }
                    for (row, to) in node.rows.clone().zip(&mut run.rows).rev() {
                        let [dy, delta, dm] = all.map(|values| self.part(values, row, head));
                        let Token { q, k, gates, .. } = prepared.token(row, head);
                        let mut sum = panel.read(delta);
                        sum.add_scaled(1.0, &Lanes::of(&to[second.clone()]));
                        sum.write(&mut to[second.clone()]);
                        panel.update(1.0, dy, &Lanes::of(&q[keys.clone()]), dy);
                        let decayed = Lanes::of(&k[keys.clone()]).times(gates.decay);
                        panel.update(gates.decay, dm, &decayed, dm);
                        if row % FLUSH_ROWS == 0 {
                            panel.flush();
                        }
                    }
                }
            },
        );
        products
    }

    /// Sums `dq` and `dk` over each key head's value heads, and takes them back through the norm.
    fn queries_and_keys(
        self,
        products: &[f32],
        dx: &mut DeltaInputs<HostBuffer>,
        scalars: &mut [Scalars],
    ) {
        let heads = self.prepared.heads;
        let dim = heads.key_dim;
        let task = rows_per_task(heads.group * dim);
        let tasks = dx.q.chunks_mut(task * dim).zip(dx.k.chunks_mut(task * dim));
        self.cpu.each(
            tasks.zip(scalars.chunks_mut(task * heads.group)).enumerate(),
            #[inline(always)]
            |(index, ((dq, dk), scalars))| {
                let key_heads = dq.chunks_exact_mut(dim).zip(dk.chunks_exact_mut(dim));
                let key_heads = key_heads.zip(scalars.chunks_exact_mut(heads.group));
                for (at, ((dq, dk), scalars)) in (index * task..).zip(key_heads) {
                    let first_head = at % heads.keys * heads.group;
                    let Token { q, k, .. } = self.prepared.token(at / heads.keys, first_head);
                    dq.fill(0.0);
                    dk.fill(0.0);
                    let products = products[at * heads.group * 2 * dim..].chunks_exact(2 * dim);
                    for (scalars, products) in scalars.iter_mut().zip(products) {
                        let (of_q, of_k) = products.split_at(dim);
                        scalars.change += dot(k, of_k) - dot(q, of_q);
                        add_sum(dq, of_q, scalars.overlap, k);
                        add_sum(dk, of_k, scalars.overlap, q);
                    }
                    let x = self.prepared.x;
                    norm_backward(&x.q[at * dim..][..dim], query_length(heads), dq);
                    norm_backward(&x.k[at * dim..][..dim], 1.0, dk);
                }
            },
        );
    }

    /// Writes the gradients of `a` and `b`, and returns the rows of that of `a_log`.
    fn gates(
        self,
        sweeps: &Sweeps,
        scalars: &[Scalars],
        dx: &mut DeltaInputs<HostBuffer>,
    ) -> HostBuffer {
        let heads = self.prepared.heads.values();
        let mut a_log_rows = self.cpu.memory.scratch(scalars.len());
        for (index, node) in self.scan.nodes().iter().enumerate() {
            for head in 0..heads {
                let mut gradient = node.start.map_or(0.0, |start| {
                    let handed = self.state(&sweeps.handed, index - self.scan.roots(), head);
                    dot(handed, self.state(&sweeps.forks, start, head))
                });
                for row in node.rows.clone() {
                    let at = row * heads + head;
                    let gates = self.prepared.token(row, head).gates;
                    dx.a[at] = gradient * gates.log_decay_derivative;
                    dx.b[at] = scalars[at].db;
                    a_log_rows[at] = gradient * gates.log_decay;
                    gradient += scalars[at].change;
                }
            }
        }
        a_log_rows
    }
}

/// `to += values + factor · other`.
#[inline(always)]
fn add_sum(to: &mut [f32], values: &[f32], factor: f32, other: &[f32]) {
    for ((to, value), other) in to.iter_mut().zip(values).zip(other) {
        *to += value + factor * other;
    }
}

/// Replaces the `gradient` of `x` normalised to `length` by the gradient of `x`.
#[inline(always)]
fn norm_backward(x: &[f32], length: f32, gradient: &mut [f32]) {
    let inverse = inverse_length(x);
    let along_x = dot(x, gradient) * inverse * inverse;
    for (gradient, x) in gradient.iter_mut().zip(x) {
        *gradient = length * inverse * (*gradient - x * along_x);
    }
}
