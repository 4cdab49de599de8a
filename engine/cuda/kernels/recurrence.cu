// Recurrent layers: the causal convolution, the gated delta rule and the sigmoid gate. The derivation of
// the rule's backward pass, and its names, are in the CPU's `recurrence/delta_backward.rs`.

// A node of a scan: its rows, the states that it starts from and ends in or -1, and its children.
struct ScanNode { i64 first_row, end_row, start, end, first_child, end_child; };
// An op's part of each state. `kept` has the addresses of the first `kept_count`, and `forks` is the rest.
struct States { float* const* kept; i64 kept_count, kept_start; float* forks; };

// A row that takes no part in a burst's pass has a null address. It reads zeros, and stores nothing.
DEVICE int has_state(struct States states, i64 index) { return index >= states.kept_count || (index >= 0 && states.kept[index]); }

DEVICE float* kept_state(struct States states, i64 index) {
  float* state = states.kept[index];
  ASSUME_GLOBAL(state);
  return state + states.kept_start;
}

// `sources` has `taps` entries for each row: a row of `x`, -1 for zero, or -2 - (state * taps + input).
struct Convolution { const i64* sources; struct Values weight, x; i64 rows, channels, taps; };

DEVICE float tap_value(struct Convolution conv, struct States states, i64 source, int channel) {
  if (source >= 0) return value_at(conv.x, source * conv.channels + channel);
  if (source == -1) return 0.0f;
  int place = (int)(-2 - source), taps = (int)conv.taps;
  return has_state(states, place / taps) ? kept_state(states, place / taps)[place % taps * conv.channels + channel] : 0.0f;
}

// A block for each row. `y` gets SiLU of the convolution or, given `dy`, the gradient before SiLU.
KERNEL(conv_forward, 256, struct Convolution conv; struct States states; struct Values y, dy;) {
  const i64* sources = a.conv.sources + blockIdx.x * a.conv.taps;
  EACH_IN_BLOCK(channel, a.conv.channels) {
    float sum = 0.0f;
    for (int tap = 0; tap < a.conv.taps; tap++) {
      sum += value_at(a.conv.weight, channel * a.conv.taps + tap) * tap_value(a.conv, a.states, sources[tap], channel);
    }
    i64 at = blockIdx.x * a.conv.channels + channel;
    float sigma = sigmoid(sum);
    set_value(a.y, at, a.dy.tagged ? value_at(a.dy, at) * sigma * (1.0f + sum * (1.0f - sigma)) : sum * sigma);
  }
}

// A block for each pair of a row and a state in `stores`. A state that is shifted in place is read
// ahead of where it is written.
KERNEL(conv_store, 256, struct Convolution conv; struct States states; const i64* stores;) {
  const i64* sources = a.conv.sources + a.stores[2 * blockIdx.x] * a.conv.taps;
  if (!has_state(a.states, a.stores[2 * blockIdx.x + 1])) return;
  float* state = kept_state(a.states, a.stores[2 * blockIdx.x + 1]);
  EACH_IN_BLOCK(channel, a.conv.channels) {
    for (int tap = 1; tap < a.conv.taps; tap++) {
      state[(tap - 1) * a.conv.channels + channel] = tap_value(a.conv, a.states, sources[tap], channel);
    }
  }
}

// A block for each row. `readers` has pairs of a row and a tap, and `starts` each row's first pair.
KERNEL(conv_input_gradient, 256, struct Convolution conv; const i64 *starts, *readers; const float* dsums; struct Values dx;) {
  EACH_IN_BLOCK(channel, a.conv.channels) {
    float sum = 0.0f;
    for (i64 at = a.starts[blockIdx.x]; at < a.starts[blockIdx.x + 1]; at++) {
      float weight = value_at(a.conv.weight, channel * a.conv.taps + a.readers[2 * at + 1]);
      sum += weight * a.dsums[a.readers[2 * at] * a.conv.channels + channel];
    }
    set_value(a.dx, blockIdx.x * a.conv.channels + channel, sum);
  }
}

// Each band of rows gives a part of the weight's gradient, as a row of `bands`.
KERNEL(conv_weight_gradient, 256, struct Convolution conv; const float* dsums; float* bands; i64 band_rows;) {
  int taps = (int)a.conv.taps, len = (int)a.conv.channels * taps, at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at >= len) return;
  float sum = 0.0f;
  for (i64 row = blockIdx.x * a.band_rows; row < a.conv.rows && row < (blockIdx.x + 1) * a.band_rows; row++) {
    i64 source = a.conv.sources[row * taps + at % taps];
    if (source >= 0) sum += a.dsums[row * a.conv.channels + at / taps] * value_at(a.conv.x, source * a.conv.channels + at / taps);
  }
  a.bands[(i64)blockIdx.x * len + at] = sum;
}

// The rule's sizes, and its inputs as the recurrence reads them: normalised queries and keys, and each
// value head's decay and write strength.
struct DeltaRule { i64 rows, keys, group, key_dim, value_dim; float *q, *k, *decay, *beta; };
struct RuleInputs { struct Values q, k, v, a, b; };
struct RuleParameters { struct Values a_log, dt_bias; };

#define L2_NORM_EPSILON 1e-6f

DEVICE float inverse_length(struct Values x, i64 start, int dim) {
  float squares = 0.0f;
  EACH_IN_WARP(i, dim) squares += value_at(x, start + i) * value_at(x, start + i);
  return 1.0f / sqrtf(lanes_sum(squares, 32) + L2_NORM_EPSILON);
}

DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// A warp for each key head of each row.
KERNEL(delta_prepare, 256, struct DeltaRule rule; struct RuleInputs x; struct RuleParameters parameters;) {
  if (row_of_warp() >= a.rule.rows * a.rule.keys) return;
  int dim = (int)a.rule.key_dim, first_head = (int)((unsigned)row_of_warp() % (unsigned)a.rule.keys * a.rule.group);
  i64 start = row_of_warp() * dim;
  float of_q = inverse_length(a.x.q, start, dim) / sqrtf((float)dim), of_k = inverse_length(a.x.k, start, dim);
  EACH_IN_WARP(i, dim) {
    a.rule.q[start + i] = value_at(a.x.q, start + i) * of_q;
    a.rule.k[start + i] = value_at(a.x.k, start + i) * of_k;
  }
  EACH_IN_WARP(i, a.rule.group) {
    i64 at = row_of_warp() * a.rule.group + i;
    float step = value_at(a.x.a, at) + value_at(a.parameters.dt_bias, first_head + i);
    a.rule.decay[at] = expf(-expf(value_at(a.parameters.a_log, first_head + i)) * softplus(step));
    a.rule.beta[at] = sigmoid(value_at(a.x.b, at));
  }
}

// A sweep takes a panel, some columns of a head's state or of its transpose, through a node's tokens.
// The panel stays in registers: four lanes share each column, of up to 128 values.
#define PANEL_ROWS 128
#define PANEL_COLUMNS 32
#define PANEL_HELD 32
#define PANEL_PART ((int)threadIdx.x % 4)
#define PANEL_COLUMN ((int)threadIdx.x / 4)
#define PANEL_ROW(held) ((held) / 4 * 16 + PANEL_PART * 4 + (held) % 4)
// Shared memory holds a tile of tokens. Each has two scalars, two values for each of the panel's columns,
// and up to three vectors as long as a column.
#define SWEEP_TOKENS 16
#define STAGED_DECAY (shared)
#define STAGED_BETA (shared + SWEEP_TOKENS)
#define STAGED_COLUMNS(which, token) (shared + 2 * SWEEP_TOKENS + ((which) * SWEEP_TOKENS + (token)) * PANEL_COLUMNS)
#define STAGED_VECTOR(which, token) (STAGED_COLUMNS(2, 0) + ((which) * SWEEP_TOKENS + (token)) * PANEL_ROWS)

// A block's place. `blockIdx.y` counts each value head's panels.
struct Sweep { int head, heads, first_column, columns, rows; };

DEVICE struct Sweep sweep_of(struct DeltaRule rule, i64 rows, i64 columns) {
  int width = (int)blockDim.x / 4, panels = ((int)columns + width - 1) / width;
  struct Sweep sweep = {(int)blockIdx.y / panels, (int)(rule.keys * rule.group), (int)blockIdx.y % panels * width, (int)columns, (int)rows};
  return sweep;
}

DEVICE int has_column(struct Sweep sweep) { return sweep.first_column + PANEL_COLUMN < sweep.columns; }

// The index of this thread's column in the part that the head has of a `row` of `[token][value head][column]`.
DEVICE i64 column_at(struct Sweep sweep, i64 row) {
  return (row * sweep.heads + sweep.head) * sweep.columns + sweep.first_column + PANEL_COLUMN;
}

DEVICE float* state_at(struct States states, struct Sweep sweep, i64 index) {
  i64 len = sweep.rows * sweep.columns;
  float* state = index < states.kept_count ? kept_state(states, index) : states.forks + (index - states.kept_count) * sweep.heads * len;
  ASSUME_GLOBAL(state);
  return state + sweep.head * len;
}

DEVICE void panel_clear(float panel[PANEL_HELD]) {
  // Adding -0 changes no bit of a state that is then loaded.
  UNROLL for (int i = 0; i < PANEL_HELD; i++) panel[i] = -0.0f;
}

// A stored state is `[key_dim][value_dim]`.
DEVICE void panel_add(float panel[PANEL_HELD], struct Sweep sweep, const float* state, int is_transposed) {
  if (!has_column(sweep)) return;
  int stride = is_transposed ? 1 : sweep.columns;
  state += (sweep.first_column + PANEL_COLUMN) * (is_transposed ? sweep.rows : 1);
  UNROLL for (int i = 0; i < PANEL_HELD; i++) {
    if (PANEL_ROW(i) < sweep.rows) panel[i] += state[PANEL_ROW(i) * stride];
  }
}

DEVICE void panel_store(const float panel[PANEL_HELD], struct Sweep sweep, float* state) {
  if (!has_column(sweep)) return;
  UNROLL for (int i = 0; i < PANEL_HELD; i++) {
    if (PANEL_ROW(i) < sweep.rows) state[PANEL_ROW(i) * sweep.columns + sweep.first_column + PANEL_COLUMN] = panel[i];
  }
}

// The product of this thread's column and a staged `vector`.
DEVICE float panel_read(const float panel[PANEL_HELD], const float* vector) {
  float sums[2] = {0.0f, 0.0f};
  UNROLL for (int i = 0; i < PANEL_HELD; i += 4) {
    struct Words4 four = load16(vector + PANEL_ROW(i));
    UNROLL for (int j = 0; j < 4; j++) sums[j % 2] += panel[i + j] * __uint_as_float(four.w[j]);
  }
  return lanes_sum(sums[0] + sums[1], 4);
}

// column = decay * column + factor * vector.
DEVICE void panel_update(float panel[PANEL_HELD], float decay, float factor, const float* vector) {
  UNROLL for (int i = 0; i < PANEL_HELD; i += 4) {
    struct Words4 four = load16(vector + PANEL_ROW(i));
    UNROLL for (int j = 0; j < 4; j++) panel[i + j] = decay * panel[i + j] + factor * __uint_as_float(four.w[j]);
  }
}

// Some tokens of a node, which are staged together.
struct SweepTile { i64 first_row; int tokens; };

// Waits until the block has done with the last tile, and stages the scalars of the one at `first_row`.
DEVICE struct SweepTile stage_sweep_tile(struct DeltaRule rule, struct Sweep sweep, i64 first_row, i64 end_row) {
  struct SweepTile tile = {first_row, end_row - first_row < SWEEP_TOKENS ? (int)(end_row - first_row) : SWEEP_TOKENS};
  __syncthreads();
  EACH_IN_BLOCK(i, tile.tokens) {
    STAGED_DECAY[i] = rule.decay[(first_row + i) * sweep.heads + sweep.head];
    STAGED_BETA[i] = rule.beta[(first_row + i) * sweep.heads + sweep.head];
  }
  return tile;
}

// Stages `width` values of each token, from `first` on and padded with zeros, out of `from`, which is
// `[token][head][dim]` with a head for each `group` value heads.
DEVICE void stage_head_values(float* to, int width, struct Sweep sweep, struct SweepTile tile, struct Values from, int group, int dim, int first) {
  int stride = sweep.heads / group * dim;
  from = values_after(from, tile.first_row * stride + sweep.head / group * dim + first);
  EACH_IN_BLOCK(i, tile.tokens * width) to[i] = first + i % width < dim ? value_at(from, i / width * stride + i % width) : 0.0f;
}

DEVICE void stage_vectors(int which, struct Sweep sweep, struct SweepTile tile, struct Values from, i64 group) {
  stage_head_values(STAGED_VECTOR(which, 0), PANEL_ROWS, sweep, tile, from, (int)group, sweep.rows, 0);
}

DEVICE void stage_columns(int which, struct Sweep sweep, struct SweepTile tile, struct Values from, i64 group) {
  stage_head_values(STAGED_COLUMNS(which, 0), PANEL_COLUMNS, sweep, tile, from, (int)group, sweep.columns, sweep.first_column);
}

DEVICE struct Values as_values(const float* values) {
  struct Values tagged = {(char*)values};
  return tagged;
}

// The first row of a node's last tile.
DEVICE i64 last_sweep_tile(const struct ScanNode* node) {
  return node->first_row + (node->end_row - node->first_row - 1) / SWEEP_TOKENS * SWEEP_TOKENS;
}

// The recurrence, for the nodes of one level. `y` gets the result or, if it `recalls`, m.
KERNEL(delta_sweep_forward, RESIDENT(128, 4), struct DeltaRule rule; const struct ScanNode* nodes; struct States states; struct Values v, y; i64 recalls;) {
  const struct ScanNode* node = a.nodes + blockIdx.x;
  struct Sweep sweep = sweep_of(a.rule, a.rule.key_dim, a.rule.value_dim);
  float panel[PANEL_HELD];
  panel_clear(panel);
  if (has_state(a.states, node->start)) panel_add(panel, sweep, state_at(a.states, sweep, node->start), 0);
  for (i64 first = node->first_row; first < node->end_row; first += SWEEP_TOKENS) {
    struct SweepTile tile = stage_sweep_tile(a.rule, sweep, first, node->end_row);
    stage_columns(0, sweep, tile, a.v, 1);
    stage_vectors(0, sweep, tile, as_values(a.rule.k), a.rule.group);
    stage_vectors(1, sweep, tile, as_values(a.rule.q), a.rule.group);
    __syncthreads();
    // Unrolled copies might round differently, and a token must not depend on its place in a tile.
    _Pragma("unroll 1") for (int t = 0; t < tile.tokens; t++) {
      float recalled = STAGED_DECAY[t] * panel_read(panel, STAGED_VECTOR(0, t));
      float delta = STAGED_BETA[t] * (STAGED_COLUMNS(0, t)[PANEL_COLUMN] - recalled);
      panel_update(panel, STAGED_DECAY[t], delta, STAGED_VECTOR(0, t));
      float y = a.recalls ? recalled : panel_read(panel, STAGED_VECTOR(1, t));
      if (has_column(sweep) && PANEL_PART == 0) set_value(a.y, column_at(sweep, first + t), y);
    }
  }
  if (has_state(a.states, node->end)) panel_store(panel, sweep, state_at(a.states, sweep, node->end));
}

// The E that each node after the `roots` hands its parent.
struct Handed { float* states; i64 roots; };

DEVICE float* handed_by(struct Handed handed, struct Sweep sweep, i64 node) {
  return handed.states + ((node - handed.roots) * sweep.heads + sweep.head) * sweep.rows * sweep.columns;
}

// Carries E back through the nodes of the level that starts at `first_node`, and gives d(delta).
KERNEL(delta_sweep_columns, RESIDENT(128, 3), struct DeltaRule rule; const struct ScanNode* nodes; struct Handed handed; struct Values dy; float* ddelta; i64 first_node;) {
  i64 index = a.first_node + blockIdx.x;
  const struct ScanNode* node = a.nodes + index;
  struct Sweep sweep = sweep_of(a.rule, a.rule.key_dim, a.rule.value_dim);
  float panel[PANEL_HELD];
  panel_clear(panel);
  _Pragma("unroll 1") for (i64 child = node->first_child; child < node->end_child; child++) panel_add(panel, sweep, handed_by(a.handed, sweep, child), 0);
  for (i64 first = last_sweep_tile(node); first >= node->first_row; first -= SWEEP_TOKENS) {
    struct SweepTile tile = stage_sweep_tile(a.rule, sweep, first, node->end_row);
    stage_columns(0, sweep, tile, a.dy, 1);
    stage_vectors(0, sweep, tile, as_values(a.rule.k), a.rule.group);
    stage_vectors(1, sweep, tile, as_values(a.rule.q), a.rule.group);
    __syncthreads();
    _Pragma("unroll 1") for (int t = tile.tokens - 1; t >= 0; t--) {
      panel_update(panel, 1.0f, STAGED_COLUMNS(0, t)[PANEL_COLUMN], STAGED_VECTOR(1, t));
      float ddelta = panel_read(panel, STAGED_VECTOR(0, t));
      panel_update(panel, STAGED_DECAY[t], -STAGED_DECAY[t] * STAGED_BETA[t] * ddelta, STAGED_VECTOR(0, t));
      if (has_column(sweep) && PANEL_PART == 0) a.ddelta[column_at(sweep, first + t)] = ddelta;
    }
  }
  if (index >= a.handed.roots) panel_store(panel, sweep, handed_by(a.handed, sweep, index));
}

// A warp for each value head of each row. It turns m into delta and d(delta) into dm, and gives the
// gradients of v and b, delta . dy, and a part of the change of the log-decay's gradient.
KERNEL(delta_values_backward, 256, struct DeltaRule rule; struct Values v, dy, dv, db; float *recalled, *ddelta, *overlaps, *changes;) {
  i64 at = row_of_warp();
  if (at >= a.rule.rows * a.rule.keys * a.rule.group) return;
  float beta = a.rule.beta[at], change = 0.0f, overlap = 0.0f, db = 0.0f;
  EACH_IN_WARP(i, a.rule.value_dim) {
    i64 place = at * a.rule.value_dim + i;
    float m = a.recalled[place], d = a.ddelta[place], delta = beta * (value_at(a.v, place) - m);
    change += d * m;
    overlap += delta * value_at(a.dy, place);
    db += delta * d;
    set_value(a.dv, place, beta * d);
    a.recalled[place] = delta;
    a.ddelta[place] = -beta * d;
  }
  change = lanes_sum(change, 32);
  overlap = lanes_sum(overlap, 32);
  db = lanes_sum(db, 32);
  if (LANE == 0) {
    a.changes[at] = 2.0f * beta * change;
    a.overlaps[at] = overlap;
    set_value(a.db, at, (1.0f - beta) * db);
  }
}

struct RowSweep { struct Values dy, delta, drecalled; };

DEVICE struct SweepTile stage_row_sweep(struct DeltaRule rule, struct RowSweep from, struct Sweep sweep, i64 first_row, i64 end_row) {
  struct SweepTile tile = stage_sweep_tile(rule, sweep, first_row, end_row);
  stage_columns(0, sweep, tile, as_values(rule.k), rule.group);
  stage_columns(1, sweep, tile, as_values(rule.q), rule.group);
  stage_vectors(0, sweep, tile, from.dy, 1);
  stage_vectors(1, sweep, tile, from.delta, 1);
  stage_vectors(2, sweep, tile, from.drecalled, 1);
  __syncthreads();
  return tile;
}

// Sweeps the transposed states of every node forward and back. `of_q` gets P dy, and `of_k` E delta + P dm.
KERNEL(delta_sweep_rows, RESIDENT(128, 3), struct DeltaRule rule; const struct ScanNode* nodes; struct States states; struct Handed handed; struct RowSweep from; float *of_q, *of_k;) {
  const struct ScanNode* node = a.nodes + blockIdx.x;
  struct Sweep sweep = sweep_of(a.rule, a.rule.value_dim, a.rule.key_dim);
  int writes = has_column(sweep) && PANEL_PART == 0;
  float panel[PANEL_HELD];
  panel_clear(panel);
  if (node->start >= 0) panel_add(panel, sweep, state_at(a.states, sweep, node->start), 1);
  for (i64 first = node->first_row; first < node->end_row; first += SWEEP_TOKENS) {
    struct SweepTile tile = stage_row_sweep(a.rule, a.from, sweep, first, node->end_row);
    _Pragma("unroll 1") for (int t = 0; t < tile.tokens; t++) {
      float of_q = STAGED_DECAY[t] * panel_read(panel, STAGED_VECTOR(0, t));
      float of_k = STAGED_DECAY[t] * panel_read(panel, STAGED_VECTOR(2, t));
      panel_update(panel, STAGED_DECAY[t], STAGED_COLUMNS(0, t)[PANEL_COLUMN], STAGED_VECTOR(1, t));
      if (writes) a.of_q[column_at(sweep, first + t)] = of_q, a.of_k[column_at(sweep, first + t)] = of_k;
    }
  }
  panel_clear(panel);
  _Pragma("unroll 1") for (i64 child = node->first_child; child < node->end_child; child++) panel_add(panel, sweep, handed_by(a.handed, sweep, child), 1);
  for (i64 first = last_sweep_tile(node); first >= node->first_row; first -= SWEEP_TOKENS) {
    struct SweepTile tile = stage_row_sweep(a.rule, a.from, sweep, first, node->end_row);
    _Pragma("unroll 1") for (int t = tile.tokens - 1; t >= 0; t--) {
      float earlier = writes ? a.of_k[column_at(sweep, first + t)] : 0.0f;
      float of_k = panel_read(panel, STAGED_VECTOR(1, t));
      panel_update(panel, 1.0f, STAGED_COLUMNS(1, t)[PANEL_COLUMN], STAGED_VECTOR(0, t));
      panel_update(panel, STAGED_DECAY[t], STAGED_DECAY[t] * STAGED_COLUMNS(0, t)[PANEL_COLUMN], STAGED_VECTOR(2, t));
      if (writes) a.of_k[column_at(sweep, first + t)] = earlier + of_k;
    }
  }
}

// A warp for each key head of each row, once for its query and once for its key. It sums the gradient
// over the value heads and takes it back through the norm. `sign` is that of its part of `changes`.
KERNEL(delta_keys_backward, RESIDENT(256, 4), struct DeltaRule rule; struct Values x, dx; const float *own, *other, *products, *overlaps; float* changes; double length, sign;) {
  if (row_of_warp() >= a.rule.rows * a.rule.keys) return;
  int dim = (int)a.rule.key_dim;
  i64 start = row_of_warp() * dim;
  float gradient[PANEL_ROWS / 32] = {0.0f, 0.0f, 0.0f, 0.0f}, along_x = 0.0f;
  for (i64 at = row_of_warp() * a.rule.group; at < (row_of_warp() + 1) * a.rule.group; at++) {
    float change = 0.0f;
    UNROLL for (int n = 0; n < PANEL_ROWS / 32; n++) {
      int i = 32 * n + LANE;
      if (i >= dim) continue;
      gradient[n] += a.products[at * dim + i] + a.overlaps[at] * a.other[start + i];
      change += a.products[at * dim + i] * a.own[start + i];
    }
    change = lanes_sum(change, 32);
    if (LANE == 0) a.changes[at] += (float)a.sign * change;
  }
  UNROLL for (int n = 0; n < PANEL_ROWS / 32; n++) {
    if (32 * n + LANE < dim) along_x += gradient[n] * value_at(a.x, start + 32 * n + LANE);
  }
  float inverse = inverse_length(a.x, start, dim);
  along_x = lanes_sum(along_x, 32) * inverse * inverse;
  UNROLL for (int n = 0; n < PANEL_ROWS / 32; n++) {
    i64 place = start + 32 * n + LANE;
    if (32 * n + LANE < dim) set_value(a.dx, place, (float)a.length * inverse * (gradient[n] - value_at(a.x, place) * along_x));
  }
}

// A block for each value head of each node: the gradient of a, and the rows of that of a_log.
KERNEL(delta_decay_backward, 256, struct DeltaRule rule; const struct ScanNode* nodes; struct States states; struct Handed handed; struct RuleParameters parameters; struct Values a; const float* changes; float *da, *a_log_rows;) {
  const struct ScanNode* node = a.nodes + blockIdx.x;
  struct Sweep sweep = {(int)blockIdx.y, (int)gridDim.y, 0, (int)a.rule.value_dim, (int)a.rule.key_dim};
  float before = 0.0f;
  if (node->start >= 0) {
    const float *state = state_at(a.states, sweep, node->start), *handed = handed_by(a.handed, sweep, blockIdx.x);
    EACH_IN_BLOCK(i, sweep.rows * sweep.columns) before += state[i] * handed[i];
  }
  before = block_sum(before);
  float rate = expf(value_at(a.parameters.a_log, sweep.head));
  i64 first = node->first_row * sweep.heads + sweep.head;
  EACH_IN_BLOCK(token, node->end_row - node->first_row) {
    float gradient = before;
    for (int earlier = 0; earlier < token; earlier++) gradient += a.changes[first + (i64)earlier * sweep.heads];
    i64 at = first + (i64)token * sweep.heads;
    float step = value_at(a.a, at) + value_at(a.parameters.dt_bias, sweep.head);
    a.da[at] = -gradient * rate * sigmoid(step);
    a.a_log_rows[at] = -gradient * rate * softplus(step);
  }
}

KERNEL(sigmoid_gate_forward, 256, struct Values y, x, gate; i64 len;) {
  EACH_IN_GRID(i, a.len) set_value(a.y, i, value_at(a.x, i) * sigmoid(value_at(a.gate, i)));
}

KERNEL(sigmoid_gate_backward, 256, struct Values dx, dgate, x, gate, dy; i64 len;) {
  EACH_IN_GRID(i, a.len) {
    float gate = value_at(a.gate, i), dx = value_at(a.dy, i) * sigmoid(gate);
    set_value(a.dx, i, dx);
    set_value(a.dgate, i, dx * value_at(a.x, i) * sigmoid(-gate));
  }
}
