//! The quantised formats of frozen weights.
//!
//! Both cut each row of a matrix into blocks of [`QUANT_BLOCK`] values. In words of four bytes, a
//! block is its scale, as an f32, and then its codes. A value is its code's level times the scale,
//! rounded once to f32, so every back end dequantises to the same bits.
//!
//! - In int8, byte `i` of the codes is the level of value `i`, from −127 to 127.
//! - In NF4, value `8j + i` has the 4 bits from bit `4j` of word `i`, so that one shift of eight
//!   words gives eight neighbours. The code is an index into [`NF4_LEVELS`].

/// The number of values that share a scale, as in bitsandbytes' 4-bit layers.
pub const QUANT_BLOCK: usize = 64;

/// The levels of 4-bit NormalFloat (Dettmers et al., *QLoRA*, 2023, appendix E).
pub const NF4_LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
