// Copies, sums, the rotary embedding and AdamW: memory-bound kernels.

KERNEL(copy_rows, 256, struct Values to, from; i64 len, cols, to_stride, from_stride;) {
  EACH_IN_GRID(i, a.len) {
    i64 row = i / a.cols, col = i - row * a.cols;
    set_value(a.to, row * a.to_stride + col, value_at(a.from, row * a.from_stride + col));
  }
}

KERNEL(copy_rows_wide, 256, struct Values to, from; i64 len, cols, to_stride, from_stride;) {
  EACH_IN_GRID(i, a.len / 8) {
    i64 row = a.cols == a.len ? 0 : 8 * i / a.cols, col = 8 * i - row * a.cols;
    float x[8];
    load8(x, a.from, row * a.from_stride + col);
    store8(a.to, row * a.to_stride + col, x);
  }
}

// A block for each row of `to`. A negative source stands for zeros.
KERNEL(gather_rows, 256, struct Values to, from; const i64* rows; i64 cols, stride;) {
  i64 row = a.rows[blockIdx.x];
  EACH_IN_BLOCK(col, a.cols) {
    set_value(a.to, blockIdx.x * a.cols + col, row < 0 ? 0.0f : value_at(a.from, row * a.stride + col));
  }
}

struct Target { i64 row, first, end; };

// A block for each row of `to` that gets anything: `sources[first .. end]`, in order.
KERNEL(scatter_rows, 256, struct Values to, from; const struct Target* targets; const i64* sources;
       i64 cols, stride;) {
  struct Target target = a.targets[blockIdx.x];
  EACH_IN_BLOCK(col, a.cols) {
    float sum = value_at(a.to, target.row * a.cols + col);
    for (i64 i = target.first; i < target.end; i++) sum += value_at(a.from, a.sources[i] * a.stride + col);
    set_value(a.to, target.row * a.cols + col, sum);
  }
}

KERNEL(add_values, 256, struct Values to, from; i64 len;) {
  EACH_IN_GRID(i, a.len) set_value(a.to, i, value_at(a.to, i) + value_at(a.from, i));
}

KERNEL(scale_values, 256, struct Values values; i64 len; double factor;) {
  EACH_IN_GRID(i, a.len) set_value(a.values, i, value_at(a.values, i) * (float)a.factor);
}

// A block for each row.
KERNEL(add_bias, 256, struct Values rows; const float* bias; i64 cols;) {
  struct Values row = values_after(a.rows, blockIdx.x * a.cols);
  EACH_IN_BLOCK(col, a.cols) set_value(row, col, value_at(row, col) + a.bias[col]);
}

// Each row of `to` gets the sum of `band` rows of `from`.
KERNEL(sum_bands, 256, float* to; struct Values from; i64 len, cols, rows, band, add;) {
  EACH_IN_GRID(i, a.len) {
    i64 first = i / a.cols * a.band, col = i % a.cols;
    float sum = a.add ? a.to[i] : 0.0f;
    for (i64 row = first; row < first + a.band && row < a.rows; row++) sum += value_at(a.from, row * a.cols + col);
    a.to[i] = sum;
  }
}

KERNEL(sum_squares, 256, float* by_block; const float* values; i64 len;) {
  float sum = 0.0f;
  EACH_IN_GRID(i, a.len) sum += a.values[i] * a.values[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) a.by_block[blockIdx.x] = sum;
}

// Adds up a hash of each value and its index.
KERNEL(checksum_bits, 256, unsigned* total; struct Values values; i64 len;) {
  unsigned sum = 0;
  EACH_IN_GRID(i, a.len) {
    unsigned x = (__float_as_uint(value_at(a.values, i)) ^ ((unsigned)i + 1u) * 0x9e3779b9u) * 0x85ebca6bu;
    sum += (x ^ x >> 15) * 0xc2b2ae35u;
  }
  atomicAdd(a.total, sum);
}

KERNEL(rotary_angles, 256, float* angles; const double* frequencies; const i64* positions; i64 len, half;) {
  EACH_IN_GRID(i, a.len) {
    i64 token = i / a.half, pair = i % a.half;
    float radians = (float)a.frequencies[pair] * (float)a.positions[token];
    // `cosf` and `sinf` reduce a large angle in local memory, and these need none.
    double half_turns = (double)radians * 0.31830988618379067154;
    a.angles[2 * token * a.half + pair] = (float)cospi(half_turns);
    a.angles[(2 * token + 1) * a.half + pair] = (float)sinpi(half_turns);
  }
}

// A block for each token, of `width` values. The first `2 * half` values of each head turn.
KERNEL(rotate_heads, 256, struct Values x; const float* angles; i64 width, head_dim, half; double sign;) {
  int half = (int)a.half;
  const float* angles = a.angles + 2 * a.half * blockIdx.x;
  EACH_IN_BLOCK(i, a.width / a.head_dim * half) {
    int pair = i % half;
    struct Values x = values_after(a.x, blockIdx.x * a.width + i / half * a.head_dim + pair);
    float low = value_at(x, 0), high = value_at(x, half), cosine = angles[pair], sine = angles[half + pair] * (float)a.sign;
    set_value(x, 0, low * cosine - high * sine);
    set_value(x, half, high * cosine + low * sine);
  }
}

// Unless it is null, `working` gets the new weights too, rounded to its dtype.
KERNEL(adamw_step, 256, float *weights, *gradient, *first, *second; struct Values working; i64 len;
       double gain_first, gain_second, rate, root_scale, decay, scale, epsilon;) {
  EACH_IN_GRID(i, a.len) {
    float g = a.gradient[i] * (float)a.scale, m = a.first[i], v = a.second[i];
    m += (float)a.gain_first * (g - m);
    v += (float)a.gain_second * (g * g - v);
    float step = (float)a.rate * m / (sqrtf(v) * (float)a.root_scale + (float)a.epsilon);
    float weight = a.weights[i] * (float)a.decay - step;
    a.weights[i] = weight;
    if (a.working.tagged) set_value(a.working, i, weight);
    a.gradient[i] = 0.0f;
    a.first[i] = m;
    a.second[i] = v;
  }
}

// 8-bit optimizer state, in the format of engine/cpu/src/adamw_8bit.rs.
DEVICE unsigned code_offset(int mantissa) { return (111u << mantissa) + 1u; }

DEVICE float ratio_of_code(unsigned code, int mantissa) {
  return __uint_as_float((code + code_offset(mantissa)) << (23 - mantissa));
}

DEVICE unsigned code_of_ratio(float ratio, unsigned dither, int mantissa) {
  unsigned code = ((__float_as_uint(ratio) & 0x7fffffffu) + (dither << (7 - mantissa))) >> (23 - mantissa);
  unsigned least = code_offset(mantissa), most = 127u << mantissa;
  return (code < least ? least : code > most ? most : code) - least;
}

DEVICE unsigned hash_word(unsigned key, unsigned word) {
  unsigned x = (key ^ word) * 0x9e3779b9u;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// A warp for each block of 64 values. A lane has two of them, which share a word.
KERNEL(adamw_8bit_step, 256, float *weights, *gradient; unsigned* moments;
       i64 blocks, first_row, first_col, cols, count;
       double gain_first, gain_second, rate, root_scale, decay, scale, epsilon;) {
  i64 block = row_of_warp(), row_blocks = (a.cols + 63) / 64;
  if (block >= a.blocks) return;
  i64 row = block / row_blocks, start = block % row_blocks * 64 + LANE;
  unsigned* state = a.moments + 34 * block;
  float first[2] = {0.0f, 0.0f}, root[2] = {0.0f, 0.0f};
  UNROLL for (int part = 0; part < 2; part++) {
    if (start + 32 * part >= a.cols) continue;
    i64 i = row * a.cols + start + 32 * part;
    unsigned codes = state[2 + LANE] >> (16 * part);
    float size = (codes & 0x7fu) ? ratio_of_code(codes & 0x7fu, 3) : 0.0f;
    float m = ((codes & 0x80u) ? -size : size) * __uint_as_float(state[0]);
    float old_root = ratio_of_code(codes >> 8 & 0xffu, 4) * __uint_as_float(state[1]);
    float g = a.gradient[i] * (float)a.scale, v = old_root * old_root;
    first[part] = m + (float)a.gain_first * (g - m);
    root[part] = sqrtf(v + (float)a.gain_second * (g * g - v));
    float step = (float)a.rate * first[part] / (root[part] * (float)a.root_scale + (float)a.epsilon);
    a.weights[i] = a.weights[i] * (float)a.decay - step;
    a.gradient[i] = 0.0f;
  }
  float first_most = lanes_max(fmaxf(fabsf(first[0]), fabsf(first[1])), 32);
  float root_most = lanes_max(fmaxf(root[0], root[1]), 32), least = __uint_as_float(0x00800000u);
  unsigned key = hash_word(hash_word(0u, (unsigned)a.count), (unsigned)(a.first_row + row)), word = 0;
  UNROLL for (int part = 0; part < 2; part++) {
    unsigned dither = hash_word(key, (unsigned)(a.first_col + start + 32 * part));
    unsigned codes = code_of_ratio(first[part] / fmaxf(first_most, least), dither & 0xffffu, 3) |
                     __float_as_uint(first[part]) >> 31 << 7 |
                     code_of_ratio(root[part] / fmaxf(root_most, least), dither >> 16, 4) << 8;
    word |= codes << (16 * part);
  }
  state[2 + LANE] = word;
  if (LANE < 2) state[LANE] = __float_as_uint(LANE == 0 ? first_most : root_most);
}
