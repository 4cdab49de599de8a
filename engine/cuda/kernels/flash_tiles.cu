// The loads and products of the fast attention kernels, which work in FlashAttention 2's manner: tiles
// of bf16 are copied to shared memory while earlier ones are multiplied. DIM is a multiple of 8, up to 256.

// A row is padded with zeros to whole multiplications.
#define FLASH_DIM ((DIM + 15) / 16 * 16)
#define FLASH_CHUNKS (FLASH_DIM / 8)
// Where its registers allow, a warp keeps two bands of 16 queries, which halves its reads of the keys.
#define QUERY_BANDS (DIM <= 128 ? 2 : 1)
#define BANDS_MAX 2
#define EACH_BAND(band, bands) UNROLL for (int band = 0; band < (bands); band++)
#define HEAD_STRIPS_MAX 32

// `capacity` rows in shared memory, which a block of `threads` fills. Their `pitch` is an odd multiple of
// 16 bytes, which puts the 8 rows of a matrix in different banks. All but `rows` are constants.
struct SharedTile { bf16* rows; int capacity, pitch, threads; };

// Gives a thread the `row` and `col` of each of its 16-byte chunks in the rows `first .. end` of a tile.
#define EACH_CHUNK(row, col, tile, first, end) \
  _Pragma("unroll 1") for (int chunk = (first) * FLASH_CHUNKS + threadIdx.x, row, col; \
    row = (int)((unsigned)chunk / FLASH_CHUNKS), col = (int)((unsigned)chunk % FLASH_CHUNKS * 8), row < (end); \
    chunk += tile.threads)
// The same for a whole tile that the block divides evenly. A thread's chunks are then a constant apart.
#define IS_EVEN(tile) (tile.threads % FLASH_CHUNKS == 0 && tile.capacity * FLASH_CHUNKS % tile.threads == 0)
#define EACH_CHUNK_OF_EVEN(row, col, tile) \
  UNROLL for (int done = 0, row = threadIdx.x / FLASH_CHUNKS, col = threadIdx.x % FLASH_CHUNKS * 8; done < tile.capacity; \
    done += tile.threads / FLASH_CHUNKS, row += tile.threads / FLASH_CHUNKS)

DEVICE void fetch_chunk(struct SharedTile to, int row, int col, const bf16* from, int is_read) {
  copy16_async(to.rows + row * to.pitch + col, from + col, is_read && col < DIM);
}

// Starts to fill a tile with `count` rows of `from`, and zeros.
DEVICE void fetch_rows(struct SharedTile to, const void* from, struct HeadRows rows, int first, int count) {
  const bf16* values = (const bf16*)from;
  if (IS_EVEN(to)) {
    EACH_CHUNK_OF_EVEN(row, col, to) fetch_chunk(to, row, col, values + index_of(rows, first + row) * DIM, row < count);
  } else {
    EACH_CHUNK(row, col, to, 0, to.capacity) fetch_chunk(to, row, col, values + index_of(rows, first + row) * DIM, row < count);
  }
}

// Starts to fill a tile with the keys or values from position `turn` on, and with zeros outside
// `first .. end`. They lie in `span` and those after it. Returns the last span that it read.
DEVICE const struct Span* fetch_turn(struct SharedTile to, struct KeySource source, const struct Span* span, int turn,
                                     int first, int end) {
  // From here on, these count rows. The first span fills the rows before `first`, and the last one those
  // from `end` on.
  first -= turn, end = lesser(end - turn, to.capacity);
  for (int filled = 0;; span++) {
    int reach = (int)(span->position + span->tokens) - turn;
    if (reach <= greater(first, filled)) continue;
    if (reach >= end) reach = to.capacity;
    const bf16* from = (const bf16*)key_at(source, *span, turn);
    if (IS_EVEN(to) && filled == 0 && first <= 0 && end == to.capacity && reach == to.capacity) {
      EACH_CHUNK_OF_EVEN(row, col, to) fetch_chunk(to, row, col, from + row * source.stride, 1);
      return span;
    }
    EACH_CHUNK(row, col, to, filled, reach) fetch_chunk(to, row, col, from + row * source.stride, row >= first && row < end);
    if (reach == to.capacity) return span;
    filled = reach;
  }
}

// Makes all that the block has fetched visible to it, and frees what it has read before.
DEVICE void await_tiles(void) {
  wait_for_copies();
  __syncthreads();
}

// A tile without its first `rows`.
DEVICE struct SharedTile from_row(struct SharedTile tile, int rows) {
  tile.rows += rows * tile.pitch;
  return tile;
}

// Adds to `scores` the dot product of each row in the first `bands` of `kept` with each streamed row.
DEVICE void flash_dots(float scores[][SCORE_STRIPS_MAX][4], int bands, int strips, struct SharedTile kept,
                       struct SharedTile streamed) {
  const bf16* left = kept.rows + LANE % 16 * kept.pitch + LANE / 16 * 8;
  const bf16* right = streamed.rows + (LANE % 8 + LANE / 16 * 8) * streamed.pitch + LANE / 8 % 2 * 8;
  UNROLL for (int col = 0; col < FLASH_DIM; col += 16) {
    unsigned a[BANDS_MAX][4], b[4];
    EACH_BAND(band, bands) load_matrices(a[band], left + 16 * band * kept.pitch + col);
    UNROLL for (int n = 0; n < strips; n += 2) {
      load_matrices(b, right + 8 * n * streamed.pitch + col);
      EACH_BAND(band, bands) {
        mma_bf16(scores[band][n], a[band], b);
        mma_bf16(scores[band][n + 1], a[band], b + 2);
      }
    }
  }
}

// Weights in bf16, as the left operands of multiplications: one for each band and each 16 streamed rows.
struct PackedWeights { unsigned operands[BANDS_MAX][SCORE_STRIPS_MAX / 2][4]; };

// Two strips of weights lie in the lanes just as a multiplication takes them.
DEVICE struct PackedWeights packed(float weights[][SCORE_STRIPS_MAX][4], int bands, int strips) {
  struct PackedWeights to = {{{{0}}}};
  EACH_BAND(band, bands) EACH_IN_STRIPS(n, i, strips / 2) {
    const float* pair = weights[band][2 * n + i / 2] + i % 2 * 2;
    to.operands[band][n][i] = pack_bf16(pair[0], pair[1]);
  }
  return to;
}

// Adds to `sums` the streamed rows from `first_col` on, each times its weight.
DEVICE void flash_add_weighted(float sums[][HEAD_STRIPS_MAX][4], int bands, int sum_strips, int first_col,
                               struct PackedWeights weights, int strips, struct SharedTile streamed) {
  const bf16* right = streamed.rows + LANE % 16 * streamed.pitch + first_col + LANE / 16 * 8;
  UNROLL for (int n = 0; n < strips; n += 2) {
    unsigned b[4];
    UNROLL for (int strip = 0; strip < sum_strips; strip += 2) {
      if (!IS_IN_HEAD(first_col + 8 * strip)) continue;
      load_matrices_transposed(b, right + 8 * n * streamed.pitch + 8 * strip);
      EACH_BAND(band, bands) {
        mma_bf16(sums[band][strip], weights.operands[band][n / 2], b);
        mma_bf16(sums[band][strip + 1], weights.operands[band][n / 2], b + 2);
      }
    }
  }
}
