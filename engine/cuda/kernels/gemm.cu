// Batch-invariant GEMMs: y (+)= x * w^T, where both have rows of `depth` values. Each result adds its
// terms in an order that depends only on `depth`, which cuBLAS does not promise.

struct Product { struct Values y, x, w; i64 rows, cols, depth, y_stride, x_stride, w_stride, add; };

DEVICE void set_result(struct Product p, i64 row, i64 col, float sum) {
  if (row >= p.rows || col >= p.cols) return;
  i64 at = row * p.y_stride + col;
  set_value(p.y, at, p.add ? value_at(p.y, at) + sum : sum);
}

// A block of 256 threads for each 16 x 16 results, for any dtype and alignment.
KERNEL(gemm_invariant, 256, struct Product p;) {
  float *x = shared, *w = shared + 16 * 17, sum = 0.0f;
  int down = (int)threadIdx.x / 16, across = (int)threadIdx.x % 16;
  i64 first_row = (i64)blockIdx.y * 16, first_col = (i64)blockIdx.x * 16;
  for (i64 term = across; term - across < a.p.depth; term += 16) {
    int has_x = term < a.p.depth && first_row + down < a.p.rows, has_w = term < a.p.depth && first_col + down < a.p.cols;
    x[down * 17 + across] = has_x ? value_at(a.p.x, (first_row + down) * a.p.x_stride + term) : 0.0f;
    w[down * 17 + across] = has_w ? value_at(a.p.w, (first_col + down) * a.p.w_stride + term) : 0.0f;
    __syncthreads();
    UNROLL for (int i = 0; i < 16; i++) sum = fmaf(x[down * 17 + i], w[across * 17 + i], sum);
    __syncthreads();
  }
  set_result(a.p, first_row + down, first_col + across, sum);
}

// The tensor cores' version takes tiles of 128 rows by 64 terms. In shared memory a row has 8 more
// values, so that the rows which `load_matrices` reads together fall in different banks.
#define GEMM_TILE 128
#define GEMM_TERMS 64
#define GEMM_PITCH (GEMM_TERMS + 8)
#define GEMM_TILE_LEN (GEMM_TILE * GEMM_PITCH)

// Starts copying a tile, with zeros beyond the matrix.
DEVICE void fetch_gemm_tile(bf16* to, struct Values matrix, i64 stride, i64 first_row, i64 rows, i64 first_term, i64 depth) {
  const bf16* from = (const bf16*)(matrix.tagged - 1);
  int term = (int)threadIdx.x % 8 * 8;
  UNROLL for (int band = 0; band < GEMM_TILE; band += 32) {
    int row = band + (int)threadIdx.x / 8, is_inside = first_row + row < rows && first_term + term < depth;
    copy16_async(to + row * GEMM_PITCH + term, is_inside ? from + (first_row + row) * stride + first_term + term : from, is_inside);
  }
}

DEVICE void fetch_gemm_tiles(struct Product p, bf16* to, i64 first_term) {
  fetch_gemm_tile(to, p.x, p.x_stride, (i64)blockIdx.y * GEMM_TILE, p.rows, first_term, p.depth);
  fetch_gemm_tile(to + GEMM_TILE_LEN, p.w, p.w_stride, (i64)blockIdx.x * GEMM_TILE, p.cols, first_term, p.depth);
}

// For aligned bf16 operands. Each of 8 warps has 64 x 32 results, and the next tiles load meanwhile.
KERNEL(gemm_invariant_wide, RESIDENT(256, 1), struct Product p;) {
  bf16* tiles = (bf16*)shared;
  int warp_row = WARP / 4 * 64, warp_col = WARP % 4 * 32;
  i64 first_row = (i64)blockIdx.y * GEMM_TILE + warp_row, first_col = (i64)blockIdx.x * GEMM_TILE + warp_col;
  int has_results = first_row < a.p.rows && first_col < a.p.cols, stage = 0;
  float sums[4][4][4] = {{{0}}};
  fetch_gemm_tiles(a.p, tiles, 0);
  for (i64 first_term = 0; first_term < a.p.depth; first_term += GEMM_TERMS, stage ^= 1) {
    wait_for_copies();
    __syncthreads();
    if (first_term + GEMM_TERMS < a.p.depth) {
      fetch_gemm_tiles(a.p, tiles + (stage ^ 1) * 2 * GEMM_TILE_LEN, first_term + GEMM_TERMS);
    }
    if (!has_results) continue;
    const bf16* x = tiles + stage * 2 * GEMM_TILE_LEN + (warp_row + LANE % 16) * GEMM_PITCH + LANE / 16 * 8;
    const bf16* w = tiles + (stage * 2 + 1) * GEMM_TILE_LEN + (warp_col + LANE / 16 * 8 + LANE % 8) * GEMM_PITCH + LANE / 8 % 2 * 8;
    UNROLL for (int term = 0; term < GEMM_TERMS; term += 16) {
      unsigned left[4], right[2][4];
      UNROLL for (int n = 0; n < 2; n++) load_matrices(right[n], w + 16 * n * GEMM_PITCH + term);
      UNROLL for (int m = 0; m < 4; m++) {
        load_matrices(left, x + 16 * m * GEMM_PITCH + term);
        UNROLL for (int n = 0; n < 4; n++) mma_bf16(sums[m][n], left, &right[n / 2][n % 2 * 2]);
      }
    }
  }
  UNROLL for (int m = 0; m < 4; m++) {
    UNROLL for (int n = 0; n < 4; n++) {
      UNROLL for (int e = 0; e < 4; e++) {
        set_result(a.p, first_row + 16 * m + LANE / 4 + e / 2 * 8, first_col + 8 * n + LANE % 4 * 2 + e % 2, sums[m][n][e]);
      }
    }
  }
}
