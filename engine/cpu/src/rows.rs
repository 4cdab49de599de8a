//! Simple passes over rows: sums, biases and the rotary embedding.

use crate::math::dot;
use crate::{Cpu, Mat, rows_per_task};

const TASK_VALUES: usize = 1 << 15;

impl Cpu {
    /// Calls `work` on each item, on all threads, compiled for the device's instructions.
    pub(crate) fn each<I>(&self, items: I, work: impl Fn(I::Item) + Sync)
    where
        I: Iterator + Send,
    {
        self.pool.each(items, |item| {
            self.simd.vectorize(
                #[inline(always)]
                || work(item),
            );
        });
    }

    /// `to += from`.
    pub fn add(&self, to: &mut [f32], from: &[f32]) {
        assert_eq!(to.len(), from.len());
        self.each(
            to.chunks_mut(TASK_VALUES).zip(from.chunks(TASK_VALUES)),
            #[inline(always)]
            |(to, from)| add(to, from),
        );
    }

    /// Writes `rows`, which are equally long, one after another to `to`.
    pub fn copy_rows(&self, rows: &[&[f32]], to: &mut [f32]) {
        let width = rows.first().map_or(1, |row| row.len());
        let task = 4 * rows_per_task(width);
        self.pool.each(to.chunks_mut(task * width).zip(rows.chunks(task)), |(to, rows)| {
            to.chunks_exact_mut(width).zip(rows).for_each(|(to, row)| to.copy_from_slice(row));
        });
    }

    /// Adds `bias` to every row of `rows`.
    pub fn add_bias(&self, rows: &mut [f32], bias: &[f32]) {
        self.each(
            rows.chunks_mut(rows_per_task(bias.len()) * bias.len()),
            #[inline(always)]
            |rows| rows.chunks_exact_mut(bias.len()).for_each(|row| add(row, bias)),
        );
    }

    /// Adds every row of `rows` to `total`.
    pub fn add_rows(&self, total: &mut [f32], rows: &[f32]) {
        let width = total.len();
        self.each(
            total.chunks_mut(256).enumerate(),
            #[inline(always)]
            |(part, total)| rows.chunks_exact(width).for_each(|row| add(total, &row[part * 256..])),
        );
    }

    /// `Σ value²`.
    pub fn sum_of_squares(&self, values: &[f32]) -> f64 {
        let mut sums = vec![0.0; values.len().div_ceil(TASK_VALUES)];
        self.each(
            sums.iter_mut().zip(values.chunks(TASK_VALUES)),
            #[inline(always)]
            |(sum, values)| *sum = f64::from(dot(values, values)),
        );
        sums.iter().sum()
    }

    /// Applies RoPE to the first values of each head of each token. `angles` is
    /// `[token][cos, sin][pair]`, and `sign` is 1, or −1 for the backward pass.
    pub fn rotate(&self, x: &mut [f32], angles: Mat, head_dim: usize, sign: f32) {
        if x.is_empty() {
            return;
        }
        let turned = angles.cols;
        let angles = angles.dense();
        let width = x.len() / (angles.len() / turned);
        let rows = rows_per_task(width);
        self.each(
            x.chunks_mut(rows * width).zip(angles.chunks(rows * turned)),
            #[inline(always)]
            |(x, angles)| {
                for (token, angles) in x.chunks_exact_mut(width).zip(angles.chunks_exact(turned)) {
                    let (cos, sin) = angles.split_at(turned / 2);
                    for head in token.chunks_exact_mut(head_dim) {
                        let (low, high) = head[..turned].split_at_mut(turned / 2);
                        for (((low, high), cos), sin) in low.iter_mut().zip(high).zip(cos).zip(sin)
                        {
                            let sin = sin * sign;
                            (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
pub(crate) fn add(to: &mut [f32], from: &[f32]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to += from;
    }
}
