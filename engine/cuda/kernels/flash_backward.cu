// The fast backward kernels. Each gradient is summed by one block, or from a few blocks' parts in a fixed
// order, so it has the same bits every time. That takes the scores twice: once for the queries' gradients,
// and once for those of the keys and values. Shared memory has two stages of streamed rows: one arrives
// while the other is multiplied.

#define FLASH_KEPT (64 / SLICES)
#define FLASH_STREAMED (DIM <= 64 ? 64 : 32)
#define FLASH_STRIPS (FLASH_STREAMED / 8)
#define FLASH_BACKWARD_THREADS RESIDENT(FLASH_THREADS, 2)
#define KEPT_TILE(i) ((bf16*)shared + (i) * FLASH_KEPT * FLASH_PITCH)
#define STREAMED_TILE(stage, i) (KEPT_TILE(2) + (2 * (stage) + (i)) * FLASH_STREAMED * FLASH_PITCH)

DEVICE const struct Span* fetch_keys_and_values(int stage, struct Heads heads, struct Backward x,
                                                const struct Span* span, int turn, int end) {
  fetch_turn(STREAMED_TILE(stage, 0), FLASH_STREAMED, in_batch(heads, x.k), span, turn, turn, end);
  return fetch_turn(STREAMED_TILE(stage, 1), FLASH_STREAMED, in_batch(heads, x.v), span, turn, turn, end);
}

// Keeps queries and their outputs' gradients, and streams the keys and values that they see.
KERNEL(flash_queries_backward, FLASH_BACKWARD_THREADS, struct Heads heads; const struct Tile* tiles;
       const struct Span* spans; const i64* positions; struct Backward x; void* dq;) {
  struct Heads heads = a.heads;
  struct Tile tile = a.tiles[blockIdx.x];
  int first = (int)tile.first_key, end = (int)tile.end_key, count = (int)tile.count;
  bf16 *q = KEPT_TILE(0), *dy = KEPT_TILE(1);
  fetch_rows(q, FLASH_KEPT, a.x.q, query_rows(heads, tile.row), (int)tile.first, count);
  fetch_rows(dy, FLASH_KEPT, a.x.dy, query_rows(heads, tile.row), (int)tile.first, count);
  const struct Span* span = fetch_keys_and_values(0, heads, a.x, a.spans + tile.first_span, first, end);
  struct Visible visible = visible_keys(heads, a.positions, tile, SLICE_ROW);
  struct QueryStats stats[2];
  load_stats(stats, heads, a.x, tile);
  float dq[SLICE_STRIPS_MAX][4] = {{0.0f}};

  for (int turn = first, stage = 0; turn < end; turn += FLASH_STREAMED, stage ^= 1) {
    await_tiles();
    if (turn + FLASH_STREAMED < end) span = fetch_keys_and_values(stage ^ 1, heads, a.x, span, turn + FLASH_STREAMED, end);
    if (SLICE_ROW >= count) continue;

    const bf16 *k = STREAMED_TILE(stage, 0), *v = STREAMED_TILE(stage, 1);
    float scores[SCORE_STRIPS_MAX][4] = {{0.0f}}, d[SCORE_STRIPS_MAX][4] = {{0.0f}};
    flash_dots(scores, FLASH_STRIPS, q + SLICE_ROW * FLASH_PITCH, k);
    flash_dots(d, FLASH_STRIPS, dy + SLICE_ROW * FLASH_PITCH, v);
    kept_score_gradients(heads, scores, d, FLASH_STRIPS, visible, turn, stats);
    flash_add_weighted(dq, SLICE_STRIPS, SLICE_COL, d, FLASH_STRIPS, k);
  }
  store_query_gradients(heads, a.dq, tile, dq);
}

// The padding after a streamed query holds its statistics.
DEVICE struct QueryStats* streamed_stats(int stage) { return (struct QueryStats*)(STREAMED_TILE(stage, 0) + FLASH_DIM); }

// Starts to fill a stage with the queries of `readers` from row `turn` on.
DEVICE void fetch_readers(int stage, struct Heads heads, struct Backward x, struct Span readers, int turn) {
  struct HeadRows rows = query_rows(heads, readers.at);
  int count = (int)readers.tokens * (int)heads.group - turn, i = threadIdx.x;
  fetch_rows(STREAMED_TILE(stage, 0), FLASH_STREAMED, x.q, rows, turn, count);
  fetch_rows(STREAMED_TILE(stage, 1), FLASH_STREAMED, x.dy, rows, turn, count);
  if (i < FLASH_STREAMED) copy8_async(streamed_stats(stage) + i * (FLASH_PITCH / 4), x.stats + index_of(rows, turn + i), i < count);
}

// Keeps keys and values, and streams queries that see them: of their own segment, and of the
// segments that descend from it.
KERNEL(flash_keys_backward, FLASH_BACKWARD_THREADS, struct Heads heads; const struct KeyTile* tiles;
       const struct Span* spans; struct Backward x; struct KeyGradients to;) {
  struct Heads heads = a.heads;
  struct KeyTile tile = a.tiles[blockIdx.x];
  int span = (int)tile.first_span, end_span = (int)tile.end_span, count = (int)tile.count;
  bf16 *k = KEPT_TILE(0), *v = KEPT_TILE(1);
  fetch_rows(k, FLASH_KEPT, a.x.k, key_rows(heads, tile.row), 0, count);
  fetch_rows(v, FLASH_KEPT, a.x.v, key_rows(heads, tile.row), 0, count);
  fetch_readers(0, heads, a.x, a.spans[span], 0);
  float dk[SLICE_STRIPS_MAX][4] = {{0.0f}}, dv[SLICE_STRIPS_MAX][4] = {{0.0f}};

  for (int next = 0, stage = 0; span < end_span; stage ^= 1) {
    struct Span readers = a.spans[span];
    int turn = next;
    next += FLASH_STREAMED;
    if (next >= (int)readers.tokens * (int)heads.group) span++, next = 0;
    await_tiles();
    if (span < end_span) fetch_readers(stage ^ 1, heads, a.x, a.spans[span], next);
    if (SLICE_ROW >= count) continue;

    const bf16 *q = STREAMED_TILE(stage, 0), *dy = STREAMED_TILE(stage, 1);
    float weights[SCORE_STRIPS_MAX][4] = {{0.0f}}, d[SCORE_STRIPS_MAX][4] = {{0.0f}};
    flash_dots(weights, FLASH_STRIPS, k + SLICE_ROW * FLASH_PITCH, q);
    flash_dots(d, FLASH_STRIPS, v + SLICE_ROW * FLASH_PITCH, dy);
    struct Visible visible = visible_queries(heads, readers, (int)tile.position + SLICE_ROW);
    streamed_score_gradients(heads, weights, d, FLASH_STRIPS, visible, turn, streamed_stats(stage), FLASH_PITCH / 4);
    flash_add_weighted(dv, SLICE_STRIPS, SLICE_COL, weights, FLASH_STRIPS, dy);
    flash_add_weighted(dk, SLICE_STRIPS, SLICE_COL, d, FLASH_STRIPS, q);
  }
  // Read again, since the loop has no registers to spare for it.
  store_key_gradients(heads, a.to, a.tiles[blockIdx.x], dk, dv);
}
