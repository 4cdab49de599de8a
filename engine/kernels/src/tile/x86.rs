//! The register tile in AVX2 and AVX-512.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function is its instructions and nothing else")]

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Tile, Vector, any_shape};

#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn avx2<const BF16: bool>(tile: &Tile) {
    any_shape::<__m256, BF16>(tile);
}

#[target_feature(enable = "avx512f")]
pub(super) unsafe fn avx512<const BF16: bool>(tile: &Tile) {
    any_shape::<Zmm<false>, BF16>(tile);
}

#[target_feature(enable = "avx512f,avx512bf16")]
pub(super) unsafe fn avx512_bf16(tile: &Tile) {
    any_shape::<Zmm<true>, true>(tile);
}

impl Vector for __m256 {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm256_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn fma(self, a: Self, b: Self) -> Self {
        _mm256_fmadd_ps(a, b, self)
    }

    #[inline(always)]
    unsafe fn halves(self) -> [Self; 2] {
        let words = _mm256_castps_si256(self);
        let high = _mm256_and_si256(words, _mm256_set1_epi32(!0xffff));
        [_mm256_castsi256_ps(high), _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))]
    }
}

/// An AVX-512 register, on a processor with or without `vdpbf16ps`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Zmm<const DOT: bool>(__m512);

impl<const DOT: bool> Vector for Zmm<DOT> {
    const LANES: usize = 16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm512_set1_ps(value))
    }

    #[inline(always)]
    unsafe fn fma(self, a: Self, b: Self) -> Self {
        Self(_mm512_fmadd_ps(a.0, b.0, self.0))
    }

    #[inline(always)]
    unsafe fn halves(self) -> [Self; 2] {
        let words = _mm512_castps_si512(self.0);
        let high = _mm512_and_si512(words, _mm512_set1_epi32(!0xffff));
        let low = _mm512_slli_epi32::<16>(words);
        [Self(_mm512_castsi512_ps(high)), Self(_mm512_castsi512_ps(low))]
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, a: Self, b: Self) -> Self {
        if DOT {
            return Self(vdpbf16ps(self.0, a.0, b.0));
        }
        let ([a_high, a_low], [b_high, b_low]) = (a.halves(), b.halves());
        self.fma(a_high, b_high).fma(a_low, b_low)
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn vdpbf16ps(mut sum: __m512, a: __m512, b: __m512) -> __m512 {
    asm!(
        "vdpbf16ps {sum}, {a}, {b}",
        sum = inout(zmm_reg) sum,
        a = in(zmm_reg) a,
        b = in(zmm_reg) b,
        options(pure, nomem, nostack, preserves_flags),
    );
    sum
}
