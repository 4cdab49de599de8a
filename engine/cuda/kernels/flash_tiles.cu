// The loads and products of the fast attention kernels, which work in FlashAttention 2's manner: tiles
// of bf16 are copied to shared memory while earlier ones are multiplied. DIM is a multiple of 8, up to 256.

#define FLASH_THREADS 128
// A row is padded with zeros to whole multiplications, and then by 16 bytes, which put the 8 rows of a
// matrix in different banks.
#define FLASH_DIM ((DIM + 15) / 16 * 16)
#define FLASH_PITCH (FLASH_DIM + 8)
#define FLASH_CHUNKS (FLASH_DIM / 8)

// Gives a thread the `row` and `col` of each of its 16-byte chunks in the rows `first .. end` of a tile.
#define EACH_CHUNK(row, col, first, end) \
  _Pragma("unroll 1") for (int chunk = (first) * FLASH_CHUNKS + threadIdx.x, row, col; \
    row = (int)((unsigned)chunk / FLASH_CHUNKS), col = (int)((unsigned)chunk % FLASH_CHUNKS * 8), row < (end); \
    chunk += FLASH_THREADS)
// The same for a whole tile that the block divides evenly. A thread's chunks are then a constant apart.
#define IS_EVEN_TILE(capacity) (FLASH_THREADS % FLASH_CHUNKS == 0 && (capacity) * FLASH_CHUNKS % FLASH_THREADS == 0)
#define EACH_CHUNK_OF_EVEN_TILE(row, col, capacity) \
  UNROLL for (int done = 0, row = threadIdx.x / FLASH_CHUNKS, col = threadIdx.x % FLASH_CHUNKS * 8; done < (capacity); \
    done += FLASH_THREADS / FLASH_CHUNKS, row += FLASH_THREADS / FLASH_CHUNKS)

DEVICE void fetch_chunk(bf16* to, int row, int col, const bf16* from, int is_read) {
  copy16_async(to + row * FLASH_PITCH + col, from + col, is_read && col < DIM);
}

// Starts to fill `capacity` rows: `count` from `from`, and zeros.
DEVICE void fetch_rows(bf16* to, int capacity, const void* from, struct HeadRows rows, int first, int count) {
  const bf16* values = (const bf16*)from;
  if (IS_EVEN_TILE(capacity)) {
    EACH_CHUNK_OF_EVEN_TILE(row, col, capacity) fetch_chunk(to, row, col, values + index_of(rows, first + row) * DIM, row < count);
  } else {
    EACH_CHUNK(row, col, 0, capacity) fetch_chunk(to, row, col, values + index_of(rows, first + row) * DIM, row < count);
  }
}

// Starts to fill `capacity` rows with the keys or values from position `turn` on, and with zeros outside
// `first .. end`. They lie in `span` and those after it. Returns the last span that it read.
DEVICE const struct Span* fetch_turn(bf16* to, int capacity, struct KeySource source, const struct Span* span,
                                     int turn, int first, int end) {
  // From here on, these count rows. The first span fills the rows before `first`, and the last one those
  // from `end` on.
  first -= turn, end = lesser(end - turn, capacity);
  for (int filled = 0;; span++) {
    int reach = (int)(span->position + span->tokens) - turn;
    if (reach <= greater(first, filled)) continue;
    if (reach >= end) reach = capacity;
    const bf16* from = (const bf16*)key_at(source, *span, turn);
    if (IS_EVEN_TILE(capacity) && filled == 0 && first <= 0 && end == capacity && reach == capacity) {
      EACH_CHUNK_OF_EVEN_TILE(row, col, capacity) fetch_chunk(to, row, col, from + row * source.stride, 1);
      return span;
    }
    EACH_CHUNK(row, col, filled, reach) fetch_chunk(to, row, col, from + row * source.stride, row >= first && row < end);
    if (reach == capacity) return span;
    filled = reach;
  }
}

// Makes all that the block has fetched visible to it, and frees what it has read before.
DEVICE void await_tiles(void) {
  wait_for_copies();
  __syncthreads();
}

// Adds to `scores` the dot product of each of 16 `kept` rows with each streamed row.
DEVICE void flash_dots(float scores[][4], int strips, const bf16* kept, const bf16* streamed) {
  kept += LANE % 16 * FLASH_PITCH + LANE / 16 * 8;
  streamed += (LANE % 8 + LANE / 16 * 8) * FLASH_PITCH + LANE / 8 % 2 * 8;
  UNROLL for (int col = 0; col < FLASH_DIM; col += 16) {
    unsigned a[4], b[4];
    load_matrices(a, kept + col);
    UNROLL for (int n = 0; n < strips; n += 2) {
      load_matrices(b, streamed + 8 * n * FLASH_PITCH + col);
      mma_bf16(scores[n], a, b);
      mma_bf16(scores[n + 1], a, b + 2);
    }
  }
}

// Adds to `sums` the streamed rows from `first_col` on, each times its weight. Two strips of weights lie
// in the lanes just as the next multiplication takes them.
DEVICE void flash_add_weighted(float sums[][4], int sum_strips, int first_col, float weights[][4], int strips,
                               const bf16* streamed) {
  streamed += LANE % 16 * FLASH_PITCH + first_col + LANE / 16 * 8;
  UNROLL for (int n = 0; n < strips; n += 2) {
    unsigned a[4], b[4];
    UNROLL for (int i = 0; i < 4; i++) a[i] = pack_bf16(weights[n + i / 2][i % 2 * 2], weights[n + i / 2][i % 2 * 2 + 1]);
    UNROLL for (int strip = 0; strip < sum_strips; strip += 2) {
      if (!IS_IN_HEAD(first_col + 8 * strip)) continue;
      load_matrices_transposed(b, streamed + 8 * n * FLASH_PITCH + 8 * strip);
      mma_bf16(sums[strip], a, b);
      mma_bf16(sums[strip + 1], a, b + 2);
    }
  }
}
