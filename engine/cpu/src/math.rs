//! Scalar functions and reductions, written so that the compiler vectorises them and every
//! instruction level rounds them alike.

const LANES: usize = 32;

/// `eˣ` within two units in the last place. Exactly 0 below −87, so that no result is subnormal.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, ROUND);
    let power = shifted - ROUND;
    let r = power.mul_add(-LN2_LOW, power.mul_add(-LN2_HIGH, bounded));
    let mut series = 1.0f32 / 5040.0;
    for factorial in [720.0f32, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(r, 1.0 / factorial);
    }
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * scale }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `tanh(x)`. Near 0 it is a series, since the closed form cancels there.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let square = x * x;
    let mut series = 62.0f32 / 2835.0;
    for coefficient in [-17.0f32 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, coefficient);
    }
    if square < 0.09 { x * series } else { 1.0 - 2.0 / (exp(2.0 * x) + 1.0) }
}

/// `Σ term(a[i], b[i])`, in an order that depends on the length alone.
#[inline(always)]
pub(crate) fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let mut sums = [0.0f32; LANES];
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }
    let mut rest = 0.0;
    for (a, b) in a_rest.iter().zip(b_rest) {
        rest += term(*a, *b);
    }
    let mut eight = [0.0f32; 8];
    for lane in 0..8 {
        eight[lane] = (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24]);
    }
    eight.iter().sum::<f32>() + rest
}

#[inline(always)]
pub(crate) fn sum(values: &[f32]) -> f32 {
    sum_of(values, values, |value, _| value)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of(a, b, |a, b| a * b)
}

#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let mut most = [f32::NEG_INFINITY; 16];
    let (whole, rest) = values.as_chunks::<16>();
    for values in whole {
        for lane in 0..16 {
            most[lane] = larger(values[lane], most[lane]);
        }
    }
    most.iter().chain(rest).fold(f32::NEG_INFINITY, |most, value| larger(*value, most))
}

/// The unnormalised softmax weight of a score from which the row's maximum has been subtracted.
#[inline(always)]
pub(crate) fn softmax_weight(shifted_score: f32) -> f32 {
    // Weights this small change no result, and their products would be slow subnormals.
    if shifted_score < -50.0 { 0.0 } else { exp(shifted_score) }
}

/// Replaces scores by their softmax. `sink` is one more score that takes a share, or −∞.
#[inline(always)]
pub(crate) fn softmax(scores: &mut [f32], sink: f32) {
    let most = max(scores).max(sink);
    for score in scores.iter_mut() {
        *score = softmax_weight(*score - most);
    }
    let scale = 1.0 / (sum(scores) + softmax_weight(sink - most));
    for score in scores {
        *score *= scale;
    }
}
