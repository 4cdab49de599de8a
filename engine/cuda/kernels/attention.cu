// The plain attention kernels, for heads of any size up to 512. They keep f32 in shared memory and
// multiply in TF32. A block keeps KEPT rows, and streams STREAMED in a turn. Those are defined with DIM
// and EXACT, since the host cuts the work by the same numbers.

#define WARPS (KEPT / 16 * SLICES)
// Left to itself, the compiler spills registers to fit more warps than fit in shared memory.
#define FORWARD_THREADS RESIDENT(32 * WARPS, (DIM <= 64 ? 12 : 8) / WARPS)
#define BACKWARD_THREADS RESIDENT(32 * WARPS, (DIM <= 64 && !EXACT ? 12 : 8) / WARPS)
#define STREAMED_STRIPS (STREAMED / 8)
// Floats between rows in shared memory. The 4 put a warp's reads in 32 different banks.
#define PITCH ((DIM + 7) / 8 * 8 + 4)

// Fills `capacity` rows of shared memory: `count` from `from`, and zeros. A warp asks for four rows
// before it stores any, so that their loads overlap.
DEVICE void load(float* to, int capacity, const void* from, struct HeadRows rows, int first, int count) {
  for (int batch = WARP; batch < capacity; batch += 4 * WARPS) {
    _Pragma("unroll 1") for (int slice = 0; slice < DIM; slice += 128) {
      float values[4][4];
      UNROLL for (int j = 0; j < 4; j++) {
        int i = batch + j * WARPS;
        i64 start = index_of(rows, first + i) * DIM;
        UNROLL for (int part = 0; part < 4; part++) {
          int col = slice + LANE + 32 * part;
          values[j][part] = 32 * part < DIM && i < count && col < DIM ? stored_at(from, start + col) : 0.0f;
        }
      }
      UNROLL for (int j = 0; j < 4; j++) UNROLL for (int part = 0; part < 4; part++) {
        int i = batch + j * WARPS, col = slice + LANE + 32 * part;
        if (32 * part < DIM && i < capacity && col < PITCH - 4) to[i * PITCH + col] = values[j][part];
      }
    }
  }
}

// Fills a turn's rows with the keys or values from position `turn` on, and with zeros outside
// `first .. end`. They lie in `span` and those after it. Returns the last span that it read.
DEVICE const struct Span* load_turn(float* to, struct KeySource source, const struct Span* span, int turn, int first,
                                    int end) {
  struct HeadRows rows = {0, source.stride / DIM - 1, 1ull << 32};
  first = greater(first, turn), end = lesser(end, turn + STREAMED);
  EACH_IN_BLOCK(i, (first - turn) * PITCH) to[i] = 0.0f;
  for (;; span++) {
    int count = lesser(end, (int)(span->position + span->tokens)) - first;
    if (count <= 0) continue;
    int is_last = first + count == end;
    const void* from = key_at(source, *span, first);
    load(to + (first - turn) * PITCH, is_last ? turn + STREAMED - first : count, from, rows, 0, count);
    if (is_last) return span;
    first += count;
  }
}

// c += a * b on tensor cores. With EXACT it takes three TF32 multiplications, which together are as
// precise as f32.
DEVICE void multiply_add(float c[4], const float a[4], const float b[2]) {
  unsigned a_high[4], b_high[2], a_low[4], b_low[2];
  UNROLL for (int i = 0; i < 4; i++) a_high[i] = to_tf32(a[i]);
  UNROLL for (int i = 0; i < 2; i++) b_high[i] = to_tf32(b[i]);
  if (EXACT) {
    UNROLL for (int i = 0; i < 4; i++) a_low[i] = to_tf32(a[i] - __uint_as_float(a_high[i]));
    UNROLL for (int i = 0; i < 2; i++) b_low[i] = to_tf32(b[i] - __uint_as_float(b_high[i]));
    mma(c, a_low, b_high);
    mma(c, a_high, b_low);
  }
  mma(c, a_high, b_high);
}

// Adds to `scores` the dot product of each of the warp's kept rows with each streamed row.
DEVICE void dots(float scores[][4], const float* kept, const float* streamed) {
  for (int col = LANE % 4; col < PITCH - 4; col += 8) {
    const float* x = kept + (SLICE_ROW + row_of(0)) * PITCH + col;
    float a[4] = {x[0], x[8 * PITCH], x[4], x[8 * PITCH + 4]};
    UNROLL for (int n = 0; n < STREAMED_STRIPS; n++) {
      const float* y = streamed + (8 * n + LANE / 4) * PITCH + col;
      float b[2] = {y[0], y[4]};
      multiply_add(scores[n], a, b);
    }
  }
}

// Adds to `sums` the warp's slice of the streamed rows, each times its weight. The weights are used in
// the lanes where `dots` left them: only the order of the terms differs from the usual one.
DEVICE void add_weighted(float sums[][4], float weights[][4], const float* streamed) {
  UNROLL for (int n = 0; n < STREAMED_STRIPS; n++) {
    float a[4] = {weights[n][0], weights[n][2], weights[n][1], weights[n][3]};
    UNROLL for (int strip = 0; strip < SLICE_STRIPS; strip++) {
      if (!IS_IN_HEAD(SLICE_COL + 8 * strip)) continue;
      const float* y = streamed + col_of(n, 0) * PITCH + SLICE_COL + 8 * strip + LANE / 4;
      float b[2] = {y[0], y[PITCH]};
      multiply_add(sums[strip], a, b);
    }
  }
}

// Keeps queries and streams pages. Turns start at multiples of STREAMED, wherever the pages start, so a
// query's result has the same bits in any batch.
KERNEL(attend_forward, FORWARD_THREADS, struct Heads heads; struct Forward x;) {
  struct Heads heads = a.heads;
  struct ForwardTables tables = *a.x.tables;
  ASSUME_GLOBAL(tables.tiles);
  ASSUME_GLOBAL(tables.spans);
  struct Tile tile = tables.tiles[blockIdx.x];
  float *q = shared, *k = q + KEPT * PITCH, *v = k + STREAMED * PITCH;
  load(q, KEPT, a.x.q, query_rows(heads, tile.row), (int)tile.first, (int)tile.count);
  struct Visible visible = visible_keys(heads, a.x.positions, tile, SLICE_ROW);
  int first = (int)tile.first_key, end = end_of_keys(heads, a.x.positions, tile);
  struct OnlineSoftmax softmax = NOTHING_SEEN;
  float sums[SLICE_STRIPS_MAX][4] = {{0.0f}};

  const struct Span* span = tables.spans + tile.first_span;
  for (int turn = first / STREAMED * STREAMED; greater(turn, first) < end; turn += STREAMED) {
    __syncthreads();
    load_turn(k, in_pages(heads, a.x.start, 0), span, turn, first, end);
    span = load_turn(v, in_pages(heads, a.x.start, 1), span, turn, first, end);
    __syncthreads();
    if (SLICE_ROW >= tile.count) continue;

    float scores[SCORE_STRIPS_MAX][4] = {{0.0f}};
    dots(scores, q, k);
    to_logits(heads, scores, 0, STREAMED_STRIPS, visible, turn);
    to_weights(&softmax, scores, STREAMED_STRIPS, sums, SLICE_STRIPS);
    add_weighted(sums, scores, v);
  }
  store_outputs(heads, a.x, tile, SLICE_ROW, SLICE_COL, softmax, sums, SLICE_STRIPS);
}

// Keeps queries and their outputs' gradients, and streams the keys and values that they see.
KERNEL(attend_queries_backward, BACKWARD_THREADS, struct Heads heads; const struct Tile* tiles;
       const struct Span* spans; const i64* positions; struct Backward x; void* dq;) {
  struct Heads heads = a.heads;
  struct Tile tile = a.tiles[blockIdx.x];
  float *q = shared, *dy = q + KEPT * PITCH, *k = dy + KEPT * PITCH, *v = k + STREAMED * PITCH;
  load(q, KEPT, a.x.q, query_rows(heads, tile.row), (int)tile.first, (int)tile.count);
  load(dy, KEPT, a.x.dy, query_rows(heads, tile.row), (int)tile.first, (int)tile.count);
  struct Visible visible = visible_keys(heads, a.positions, tile, SLICE_ROW);
  struct QueryStats stats[2];
  load_stats(stats, heads, a.x, tile, SLICE_ROW);
  int first = (int)tile.first_key, end = (int)tile.end_key;
  float dq[SLICE_STRIPS_MAX][4] = {{0.0f}};

  const struct Span* span = a.spans + tile.first_span;
  for (int turn = first; turn < end; turn += STREAMED) {
    __syncthreads();
    load_turn(k, in_batch(heads, a.x.k), span, turn, first, end);
    span = load_turn(v, in_batch(heads, a.x.v), span, turn, first, end);
    __syncthreads();
    if (SLICE_ROW >= tile.count) continue;

    float scores[SCORE_STRIPS_MAX][4] = {{0.0f}}, d[SCORE_STRIPS_MAX][4] = {{0.0f}};
    dots(scores, q, k);
    dots(d, dy, v);
    kept_score_gradients(heads, scores, d, STREAMED_STRIPS, visible, turn, stats);
    add_weighted(dq, d, k);
  }
  store_query_gradients(heads, a.dq, tile, SLICE_ROW, dq);
}

// Keeps keys and values, and streams queries that see them: of their own segment, and of the
// segments that descend from it.
KERNEL(attend_keys_backward, BACKWARD_THREADS, struct Heads heads; const struct KeyTile* tiles;
       const struct Span* spans; struct Backward x; struct KeyGradients to;) {
  struct Heads heads = a.heads;
  struct KeyTile tile = a.tiles[blockIdx.x];
  float *k = shared, *v = k + KEPT * PITCH, *q = v + KEPT * PITCH, *dy = q + STREAMED * PITCH;
  // The spare floats after a streamed query hold its statistics.
  struct QueryStats* stats = (struct QueryStats*)(q + PITCH - 4);
  load(k, KEPT, a.x.k, key_rows(heads, tile.row), 0, (int)tile.count);
  load(v, KEPT, a.x.v, key_rows(heads, tile.row), 0, (int)tile.count);
  float dk[SLICE_STRIPS_MAX][4] = {{0.0f}}, dv[SLICE_STRIPS_MAX][4] = {{0.0f}};

  for (int s = (int)tile.first_span; s < (int)tile.end_span; s++) {
    struct Span readers = a.spans[s];
    struct HeadRows queries = query_rows(heads, readers.at);
    struct Visible visible = visible_queries(heads, readers, (int)tile.position + SLICE_ROW);
    int rows = (int)(readers.tokens * heads.group);
    for (int turn = 0; turn < rows; turn += STREAMED) {
      int count = lesser(STREAMED, rows - turn);
      __syncthreads();
      load(q, STREAMED, a.x.q, queries, turn, count);
      load(dy, STREAMED, a.x.dy, queries, turn, count);
      EACH_IN_BLOCK(i, STREAMED) stats[i * (PITCH / 2)] = a.x.stats[index_of(queries, turn + lesser(i, count - 1))];
      __syncthreads();
      if (SLICE_ROW >= (int)tile.count) continue;

      float weights[SCORE_STRIPS_MAX][4] = {{0.0f}}, d[SCORE_STRIPS_MAX][4] = {{0.0f}};
      dots(weights, k, q);
      dots(d, v, dy);
      streamed_score_gradients(heads, weights, d, STREAMED_STRIPS, visible, turn, stats, PITCH / 2);
      add_weighted(dv, weights, dy);
      add_weighted(dk, d, q);
    }
  }
  // Read again, since the loop has no registers to spare for it.
  store_key_gradients(heads, a.to, a.tiles[blockIdx.x], dk, dv);
}
