// The part of `shim.c` that stands in for the tensor cores and the wide and asynchronous
// instructions of `../../kernels/gpu.h`. Each refuses the addresses that a GPU would.

typedef unsigned short bf16;
struct Words4 { unsigned w[4]; };

static int is_aligned(const void* address, size_t bytes) {
  if ((size_t)address % bytes) fault = "a wide load, store or copy is not aligned";
  return (size_t)address % bytes == 0;
}

static int is_aligned_in_shared(const void* address, size_t bytes) {
  size_t offset = (size_t)address - (size_t)shared;
  int is_inside = offset < shared_bytes_given && offset + bytes <= shared_bytes_given;
  if (!is_inside) fault = "an address lies outside its shared memory";
  return is_inside && is_aligned(address, bytes);
}

static unsigned nearest_bf16(float x) {
  unsigned bits = __float_as_uint(x);
  return isnan(x) ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

DEVICE unsigned pack_bf16(float low, float high) { return nearest_bf16(low) | nearest_bf16(high) << 16; }

DEVICE float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

DEVICE struct Words4 load16(const void* from) {
  struct Words4 words = {{0}};
  if (is_aligned(from, 16)) memcpy(&words, from, 16);
  return words;
}

DEVICE void store16(void* to, struct Words4 words) {
  if (is_aligned(to, 16)) memcpy(to, &words, 16);
}

// A GPU may finish a copy at any time until its wait. So its target turns into NaNs at once, and gets
// the values only at the wait: whoever reads it in between, for the old or the new, gets neither.
static void copy_async(void* to, const void* from, int is_read, size_t bytes) {
  struct Thread* own = &threads[threadIdx.x];
  if (!is_aligned_in_shared(to, bytes) || !is_aligned(from, bytes)) return;
  if (own->copy_count == COPIES_MAX) {
    fault = "a thread has more copies in flight than the stand-in can hold";
    return;
  }
  memset(to, 0xff, bytes);
  own->copies[own->copy_count++] = (struct Copy){to, is_read ? from : NULL, bytes};
}

DEVICE void copy16_async(void* to, const void* from, int is_read) { copy_async(to, from, is_read, 16); }

DEVICE void copy8_async(void* to, const void* from, int is_read) { copy_async(to, from, is_read, 8); }

static void wait_for_copies(void) {
  struct Thread* own = &threads[threadIdx.x];
  for (struct Copy* copy = own->copies; copy < own->copies + own->copy_count; copy++) {
    if (copy->from) memcpy(copy->to, copy->from, copy->bytes);
    else memset(copy->to, 0, copy->bytes);
  }
  own->copy_count = 0;
}

// A layout in CuTe's sense. It takes a lane and one of its 16-bit or 32-bit values to an element: the
// lane gives the first two digits, the value gives the others, and each digit has a stride.
struct FragmentLayout { int shape[5], stride[5]; };

enum { MMA_A, MMA_B, MMA_C, TF32_A, TF32_B, LDMATRIX, LDMATRIX_TRANSPOSED, FRAGMENT_KINDS };

static const struct FragmentLayout FRAGMENT_LAYOUTS[FRAGMENT_KINDS] = {
    // CuTe's SM80_16x8x16_F32BF16BF16F32_TN, to the elements m + 16k, n + 8k and m + 16n.
    [MMA_A] = {{4, 8, 2, 2, 2}, {32, 1, 16, 8, 128}},
    [MMA_B] = {{4, 8, 2, 2, 1}, {16, 1, 8, 64, 0}},
    [MMA_C] = {{4, 8, 2, 2, 1}, {32, 1, 16, 8, 0}},
    // CuTe's SM80_16x8x8_F32TF32TF32F32_TN, likewise.
    [TF32_A] = {{4, 8, 2, 2, 1}, {16, 1, 8, 64, 0}},
    [TF32_B] = {{4, 8, 2, 1, 1}, {8, 1, 32, 0, 0}},
    // The destinations of CuTe's SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T, counted in 16 bits. Element
    // `8r + c` is column `c` of the row that lane `r` points to.
    [LDMATRIX] = {{32, 1, 2, 4, 1}, {2, 0, 1, 64, 0}},
    [LDMATRIX_TRANSPOSED] = {{4, 8, 2, 4, 1}, {16, 1, 8, 64, 0}},
};

static unsigned char fragment_elements[FRAGMENT_KINDS][32][8];

__attribute__((constructor)) static void tabulate_fragments(void) {
  for (int kind = 0; kind < FRAGMENT_KINDS; kind++) {
    const struct FragmentLayout* layout = &FRAGMENT_LAYOUTS[kind];
    for (int index = 0; index < 32 * 8; index++) {
      int element = 0, rest = index;
      for (int digit = 0; digit < 5; digit++) {
        element += rest % layout->shape[digit] * layout->stride[digit];
        rest /= layout->shape[digit];
      }
      fragment_elements[kind][index % 32][index / 32] = (unsigned char)element;
    }
  }
}

// Waits for the whole warp. Its last lane to arrive runs `instruction` for all.
static void as_warp(void (*instruction)(const struct Thread*), void* result, const void* a, const void* b) {
  struct Thread* own = &threads[threadIdx.x];
  unsigned warp = threadIdx.x / 32;
  own->result = result, own->operands[0] = a, own->operands[1] = b;
  if (at_warp_barrier[warp] == 31) instruction(&threads[32 * warp]);
  barrier(&at_warp_barrier[warp], 32 * warp, 32);
}

// Adds to the warp's results the product of `a` (16 x depth) and `b` (depth x 8).
static inline void accumulate(const struct Thread* warp, const float* a, const float* b, int depth) {
  float c[16 * 8];
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 4; i++) c[fragment_elements[MMA_C][lane][i]] = ((const float*)warp[lane].result)[i];
  }
  for (int k = 0; k < depth; k++) {
    for (int n = 0; n < 8; n++) {
      for (int m = 0; m < 16; m++) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    }
  }
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 4; i++) ((float*)warp[lane].result)[i] = c[fragment_elements[MMA_C][lane][i]];
  }
}

static void warp_mma_tf32(const struct Thread* warp) {
  float a[16 * 8], b[8 * 8];
  for (int lane = 0; lane < 32; lane++) {
    const unsigned *own_a = warp[lane].operands[0], *own_b = warp[lane].operands[1];
    for (int i = 0; i < 4; i++) a[fragment_elements[TF32_A][lane][i]] = __uint_as_float(own_a[i] & ~0x1fffu);
    for (int i = 0; i < 2; i++) b[fragment_elements[TF32_B][lane][i]] = __uint_as_float(own_b[i] & ~0x1fffu);
  }
  accumulate(warp, a, b, 8);
}

static void warp_mma_bf16(const struct Thread* warp) {
  float a[16 * 16], b[8 * 16];
  for (int lane = 0; lane < 32; lane++) {
    const bf16 *own_a = warp[lane].operands[0], *own_b = warp[lane].operands[1];
    for (int i = 0; i < 8; i++) a[fragment_elements[MMA_A][lane][i]] = __uint_as_float((unsigned)own_a[i] << 16);
    for (int i = 0; i < 4; i++) b[fragment_elements[MMA_B][lane][i]] = __uint_as_float((unsigned)own_b[i] << 16);
  }
  accumulate(warp, a, b, 16);
}

DEVICE void mma(float c[4], const unsigned a[4], const unsigned b[2]) { as_warp(warp_mma_tf32, c, a, b); }

DEVICE void mma_bf16(float c[4], const unsigned a[4], const unsigned b[2]) { as_warp(warp_mma_bf16, c, a, b); }

// Each matrix takes one pass over shared memory if its 8 rows lie in different banks.
static void count_bank_conflicts(const struct Thread* rows) {
  unsigned in_banks[8] = {0}, passes = 1;
  for (int row = 0; row < 8; row++) {
    int is_repeat = 0;
    for (int other = 0; other < row; other++) is_repeat |= rows[other].operands[0] == rows[row].operands[0];
    unsigned* count = &in_banks[(size_t)rows[row].operands[0] / 16 % 8];
    if (!is_repeat && ++*count > passes) passes = *count;
  }
  bank_conflicts += passes - 1;
}

static void warp_ldmatrix(const struct Thread* warp, int kind) {
  bf16 rows[32 * 8] = {0};
  for (int lane = 0; lane < 32; lane++) {
    if (is_aligned_in_shared(warp[lane].operands[0], 16)) memcpy(&rows[8 * lane], warp[lane].operands[0], 16);
  }
  for (int matrix = 0; matrix < 4; matrix++) count_bank_conflicts(&warp[8 * matrix]);
  for (int lane = 0; lane < 32; lane++) {
    bf16* own = warp[lane].result;
    for (int i = 0; i < 8; i++) own[i] = rows[fragment_elements[kind][lane][i]];
  }
}

static void warp_load_matrices(const struct Thread* warp) { warp_ldmatrix(warp, LDMATRIX); }

static void warp_load_matrices_transposed(const struct Thread* warp) { warp_ldmatrix(warp, LDMATRIX_TRANSPOSED); }

DEVICE void load_matrices(unsigned m[4], const bf16* row) { as_warp(warp_load_matrices, m, row, NULL); }

DEVICE void load_matrices_transposed(unsigned m[4], const bf16* row) {
  as_warp(warp_load_matrices_transposed, m, row, NULL);
}
