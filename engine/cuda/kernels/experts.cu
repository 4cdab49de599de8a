// Mixtures of experts: routing, the sorting of choices into slots, and what is done to each slot's row.
// The number of slots in use is known only here, so grids cover the most that there can be.

#define NO_SLOT 0xffffffffu

struct Routing { i64 experts, top_k, normalize; };
// `table` has each expert's first slot and the end of the last, each choice's slot, and each slot's choice.
struct Groups { unsigned* table; i64 experts, choices; };

DEVICE unsigned* slots_of_choices(struct Groups groups) { return groups.table + groups.experts + 1; }

DEVICE unsigned* choices_of_slots(struct Groups groups) { return slots_of_choices(groups) + groups.choices; }

DEVICE int is_used_slot(struct Groups groups, i64 slot) { return slot < groups.table[groups.experts]; }

struct RowSoftmax { float most, scale; };

DEVICE struct RowSoftmax row_softmax(const float* logits, i64 count) {
  struct RowSoftmax row = {MINUS_INFINITY, 0.0f};
  EACH_IN_WARP(i, count) row.most = fmaxf(row.most, logits[i]);
  row.most = lanes_max(row.most, 32);
  EACH_IN_WARP(i, count) row.scale += expf(logits[i] - row.most);
  row.scale = 1.0f / lanes_sum(row.scale, 32);
  return row;
}

DEVICE float probability_in(struct RowSoftmax row, float logit) { return expf(logit - row.most) * row.scale; }

// A NaN comes last, so that the choices are distinct experts whatever the logits are.
DEVICE float choice_key(float logit) { return logit == logit ? logit : MINUS_INFINITY; }

// The expert that follows `previous` in the order of falling logits and then of rising numbers.
DEVICE int next_expert(const float* logits, i64 experts, int previous) {
  float limit = previous < 0 ? -MINUS_INFINITY : choice_key(logits[previous]), best = MINUS_INFINITY;
  int own = -1;
  EACH_IN_WARP(expert, experts) {
    float key = choice_key(logits[expert]);
    int follows = key < limit || (key == limit && expert > previous);
    if (follows && (own < 0 || key > best)) own = expert, best = key;
  }
  float most = lanes_max(best, 32);
  return (int)-lanes_max(own >= 0 && best == most ? -(float)own : MINUS_INFINITY, 32);
}

// A warp for each token. Each lane reads back only the weights that it wrote.
KERNEL(route_tokens, 256, struct Routing routing; float *logits, *weights, *choices; const float* replayed;
       i64 replayed_stride, tokens;) {
  i64 token = row_of_warp(), top_k = a.routing.top_k;
  if (token >= a.tokens) return;
  float *logits = a.logits + token * a.routing.experts, *weights = a.weights + token * top_k;
  const float* given = a.replayed + token * a.replayed_stride;
  int is_replayed = a.replayed && given[0] >= 0.0f, expert = -1;
  for (int j = 0; j < top_k; j++) {
    expert = is_replayed ? (int)given[j] : next_expert(logits, a.routing.experts, expert);
    if (j % 32 == LANE) a.choices[token * top_k + j] = (float)expert, weights[j] = logits[expert];
  }
  struct RowSoftmax chosen = row_softmax(weights, top_k), all = row_softmax(logits, a.routing.experts);
  EACH_IN_WARP(j, top_k) weights[j] = probability_in(a.routing.normalize ? chosen : all, weights[j]);
  EACH_IN_WARP(i, a.routing.experts) logits[i] = probability_in(all, logits[i]);
}

// Which of a token's choices `expert` is, or -1.
DEVICE int choice_of_expert(const float* choices, i64 top_k, int expert) {
  int found = -1;
  for (int j = 0; j < top_k; j++) found = (int)choices[j] == expert ? j : found;
  return found;
}

// A warp for each token. Each lane reads only the logits that it replaces.
KERNEL(route_backward, 256, struct Routing routing; float* logits; const float* choices; struct Values dweights;
       const float *token_weights, *expert_weights; i64 tokens;) {
  i64 token = row_of_warp(), top_k = a.routing.top_k, experts = a.routing.experts;
  if (token >= a.tokens) return;
  float* logits = a.logits + token * experts;
  const float* choices = a.choices + token * top_k;
  struct Values dweights = values_after(a.dweights, token * top_k);
  struct RowSoftmax all = row_softmax(logits, experts), weighing = all;
  if (a.routing.normalize) {
    float most = MINUS_INFINITY, sum = 0.0f;
    EACH_IN_WARP(i, experts) most = choice_of_expert(choices, top_k, i) < 0 ? most : fmaxf(most, logits[i]);
    weighing.most = lanes_max(most, 32);
    EACH_IN_WARP(i, experts) sum += choice_of_expert(choices, top_k, i) < 0 ? 0.0f : expf(logits[i] - weighing.most);
    weighing.scale = 1.0f / lanes_sum(sum, 32);
  }
  float mean = 0.0f, mean_penalty = 0.0f;
  EACH_IN_WARP(i, experts) {
    int j = choice_of_expert(choices, top_k, i);
    if (j >= 0) mean += probability_in(weighing, logits[i]) * value_at(dweights, j);
    if (a.token_weights) mean_penalty += probability_in(all, logits[i]) * a.expert_weights[i];
  }
  mean = lanes_sum(mean, 32), mean_penalty = lanes_sum(mean_penalty, 32);
  EACH_IN_WARP(i, experts) {
    int j = choice_of_expert(choices, top_k, i);
    float d = 0.0f;
    if (j >= 0 || !a.routing.normalize) {
      d = probability_in(weighing, logits[i]) * ((j >= 0 ? value_at(dweights, j) : 0.0f) - mean);
    }
    if (a.token_weights) {
      d += probability_in(all, logits[i]) * a.token_weights[token] * (a.expert_weights[i] - mean_penalty);
    }
    logits[i] = d;
  }
}

// A counting sort, with a block for each expert from `first` on. Each thread takes a run of the choices,
// and has a shared float after the first 32. Floats count exactly up to 2^24.
KERNEL(group_choices, 256, struct Groups groups; const float* choices; i64 first;) {
  i64 run = (a.groups.choices + blockDim.x - 1) / blockDim.x, start = threadIdx.x * run;
  i64 end = start + run < a.groups.choices ? start + run : a.groups.choices, expert = blockIdx.x;
  float earlier = 0.0f, own = 0.0f;
  for (i64 i = start; i < end; i++) {
    i64 local = (i64)a.choices[i] - a.first;
    earlier += (float)(local >= 0 && local < expert), own += (float)(local == expert);
    if (expert == 0 && (local < 0 || local >= a.groups.experts)) slots_of_choices(a.groups)[i] = NO_SLOT;
  }
  shared[32 + threadIdx.x] = own;
  unsigned slot = (unsigned)block_sum(earlier);
  if (threadIdx.x == 0) a.groups.table[expert] = slot;
  for (unsigned thread = 0; thread < threadIdx.x; thread++) slot += (unsigned)shared[32 + thread];
  for (i64 i = start; i < end; i++) {
    if ((i64)a.choices[i] - a.first != expert) continue;
    slots_of_choices(a.groups)[i] = slot;
    choices_of_slots(a.groups)[slot++] = (unsigned)i;
  }
  if (expert + 1 == a.groups.experts && threadIdx.x + 1 == blockDim.x) a.groups.table[expert + 1] = slot;
}

// A block for each slot. With `wide`, rows are whole aligned runs of eight values.
KERNEL(dispatch_rows, 256, struct Groups groups; struct Values to, from; i64 cols, choices_per_row, wide;) {
  if (!is_used_slot(a.groups, blockIdx.x)) return;
  struct Values to = values_after(a.to, blockIdx.x * a.cols);
  struct Values from = values_after(a.from, choices_of_slots(a.groups)[blockIdx.x] / a.choices_per_row * a.cols);
  if (!a.wide) {
    EACH_IN_BLOCK(col, a.cols) set_value(to, col, value_at(from, col));
    return;
  }
  EACH_IN_BLOCK(run, a.cols / 8) {
    float x[8];
    load8(x, from, 8 * run);
    store8(to, 8 * run, x);
  }
}

// A block for each row of `to`.
KERNEL(combine_rows, 256, struct Groups groups; float* to; struct Values from; i64 cols, choices_per_row, wide;) {
  const unsigned* slots = slots_of_choices(a.groups) + blockIdx.x * a.choices_per_row;
  float* to = a.to + blockIdx.x * a.cols;
  if (!a.wide) {
    EACH_IN_BLOCK(col, a.cols) {
      float sum = 0.0f;
      for (int j = 0; j < a.choices_per_row; j++) sum += slots[j] == NO_SLOT ? 0.0f : value_at(a.from, slots[j] * a.cols + col);
      to[col] = sum;
    }
    return;
  }
  EACH_IN_BLOCK(run, a.cols / 8) {
    float sum[8] = {0.0f}, x[8];
    for (int j = 0; j < a.choices_per_row; j++) {
      if (slots[j] == NO_SLOT) continue;
      load8(x, a.from, slots[j] * a.cols + 8 * run);
      UNROLL for (int i = 0; i < 8; i++) sum[i] += x[i];
    }
    store8_f32(to, 8 * run, sum);
  }
}

KERNEL(fill_ones, 256, float* values; i64 len;) {
  EACH_IN_GRID(i, a.len) a.values[i] = 1.0f;
}

DEVICE float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

// gate * sigmoid(linear * gate + cubic * gate^3) * (up + offset), of a gate and an up within `limit`.
struct Glu { double linear, cubic, offset, limit; };
struct GluFactors { float activated, derivative, up; };

DEVICE struct GluFactors glu_factors(struct Glu glu, float gate, float up) {
  float limit = (float)glu.limit, linear = (float)glu.linear, cubic = (float)glu.cubic;
  float x = gate > limit ? limit : gate, sigma = logistic(x * (linear + cubic * x * x));
  struct GluFactors factors;
  factors.activated = x * sigma;
  factors.derivative = gate > limit ? 0.0f : sigma + x * sigma * (1.0f - sigma) * (linear + 3.0f * cubic * x * x);
  factors.up = (up > limit ? limit : up < -limit ? -limit : up) + (float)glu.offset;
  return factors;
}

// A block for each slot.
KERNEL(weighted_glu, 256, struct Groups groups; struct Glu glu; struct Values y, gate, up, weights; i64 cols;) {
  if (!is_used_slot(a.groups, blockIdx.x)) return;
  float weight = value_at(a.weights, blockIdx.x);
  EACH_IN_BLOCK(col, a.cols) {
    i64 i = blockIdx.x * a.cols + col;
    struct GluFactors factors = glu_factors(a.glu, value_at(a.gate, i), value_at(a.up, i));
    set_value(a.y, i, factors.activated * factors.up * weight);
  }
}

// A block for each slot. Replaces `gate` and `up` by their gradients, and `dy` by y.
KERNEL(weighted_glu_backward, 256, struct Groups groups; struct Glu glu; struct Values dy, gate, up, weights;
       i64 cols; float* dweights;) {
  if (!is_used_slot(a.groups, blockIdx.x)) return;
  float weight = value_at(a.weights, blockIdx.x), dweight = 0.0f;
  EACH_IN_BLOCK(col, a.cols) {
    i64 i = blockIdx.x * a.cols + col;
    float up = value_at(a.up, i), dy = value_at(a.dy, i);
    struct GluFactors factors = glu_factors(a.glu, value_at(a.gate, i), up);
    dweight += dy * factors.activated * factors.up;
    set_value(a.dy, i, factors.activated * factors.up * weight);
    set_value(a.gate, i, dy * weight * factors.up * factors.derivative);
    set_value(a.up, i, fabsf(up) > (float)a.glu.limit ? 0.0f : dy * weight * factors.activated);
  }
  dweight = block_sum(dweight);
  if (threadIdx.x == 0) a.dweights[blockIdx.x] = dweight;
}

// A block for each row.
KERNEL(gate_rows, 256, struct Values x, logits; i64 cols;) {
  struct Values x = values_after(a.x, blockIdx.x * a.cols);
  float sigma = logistic(value_at(a.logits, blockIdx.x));
  EACH_IN_BLOCK(col, a.cols) set_value(x, col, value_at(x, col) * sigma);
}

// A block for each row. Replaces `d` by the gradient of `x`.
KERNEL(gate_rows_backward, 256, struct Values x, logits, d; float* dlogits; i64 cols;) {
  struct Values x = values_after(a.x, blockIdx.x * a.cols), d = values_after(a.d, blockIdx.x * a.cols);
  float sigma = logistic(value_at(a.logits, blockIdx.x)), sum = 0.0f;
  EACH_IN_BLOCK(col, a.cols) {
    sum += value_at(d, col) * value_at(x, col);
    set_value(d, col, value_at(d, col) * sigma);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) a.dlogits[blockIdx.x] = sum * sigma * (1.0f - sigma);
}
