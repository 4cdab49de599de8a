// The loads and products of the fast attention kernels, which work in FlashAttention 2's manner: tiles
// of bf16 are copied to shared memory while earlier ones are multiplied. DIM is a multiple of 8, up to 256.

#define FLASH_THREADS 128
// A row is padded with zeros to whole multiplications, and then by 16 bytes, which put the 8 rows of a
// matrix in different banks.
#define FLASH_DIM ((DIM + 15) / 16 * 16)
#define FLASH_PITCH (FLASH_DIM + 8)
#define FLASH_CHUNKS (FLASH_DIM / 8)

// Gives a thread the `row` and `col` of each of its 16-byte chunks in a tile of `capacity` rows. The
// last `row` may lie outside.
#define EACH_CHUNK(row, col, capacity) \
  UNROLL for (int chunk = 0; chunk < (capacity) * FLASH_CHUNKS; chunk += FLASH_THREADS) \
    for (int once = 1, row = chunk_row(chunk), col = chunk_col(chunk); once; once = 0)

// Where rows divide the block evenly, a thread's chunks are a constant apart.
DEVICE int chunk_row(unsigned first) {
  if (FLASH_THREADS % FLASH_CHUNKS == 0) return (int)(first / FLASH_CHUNKS) + (int)(threadIdx.x / FLASH_CHUNKS);
  return (int)((first + threadIdx.x) / FLASH_CHUNKS);
}

DEVICE int chunk_col(unsigned first) { return (int)((first % FLASH_CHUNKS + threadIdx.x) % FLASH_CHUNKS * 8); }

// Starts to fill `capacity` rows: `count` from `from`, and zeros.
DEVICE void fetch_rows(bf16* to, int capacity, const void* from, struct HeadRows rows, int first, int count) {
  EACH_CHUNK(row, col, capacity) {
    if (capacity * FLASH_CHUNKS % FLASH_THREADS && row >= capacity) continue;
    const bf16* values = (const bf16*)from + index_of(rows, first + row) * DIM + col;
    copy16_async(to + row * FLASH_PITCH + col, values, row < count && col < DIM);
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
    EACH_CHUNK(row, col, capacity) {
      if (row < filled || row >= reach) continue;
      copy16_async(to + row * FLASH_PITCH + col, from + (row * source.stride + col), row >= first && row < end && col < DIM);
    }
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
