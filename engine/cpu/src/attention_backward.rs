//! The gradient of attention. Weights are recomputed a tile at a time, never stored.
//!
//! A tile has a row for each key and a column for each query. That way round, no GEMM needs it
//! packed or transposed, and the softmax runs down whole vectors.

use std::cell::RefCell;
use std::ops::Range;

use rollgraph_numerics::{Heads, Precision, Qkv, SegmentNode};

use crate::blocks::blocks;
use crate::math::{softmax_weight, tanh};
use crate::pack::{aligned, transpose};
use crate::rows::add;
use crate::tile::Microkernel;
use crate::{Cpu, Mat, Simd};

/// The number of queries of one KV head whose attention weights are held at once.
const TILE_QUERIES: usize = 96;

/// A segment's own rows, with the rows of its whole sequence so far.
struct SegmentContext {
    rows: Range<usize>,
    context: Vec<usize>,
}

impl SegmentContext {
    fn first_position(&self) -> usize {
        self.context.len() - self.rows.len()
    }
}

/// What the backward pass of every head reads.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    heads: Heads,
    x: Qkv<&'a [f32]>,
    dout: &'a [f32],
    sinks: Option<&'a [f32]>,
}

type Scratch = [Vec<f32>; 10];

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Cpu {
    /// Writes the gradients of the inputs `x` to `dx`, given the gradient `dout` of the output.
    /// `sinks` has the heads' sinks, and the sum to which their gradient is added.
    pub fn attend_backward(
        &self,
        heads: Heads,
        segments: &[SegmentNode],
        x: Qkv<&[f32]>,
        dout: &[f32],
        dx: Qkv<&mut [f32]>,
        sinks: Option<(&[f32], &mut [f32])>,
    ) {
        let dim = heads.dim;
        let group_width = heads.group * heads.dim;
        let with_context = |segment: usize| {
            let rows = SegmentNode::path_from_root(segments, segment)
                .into_iter()
                .flat_map(|segment| segments[segment].rows.clone());
            SegmentContext { rows: segments[segment].rows.clone(), context: rows.collect() }
        };
        let segments = Vec::from_iter((0..segments.len()).map(with_context));
        // Segments share prefixes, so each task keeps its own gradients, which are added up in
        // order.
        let tasks =
            || segments.iter().flat_map(|segment| (0..heads.kv).map(move |head| (segment, head)));
        let sizes = |segment: &SegmentContext| {
            [segment.rows.len() * group_width, segment.context.len() * dim]
        };
        let total = tasks().map(|(segment, _)| sizes(segment)).map(|[q, kv]| q + 2 * kv).sum();
        let mut private = self.memory.scratch(total);
        let mut rest = &mut private[..];
        let mut take = |len: usize| rest.split_off_mut(..len).expect("the total counts every task");
        let mut parts: Vec<_> = tasks()
            .map(|(segment, _)| sizes(segment))
            .map(|[q, kv]| Qkv { q: take(q), k: take(kv), v: take(kv) })
            .collect();
        let (sinks, dsinks) = sinks.unzip();
        let mut sink_parts = vec![0.0; parts.len() * heads.group];
        let inputs = Inputs { heads, x, dout, sinks };
        let outputs = parts.iter_mut().zip(sink_parts.chunks_exact_mut(heads.group));
        self.pool.each(tasks().zip(outputs), |((segment, head), (part, dsinks))| {
            SCRATCH.with_borrow_mut(|scratch| {
                self.simd.vectorize(
                    #[inline(always)]
                    || head_backward(self.simd, inputs, segment, head, part, dsinks, scratch),
                );
            });
        });
        if let Some(dsinks) = dsinks {
            sink_parts.chunks_exact(heads.kv * heads.group).for_each(|part| add(dsinks, part));
        }

        let gathers = [(dx.q, 0), (dx.k, 1), (dx.v, 2)];
        self.each(
            gathers.into_iter(),
            #[inline(always)]
            |(total, which)| {
                total.fill(0.0);
                for ((segment, head), part) in tasks().zip(&parts) {
                    let (part, width, skip) = match which {
                        0 => (&part.q, group_width, segment.first_position()),
                        1 => (&part.k, dim, 0),
                        _ => (&part.v, dim, 0),
                    };
                    for (row, part) in
                        segment.context.iter().copied().skip(skip).zip(part.chunks_exact(width))
                    {
                        add(&mut total[(row * heads.kv + head) * width..], part);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn head_backward(
    simd: Simd,
    Inputs { heads, x, dout, sinks }: Inputs,
    segment: &SegmentContext,
    head: usize,
    dx: &mut Qkv<&mut [f32]>,
    dsinks: &mut [f32],
    scratch: &mut Scratch,
) {
    let [keys, values, keys_t, queries, douts, transposed, weights, dscores, columns, tanhs] =
        scratch;
    let sinks = sinks.map(|sinks| &sinks[head * heads.group..][..heads.group]);
    let dim = heads.dim;
    let group_width = heads.group * heads.dim;
    let scale = heads.scale();
    let kernel = Microkernel::new(simd, Precision::F32);
    let len = segment.context.len();
    let gather = |to: &mut [f32], from: &[f32], width: usize, rows: &[usize]| {
        for (to, row) in to.chunks_exact_mut(width).zip(rows) {
            to.copy_from_slice(&from[(row * heads.kv + head) * width..][..width]);
        }
    };
    let [keys, values, keys_t] = [keys, values, keys_t].map(|store| aligned(store, len * dim));
    gather(keys, x.k, dim, &segment.context);
    gather(values, x.v, dim, &segment.context);
    transpose(simd, Mat::new(keys, dim), keys_t, len);
    dx.k.fill(0.0);
    dx.v.fill(0.0);

    for tokens in blocks(segment.rows.len(), (TILE_QUERIES / heads.group).max(1)) {
        let own = segment.first_position() + tokens.start..segment.first_position() + tokens.end;
        let rows = tokens.len() * heads.group;
        // Bidirectional queries see the keys as if they came after them all.
        let masked_as = if heads.is_bidirectional { len..len } else { own.clone() };
        let seen = heads.visible(masked_as.start).start..masked_as.end;
        let wide = rows.next_multiple_of(kernel.lanes);
        let [queries, douts] =
            [&mut *queries, &mut *douts].map(|store| aligned(store, rows * dim + kernel.lanes));
        gather(queries, x.q, group_width, &segment.context[own.clone()]);
        gather(douts, dout, group_width, &segment.context[own.clone()]);
        queries.iter_mut().for_each(|query| *query *= scale);
        let [weights, dscores] =
            [&mut *weights, &mut *dscores].map(|store| aligned(store, seen.len() * wide));
        let transposed = aligned(transposed, dim * wide);
        for (left, right, scores) in [(&*keys, &*queries, &mut *weights), (values, douts, dscores)]
        {
            transposed.fill(0.0);
            transpose(simd, Mat::new(&right[..rows * dim], dim), transposed, wide);
            let left = Mat::new(left, dim).part(seen.clone(), 0..dim);
            kernel.multiply(left, transposed, wide, scores, false);
        }
        let tanhs = aligned(tanhs, if heads.soft_cap.is_some() { weights.len() } else { 0 });
        if let Some(cap) = heads.soft_cap {
            for (score, kept) in weights.iter_mut().zip(&mut *tanhs) {
                *kept = tanh(*score / cap);
                *score = cap * *kept;
            }
        }
        let columns = aligned(columns, 4 * wide);
        let (sink_columns, columns) = columns.split_at_mut(wide);
        for (column, sink) in sink_columns.iter_mut().enumerate() {
            *sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[column % heads.group]);
        }
        softmax_backward_tile(
            heads,
            seen.start,
            masked_as.start,
            weights,
            dscores,
            sink_columns,
            columns,
        );
        sink_columns[..rows].chunks_exact(heads.group).for_each(|token| add(dsinks, token));
        for (dscore, tanh) in dscores.iter_mut().zip(&*tanhs) {
            *dscore *= 1.0 - tanh * tanh;
        }

        for (left, right, total) in [(&*dscores, &*queries, &mut *dx.k), (weights, douts, dx.v)] {
            let left = Mat::new(left, wide).part(0..seen.len(), 0..rows);
            kernel.multiply(left, right, dim, &mut total[seen.start * dim..seen.end * dim], true);
        }
        kernel.multiply(Mat::new(keys_t, len).part(0..dim, seen), dscores, wide, transposed, false);
        transposed.iter_mut().for_each(|dq| *dq *= scale);
        let dq = &mut dx.q[tokens.start * group_width..];
        transpose(simd, Mat::new(transposed, wide).part(0..dim, 0..rows), dq, dim);
    }
}

/// Replaces `scores` by attention weights, and the weights' `grads` by the scores' gradients. Each
/// row is a key, from position `first_key` on, and each column a query, from `first_query` on.
/// `sinks` has each column's sink, or −∞, and gets its gradient.
#[inline(always)]
fn softmax_backward_tile(
    heads: Heads,
    first_key: usize,
    first_query: usize,
    scores: &mut [f32],
    grads: &mut [f32],
    sinks: &mut [f32],
    columns: &mut [f32],
) {
    let wide = columns.len() / 3;
    let (max, rest) = columns.split_at_mut(wide);
    rest.fill(0.0);
    let (total, mean) = rest.split_at_mut(wide);
    max.iter_mut().zip(&*sinks).for_each(|(max, sink)| *max = sink.max(f32::MIN));
    let column = |position: usize| (position.saturating_sub(first_query) * heads.group).min(wide);
    for (key, scores) in (first_key..).zip(scores.chunks_exact_mut(wide)) {
        scores[..column(key)].fill(f32::NEG_INFINITY);
        scores[heads.window.map_or(wide, |window| column(key + window))..].fill(f32::NEG_INFINITY);
        for (max, score) in max.iter_mut().zip(scores) {
            *max = if *score > *max { *score } else { *max };
        }
    }
    for (scores, grads) in scores.chunks_exact_mut(wide).zip(grads.chunks_exact(wide)) {
        let sums = total.iter_mut().zip(&mut *mean).zip(&*max);
        for ((score, grad), ((total, mean), max)) in scores.iter_mut().zip(grads).zip(sums) {
            *score = softmax_weight(*score - max);
            *total += *score;
            *mean += *score * grad;
        }
    }
    for ((total, mean), (sink, max)) in
        total.iter_mut().zip(&mut *mean).zip(sinks.iter_mut().zip(max))
    {
        let sink_weight = softmax_weight(*sink - *max);
        *total += sink_weight;
        *mean /= *total;
        *total = total.recip();
        *sink = -sink_weight * *total * *mean;
    }
    for (weights, grads) in scores.chunks_exact_mut(wide).zip(grads.chunks_exact_mut(wide)) {
        let sums = total.iter().zip(&*mean);
        for ((weight, grad), (inverse_total, mean)) in weights.iter_mut().zip(grads).zip(sums) {
            *weight *= inverse_total;
            *grad = *weight * (*grad - mean);
        }
    }
}
