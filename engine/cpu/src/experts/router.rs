//! A router's choice of experts, their weights, and the gradient of its logits.

use rollgraph_numerics::Routing;

use crate::math::{self, dot};
use crate::{Cpu, Mat, rows_per_task};

impl Cpu {
    /// Writes each token's weights and choices, and replaces `logits` by their softmax.
    pub(super) fn choose_experts(
        &self,
        routing: Routing,
        logits: &mut [f32],
        replayed: Option<Mat>,
        [weights, choices]: [&mut [f32]; 2],
    ) {
        let Routing { experts, top_k, normalize } = routing;
        let task = rows_per_task(experts * top_k);
        let outputs = weights.chunks_mut(task * top_k).zip(choices.chunks_mut(task * top_k));
        let tasks = logits.chunks_mut(task * experts).zip(outputs).enumerate();
        self.each(tasks, |(index, (logits, (weights, choices)))| {
            let mut is_taken = vec![false; experts];
            let outputs = weights.chunks_mut(top_k).zip(choices.chunks_mut(top_k));
            let tokens = (index * task..).zip(logits.chunks_mut(experts).zip(outputs));
            for (token, (logits, (weights, choices))) in tokens {
                match replayed.map(|all| all.row(token)).filter(|given| given[0] >= 0.0) {
                    Some(given) => choices.copy_from_slice(given),
                    None => choose_highest(logits, &mut is_taken, choices),
                }
                pick(logits, choices, weights);
                softmax(logits);
                match normalize {
                    true => softmax(weights),
                    false => pick(logits, choices, weights),
                }
            }
        });
    }

    /// Replaces `logits` by their gradient. A `penalty` has the tokens' weights and the experts'.
    pub(super) fn router_gradient(
        &self,
        routing: Routing,
        logits: &mut [f32],
        choices: &[f32],
        dweights: &[f32],
        penalty: Option<[&[f32]; 2]>,
    ) {
        let Routing { experts, top_k, normalize } = routing;
        let task = rows_per_task(experts);
        self.each(logits.chunks_mut(task * experts).enumerate(), |(index, logits)| {
            let mut weights = vec![0.0; top_k];
            // The gradient of the softmax over all experts.
            let mut dprobabilities = vec![0.0; experts];
            for (token, logits) in (index * task..).zip(logits.chunks_mut(experts)) {
                let choices = &choices[token * top_k..][..top_k];
                let dweights = &dweights[token * top_k..][..top_k];
                pick(logits, choices, &mut weights);
                softmax(logits);
                dprobabilities.fill(0.0);
                if let Some([token_weights, expert_weights]) = penalty {
                    for (d, expert_weight) in dprobabilities.iter_mut().zip(expert_weights) {
                        *d = token_weights[token] * expert_weight;
                    }
                }
                if !normalize {
                    add_at(dweights, choices, &mut dprobabilities);
                }
                softmax_gradient(logits, &dprobabilities);
                if normalize {
                    softmax(&mut weights);
                    softmax_gradient(&mut weights, dweights);
                    add_at(&weights, choices, logits);
                }
            }
        });
    }
}

/// Fills `choices` with distinct experts, from the highest of `logits` down, even if some are NaN.
fn choose_highest(logits: &[f32], is_taken: &mut [bool], choices: &mut [f32]) {
    is_taken.fill(false);
    for choice in choices {
        let free = (0..logits.len()).filter(|expert| !is_taken[*expert]);
        let higher = |best, expert| if logits[expert] > logits[best] { expert } else { best };
        let best: usize = free.reduce(higher).expect("there are at least `top_k` experts");
        is_taken[best] = true;
        *choice = best as f32;
    }
}

fn pick(values: &[f32], choices: &[f32], picked: &mut [f32]) {
    picked.iter_mut().zip(choices).for_each(|(picked, at)| *picked = values[*at as usize]);
}

fn add_at(values: &[f32], choices: &[f32], to: &mut [f32]) {
    values.iter().zip(choices).for_each(|(value, at)| to[*at as usize] += value);
}

/// Replaces a softmax by the gradient of its input, given the gradient `d` of the softmax.
fn softmax_gradient(probabilities: &mut [f32], d: &[f32]) {
    let mean = dot(probabilities, d);
    probabilities.iter_mut().zip(d).for_each(|(probability, d)| *probability *= d - mean);
}

fn softmax(logits: &mut [f32]) {
    math::softmax(logits, f32::NEG_INFINITY);
}
