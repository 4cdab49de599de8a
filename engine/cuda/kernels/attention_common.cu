// What the plain and the fast attention kernels share: causal attention over a tree of sequences.
//
// A block keeps a tile of rows in shared memory, 16 or 32 for each warp, and streams past it the rows that
// they meet, a turn at a time. Scores exist only in registers, in strips of 8 columns as `mma` leaves
// them. `blockIdx.y` is the key and value head; its queries count as consecutive rows, token by
// token, so they all share one reading of the keys.
//
// The files are compiled for each model, with DIM, the head_dim, and EXACT. With DIM unknown, the
// addresses in shared memory would not fit in the registers.

#define PAGE_TOKENS 64
#define LN_2 0.693147180559945309f
// A warp has registers for the sums of 128 columns, so SLICES warps share the rows of a wider head.
// Each of them computes the same scores.
#define SLICES ((DIM + 127) / 128)
#define SLICE_STRIPS_MAX 16
#define SLICE_STRIPS (DIM < 128 ? (DIM + 7) / 8 : SLICE_STRIPS_MAX)
#define SLICE_ROW (16 * (WARP / SLICES))
#define SLICE_COL (128 * (WARP % SLICES))
#define IS_IN_HEAD(col) (DIM % 128 == 0 || (col) < DIM)
// At most 64 rows are streamed in a turn.
#define SCORE_STRIPS_MAX 8
#define EACH_IN_STRIPS(n, e, strips) UNROLL for (int n = 0; n < (strips); n++) UNROLL for (int e = 0; e < 4; e++)

// `group_reciprocal` is 2^32 / group, rounded up. A `soft_cap` of 0 is none.
struct Heads { i64 kv, group, window; u64 group_reciprocal; float scale, soft_cap; };
// Consecutive tokens from `position` on, which lie `at` the address of a page or a row of the batch.
struct Span { i64 at, position, tokens; };
// Rows `first .. first + count` of the queries from token `row` on, with the keys at the positions
// `first_key .. end_key`. Those lie in the spans from `first_span` on. If they are not all that the
// queries see, the results go to the partial results from token `part_row` on.
struct Tile { i64 row, first, count, first_key, end_key, first_span, part_row; };
// The spans among which a token's key and value belong.
struct Slot { i64 first_span, end_span; };
// The token in `row` is merged from the partial results that `first .. end` of `part_rows` name.
struct Merge { i64 row, first, end; };

// The work of a forward pass. Kernels take its address, so a CUDA graph stays valid when it changes.
struct ForwardTables {
  const struct Span* spans;
  const struct Slot* slots;
  const struct Tile *tiles, *decode_tiles;
  i64 decode_tile_count;
  const struct Merge* merges;
  const i64* part_rows;
  float *parts, *part_log2_sums;
};

// `positions` has each token's, or -1 for a padding row. A layer's part of a page, from `start` on, is
// `[keys, values][head][token][dim]`. `sinks` may be null.
struct Forward {
  const struct ForwardTables* tables;
  const i64* positions;
  i64 start;
  const void* q;
  const float* sinks;
  void* out;
  float* logsumexp;
};

// A query's log-sum-exp in base 2, and the mean under its weights of the gradient of those weights.
struct QueryStats { float log2_sum, mean; };
struct Backward { const void *q, *k, *v, *dy; const struct QueryStats* stats; };
// `count` keys from `row` and `position` on, with some spans of the queries that see them. If those
// are not all, its sums go to the partial sums from `part_row` on; otherwise that is negative.
struct KeyTile { i64 row, position, count, first_span, end_span, part_row; };
struct KeyGradients { void *dk, *dv; float *parts_k, *parts_v; };

// Queries, keys, values, outputs and their gradients are stored in f32 with EXACT, and otherwise in bf16.
#define STORED_BYTES (EXACT ? 4 : 2)

// `values` must be in global memory that the kernel does not change.
DEVICE float stored_at(const void* values, i64 i) {
  return EXACT ? __ldg((const float*)values + i) : low_bf16(__ldg((const bf16*)values + i));
}

DEVICE void set_stored(void* values, i64 i, float x) {
  if (EXACT) ((float*)values)[i] = x;
  else ((bf16*)values)[i] = (bf16)pack_bf16(x, 0.0f);
}

DEVICE int lesser(int a, int b) { return a < b ? a : b; }

DEVICE int greater(int a, int b) { return a > b ? a : b; }

// The rows of one key and value head in an array of `[token][kv][group][dim]`, from some token on.
struct HeadRows { i64 first; int gap; u64 group_reciprocal; };

DEVICE struct HeadRows query_rows(struct Heads heads, i64 row) {
  struct HeadRows rows = {(row * heads.kv + blockIdx.y) * heads.group, (int)((heads.kv - 1) * heads.group),
                          heads.group_reciprocal};
  return rows;
}

DEVICE struct HeadRows key_rows(struct Heads heads, i64 row) {
  struct HeadRows rows = {row * heads.kv + blockIdx.y, (int)heads.kv - 1, 1ull << 32};
  return rows;
}

// The row `i / group`, without a division.
DEVICE int token_of(u64 group_reciprocal, int i) { return (int)((unsigned)i * group_reciprocal >> 32); }

DEVICE i64 index_of(struct HeadRows rows, int i) {
  return rows.first + (token_of(rows.group_reciprocal, i) * rows.gap + i);
}

// Where one head's keys or values are: a span's first lies at `origin + at * unit` bytes, and each
// next one `stride` values further.
struct KeySource { u64 origin; int unit, stride; };

DEVICE struct KeySource in_pages(struct Heads heads, i64 start, int is_values) {
  i64 first = start + (is_values * heads.kv + blockIdx.y) * PAGE_TOKENS * DIM;
  struct KeySource source = {(u64)first * STORED_BYTES, 1, DIM};
  return source;
}

DEVICE struct KeySource in_batch(struct Heads heads, const void* values) {
  int width = (int)heads.kv * DIM;
  struct KeySource source = {(u64)values + blockIdx.y * DIM * STORED_BYTES, width * STORED_BYTES, width};
  return source;
}

// The address that the key at `position` has, or would have if `span` reached that far.
DEVICE const void* key_at(struct KeySource source, struct Span span, int position) {
  return (const void*)(source.origin + span.at * source.unit + (position - span.position) * source.stride * STORED_BYTES);
}

// Element `e` of a lane's strip is in this one of the warp's 16 rows, and in this column.
DEVICE int row_of(int e) { return LANE / 4 + 8 * (e / 2); }

DEVICE int col_of(int strip, int e) { return 8 * strip + 2 * (LANE % 4) + e % 2; }

// Each of a lane's two kept rows meets `count` streamed rows, up to the `last`.
struct Visible { int last[2], count[2]; };

DEVICE int position_in_tile(struct Heads heads, const i64* positions, struct Tile tile, int row) {
  int i = (int)tile.first + lesser(row, (int)tile.count - 1);
  return (int)positions[tile.row + token_of(heads.group_reciprocal, i)];
}

// The end of a tile's keys. A decoded token's tile lists the keys of later passes too.
DEVICE int end_of_keys(struct Heads heads, const i64* positions, struct Tile tile) {
  if (tile.count > heads.group) return (int)tile.end_key;
  return lesser((int)tile.end_key, position_in_tile(heads, positions, tile, (int)tile.count - 1) + 1);
}

// The positions of the keys that a tile's queries see, in the warp whose first is `warp_row`.
DEVICE struct Visible visible_keys(struct Heads heads, const i64* positions, struct Tile tile, int warp_row) {
  struct Visible visible;
  UNROLL for (int half = 0; half < 2; half++) {
    visible.last[half] = position_in_tile(heads, positions, tile, warp_row + row_of(2 * half));
    visible.count[half] = (int)heads.window;
  }
  return visible;
}

// The rows of the queries in `readers` that see the keys of a warp, whose first is at `position`.
DEVICE struct Visible visible_queries(struct Heads heads, struct Span readers, int position) {
  struct Visible visible;
  UNROLL for (int half = 0; half < 2; half++) {
    int first = position + row_of(2 * half) - (int)readers.position;
    int tokens = greater(0, lesser((int)heads.window, (int)readers.tokens - first));
    visible.last[half] = (first + tokens) * (int)heads.group - 1;
    visible.count[half] = tokens * (int)heads.group;
  }
  return visible;
}

// Turns dot products into logits in base 2: scaled, capped, and masked, where column 0 is the streamed
// row `first`. Any `gradients` of the logits go back through the cap.
DEVICE void to_logits(struct Heads heads, float scores[][4], float gradients[][4], int strips,
                      struct Visible visible, int first) {
  if (heads.soft_cap > 0.0f) {
    float ratio = __fdividef(heads.scale, heads.soft_cap);
    EACH_IN_STRIPS(n, e, strips) {
      float share = tanhf(__fmul_rn(scores[n][e], ratio));
      scores[n][e] = __fmul_rn(share, heads.soft_cap * LOG2_E);
      if (gradients) gradients[n][e] *= 1.0f - share * share;
    }
  } else {
    EACH_IN_STRIPS(n, e, strips) scores[n][e] = __fmul_rn(scores[n][e], heads.scale * LOG2_E);
  }
  int ahead[2] = {visible.last[0] - first, visible.last[1] - first};
  if (lesser(ahead[0], ahead[1]) < 8 * strips - 1 || ahead[0] >= visible.count[0] || ahead[1] >= visible.count[1]) {
    EACH_IN_STRIPS(n, e, strips) {
      // A row after the last is at a negative distance, which wraps.
      if ((unsigned)(ahead[e / 2] - col_of(n, e)) >= (unsigned)visible.count[e / 2]) scores[n][e] = MINUS_INFINITY;
    }
  }
}

// For each of a lane's two rows: the largest logit so far, and the lane's part of the sum of weights.
struct OnlineSoftmax { float most[2], total[2]; };
#define NOTHING_SEEN {{MINUS_INFINITY, MINUS_INFINITY}, {0.0f, 0.0f}}

// What to subtract from logits of which the largest is `most`. A row may have seen none.
DEVICE float shift_for(float most) { return most == MINUS_INFINITY ? 0.0f : most; }

// Turns logits into weights, and rescales what has been summed if a row's maximum rises. A turn that a
// row does not see changes none of its bits. Each rounding is spelled out, so that the compiler cannot
// treat two rows differently.
DEVICE void to_weights(struct OnlineSoftmax* softmax, float scores[][4], int strips, float sums[][4], int sum_strips) {
  float most[2] = {softmax->most[0], softmax->most[1]}, shift[2], decay[2], total[2] = {0.0f, 0.0f};
  EACH_IN_STRIPS(n, e, strips) most[e / 2] = fmaxf(most[e / 2], scores[n][e]);
  UNROLL for (int half = 0; half < 2; half++) {
    most[half] = lanes_max(most[half], 4);
    shift[half] = shift_for(most[half]);
    decay[half] = fast_exp2(softmax->most[half] - shift[half]);
    softmax->most[half] = most[half];
  }
  EACH_IN_STRIPS(n, e, strips) {
    scores[n][e] = fast_exp2(scores[n][e] - shift[e / 2]);
    total[e / 2] += scores[n][e];
  }
  UNROLL for (int half = 0; half < 2; half++) softmax->total[half] = fmaf(softmax->total[half], decay[half], total[half]);
  EACH_IN_STRIPS(n, e, sum_strips) sums[n][e] = __fmul_rn(sums[n][e], decay[e / 2]);
}

// What turns a row's sums into its result, and its log-sum-exp in base 2.
struct Normalizer { float factor, log2_sum; };

// `sink` is a logit in base 2 that has no value.
DEVICE struct Normalizer normalizer(float most, float total, float sink) {
  float shift = shift_for(fmaxf(most, sink)), decay = fast_exp2(most - shift);
  float sum = fmaf(total, decay, fast_exp2(sink - shift));
  struct Normalizer result = {sum == 0.0f ? 0.0f : __fdividef(decay, sum), shift + log2f(sum)};
  return result;
}

DEVICE float sink_of(const float* sinks, int head) { return sinks ? __fmul_rn(sinks[head], LOG2_E) : MINUS_INFINITY; }

// Stores those of a warp's rows, from `first` on, that come before `end`, each times its factor. `to`
// holds stored values, or f32 if it `is_f32`.
DEVICE void store_sums(void* to, int is_f32, struct HeadRows rows, int first, int end, int first_col,
                       float sums[][4], int strips, const float factors[2]) {
  UNROLL for (int half = 0; half < 2; half++) {
    if (first + row_of(2 * half) >= end) continue;
    i64 start = index_of(rows, first + row_of(2 * half)) * DIM + first_col;
    UNROLL for (int strip = 0; strip < strips; strip++) {
      int col = col_of(strip, 0);
      float pair[2] = {sums[strip][2 * half] * factors[half], sums[strip][2 * half + 1] * factors[half]};
      if (!is_f32 && !EXACT && DIM % 2 == 0) {
        if (IS_IN_HEAD(first_col + col)) *(unsigned*)((bf16*)to + start + col) = pack_bf16(pair[0], pair[1]);
        continue;
      }
      UNROLL for (int e = 0; e < 2; e++) {
        if (!IS_IN_HEAD(first_col + col + e)) continue;
        if (is_f32) ((float*)to)[start + col + e] = pair[e];
        else set_stored(to, start + col + e, pair[e]);
      }
    }
  }
}

// Stores the outputs and log-sum-exps of a warp whose queries have seen all their keys.
DEVICE void store_outputs(struct Heads heads, struct Forward x, struct Tile tile, int warp_row, int first_col,
                          struct OnlineSoftmax softmax, float sums[][4], int strips) {
  struct HeadRows rows = query_rows(heads, tile.row);
  int first = (int)tile.first + warp_row, end = (int)(tile.first + tile.count), group = (int)heads.group;
  float factors[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int i = first + row_of(2 * half), head = (blockIdx.y - token_of(heads.group_reciprocal, i)) * group + i;
    struct Normalizer own = normalizer(softmax.most[half], lanes_sum(softmax.total[half], 4), sink_of(x.sinks, head));
    factors[half] = own.factor;
    if (i < end && LANE % 4 == 0 && first_col == 0) x.logsumexp[index_of(rows, i)] = own.log2_sum * LN_2;
  }
  store_sums(x.out, 0, rows, first, end, first_col, sums, strips, factors);
}

// The statistics of a lane's two queries in a tile, in the warp whose first is `warp_row`.
DEVICE void load_stats(struct QueryStats stats[2], struct Heads heads, struct Backward x, struct Tile tile, int warp_row) {
  UNROLL for (int half = 0; half < 2; half++) {
    int i = (int)tile.first + lesser(warp_row + row_of(2 * half), (int)tile.count - 1);
    stats[half] = x.stats[index_of(query_rows(heads, tile.row), i)];
  }
}

// For kept queries: turns `gradients` of the weights into those of the scaled scores.
DEVICE void kept_score_gradients(struct Heads heads, float scores[][4], float gradients[][4], int strips,
                                 struct Visible visible, int first, const struct QueryStats stats[2]) {
  EACH_IN_STRIPS(n, e, strips) gradients[n][e] -= stats[e / 2].mean;
  to_logits(heads, scores, gradients, strips, visible, first);
  EACH_IN_STRIPS(n, e, strips) gradients[n][e] *= fast_exp2(scores[n][e] - stats[e / 2].log2_sum);
}

// The same for streamed queries, whose statistics lie `pitch` apart. `scores` become the weights.
DEVICE void streamed_score_gradients(struct Heads heads, float scores[][4], float gradients[][4], int strips,
                                     struct Visible visible, int first, const struct QueryStats* stats, int pitch) {
  EACH_IN_STRIPS(n, e, strips) gradients[n][e] -= stats[col_of(n, e) * pitch].mean;
  to_logits(heads, scores, gradients, strips, visible, first);
  EACH_IN_STRIPS(n, e, strips) {
    scores[n][e] = fast_exp2(scores[n][e] - stats[col_of(n, e) * pitch].log2_sum);
    gradients[n][e] *= scores[n][e];
  }
}

DEVICE void store_query_gradients(struct Heads heads, void* to, struct Tile tile, int warp_row, float dq[][4]) {
  float scale[2] = {heads.scale, heads.scale};
  int first = (int)tile.first + warp_row, end = (int)(tile.first + tile.count);
  store_sums(to, 0, query_rows(heads, tile.row), first, end, SLICE_COL, dq, SLICE_STRIPS, scale);
}

DEVICE void store_key_gradients(struct Heads heads, struct KeyGradients to, struct KeyTile tile, float dk[][4],
                                float dv[][4]) {
  float scale[2] = {heads.scale, heads.scale}, one[2] = {1.0f, 1.0f};
  int count = (int)tile.count;
  if (tile.part_row < 0) {
    store_sums(to.dk, 0, key_rows(heads, tile.row), SLICE_ROW, count, SLICE_COL, dk, SLICE_STRIPS, scale);
    store_sums(to.dv, 0, key_rows(heads, tile.row), SLICE_ROW, count, SLICE_COL, dv, SLICE_STRIPS, one);
  } else {
    store_sums(to.parts_k, 1, key_rows(heads, tile.part_row), SLICE_ROW, count, SLICE_COL, dk, SLICE_STRIPS, scale);
    store_sums(to.parts_v, 1, key_rows(heads, tile.part_row), SLICE_ROW, count, SLICE_COL, dv, SLICE_STRIPS, one);
  }
}

// A warp for each token, which copies its key and value to their page.
KERNEL(store_kv, 256, struct Heads heads; struct Forward x; const void *k, *v; i64 tokens;) {
  i64 row = row_of_warp();
  if (row >= a.tokens || a.x.positions[row] < 0) return;
  struct ForwardTables tables = *a.x.tables;
  ASSUME_GLOBAL(tables.slots);
  ASSUME_GLOBAL(tables.spans);
  struct Slot slot = tables.slots[row];
  int kv = (int)a.heads.kv, step = DIM * STORED_BYTES % 16 == 0 ? 16 / STORED_BYTES : 1;
  for (i64 s = slot.first_span; s < slot.end_span; s++) {
    struct Span span = tables.spans[s];
    i64 token = a.x.positions[row] - span.position;
    if (token < 0 || token >= span.tokens) continue;
    char* page = (char*)span.at;
    ASSUME_GLOBAL(page);
    _Pragma("unroll 1") for (int i = LANE * step; i < kv * DIM; i += 32 * step) {
      i64 from = row * kv * DIM + i, key = a.x.start + (i / DIM * PAGE_TOKENS + token) * DIM + i % DIM;
      i64 value = key + kv * PAGE_TOKENS * DIM;
      if (step == 1) {
        set_stored(page, key, stored_at(a.k, from));
        set_stored(page, value, stored_at(a.v, from));
      } else {
        struct Words4 keys = load16((const char*)a.k + from * STORED_BYTES);
        struct Words4 values = load16((const char*)a.v + from * STORED_BYTES);
        store16(page + key * STORED_BYTES, keys);
        store16(page + value * STORED_BYTES, values);
      }
    }
  }
}

// Eight lanes for each query, which compute its statistics.
KERNEL(attend_stats, 256, struct QueryStats* stats; const void *y, *dy; const float* logsumexp; i64 rows;) {
  i64 row = 4 * row_of_warp() + LANE / 8;
  float mean = 0.0f;
  if (row < a.rows && !EXACT && DIM % 8 == 0) {
    UNROLL for (int first = 0; first < DIM; first += 64) {
      int col = first + LANE % 8 * 8;
      if (col >= DIM) continue;
      struct Words4 y = load16((const bf16*)a.y + row * DIM + col), dy = load16((const bf16*)a.dy + row * DIM + col);
      UNROLL for (int i = 0; i < 4; i++) mean += low_bf16(y.w[i]) * low_bf16(dy.w[i]) + high_bf16(y.w[i]) * high_bf16(dy.w[i]);
    }
  } else if (row < a.rows) {
    for (int col = LANE % 8; col < DIM; col += 8) mean += stored_at(a.y, row * DIM + col) * stored_at(a.dy, row * DIM + col);
  }
  mean = lanes_sum(mean, 8);
  if (row < a.rows && LANE % 8 == 0) {
    struct QueryStats stats = {a.logsumexp[row] * LOG2_E, mean};
    a.stats[row] = stats;
  }
}

// A block for each query head. A sink has no value, so it only takes weight from the others.
KERNEL(attend_sinks_backward, 256, float* gradient; const float* sinks; const struct QueryStats* stats; i64 tokens;) {
  float sink = sink_of(a.sinks, blockIdx.x), sum = 0.0f;
  EACH_IN_BLOCK(token, a.tokens) {
    struct QueryStats stats = a.stats[(i64)token * gridDim.x + blockIdx.x];
    sum += fast_exp2(sink - stats.log2_sum) * stats.mean;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) a.gradient[blockIdx.x] -= sum;
}

// The `count` tokens from `row` on have `parts` sums each, which lie `stride` rows apart from `part_row` on.
struct Split { i64 row, count, part_row, parts, stride; };

// A block for each split, which adds up its parts, always in the same order.
KERNEL(attend_keys_sum, 256, const struct Split* splits; struct KeyGradients to; i64 width;) {
  struct Split split = a.splits[blockIdx.x];
  EACH_IN_BLOCK(i, split.count * a.width) {
    float dk = 0.0f, dv = 0.0f;
    for (i64 part = 0; part < split.parts; part++) {
      i64 at = (split.part_row + part * split.stride) * a.width + i;
      dk += a.to.parts_k[at];
      dv += a.to.parts_v[at];
    }
    set_stored(a.to.dk, split.row * a.width + i, dk);
    set_stored(a.to.dv, split.row * a.width + i, dv);
  }
}
