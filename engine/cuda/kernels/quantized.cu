// Weights in int8 or NF4, in the formats of engine/numerics/src/quantized.rs.

// Values from index `start` on, in rows that are `stride` values apart.
struct Quantized { const unsigned* words; i64 is_nf4, start, stride; };

DEVICE float nf4_level(int code) {
  return code == 0 ? -1.0f : code == 1 ? -0.6961928f : code == 2 ? -0.52507305f : code == 3 ? -0.3949175f
       : code == 4 ? -0.28444138f : code == 5 ? -0.18477343f : code == 6 ? -0.091050036f : code == 7 ? 0.0f
       : code == 8 ? 0.0795803f : code == 9 ? 0.1609302f : code == 10 ? 0.2461123f : code == 11 ? 0.33791524f
       : code == 12 ? 0.44070983f : code == 13 ? 0.562617f : code == 14 ? 0.72295684f : 1.0f;
}

// Puts NF4's levels in shared memory, where a warp looks up any 32 of them at once.
DEVICE void share_nf4_levels(void) {
  if (threadIdx.x < 16) shared[threadIdx.x] = nf4_level((int)threadIdx.x);
  __syncthreads();
}

DEVICE const unsigned* quantized_block(struct Quantized from, i64 index) {
  return from.words + (index >> 6) * (from.is_nf4 ? 9 : 17);
}

// Value `i` of a block.
DEVICE float dequantized(const unsigned* block, i64 is_nf4, int i) {
  float level = is_nf4 ? shared[block[1 + (i & 7)] >> 4 * (i >> 3) & 15u]
                       : (float)((int)(block[1 + (i >> 2)] << (24 - 8 * (i & 3))) >> 24);
  return level * __uint_as_float(block[0]);
}

KERNEL(dequantize_rows, 256, struct Values to; struct Quantized from; i64 len, cols, to_stride;) {
  share_nf4_levels();
  EACH_IN_GRID(i, a.len) {
    i64 row = i / a.cols, col = i - row * a.cols, index = a.from.start + row * a.from.stride + col;
    float value = dequantized(quantized_block(a.from, index), a.from.is_nf4, (int)(index & 63));
    set_value(a.to, row * a.to_stride + col, value);
  }
}

// Eight values a thread. `cols`, `to_stride` and the first value's index are multiples of 8.
KERNEL(dequantize_rows_wide, 256, struct Values to; struct Quantized from; i64 len, cols, to_stride;) {
  share_nf4_levels();
  EACH_IN_GRID(i, a.len / 8) {
    i64 row = 8 * i / a.cols, col = 8 * i - row * a.cols, index = a.from.start + row * a.from.stride + col;
    const unsigned* block = quantized_block(a.from, index);
    float values[8];
    UNROLL for (int j = 0; j < 8; j++) values[j] = dequantized(block, a.from.is_nf4, (int)(index & 56) + j);
    store8(a.to, row * a.to_stride + col, values);
  }
}

KERNEL(copy_words, 256, unsigned* to; const unsigned* from; i64 len, cols, stride;) {
  EACH_IN_GRID(i, a.len) {
    i64 row = i / a.cols;
    a.to[i] = a.from[row * a.stride + i - row * a.cols];
  }
}
