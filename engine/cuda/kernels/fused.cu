// The fast kernels of a layer, but for attention's. Each thread moves eight values at a time with
// 16-byte loads, so widths are multiples of 8. `layer.cu` and `rows.cu` have the plain ones.

#define EIGHT(j) UNROLL for (int j = 0; j < 8; j++)

// to = left + right, where `to` may be either.
KERNEL(sum_wide, 256, struct Values to, left, right; i64 len;) {
  EACH_IN_GRID(i, a.len / 8) {
    float x[8], y[8];
    struct Stored8 left = fetch8(a.left, 8 * i, 1), right = fetch8(a.right, 8 * i, 1);
    widen8(x, a.left, left), widen8(y, a.right, right);
    EIGHT(j) x[j] += y[j];
    store8(a.to, 8 * i, x);
  }
}

// As `gather_rows`.
KERNEL(gather_rows_wide, 256, struct Values to, from; const i64* rows; i64 cols, stride;) {
  i64 row = a.rows[blockIdx.x];
  EACH_IN_BLOCK(i, a.cols / 8) {
    float x[8] = {0};
    if (row >= 0) load8(x, a.from, row * a.stride + 8 * i);
    store8(a.to, blockIdx.x * a.cols + 8 * i, x);
  }
}

// A norm's row stays in the registers of `lanes` threads: a power of two up to 32, or a whole block.
DEVICE float row_sum(const float x[8], int lanes) {
  float sum = 0.0f;
  EIGHT(j) sum += x[j];
  return lanes <= 32 ? lanes_sum(sum, lanes) : block_sum(sum);
}

// Gives the row a root mean square of 1, about its mean for a LayerNorm, and returns the factor. A
// thread that `is_idle` has zeros, and keeps them.
DEVICE float standardize(struct Norm norm, float x[8], int is_idle, int lanes) {
  if (norm.centred) {
    float mean = row_sum(x, lanes) / (float)norm.width;
    EIGHT(j) x[j] = is_idle ? 0.0f : x[j] - mean;
  }
  float squares[8];
  EIGHT(j) squares[j] = x[j] * x[j];
  float scale = 1.0f / sqrtf(row_sum(squares, lanes) / (float)norm.width + (float)norm.epsilon);
  EIGHT(j) x[j] = is_idle ? 0.0f : x[j] * scale;
  return scale;
}

DEVICE void apply_weight(struct Norm norm, int col, float x[8]) {
  float weight[8];
  load8_f32(weight, norm.weight, col);
  EIGHT(j) x[j] *= weight[j] + (float)norm.weight_offset;
}

// y = norm(x). With a `branch`, sum = x + branch and y = norm(sum).
KERNEL(norm_forward_wide, 1024, struct Norm norm; struct Values y, x, branch; float* sum; i64 rows, lanes;) {
  int lanes = (int)a.lanes, col = (int)threadIdx.x % lanes * 8;
  i64 row = (i64)blockIdx.x * ((int)blockDim.x / lanes) + (int)threadIdx.x / lanes, at = row * a.norm.width + col;
  int is_idle = row >= a.rows || col >= a.norm.width;
  int has_branch = !is_idle && a.branch.tagged;
  struct Stored8 stored = fetch8(a.x, at, !is_idle), stored_branch = fetch8(a.branch, at, has_branch);
  float x[8];
  widen8(x, a.x, stored);
  if (has_branch) {
    float branch[8];
    widen8(branch, a.branch, stored_branch);
    EIGHT(j) x[j] += branch[j];
    store8_f32(a.sum, at, x);
  }
  standardize(a.norm, x, is_idle, lanes);
  if (is_idle) return;
  apply_weight(a.norm, col, x);
  store8(a.y, at, x);
}

// dx gets the gradient of x, or has it added; without `add` it may be `dy`. Each `lanes` threads take
// several rows, and write those rows' part of the weight's gradient to `dweight_parts` unless it is null.
KERNEL(norm_backward_wide, 1024, struct Norm norm; struct Values dx, dy, x; float* dweight_parts;
       i64 rows, lanes, add;) {
  int lanes = (int)a.lanes, col = (int)threadIdx.x % lanes * 8;
  int rows_in_block = (int)blockDim.x / lanes, own = (int)threadIdx.x / lanes;
  float dweight[8] = {0};
  for (i64 first = (i64)blockIdx.x * rows_in_block; first < a.rows; first += gridDim.x * rows_in_block) {
    i64 at = (first + own) * a.norm.width + col;
    int is_idle = first + own >= a.rows || col >= a.norm.width;
    struct Stored8 stored = fetch8(a.x, at, !is_idle), dy = fetch8(a.dy, at, !is_idle);
    float x[8], d[8], other[8];
    widen8(x, a.x, stored), widen8(d, a.dy, dy);
    float scale = standardize(a.norm, x, is_idle, lanes);
    EIGHT(j) dweight[j] += d[j] * x[j];
    if (!is_idle) apply_weight(a.norm, col, d);
    EIGHT(j) other[j] = d[j] * x[j];
    float projection = row_sum(other, lanes) / (float)a.norm.width;
    float shift = a.norm.centred ? row_sum(d, lanes) / (float)a.norm.width : 0.0f;
    if (is_idle) continue;
    EIGHT(j) d[j] = (d[j] - shift - x[j] * projection) * scale;
    if (a.add) {
      load8(other, a.dx, at);
      EIGHT(j) d[j] += other[j];
    }
    store8(a.dx, at, d);
  }
  if (a.dweight_parts && col < a.norm.width) {
    store8_f32(a.dweight_parts, ((i64)blockIdx.x * rows_in_block + own) * a.norm.width + col, dweight);
  }
}

// Most models' activation gets code of its own, with no choices in it.
#define IS_SWIGLU (a.function == SILU && a.gate.tagged)

// As `activate_forward`.
KERNEL(activate_forward_wide, 256, struct Values y, gate, up; i64 len, cols, stride, function;) {
  EACH_IN_GRID(i, a.len / 8) {
    i64 at = strided(8 * i, a.cols, a.stride);
    struct Stored8 stored_up = fetch8(a.up, at, 1), stored_gate = fetch8(a.gate, at, a.gate.tagged != 0);
    float gate[8], up[8];
    widen8(up, a.up, stored_up), widen8(gate, a.gate, stored_gate);
    if (IS_SWIGLU) EIGHT(j) up[j] = activated(SILU, 1, gate[j], up[j]);
    else EIGHT(j) up[j] = activated(a.function, a.gate.tagged != 0, gate[j], up[j]);
    store8(a.y, 8 * i, up);
  }
}

// As `activate_backward`.
KERNEL(activate_backward_wide, RESIDENT(256, 4), struct Values dy, gate, up; i64 len, cols, stride, function;) {
  EACH_IN_GRID(i, a.len / 8) {
    i64 at = strided(8 * i, a.cols, a.stride);
    struct Stored8 stored_up = fetch8(a.up, at, 1), stored_gate = fetch8(a.gate, at, a.gate.tagged != 0);
    struct Stored8 stored_dy = fetch8(a.dy, 8 * i, 1);
    float gate[8], up[8], dy[8];
    widen8(up, a.up, stored_up), widen8(gate, a.gate, stored_gate), widen8(dy, a.dy, stored_dy);
    if (IS_SWIGLU) EIGHT(j) differentiate(SILU, 1, &gate[j], &up[j], &dy[j]);
    else EIGHT(j) differentiate(a.function, a.gate.tagged != 0, &gate[j], &up[j], &dy[j]);
    store8(a.up, at, up);
    store8(a.dy, 8 * i, dy);
    if (a.gate.tagged) store8(a.gate, at, gate);
  }
}

// The first `2 * half` values of each head turn: value `i` with value `i + half`.
struct Rotary { const float* angles; i64 head_dim, half; };

// How far from column `col` its partner in the rotation is, or 0 if it does not turn.
DEVICE int to_partner(struct Rotary rotary, int col) {
  int half = (int)rotary.half, within = col % (int)rotary.head_dim;
  return within < half ? half : within < 2 * half ? -half : 0;
}

// Turns the eight values `x` from column `col` of a token's `row`, given their partners.
DEVICE void turn(struct Rotary rotary, i64 row, int col, float sign, float x[8], const float partner[8]) {
  int half = (int)rotary.half, within = col % (int)rotary.head_dim;
  i64 at = row * 2 * half + (within < half ? within : within - half);
  float cosine[8], sine[8];
  load8_f32(cosine, rotary.angles, at);
  load8_f32(sine, rotary.angles, at + half);
  EIGHT(j) x[j] = x[j] * cosine[j] + partner[j] * sine[j] * (within < half ? -sign : sign);
}

// As `rotate_heads`.
KERNEL(rotate_heads_wide, RESIDENT(256, 4), struct Values x; const float* angles; i64 width, head_dim, half; double sign;) {
  struct Rotary rotary = {a.angles, a.head_dim, a.half};
  struct Values x = values_after(a.x, blockIdx.x * a.width);
  int half = (int)a.half;
  EACH_IN_BLOCK(i, a.width / a.head_dim * half / 8) {
    int col = 8 * i / half * (int)a.head_dim + 8 * i % half;
    float low[8], high[8], turned[8];
    load8(low, x, col);
    load8(high, x, col + half);
    EIGHT(j) turned[j] = low[j];
    turn(rotary, blockIdx.x, col, (float)a.sign, turned, high);
    store8(x, col, turned);
    turn(rotary, blockIdx.x, col + half, (float)a.sign, high, low);
    store8(x, col + half, high);
  }
}

// The dense matrix of one module's outputs, whose columns in the packed matrix begin at `start`. `bias`
// may be null. In the backward pass it gets a row of the bias's gradient from each block along x.
struct PackedPart { struct Values values; float* bias; i64 start, width, is_rotated; };

// Parts in an array would be copied to local memory to be indexed.
#define PART_AT(col) ((col) < a.second.start ? a.first : (col) < a.third.start ? a.second : a.third)

DEVICE void load8_with_bias(float x[8], struct Values from, i64 at, const float* bias, int col) {
  load8(x, from, at);
  if (!bias) return;
  float added[8];
  load8_f32(added, bias, col);
  EIGHT(j) x[j] += added[j];
}

// Splits packed rows of `width` values, adds the biases and rotates. Rows are along x, columns along y.
KERNEL(unpack_rows, 256, struct Values packed; struct PackedPart first, second, third; struct Rotary rotary; i64 width;) {
  int packed_col = (int)(blockIdx.y * blockDim.x + threadIdx.x) * 8;
  if (packed_col >= a.width) return;
  struct PackedPart part = PART_AT(packed_col);
  int col = packed_col - (int)part.start, apart = part.is_rotated ? to_partner(a.rotary, col) : 0;
  i64 row = blockIdx.x, at = row * a.width + packed_col;
  float x[8], partner[8];
  load8_with_bias(x, a.packed, at, part.bias, col);
  if (apart) {
    load8_with_bias(partner, a.packed, at + apart, part.bias, col + apart);
    turn(a.rotary, row, col, 1.0f, x, partner);
  }
  store8(part.values, row * part.width + col, x);
}

// The backward pass of `unpack_rows`. A block takes every `gridDim.x`th row.
KERNEL(pack_gradients, RESIDENT(256, 4), struct Values packed; struct PackedPart first, second, third; struct Rotary rotary;
       i64 width, rows;) {
  int packed_col = (int)(blockIdx.y * blockDim.x + threadIdx.x) * 8;
  if (packed_col >= a.width) return;
  struct PackedPart part = PART_AT(packed_col);
  int col = packed_col - (int)part.start, apart = part.is_rotated ? to_partner(a.rotary, col) : 0;
  float dbias[8] = {0};
  _Pragma("unroll 1") for (i64 row = blockIdx.x; row < a.rows; row += gridDim.x) {
    float d[8], partner[8];
    load8(d, part.values, row * part.width + col);
    if (apart) {
      load8(partner, part.values, row * part.width + col + apart);
      turn(a.rotary, row, col, -1.0f, d, partner);
    }
    EIGHT(j) dbias[j] += d[j];
    store8(a.packed, row * a.width + packed_col, d);
  }
  if (part.bias) store8_f32(part.bias, blockIdx.x * part.width + col, dbias);
}
