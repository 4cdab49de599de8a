//! The gradient of causal attention. Weights are recomputed a tile at a time, never stored.

use std::cell::RefCell;
use std::ops::Range;

use crate::gemm::blocks;
use crate::gemm_backward::multiply_here;
use crate::math::dot;
use crate::pack::{Operand, aligned};
use crate::rows::add;
use crate::{Cpu, Heads, Mat, MatMut, Simd};

const TILE_TOKENS: usize = 48;

/// Queries, keys and values, or their gradients, each `[token][head][dim]`.
pub struct Qkv<T> {
    /// Queries.
    pub q: T,
    /// Keys.
    pub k: T,
    /// Values.
    pub v: T,
}

/// Consecutive tokens of a batch that holds their whole context.
#[derive(Clone, Debug)]
pub struct RunRows {
    /// The earlier run that they follow, which other runs may follow too.
    pub parent: Option<usize>,
    /// Their own rows.
    pub own: Range<usize>,
}

impl RunRows {
    /// The runs that make up the sequence of `run`, from its first token on.
    pub fn lineage(runs: &[Self], run: usize) -> Vec<usize> {
        let mut lineage = Vec::from_iter(std::iter::successors(Some(run), |run| runs[*run].parent));
        lineage.reverse();
        lineage
    }
}

/// A run, with the rows of its whole sequence so far.
struct Branch {
    own: Range<usize>,
    context: Vec<usize>,
}

impl Branch {
    fn first_position(&self) -> usize {
        self.context.len() - self.own.len()
    }
}

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 6]> = RefCell::default());

impl Cpu {
    /// Writes the gradients of the inputs `x`, given that of the output.
    pub fn attend_backward(
        &self,
        heads: Heads,
        runs: &[RunRows],
        x: Qkv<&[f32]>,
        dout: &[f32],
        dx: Qkv<&mut [f32]>,
    ) {
        let (dim, group_width) = (heads.dim, heads.group * heads.dim);
        let branch = |run: usize| {
            let rows =
                RunRows::lineage(runs, run).into_iter().flat_map(|run| runs[run].own.clone());
            Branch { own: runs[run].own.clone(), context: rows.collect() }
        };
        let runs = Vec::from_iter((0..runs.len()).map(branch));
        // Runs share prefixes, so each task keeps its own gradients, which are added up in order.
        let tasks = || runs.iter().flat_map(|run| (0..heads.kv).map(move |head| (run, head)));
        let sizes = |run: &Branch| [run.own.len() * group_width, run.context.len() * dim];
        let total = tasks().map(|(run, _)| sizes(run)).map(|[q, kv]| q + 2 * kv).sum();
        let mut private = self.memory.scratch(total);
        let mut rest = &mut private[..];
        let mut take = |len: usize| rest.split_off_mut(..len).expect("the total counts every task");
        let mut parts: Vec<_> = tasks()
            .map(|(run, _)| sizes(run))
            .map(|[q, kv]| Qkv { q: take(q), k: take(kv), v: take(kv) })
            .collect();
        self.pool.each(tasks().zip(&mut parts), |((run, head), part)| {
            SCRATCH.with_borrow_mut(|scratch| {
                one_head(self.simd, heads, (run, head), &x, dout, part, scratch);
            });
        });

        let gathers = [(dx.q, 0), (dx.k, 1), (dx.v, 2)];
        self.each(
            gathers.into_iter(),
            #[inline(always)]
            |(total, which)| {
                total.fill(0.0);
                for ((run, head), part) in tasks().zip(&parts) {
                    let (part, width, skip) = match which {
                        0 => (&part.q, group_width, run.first_position()),
                        1 => (&part.k, dim, 0),
                        _ => (&part.v, dim, 0),
                    };
                    for (row, part) in
                        run.context.iter().copied().skip(skip).zip(part.chunks_exact(width))
                    {
                        add(&mut total[(row * heads.kv + head) * width..], part);
                    }
                }
            },
        );
    }
}

fn one_head(
    simd: Simd,
    heads: Heads,
    (run, head): (&Branch, usize),
    x: &Qkv<&[f32]>,
    dout: &[f32],
    dx: &mut Qkv<&mut [f32]>,
    [keys, values, queries, douts, weights, dscores]: &mut [Vec<f32>; 6],
) {
    let (dim, group_width, scale) = (heads.dim, heads.group * heads.dim, heads.scale());
    let gather =
        |to: &mut [f32], from: &[f32], width: usize, rows: &mut dyn Iterator<Item = usize>| {
            for (to, row) in to.chunks_exact_mut(width).zip(rows) {
                to.copy_from_slice(&from[(row * heads.kv + head) * width..][..width]);
            }
        };
    let len = run.context.len() * dim;
    let (keys, values) = (aligned(keys, len), aligned(values, len));
    gather(keys, x.k, dim, &mut run.context.iter().copied());
    gather(values, x.v, dim, &mut run.context.iter().copied());
    dx.k.fill(0.0);
    dx.v.fill(0.0);

    for tokens in blocks(run.own.len(), TILE_TOKENS) {
        let (rows, seen) = (tokens.len() * heads.group, run.first_position() + tokens.end);
        let (queries, douts) = (aligned(queries, rows * dim), aligned(douts, rows * dim));
        gather(queries, x.q, group_width, &mut (run.own.start + tokens.start..));
        gather(douts, dout, group_width, &mut (run.own.start + tokens.start..));
        queries.iter_mut().for_each(|query| *query *= scale);
        let (weights, dscores) = (aligned(weights, rows * seen), aligned(dscores, rows * seen));
        let [q, dy, k, v] = [&*queries, douts, &keys[..seen * dim], &values[..seen * dim]]
            .map(|x| Mat::new(x, dim));
        let (along, down) = (Operand::rows, Operand::cols);

        multiply_here(simd, along(q), along(k), MatMut::new(weights, seen), false);
        multiply_here(simd, along(dy), along(v), MatMut::new(dscores, seen), false);
        simd.vectorize(
            #[inline(always)]
            || {
                heads.weigh(weights, seen, run.first_position() + tokens.start);
                for (weights, d) in weights.chunks_exact(seen).zip(dscores.chunks_exact_mut(seen)) {
                    let mean = dot(weights, d);
                    for (d, weight) in d.iter_mut().zip(weights) {
                        *d = weight * (*d - mean);
                    }
                }
            },
        );
        let (weights, dscores) = (Mat::new(weights, seen), Mat::new(dscores, seen));
        let dq = &mut dx.q[tokens.start * group_width..tokens.end * group_width];
        multiply_here(simd, along(dscores), down(k), MatMut::new(dq, dim), false);
        dq.iter_mut().for_each(|dq| *dq *= scale);
        let (dk, dv) = (&mut dx.k[..seen * dim], &mut dx.v[..seen * dim]);
        multiply_here(simd, down(dscores), down(q), MatMut::new(dk, dim), true);
        multiply_here(simd, down(weights), down(dy), MatMut::new(dv, dim), true);
    }
}
