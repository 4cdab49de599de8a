//! The experts' gated linear unit with its routing weight, and the gate of a shared expert.

use rollgraph_numerics::GluCoefficients;

use crate::math::{dot, sigmoid};
use crate::{Cpu, rows_per_task};

/// A clamped gate, and the sigmoid that multiplies it.
#[inline(always)]
fn gate_and_sigmoid(glu: GluCoefficients, gate: f32) -> (f32, f32) {
    let gate = if gate > glu.limit { glu.limit } else { gate };
    (gate, sigmoid(gate * (glu.linear + glu.cubic * gate * gate)))
}

#[inline(always)]
fn up_factor(glu: GluCoefficients, up: f32) -> f32 {
    let up = if up > glu.limit { glu.limit } else { up };
    glu.offset + if up < -glu.limit { -glu.limit } else { up }
}

/// The length of a row of `values`, which has one for each of `per_row`. It is never 0.
fn row_len(values: &[f32], per_row: &[f32]) -> usize {
    values.len().checked_div(per_row.len()).unwrap_or(1)
}

impl Cpu {
    pub(super) fn glu(
        &self,
        glu: GluCoefficients,
        [gate, up]: [&[f32]; 2],
        weights: &[f32],
        y: &mut [f32],
    ) {
        let width = row_len(y, weights);
        let task = rows_per_task(width);
        self.each(
            y.chunks_mut(task * width).enumerate(),
            #[inline(always)]
            |(index, y)| {
                for (row, y) in (index * task..).zip(y.chunks_mut(width)) {
                    let weight = weights[row];
                    let inputs = gate[row * width..].iter().zip(&up[row * width..]);
                    for (y, (gate, up)) in y.iter_mut().zip(inputs) {
                        let (gate, sigma) = gate_and_sigmoid(glu, *gate);
                        *y = gate * sigma * up_factor(glu, *up) * weight;
                    }
                }
            },
        );
    }

    /// Replaces the gate, up and `weights` by their gradients, and `dy` by `y`.
    pub(super) fn glu_backward(
        &self,
        glu: GluCoefficients,
        [gate, up]: [&mut [f32]; 2],
        weights: &mut [f32],
        dy: &mut [f32],
    ) {
        let width = row_len(dy, weights);
        let task = rows_per_task(width);
        let inputs = gate.chunks_mut(task * width).zip(up.chunks_mut(task * width));
        self.each(
            dy.chunks_mut(task * width).zip(inputs).zip(weights.chunks_mut(task)),
            #[inline(always)]
            |((dy, (gate, up)), weights)| {
                let mut unweighted = vec![0.0; width];
                let inputs = gate.chunks_mut(width).zip(up.chunks_mut(width));
                for ((dy, (gate, up)), weight) in dy.chunks_mut(width).zip(inputs).zip(weights) {
                    let factor = *weight;
                    let values = gate.iter_mut().zip(up).zip(dy.iter().zip(&mut unweighted));
                    for ((gate, up), (dy, unweighted)) in values {
                        let (x, sigma) = gate_and_sigmoid(glu, *gate);
                        let value = x * sigma;
                        let inner_derivative = glu.linear + 3.0 * glu.cubic * x * x;
                        let derivative = sigma + value * (1.0 - sigma) * inner_derivative;
                        let other = up_factor(glu, *up);
                        let d = dy * factor;
                        *unweighted = value * other;
                        *gate = if *gate > glu.limit { 0.0 } else { d * other * derivative };
                        *up = if up.abs() > glu.limit { 0.0 } else { d * value };
                    }
                    *weight = dot(dy, &unweighted);
                    for (y, unweighted) in dy.iter_mut().zip(&unweighted) {
                        *y = unweighted * factor;
                    }
                }
            },
        );
    }

    pub(super) fn sigmoid_rows(&self, x: &mut [f32], logits: &[f32]) {
        let width = row_len(x, logits);
        let task = rows_per_task(width);
        self.each(x.chunks_mut(task * width).zip(logits.chunks(task)), |(x, logits)| {
            for (row, logit) in x.chunks_mut(width).zip(logits) {
                let sigma = sigmoid(*logit);
                row.iter_mut().for_each(|value| *value *= sigma);
            }
        });
    }

    /// Replaces `logits` by their gradient, and `d` by the gradient of `x`.
    pub(super) fn sigmoid_rows_backward(&self, x: &[f32], logits: &mut [f32], d: &mut [f32]) {
        let width = row_len(x, logits);
        let task = rows_per_task(width);
        let tasks = d.chunks_mut(task * width).zip(x.chunks(task * width));
        self.each(tasks.zip(logits.chunks_mut(task)), |((d, x), logits)| {
            for ((d, x), logit) in d.chunks_mut(width).zip(x.chunks(width)).zip(logits) {
                let sigma = sigmoid(*logit);
                *logit = dot(d, x) * sigma * (1.0 - sigma);
                d.iter_mut().for_each(|d| *d *= sigma);
            }
        });
    }
}
