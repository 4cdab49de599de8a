//! Rounding to bf16. Two bf16 values share a word, the first in its lower half.

use crate::pack::pair;

/// Rounds `values` to bf16, to nearest and ties to even.
#[inline(always)]
pub(crate) fn round_to_bf16(values: &[f32], words: &mut [f32]) {
    // Rounding up could carry a NaN's payload into its sign, and leave a zero.
    let canonical = |value: f32| if value.is_nan() { f32::NAN } else { value };
    let (pairs, odd) = values.as_chunks::<2>();
    for (word, [low, high]) in words.iter_mut().zip(pairs) {
        *word = pair(canonical(*low), canonical(*high));
    }
    if let [last] = odd {
        words[pairs.len()] = pair(canonical(*last), 0.0);
    }
}
