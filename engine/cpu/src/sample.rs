//! Samples tokens by an exponential race (the Gumbel-max trick): the winner has the largest
//! `probability / wait`, where each token's wait is a hash of the row's key and the token's id.
//!
//! Inverting the cumulative distribution would be cheaper, but there a rounding difference moves
//! thousands of boundaries, so two placements would soon sample different tokens. Here it matters
//! only if the two leaders are tied to within that rounding.

use rollgraph_numerics::SamplingParams;

use crate::Cpu;
use crate::logits::softmax_of;
use crate::math::exp;

const BLOCK: usize = 64;

impl Cpu {
    /// Samples a token from each row of `logits`, which it overwrites. Each token comes with its
    /// log-prob in the whole distribution, before any penalty, ban or filter, as a trainer computes
    /// it.
    pub fn sample(&self, logits: &mut [f32], params: &[SamplingParams]) -> Vec<(u32, f32)> {
        let mut sampled = vec![(0, 0.0); params.len()];
        let width = (logits.len() / params.len().max(1)).max(1);
        self.each(
            sampled.iter_mut().zip(logits.chunks_mut(width)).zip(params),
            #[inline(always)]
            |((sampled, logits), row)| {
                let softmax = softmax_of(logits, row.temperature);
                let unpenalized = penalize(logits, row);
                for id in row.banned {
                    if let Some(logit) = logits.get_mut(*id as usize) {
                        *logit = f32::NEG_INFINITY;
                    }
                }
                let max_logit = crate::math::max(logits);
                let token = match row.greedy {
                    true => logits.iter().position(|logit| *logit == max_logit).unwrap_or(0),
                    false => {
                        keep_top_k(logits, row.top_k);
                        exponential_race(logits, max_logit, row)
                    }
                };
                let own = unpenalized.iter().find(|(id, _)| *id == token);
                let logit = own.map_or(logits[token], |(_, logit)| *logit);
                *sampled = (token as u32, softmax.logprob(logit, row.temperature));
            },
        );
        sampled
    }
}

/// Applies the repetition penalty, and returns the tokens that it changed, with their logits before.
fn penalize(logits: &mut [f32], row: &SamplingParams) -> Vec<(usize, f32)> {
    let penalty = row.repetition_penalty;
    let change = |id: &u32| {
        let logit = logits.get_mut(*id as usize)?;
        let penalized = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
        Some((*id as usize, std::mem::replace(logit, penalized)))
    };
    row.seen.iter().filter_map(change).collect()
}

/// Bans the tokens whose logits are below the `top_k` largest.
fn keep_top_k(logits: &mut [f32], top_k: usize) {
    if (1..logits.len()).contains(&top_k) {
        let least = *logits.to_vec().select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1;
        logits.iter_mut().filter(|logit| **logit < least).for_each(|l| *l = f32::NEG_INFINITY);
    }
}

#[inline(always)]
fn exponential_race(logits: &[f32], max_logit: f32, row: &SamplingParams) -> usize {
    let scale = row.temperature.recip();
    let threshold =
        if row.top_p < 1.0 { top_p_threshold(logits, max_logit, row) } else { f32::NEG_INFINITY };
    let threshold = threshold.max(max_logit + row.min_p_offset());
    let mut winner = 0;
    let mut best = 0.0f32;
    for (block, logits) in logits.chunks(BLOCK).enumerate() {
        let mut uniform = [0.0f32; BLOCK];
        let mut contenders = 0u32;
        for (lane, logit) in logits.iter().enumerate() {
            uniform[lane] = uniform_of(row.key, (block * BLOCK + lane) as u32);
            // A wait, −ln(1 − u), is at least u: most tokens lose without a logarithm or a power.
            let most = exp_at_most((logit - max_logit) * scale);
            contenders += u32::from(most > best * uniform[lane]);
        }
        for (lane, logit) in logits.iter().enumerate().take_while(|_| contenders > 0) {
            let weight = if *logit < threshold { 0.0 } else { exp((logit - max_logit) * scale) };
            if weight > best * uniform[lane] {
                let speed = weight / -(-uniform[lane]).ln_1p();
                if speed > best {
                    winner = block * BLOCK + lane;
                    best = speed;
                }
            }
        }
    }
    winner
}

/// A bound on `exp(x)` for `x ≤ 0`, at most 7% above it unless both are tiny. As a float, an integer's bits
/// run in straight lines between the powers of two, which lie above the curve.
#[inline(always)]
fn exp_at_most(x: f32) -> f32 {
    // Adding 1.5 · 2²³ leaves the power of two, with its bias and 12 bits of fraction, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0 * 4096.0 + 8.0;
    let bounded = if x > -87.0 { x } else { -87.0 };
    f32::from_bits(bounded.mul_add(4096.0 * std::f32::consts::LOG2_E, ROUND).to_bits() << 11)
}

/// A uniform number in (0, 1], finest near 0, where races are won.
#[inline(always)]
fn uniform_of(key: u64, id: u32) -> f32 {
    let mut x = id.wrapping_mul(0x9e37_79b9) ^ key as u32;
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_add((key >> 32) as u32).wrapping_mul(0xc2b2_ae35);
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x ^= x >> 13;
    (((x >> 1) as i32) as f32 + 0.5) / 2_147_483_648.0
}

/// The smallest logit among the likeliest tokens that reach `top_p` together.
#[inline(always)]
fn top_p_threshold(logits: &[f32], max_logit: f32, row: &SamplingParams) -> f32 {
    let scale = row.temperature.recip();
    let total = crate::math::sum_of(logits, logits, |logit, _| exp((logit - max_logit) * scale));
    // Even all together, tokens below this hold less than 1 − top_p, so they need no sorting.
    let negligible = max_logit + ((1.0 - row.top_p) * total / logits.len() as f32).ln() / scale;
    let mut likely: Vec<f32> =
        logits.iter().copied().filter(|l| *l >= negligible.min(max_logit)).collect();
    likely.sort_unstable_by(|a, b| b.total_cmp(a));
    let mut missing = f64::from(row.top_p * total);
    for logit in &likely {
        missing -= f64::from(exp((logit - max_logit) * scale));
        if missing <= 0.0 {
            return *logit;
        }
    }
    negligible.min(max_logit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_on_a_weight_holds_and_is_close() {
        for x in (0..870_000).map(|step| step as f32 * -1e-4) {
            let ratio = f64::from(exp_at_most(x)) / f64::from(x).exp();
            assert!((1.0001..1.07).contains(&ratio), "{x}: {ratio}");
        }
        assert!(exp_at_most(f32::NEG_INFINITY) < 1e-37);
    }
}
