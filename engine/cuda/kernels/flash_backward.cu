// The fast backward kernels. Each gradient is summed by one block, or from a few blocks' parts in a fixed
// order, so it has the same bits every time. That takes the scores twice: once for the queries' gradients,
// and once for those of the keys and values.
//
// Shared memory has the kept rows and two stages of streamed ones: one arrives while the other is
// multiplied. Its rows are pairs, of a key and its value or of a query and its output's gradient. With
// one padding for both, the tiles fit in every GPU's 99 KiB.

#define FLASH_KEPT (DIM <= 128 ? 128 : 32)
#define PAIR_PITCH (2 * FLASH_DIM + 8)
#define QUERIES_THREADS 128
#define QUERIES_STREAMED 32
#define KEYS_THREADS (2 * FLASH_KEPT * SLICES)
#define KEYS_STREAMED (DIM <= 64 ? 64 : 32)

// The first or the `second` of each kept pair.
DEVICE struct SharedTile kept_tile(int threads, int second) {
  struct SharedTile tile = {(bf16*)shared + second * FLASH_DIM, FLASH_KEPT, PAIR_PITCH, threads};
  return tile;
}

DEVICE struct SharedTile streamed_tile(int threads, int capacity, int stage, int second) {
  struct SharedTile tile = from_row(kept_tile(threads, second), FLASH_KEPT + stage * capacity);
  tile.capacity = capacity;
  return tile;
}

#define STREAMED_KEYS(stage, second) streamed_tile(QUERIES_THREADS, QUERIES_STREAMED, stage, second)
#define STREAMED_QUERIES(stage, second) streamed_tile(KEYS_THREADS, KEYS_STREAMED, stage, second)

DEVICE const struct Span* fetch_keys_and_values(int stage, struct Heads heads, struct Backward x,
                                                const struct Span* span, int turn, int end) {
  fetch_turn(STREAMED_KEYS(stage, 0), in_batch(heads, x.k), span, turn, turn, end);
  return fetch_turn(STREAMED_KEYS(stage, 1), in_batch(heads, x.v), span, turn, turn, end);
}

// Keeps queries and their outputs' gradients, and streams the keys and values that they see.
KERNEL(flash_queries_backward, RESIDENT(QUERIES_THREADS, 2), struct Heads heads; const struct Tile* tiles;
       const struct Span* spans; const i64* positions; struct Backward x; void* dq;) {
  struct Heads heads = a.heads;
  struct Tile tile = a.tiles[blockIdx.x];
  int first = (int)tile.first_key, end = (int)tile.end_key, count = (int)tile.count;
  int warp_row = QUERY_BANDS * SLICE_ROW, strips = QUERIES_STREAMED / 8;
  struct SharedTile q = kept_tile(QUERIES_THREADS, 0), dy = kept_tile(QUERIES_THREADS, 1);
  fetch_rows(q, a.x.q, query_rows(heads, tile.row), (int)tile.first, count);
  fetch_rows(dy, a.x.dy, query_rows(heads, tile.row), (int)tile.first, count);
  const struct Span* span = fetch_keys_and_values(0, heads, a.x, a.spans + tile.first_span, first, end);
  struct Visible visible[BANDS_MAX];
  struct QueryStats stats[BANDS_MAX][2];
  EACH_BAND(band, QUERY_BANDS) {
    visible[band] = visible_keys(heads, a.positions, tile, warp_row + 16 * band);
    load_stats(stats[band], heads, a.x, tile, warp_row + 16 * band);
  }
  float dq[BANDS_MAX][HEAD_STRIPS_MAX][4] = {{{0.0f}}};

  for (int turn = first, stage = 0; turn < end; turn += QUERIES_STREAMED, stage ^= 1) {
    await_tiles();
    if (turn + QUERIES_STREAMED < end) span = fetch_keys_and_values(stage ^ 1, heads, a.x, span, turn + QUERIES_STREAMED, end);
    if (warp_row >= count) continue;

    float scores[BANDS_MAX][SCORE_STRIPS_MAX][4] = {{{0.0f}}}, d[BANDS_MAX][SCORE_STRIPS_MAX][4] = {{{0.0f}}};
    flash_dots(scores, QUERY_BANDS, strips, from_row(q, warp_row), STREAMED_KEYS(stage, 0));
    flash_dots(d, QUERY_BANDS, strips, from_row(dy, warp_row), STREAMED_KEYS(stage, 1));
    EACH_BAND(band, QUERY_BANDS) kept_score_gradients(heads, scores[band], d[band], strips, visible[band], turn, stats[band]);
    flash_add_weighted(dq, QUERY_BANDS, SLICE_STRIPS, SLICE_COL, packed(d, QUERY_BANDS, strips), strips, STREAMED_KEYS(stage, 0));
  }
  // Read again, since the loop has no registers to spare for it.
  EACH_BAND(band, QUERY_BANDS) store_query_gradients(heads, a.dq, a.tiles[blockIdx.x], warp_row + 16 * band, dq[band]);
}

// The padding after a streamed pair holds the query's statistics.
DEVICE struct QueryStats* streamed_stats(int stage) { return (struct QueryStats*)(STREAMED_QUERIES(stage, 1).rows + FLASH_DIM); }

// Starts to fill a stage with the queries of `readers` from row `turn` on.
DEVICE void fetch_readers(int stage, struct Heads heads, struct Backward x, struct Span readers, int turn) {
  struct HeadRows rows = query_rows(heads, readers.at);
  int count = (int)readers.tokens * (int)heads.group - turn, i = threadIdx.x;
  fetch_rows(STREAMED_QUERIES(stage, 0), x.q, rows, turn, count);
  fetch_rows(STREAMED_QUERIES(stage, 1), x.dy, rows, turn, count);
  if (i < KEYS_STREAMED) copy8_async(streamed_stats(stage) + i * (PAIR_PITCH / 4), x.stats + index_of(rows, turn + i), i < count);
}

// Keeps keys and values, and streams queries that see them: of their own segment, and of the
// segments that descend from it.
KERNEL(flash_keys_backward, RESIDENT(KEYS_THREADS, 256 / KEYS_THREADS), struct Heads heads;
       const struct KeyTile* tiles; const struct Span* spans; struct Backward x; struct KeyGradients to;) {
  struct Heads heads = a.heads;
  struct KeyTile tile = a.tiles[blockIdx.x];
  int span = (int)tile.first_span, end_span = (int)tile.end_span, count = (int)tile.count;
  int position = (int)tile.position + SLICE_ROW, strips = KEYS_STREAMED / 8, group = (int)heads.group;
  struct SharedTile k = kept_tile(KEYS_THREADS, 0), v = kept_tile(KEYS_THREADS, 1);
  fetch_rows(k, a.x.k, key_rows(heads, tile.row), 0, count);
  fetch_rows(v, a.x.v, key_rows(heads, tile.row), 0, count);
  fetch_readers(0, heads, a.x, a.spans[span], 0);
  float dk[1][HEAD_STRIPS_MAX][4] = {{{0.0f}}}, dv[1][HEAD_STRIPS_MAX][4] = {{{0.0f}}};

  for (int next = 0, stage = 0; span < end_span; stage ^= 1) {
    struct Span readers = a.spans[span];
    int turn = next;
    next += KEYS_STREAMED;
    if (next >= (int)readers.tokens * group) span++, next = 0;
    await_tiles();
    if (span < end_span) fetch_readers(stage ^ 1, heads, a.x, a.spans[span], next);
    // The first queries of the keys' own segment come before all the keys of the later warps.
    if (SLICE_ROW >= count || turn + KEYS_STREAMED <= (position - (int)readers.position) * group) continue;

    struct SharedTile q = STREAMED_QUERIES(stage, 0), dy = STREAMED_QUERIES(stage, 1);
    float weights[1][SCORE_STRIPS_MAX][4] = {{{0.0f}}}, d[1][SCORE_STRIPS_MAX][4] = {{{0.0f}}};
    flash_dots(weights, 1, strips, from_row(k, SLICE_ROW), q);
    flash_dots(d, 1, strips, from_row(v, SLICE_ROW), dy);
    struct Visible visible = visible_queries(heads, readers, position);
    streamed_score_gradients(heads, weights[0], d[0], strips, visible, turn, streamed_stats(stage), PAIR_PITCH / 4);
    flash_add_weighted(dv, 1, SLICE_STRIPS, SLICE_COL, packed(weights, 1, strips), strips, dy);
    flash_add_weighted(dk, 1, SLICE_STRIPS, SLICE_COL, packed(d, 1, strips), strips, q);
  }
  // Read again, since the loop has no registers to spare for it.
  store_key_gradients(heads, a.to, a.tiles[blockIdx.x], dk[0], dv[0]);
}
