//! Number formats: of values in memory, and of a GEMM's operands.

use std::fmt::{self, Display};

use crate::quantized::QUANT_BLOCK;

/// The format of a buffer's values in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// bfloat16: the upper half of an f32.
    Bf16,
    /// Blocks of [`QUANT_BLOCK`] signed bytes, each with a scale. Only frozen weights have it.
    Int8,
    /// Blocks of [`QUANT_BLOCK`] 4-bit NormalFloat codes, each with a scale. Only frozen weights
    /// have it.
    Nf4,
}

impl DType {
    /// The bytes that `len` values take. There is no size of one value, so that a quantised format
    /// can count whole blocks with their scales.
    pub const fn bytes(self, len: usize) -> usize {
        match self {
            Self::F32 => 4 * len,
            Self::Bf16 => 2 * len,
            Self::Int8 => len.div_ceil(QUANT_BLOCK) * (4 + QUANT_BLOCK),
            Self::Nf4 => len.div_ceil(QUANT_BLOCK) * (4 + QUANT_BLOCK / 2),
        }
    }

    /// The words of four bytes that `len` values take.
    pub const fn words(self, len: usize) -> usize {
        self.bytes(len).div_ceil(4)
    }

    /// Whether values are codes, in blocks that share a scale.
    pub const fn is_quantized(self) -> bool {
        matches!(self, Self::Int8 | Self::Nf4)
    }

    /// The format's usual name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Nf4 => "nf4",
        }
    }
}

/// The bits of `value` in bf16, rounded to nearest and ties to even.
#[inline]
pub fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    // Rounding up could carry a NaN's payload into its sign, and leave a zero.
    if value.is_nan() { 0x7fc0 } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

/// The number format of a GEMM's operands. Sums and master weights are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// GEMMs multiply f32 values.
    F32,
    /// GEMMs round both operands to bf16 first.
    Bf16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::Bf16,
        }
    }
}

impl Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
        })
    }
}
