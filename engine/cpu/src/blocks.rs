//! Cuts a length into blocks.

use std::ops::Range;

/// The size of the fewest near-equal parts of `len` that are at most about `most`, in whole `unit`s.
pub(crate) fn even_parts(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most).max(1)).max(1).next_multiple_of(unit)
}

/// `0..len` in ranges of `size`.
pub(crate) fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}
