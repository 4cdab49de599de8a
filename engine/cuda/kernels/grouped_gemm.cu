// Grouped GEMMs: c[row][col] (+)= sum of left[row][k] * right[col][k], for each expert's run of slots.
// Each result is one sum in the order of k, wherever its row lies, so a slot does not depend on its batch.

// The values of `mode`. The slots are the rows, but for a weight's gradient, where they are k.
#define GROUPED_FORWARD 0
#define GROUPED_INPUT_GRADIENT 1
#define GROUPED_WEIGHT_GRADIENT 2

#define GROUPED_ROWS 64

// Of `rows` and `depth`, the one that the slots stand for is not read.
struct GroupedGemm {
  struct Groups groups;
  struct Values c, left, right;
  i64 rows, cols, depth, left_stride, right_stride, add;
};

// A block's tile. Its operands start at its corner, and its sizes reach to the end of its expert's GEMM.
struct GroupedTile { struct Values c, left, right; i64 rows, cols, depth; };

// Expert e's tiles of slots start at e + its first slot / GROUPED_ROWS, which leaves room for them all.
DEVICE i64 first_tile_of(struct Groups groups, i64 expert) { return groups.table[expert] / GROUPED_ROWS + expert; }

// A tile with no rows or no depth has nothing to do.
DEVICE struct GroupedTile tile_of_block(struct GroupedGemm gemm, int mode, i64 tile_cols) {
  i64 across = (gemm.cols + tile_cols - 1) / tile_cols, down = blockIdx.x / across, col = blockIdx.x % across * tile_cols;
  struct GroupedTile tile;
  tile.cols = gemm.cols - col;
  if (mode == GROUPED_WEIGHT_GRADIENT) {
    i64 each = (gemm.rows + GROUPED_ROWS - 1) / GROUPED_ROWS, expert = down / each, row = down % each * GROUPED_ROWS;
    i64 slot = gemm.groups.table[expert];
    tile.rows = gemm.rows - row;
    tile.depth = gemm.groups.table[expert + 1] - slot;
    tile.c = values_after(gemm.c, (expert * gemm.rows + row) * gemm.cols + col);
    tile.left = values_after(gemm.left, slot * gemm.left_stride + row);
    tile.right = values_after(gemm.right, slot * gemm.right_stride + col);
    return tile;
  }
  i64 expert = 0, end = gemm.groups.experts;
  while (end - expert > 1) {
    i64 middle = (expert + end) / 2;
    if (first_tile_of(gemm.groups, middle) <= down) expert = middle;
    else end = middle;
  }
  i64 slot = gemm.groups.table[expert] + (down - first_tile_of(gemm.groups, expert)) * GROUPED_ROWS;
  tile.rows = gemm.groups.table[expert + 1] - slot;
  tile.depth = gemm.depth;
  tile.c = values_after(gemm.c, slot * gemm.cols + col);
  tile.left = values_after(gemm.left, slot * gemm.left_stride);
  tile.right = values_after(gemm.right, mode == GROUPED_FORWARD ? (expert * gemm.cols + col) * gemm.right_stride
                                                                : expert * gemm.depth * gemm.right_stride + col);
  return tile;
}

// The plain kernel takes any sizes and dtypes. Its tiles are square, and a thread has 4 x 4 results.
#define PLAIN_DEPTH 16
#define PLAIN_STRIDE (GROUPED_ROWS + 1)

// Fills `to`, as [k][row], from step `first` of the depth on. A `transposed` operand's stored rows are k.
DEVICE void stage_plain(float* to, struct Values from, i64 stride, int transposed, i64 rows, i64 first, i64 depth,
                        i64 rounds) {
  EACH_IN_BLOCK(i, GROUPED_ROWS * PLAIN_DEPTH) {
    int row = transposed ? i % GROUPED_ROWS : i / PLAIN_DEPTH, k = transposed ? i / GROUPED_ROWS : i % PLAIN_DEPTH;
    i64 at = transposed ? (first + k) * stride + row : row * stride + first + k;
    float x = row < rows && first + k < depth ? value_at(from, at) : 0.0f;
    to[k * PLAIN_STRIDE + row] = rounds ? low_bf16(pack_bf16(x, 0.0f)) : x;
  }
}

KERNEL(grouped_gemm_plain, 256, struct GroupedGemm gemm; i64 mode, rounds_to_bf16;) {
  struct GroupedTile tile = tile_of_block(a.gemm, (int)a.mode, GROUPED_ROWS);
  if (tile.rows <= 0 || tile.depth <= 0) return;
  ASSUME_GLOBAL(tile.c.tagged);
  ASSUME_GLOBAL(tile.left.tagged);
  ASSUME_GLOBAL(tile.right.tagged);
  float *left = shared, *right = shared + PLAIN_DEPTH * PLAIN_STRIDE, sums[4][4] = {{0.0f}};
  int row = threadIdx.x / 16, col = threadIdx.x % 16, is_inside = row < tile.rows && col < tile.cols;
  for (i64 first = 0; first < tile.depth; first += PLAIN_DEPTH) {
    stage_plain(left, tile.left, a.gemm.left_stride, a.mode == GROUPED_WEIGHT_GRADIENT, tile.rows, first, tile.depth,
                a.rounds_to_bf16);
    stage_plain(right, tile.right, a.gemm.right_stride, a.mode != GROUPED_FORWARD, tile.cols, first, tile.depth,
                a.rounds_to_bf16);
    __syncthreads();
    for (int k = 0; is_inside && k < PLAIN_DEPTH; k++) {
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int j = 0; j < 4; j++) {
          sums[i][j] += left[k * PLAIN_STRIDE + row + 16 * i] * right[k * PLAIN_STRIDE + col + 16 * j];
        }
      }
    }
    __syncthreads();
  }
  UNROLL for (int i = 0; i < 4; i++) {
    UNROLL for (int j = 0; j < 4; j++) {
      i64 at = (row + 16 * i) * a.gemm.cols + col + 16 * j;
      if (row + 16 * i < tile.rows && col + 16 * j < tile.cols) {
        set_value(tile.c, at, sums[i][j] + (a.gemm.add ? value_at(tile.c, at) : 0.0f));
      }
    }
  }
}

// The kernels on tensor cores take bf16 operands whose stored rows are whole aligned runs of eight values.
// Each of four warps has all of a tile's rows and 32 of its columns. Shared memory has two stages.
#define MMA_COLS 128
#define MMA_DEPTH 32
// Rows in shared memory are this much longer than their values, which puts eight of them in different banks.
#define MMA_PADDING 8
#define MMA_LEFT_VALUES (GROUPED_ROWS * (MMA_DEPTH + MMA_PADDING))
#define MMA_STAGE_VALUES (MMA_LEFT_VALUES + MMA_COLS * (MMA_DEPTH + MMA_PADDING))

// Starts to copy `size` rows of an operand, from step `first` of the depth on, in the order that they are stored.
DEVICE void stage_async(bf16* to, struct Values values, i64 stride, int transposed, int size, i64 rows, i64 first,
                        i64 depth) {
  const bf16* from = (const bf16*)(values.tagged - 1);
  int length = transposed ? size : MMA_DEPTH;
  EACH_IN_BLOCK(run, size * MMA_DEPTH / 8) {
    int line = run / (length / 8), along = run % (length / 8) * 8;
    int is_read = (transposed ? along : line) < rows && first + (transposed ? line : along) < depth;
    i64 at = transposed ? (first + line) * stride + along : line * stride + first + along;
    copy16_async(to + line * (length + MMA_PADDING) + along, from + (is_read ? at : 0), is_read);
  }
}

// Each eight lanes name the corner (`row`, `k`) of one 8 x 8 matrix of a staged operand.
DEVICE void load_fragments(unsigned m[4], const bf16* staged, int transposed, int size, int row, int k) {
  if (transposed) load_matrices_transposed(m, staged + (k + LANE % 8) * (size + MMA_PADDING) + row);
  else load_matrices(m, staged + (row + LANE % 8) * (MMA_DEPTH + MMA_PADDING) + k);
}

DEVICE void stage_both(struct GroupedGemm gemm, struct GroupedTile tile, int mode, i64 first) {
  bf16* stage = (bf16*)shared + first / MMA_DEPTH % 2 * MMA_STAGE_VALUES;
  stage_async(stage, tile.left, gemm.left_stride, mode == GROUPED_WEIGHT_GRADIENT, GROUPED_ROWS, tile.rows, first, tile.depth);
  stage_async(stage + MMA_LEFT_VALUES, tile.right, gemm.right_stride, mode != GROUPED_FORWARD, MMA_COLS, tile.cols, first,
              tile.depth);
}

DEVICE void store_pair(struct Values c, i64 at, float low, float high, i64 add) {
  if (add) low += value_at(c, at), high += value_at(c, at + 1);
  if (holds_bf16(c)) *(unsigned*)(c.tagged - 1 + 2 * at) = pack_bf16(low, high);
  else ((float*)c.tagged)[at] = low, ((float*)c.tagged)[at + 1] = high;
}

DEVICE void grouped_mma(struct GroupedGemm gemm, int mode) {
  struct GroupedTile tile = tile_of_block(gemm, mode, MMA_COLS);
  if (tile.rows <= 0 || tile.depth <= 0) return;
  float sums[4][4][4] = {{{0.0f}}};
  int col = 32 * WARP, low = LANE / 8 % 2 * 8, high = LANE / 16 * 8;
  stage_both(gemm, tile, mode, 0);
  for (i64 first = 0; first < tile.depth; first += MMA_DEPTH) {
    wait_for_copies();
    __syncthreads();
    if (first + MMA_DEPTH < tile.depth) stage_both(gemm, tile, mode, first + MMA_DEPTH);
    if (col >= tile.cols) continue;
    const bf16* stage = (const bf16*)shared + first / MMA_DEPTH % 2 * MMA_STAGE_VALUES;
    UNROLL for (int k = 0; k < MMA_DEPTH; k += 16) {
      unsigned right[2][4], left[4];
      UNROLL for (int j = 0; j < 2; j++) {
        load_fragments(right[j], stage + MMA_LEFT_VALUES, mode != GROUPED_FORWARD, MMA_COLS, col + 16 * j + high, k + low);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        if (16 * i >= tile.rows) continue;
        load_fragments(left, stage, mode == GROUPED_WEIGHT_GRADIENT, GROUPED_ROWS, 16 * i + low, k + high);
        UNROLL for (int j = 0; j < 4; j++) mma_bf16(sums[i][j], left, right[j / 2] + j % 2 * 2);
      }
    }
  }
  UNROLL for (int i = 0; i < 8; i++) {
    UNROLL for (int j = 0; j < 4; j++) {
      int row = 8 * i + LANE / 4, at = col + 8 * j + LANE % 4 * 2;
      if (row < tile.rows && at < tile.cols) {
        store_pair(tile.c, row * gemm.cols + at, sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1], gemm.add);
      }
    }
  }
}

KERNEL(grouped_forward, 128, struct GroupedGemm gemm;) { grouped_mma(a.gemm, GROUPED_FORWARD); }

KERNEL(grouped_input_gradient, 128, struct GroupedGemm gemm;) { grouped_mma(a.gemm, GROUPED_INPUT_GRADIENT); }

KERNEL(grouped_weight_gradient, 128, struct GroupedGemm gemm;) { grouped_mma(a.gemm, GROUPED_WEIGHT_GRADIENT); }
