//! Copies a block of an operand into the order and format that the microkernel reads.

use std::ops::Range;

use crate::blocks::blocks;
use crate::tile::prefetch;
use crate::{Mat, Precision, Simd};

/// One operand of a GEMM: `lanes × depth` values, where depth is the axis that is summed over (K).
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub(crate) mat: Mat<'a>,
    /// Whether each of the matrix's rows runs along the depth.
    pub(crate) along_rows: bool,
}

impl<'a> Operand<'a> {
    /// An operand whose depth runs along each row of `mat`.
    pub(crate) fn rows(mat: Mat<'a>) -> Self {
        Self { mat, along_rows: true }
    }

    /// An operand whose depth runs down each column of `mat`.
    pub(crate) fn cols(mat: Mat<'a>) -> Self {
        Self { mat, along_rows: false }
    }

    pub(crate) fn lanes(self) -> usize {
        if self.along_rows { self.mat.rows } else { self.mat.cols }
    }

    pub(crate) fn depth(self) -> usize {
        if self.along_rows { self.mat.cols } else { self.mat.rows }
    }

    pub(crate) fn part(self, lanes: Range<usize>, depth: Range<usize>) -> Self {
        let (rows, cols) = if self.along_rows { (lanes, depth) } else { (depth, lanes) };
        Self { mat: self.mat.part(rows, cols), ..self }
    }

    /// The operand as the microkernel's 4-byte words. For bf16 it is rounded into `spare`, where
    /// neighbours in depth are paired, or else swapped: `vdpbf16ps` takes the second of a pair first.
    pub(crate) fn words<'s>(
        self,
        simd: Simd,
        precision: Precision,
        spare: &'s mut Vec<f32>,
    ) -> Operand<'s>
    where
        'a: 's,
    {
        if precision == Precision::F32 {
            return self;
        } else if simd.values_per_word(precision) == 1 {
            return self.rounded_and_swapped(simd, spare);
        }
        let mat = self.mat;
        let depth = self.depth().div_ceil(2);
        let cols = if self.along_rows { depth } else { mat.cols };
        let words = aligned(spare, self.lanes() * depth);
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in words.chunks_exact_mut(cols).enumerate() {
                    if self.along_rows {
                        pair_neighbours(mat.row(row), out);
                    } else if 2 * row + 1 < mat.rows {
                        let low = mat.row(2 * row);
                        let high = mat.row(2 * row + 1);
                        for ((word, low), high) in out.iter_mut().zip(low).zip(high) {
                            *word = pair(*low, *high);
                        }
                    } else {
                        for (word, low) in out.iter_mut().zip(mat.row(2 * row)) {
                            *word = pair(*low, 0.0);
                        }
                    }
                }
            },
        );
        Operand { mat: Mat::new(words, cols), along_rows: self.along_rows }
    }

    fn rounded_and_swapped(self, simd: Simd, spare: &mut Vec<f32>) -> Operand<'_> {
        let mat = self.mat;
        let values = aligned(spare, mat.rows * mat.cols);
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, out) in values.chunks_exact_mut(mat.cols).enumerate() {
                    if self.along_rows {
                        round_and_swap(mat.row(row), out);
                        continue;
                    }
                    let partner = (row ^ 1).min(mat.rows - 1);
                    for (out, value) in out.iter_mut().zip(mat.row(partner)) {
                        *out = pair(0.0, *value);
                    }
                }
            },
        );
        Operand { mat: Mat::new(values, mat.cols), along_rows: self.along_rows }
    }

    /// Writes panels of `[depth][width]`. Lanes past the last one hold zeros.
    pub(crate) fn pack_panels(self, simd: Simd, width: usize, out: &mut [f32]) {
        let lanes = self.lanes();
        let depth = self.depth();
        let whole = lanes / width;
        out[whole * width * depth..].fill(0.0);
        if self.along_rows {
            for (panel, first) in out.chunks_mut(width * depth).zip((0..lanes).step_by(width)) {
                let rows = self.mat.part(first..lanes.min(first + width), 0..depth);
                transpose(simd, rows, panel, width);
            }
            return;
        }
        simd.vectorize(
            #[inline(always)]
            || {
                // Panels lie a multiple of the caches' stride apart, so each gets several rows at a time.
                for band in blocks(depth, 8) {
                    for (panel, own) in blocks(lanes, width).enumerate() {
                        for k in band.clone() {
                            let values = &self.mat.row(k)[own.clone()];
                            prefetch(values.as_ptr().wrapping_add(16 * self.mat.stride));
                            copy_line(values, &mut out[(panel * depth + k) * width..][..own.len()]);
                        }
                    }
                }
            },
        );
    }
}

/// Copies a few values. Fixed-size copies stay inline, where a call would cost more than them.
#[inline(always)]
fn copy_line(from: &[f32], to: &mut [f32]) {
    let (to, to_rest) = to.as_chunks_mut::<16>();
    let (from, rest) = from.as_chunks::<16>();
    for (to, from) in to.iter_mut().zip(from) {
        *to = std::array::from_fn(|lane| from[lane]);
    }
    if !rest.is_empty() {
        to_rest.copy_from_slice(rest);
    }
}

#[inline(always)]
fn round_and_swap(values: &[f32], out: &mut [f32]) {
    let (pairs, odd) = values.as_chunks::<2>();
    // Rounding both halves of a 64-bit lane at once lets the compiler swap them within a register.
    const BOTH: u64 = 1 << 32 | 1;
    for (out, values) in out.as_chunks_mut::<2>().0.iter_mut().zip(pairs) {
        let bits = bytemuck::cast::<_, u64>(*values).rotate_left(32);
        let rounded = bits.wrapping_add(0x7fff * BOTH + ((bits >> 16) & BOTH));
        *out = bytemuck::cast(rounded & (0xffff_0000 * BOTH));
    }
    if let [last] = odd {
        out[2 * pairs.len()] = pair(0.0, *last);
    }
}

#[inline(always)]
fn pair_neighbours(values: &[f32], out: &mut [f32]) {
    let (pairs, odd) = values.as_chunks::<2>();
    for (word, [low, high]) in out.iter_mut().zip(pairs) {
        *word = pair(*low, *high);
    }
    if let [last] = odd {
        out[pairs.len()] = pair(*last, 0.0);
    }
}

/// Two values rounded to bf16, to nearest and ties to even, in one word.
#[inline(always)]
pub(crate) fn pair(low: f32, high: f32) -> f32 {
    #[inline(always)]
    fn rounded(value: f32) -> u32 {
        let bits = value.to_bits();
        bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
    }
    f32::from_bits((rounded(low) >> 16) | (rounded(high) & 0xffff_0000))
}

/// `len` values of `store` that start on a cache line.
pub(crate) fn aligned(store: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if store.len() < len + 16 {
        store.resize(len + 16, 0.0);
    }
    let start = store.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    &mut store[start..][..len]
}

/// `out[col · stride + row] = from[row][col]`.
pub(crate) fn transpose(simd: Simd, from: Mat, out: &mut [f32], stride: usize) {
    if from.rows > 0 && from.cols > 0 {
        assert!((from.cols - 1) * stride + from.rows <= out.len());
        // SAFETY: the last value written lies within `out`, which is borrowed exclusively.
        unsafe { transpose_in_bands::<false>(simd, from, out.as_mut_ptr(), stride) }
    }
}

/// A [`transpose`] of results that are in the cache, into a rectangle whose neighbours other threads may
/// be writing.
///
/// # Safety
/// The rectangle at `out` must be valid and this thread's alone.
pub(crate) unsafe fn transpose_to(simd: Simd, from: Mat, out: *mut f32, stride: usize) {
    // SAFETY: the caller vouches for `out`.
    unsafe { transpose_in_bands::<true>(simd, from, out, stride) }
}

/// # Safety
/// As for [`transpose_to`].
unsafe fn transpose_in_bands<const IS_CACHED: bool>(
    simd: Simd,
    from: Mat,
    out: *mut f32,
    stride: usize,
) {
    let (rows_done, cols_done) = match simd {
        #[cfg(target_arch = "x86_64")]
        simd if simd.has_avx2() => {
            // SAFETY: AVX2 is present, and the caller vouches for `out`.
            unsafe { transpose_blocks::<IS_CACHED>(from, out, stride) };
            (from.rows / 8 * 8, from.cols / 8 * 8)
        }
        // SAFETY: NEON is present, and the caller vouches for `out`.
        #[cfg(target_arch = "aarch64")]
        Simd(crate::simd::SimdLevel::Neon) => unsafe {
            crate::tile::neon::transpose_blocks(from, out, stride)
        },
        _ => (0, 0),
    };
    let first_row = if cols_done == from.cols { rows_done } else { 0 };
    for row in first_row..from.rows {
        let first_col = if row < rows_done { cols_done } else { 0 };
        for (col, value) in from.row(row).iter().enumerate().skip(first_col) {
            // SAFETY: within the caller's rectangle.
            unsafe { out.add(col * stride + row).write(*value) };
        }
    }
}

/// Transposes every whole block of 8 × 8, in bands of rows whose images are whole cache lines.
///
/// # Safety
/// As for [`transpose_to`], and AVX2 must be present.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn transpose_blocks<const IS_CACHED: bool>(from: Mat, out: *mut f32, stride: usize) {
    use std::arch::x86_64::*;
    for band in blocks(from.rows / 8 * 8, if IS_CACHED { 48 } else { 16 }) {
        for col in (0..from.cols / 8 * 8).step_by(4) {
            for row in band.clone().step_by(8) {
                // SAFETY: eight rows of four values lie within `from`, and their image within `out`.
                unsafe {
                    let source = from.data.as_ptr().add(row * from.stride + col);
                    if !IS_CACHED && col % 16 == 0 {
                        for ahead in 8..16 {
                            prefetch(source.wrapping_add((ahead + 8) * from.stride));
                        }
                    }
                    let load = |r: usize| {
                        _mm256_loadu2_m128(
                            source.add((r + 4) * from.stride),
                            source.add(r * from.stride),
                        )
                    };
                    let a = load(0);
                    let b = load(1);
                    let c = load(2);
                    let d = load(3);
                    let ab_low = _mm256_unpacklo_ps(a, b);
                    let ab_high = _mm256_unpackhi_ps(a, b);
                    let cd_low = _mm256_unpacklo_ps(c, d);
                    let cd_high = _mm256_unpackhi_ps(c, d);
                    let to = out.add(col * stride + row);
                    _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                    _mm256_storeu_ps(to.add(stride), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                    _mm256_storeu_ps(
                        to.add(2 * stride),
                        _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                    );
                    _mm256_storeu_ps(
                        to.add(3 * stride),
                        _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
                    );
                }
            }
        }
    }
}
