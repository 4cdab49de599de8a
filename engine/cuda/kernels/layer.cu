// Norms, with a warp for each row, and the activations of the feed-forward block.

struct Norm { const float* weight; i64 width, centred; double epsilon, weight_offset; };
struct Statistics { float mean, scale; };

DEVICE float weight_of(struct Norm norm, int i) { return norm.weight[i] + (float)norm.weight_offset; }

DEVICE struct Statistics statistics_of(struct Norm norm, struct Values x) {
  struct Statistics stats = {0.0f, 0.0f};
  if (norm.centred) {
    EACH_IN_WARP(i, norm.width) stats.mean += value_at(x, i);
    stats.mean = lanes_sum(stats.mean, 32) / (float)norm.width;
  }
  float squares = 0.0f;
  EACH_IN_WARP(i, norm.width) squares += (value_at(x, i) - stats.mean) * (value_at(x, i) - stats.mean);
  stats.scale = 1.0f / sqrtf(lanes_sum(squares, 32) / (float)norm.width + (float)norm.epsilon);
  return stats;
}

KERNEL(norm_forward, 256, struct Norm norm; struct Values y, x; i64 rows;) {
  if (row_of_warp() >= a.rows) return;
  i64 start = row_of_warp() * a.norm.width;
  struct Values x = values_after(a.x, start), y = values_after(a.y, start);
  struct Statistics stats = statistics_of(a.norm, x);
  EACH_IN_WARP(i, a.norm.width) set_value(y, i, (value_at(x, i) - stats.mean) * stats.scale * weight_of(a.norm, i));
}

// `dweight_rows` gets each row's part of the weight's gradient.
KERNEL(norm_backward, 256, struct Norm norm; struct Values d; float* dweight_rows; struct Values x; i64 rows;) {
  if (row_of_warp() >= a.rows) return;
  i64 start = row_of_warp() * a.norm.width;
  struct Values x = values_after(a.x, start), d = values_after(a.d, start);
  struct Statistics stats = statistics_of(a.norm, x);
  float total = 0.0f, along_x = 0.0f, width = (float)a.norm.width;
  EACH_IN_WARP(i, a.norm.width) {
    float dy = value_at(d, i), centred = value_at(x, i) - stats.mean;
    a.dweight_rows[start + i] = dy * centred * stats.scale;
    total += dy * weight_of(a.norm, i);
    along_x += dy * weight_of(a.norm, i) * centred;
  }
  float shift = a.norm.centred ? lanes_sum(total, 32) / width : 0.0f;
  float projection = lanes_sum(along_x, 32) * stats.scale * stats.scale / width;
  EACH_IN_WARP(i, a.norm.width) {
    float centred = value_at(x, i) - stats.mean;
    set_value(d, i, (value_at(d, i) * weight_of(a.norm, i) - shift - centred * projection) * stats.scale);
  }
}

// The tanh form of GELU is x * sigmoid(GELU_SCALE * (x + GELU_CUBIC * x^3)).
#define GELU_SCALE 1.5957691216f
#define GELU_CUBIC 0.044715f

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

// The values of a kernel's `function`.
#define SILU 0
#define GELU_TANH 1
#define GELU 2

// The first two functions are x * sigmoid(inner(x)).
DEVICE float inner(i64 function, float x) { return function == SILU ? x : GELU_SCALE * (x + GELU_CUBIC * x * x * x); }

DEVICE float inner_derivative(i64 function, float x) {
  return function == SILU ? 1.0f : GELU_SCALE * (1.0f + 3.0f * GELU_CUBIC * x * x);
}

// f(x) / x.
DEVICE float share_of(i64 function, float x) {
  return function == GELU ? 0.5f * (1.0f + erff(0.7071067812f * x)) : sigmoid(inner(function, x));
}

// f(gate) * up, or f(up) unless `is_gated`.
DEVICE float activated(i64 function, int is_gated, float gate, float up) {
  float x = is_gated ? gate : up;
  return x * share_of(function, x) * (is_gated ? up : 1.0f);
}

// Replaces `gate` and `up` by their gradients, and `dy` by y.
DEVICE void differentiate(i64 function, int is_gated, float* gate, float* up, float* dy) {
  float x = is_gated ? *gate : *up, factor = is_gated ? *up : 1.0f;
  float sigma = share_of(function, x), value = x * sigma;
  float derivative = function == GELU ? sigma + 0.3989422804f * x * expf(-0.5f * x * x)
                                      : sigma + value * (1.0f - sigma) * inner_derivative(function, x);
  *gate = *dy * factor * derivative;
  *up = is_gated ? *dy * value : *gate;
  *dy = value * factor;
}

// Where value `i` is, if rows of `cols` values are `stride` apart.
DEVICE i64 strided(i64 i, i64 cols, i64 stride) { return cols == stride ? i : i + i / cols * (stride - cols); }

// `y` is dense, and the rows of `gate` and `up` are `stride` apart. `gate` may be null.
KERNEL(activate_forward, 256, struct Values y, gate, up; i64 len, cols, stride, function;) {
  EACH_IN_GRID(i, a.len) {
    i64 at = strided(i, a.cols, a.stride);
    float gate = a.gate.tagged ? value_at(a.gate, at) : 0.0f;
    set_value(a.y, i, activated(a.function, a.gate.tagged != 0, gate, value_at(a.up, at)));
  }
}

// Replaces `gate` and `up` by their gradients, and `dy` by y.
KERNEL(activate_backward, 256, struct Values dy, gate, up; i64 len, cols, stride, function;) {
  EACH_IN_GRID(i, a.len) {
    i64 at = strided(i, a.cols, a.stride);
    float dy = value_at(a.dy, i), up = value_at(a.up, at), gate = a.gate.tagged ? value_at(a.gate, at) : 0.0f;
    differentiate(a.function, a.gate.tagged != 0, &gate, &up, &dy);
    set_value(a.dy, i, dy);
    set_value(a.up, at, up);
    if (a.gate.tagged) set_value(a.gate, at, gate);
  }
}
