// The fast forward kernels. A block has four warps, and streams 64 keys in a turn.

#define FLASH_THREADS 128
#define FLASH_STREAMED 64
#define FLASH_PITCH (FLASH_DIM + 8)
// Without gradients, a warp has registers for the sums of a whole head.
#define HEAD_STRIPS (DIM / 8)

// What a warp takes: `bands` of a tile's `queries` from `row` on, and `strips` of each turn's keys from
// `key` on. If the tile `is_part`, its queries may see keys after its own.
struct WarpShare { int queries, row, bands, key, strips, is_part; };

// Streams a tile's keys from position `turn` on. The values arrive during the scores, and the next keys
// during the sums.
DEVICE void stream_pages(struct Heads heads, struct Forward x, struct Tile tile, const struct Span* span, int turn,
                         struct WarpShare own, struct OnlineSoftmax softmax[], float sums[][HEAD_STRIPS_MAX][4]) {
  struct SharedTile k = {(bf16*)shared, FLASH_STREAMED, FLASH_PITCH, FLASH_THREADS};
  struct SharedTile v = from_row(k, FLASH_STREAMED), q = from_row(v, FLASH_STREAMED);
  q.capacity = own.queries;
  struct KeySource keys = in_pages(heads, x.start, 0), values = in_pages(heads, x.start, 1);
  int first = (int)tile.first_key, end = end_of_keys(heads, x.positions, tile), count = (int)tile.count;
  if (first >= end) return;
  fetch_rows(q, x.q, query_rows(heads, tile.row), (int)tile.first, count);
  fetch_turn(k, keys, span, turn, first, end);
  struct Visible visible[BANDS_MAX];
  EACH_BAND(band, own.bands) visible[band] = visible_keys(heads, x.positions, tile, own.row + 16 * band);
  UNROLL for (int half = 0; half < 2 * own.is_part; half++) {
    int beyond = greater(0, visible[0].last[half] + 1 - end);
    visible[0].last[half] -= beyond;
    visible[0].count[half] = greater(0, visible[0].count[half] - beyond);
  }

  for (; turn < end; turn += FLASH_STREAMED) {
    int is_busy = own.row < count && turn + own.key < end;
    struct PackedWeights weights = {{{{0}}}};
    await_tiles();
    span = fetch_turn(v, values, span, turn, first, end);
    if (is_busy) {
      float scores[BANDS_MAX][SCORE_STRIPS_MAX][4] = {{{0.0f}}};
      flash_dots(scores, own.bands, own.strips, from_row(q, own.row), from_row(k, own.key));
      EACH_BAND(band, own.bands) {
        to_logits(heads, scores[band], 0, own.strips, visible[band], turn + own.key);
        to_weights(&softmax[band], scores[band], own.strips, sums[band], HEAD_STRIPS);
      }
      weights = packed(scores, own.bands, own.strips);
    }
    await_tiles();
    if (turn + FLASH_STREAMED < end) fetch_turn(k, keys, span, turn + FLASH_STREAMED, first, end);
    if (is_busy) flash_add_weighted(sums, own.bands, HEAD_STRIPS, 0, weights, own.strips, from_row(v, own.key));
  }
}

DEVICE struct Tile forward_tile(struct Forward x) {
  const struct Tile* tiles = x.tables->tiles;
  ASSUME_GLOBAL(tiles);
  return tiles[blockIdx.x];
}

// Attends from a tile of queries to all their keys. Turns start at multiples of 64, wherever the pages
// start, so a query's result has the same bits in any batch.
KERNEL(flash_forward, RESIDENT(FLASH_THREADS, 2), struct Heads heads; struct Forward x;) {
  struct Tile tile = forward_tile(a.x);
  const struct Span* spans = a.x.tables->spans;
  ASSUME_GLOBAL(spans);
  struct WarpShare own = {64 * QUERY_BANDS, 16 * QUERY_BANDS * WARP, QUERY_BANDS, 0, FLASH_STREAMED / 8, 0};
  struct OnlineSoftmax softmax[BANDS_MAX] = {NOTHING_SEEN, NOTHING_SEEN};
  float sums[BANDS_MAX][HEAD_STRIPS_MAX][4] = {{{0.0f}}};
  int turn = (int)tile.first_key / FLASH_STREAMED * FLASH_STREAMED;
  stream_pages(a.heads, a.x, tile, spans + tile.first_span, turn, own, softmax, sums);
  // Read again, since the loop has no registers to spare for it.
  tile = forward_tile(a.x);
  EACH_BAND(band, QUERY_BANDS) store_outputs(a.heads, a.x, tile, own.row + 16 * band, 0, softmax[band], sums[band], HEAD_STRIPS);
}

DEVICE struct Tile decode_tile(struct Forward x, int index) {
  const struct Tile* tiles = x.tables->decode_tiles;
  ASSUME_GLOBAL(tiles);
  return tiles[index];
}

// Where the partial results of a tile's `count` queries go.
struct Parts { struct HeadRows rows; int count; float *values, *log2_sums; };

DEVICE struct Parts parts_of(struct Heads heads, struct Forward x, int index) {
  struct Tile tile = decode_tile(x, index);
  struct Parts parts = {query_rows(heads, tile.part_row), (int)tile.count, x.tables->parts, x.tables->part_log2_sums};
  ASSUME_GLOBAL(parts.values);
  ASSUME_GLOBAL(parts.log2_sums);
  return parts;
}

// Stores the partial results of a tile whose warps have each taken 16 of its queries.
DEVICE void store_parts(struct Parts to, struct OnlineSoftmax softmax, float sums[][4]) {
  float factors[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int i = 16 * WARP + row_of(2 * half);
    struct Normalizer own = normalizer(softmax.most[half], lanes_sum(softmax.total[half], 4), MINUS_INFINITY);
    factors[half] = own.factor;
    if (i < to.count && LANE % 4 == 0) to.log2_sums[index_of(to.rows, i)] = own.log2_sum;
  }
  store_sums(to.values, 1, to.rows, 16 * WARP, to.count, 0, sums, HEAD_STRIPS, factors);
}

// The same if its warps have each taken a quarter of the keys. They meet in shared memory, where a row of
// sums is followed by its largest logit and its total.
DEVICE void join_and_store_parts(struct Parts to, struct OnlineSoftmax softmax, float sums[][4]) {
  __syncthreads();
  UNROLL for (int half = 0; half < 2; half++) {
    float* row = shared + (16 * WARP + row_of(2 * half)) * FLASH_PITCH;
    float total = lanes_sum(softmax.total[half], 4);
    if (row_of(2 * half) >= to.count) continue;
    EACH_IN_STRIPS(n, e, HEAD_STRIPS) if (e / 2 == half) row[col_of(n, e)] = sums[n][e];
    if (LANE % 4 == 0) row[DIM] = softmax.most[half], row[DIM + 1] = total;
  }
  __syncthreads();
  for (int i = WARP; i < to.count; i += 4) {
    const float* row = shared + i * FLASH_PITCH;
    float most = MINUS_INFINITY, total = 0.0f, weights[4];
    UNROLL for (int warp = 0; warp < 4; warp++) most = fmaxf(most, row[16 * warp * FLASH_PITCH + DIM]);
    UNROLL for (int warp = 0; warp < 4; warp++) {
      weights[warp] = fast_exp2(row[16 * warp * FLASH_PITCH + DIM] - shift_for(most));
      total += weights[warp] * row[16 * warp * FLASH_PITCH + DIM + 1];
    }
    struct Normalizer own = normalizer(most, total, MINUS_INFINITY);
    if (LANE == 0) to.log2_sums[index_of(to.rows, i)] = own.log2_sum;
    EACH_IN_WARP(col, DIM) {
      float sum = 0.0f;
      UNROLL for (int warp = 0; warp < 4; warp++) sum += weights[warp] * row[16 * warp * FLASH_PITCH + col];
      to.values[index_of(to.rows, i) * DIM + col] = sum * own.factor;
    }
  }
}

// Attends from decoded tokens to parts of their keys: from several to the prompt that they share, which
// is read once, or from one to its own. The blocks take the tiles in turn, however many there are.
KERNEL(flash_decode, RESIDENT(FLASH_THREADS, DIM <= 128 ? 3 : 2), struct Heads heads; struct Forward x;) {
  for (int index = blockIdx.x; index < a.x.tables->decode_tile_count; index += gridDim.x) {
    struct Tile tile = decode_tile(a.x, index);
    const struct Span* spans = a.x.tables->spans;
    ASSUME_GLOBAL(spans);
    struct OnlineSoftmax softmax = NOTHING_SEEN;
    struct WarpShare of_keys = {16, 0, 1, 16 * WARP, 2, 1}, of_queries = {64, 16 * WARP, 1, 0, FLASH_STREAMED / 8, 1};
    float sums[1][HEAD_STRIPS_MAX][4] = {{{0.0f}}};
    // The tile is read again for its results, since the loop has no registers to spare for it.
    if (tile.count <= 16) {
      stream_pages(a.heads, a.x, tile, spans + tile.first_span, (int)tile.first_key, of_keys, &softmax, sums);
      join_and_store_parts(parts_of(a.heads, a.x, index), softmax, sums[0]);
    } else {
      stream_pages(a.heads, a.x, tile, spans + tile.first_span, (int)tile.first_key, of_queries, &softmax, sums);
      store_parts(parts_of(a.heads, a.x, index), softmax, sums[0]);
    }
    __syncthreads();
  }
}

// A warp for each of `rows` queries of the decoded tokens, which merges its partial results in order.
KERNEL(flash_merge, RESIDENT(256, 4), struct Heads heads; struct Forward x; i64 rows;) {
  int row = (int)row_of_warp(), heads = (int)(a.heads.kv * a.heads.group), head = row % heads;
  if (row >= a.rows) return;
  struct ForwardTables tables = *a.x.tables;
  ASSUME_GLOBAL(tables.merges);
  ASSUME_GLOBAL(tables.part_rows);
  ASSUME_GLOBAL(tables.parts);
  ASSUME_GLOBAL(tables.part_log2_sums);
  struct Merge merge = tables.merges[row / heads];
  const i64* part_rows = tables.part_rows + merge.first;
  int count = (int)(merge.end - merge.first);
  float most = MINUS_INFINITY, total = 0.0f;
  EACH_IN_WARP(i, count) most = fmaxf(most, tables.part_log2_sums[part_rows[i] * heads + head]);
  most = lanes_max(most, 32);

  // A lane has four columns in each slice.
  float sums[2][4] = {{0.0f}};
  _Pragma("unroll 4") for (int i = 0; i < count; i++) {
    i64 part = part_rows[i] * heads + head;
    float weight = fast_exp2(tables.part_log2_sums[part] - shift_for(most));
    total += weight;
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      if (!IS_IN_HEAD(128 * slice + 4 * LANE)) continue;
      struct Words4 values = load16(tables.parts + part * DIM + 128 * slice + 4 * LANE);
      UNROLL for (int e = 0; e < 4; e++) sums[slice][e] += weight * __uint_as_float(values.w[e]);
    }
  }
  struct Normalizer own = normalizer(most, total, sink_of(a.x.sinks, head));
  i64 query = merge.row * heads + head;
  if (LANE == 0) a.x.logsumexp[query] = own.log2_sum * LN_2;
  UNROLL for (int slice = 0; slice < SLICES; slice++) {
    if (!IS_IN_HEAD(128 * slice + 4 * LANE)) continue;
    unsigned* out = (unsigned*)((bf16*)a.x.out + query * DIM + 128 * slice + 4 * LANE);
    out[0] = pack_bf16(sums[slice][0] * own.factor, sums[slice][1] * own.factor);
    out[1] = pack_bf16(sums[slice][2] * own.factor, sums[slice][3] * own.factor);
  }
}
