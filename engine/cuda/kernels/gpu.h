// What the kernels need of a GPU. `../host/src/shim.c` gives the same on the host, which is why
// the kernels keep to the part of CUDA that is also C.

typedef long long i64;
typedef unsigned long long u64;
// The bits of a bfloat16.
typedef unsigned short bf16;
// Sixteen bytes, which one instruction loads or stores.
struct __align__(16) Words4 { unsigned w[4]; };

// A kernel of at most `threads` a block. Its arguments, `a`, are pointers, `i64`s and doubles.
#define KERNEL(name, threads, ...) \
  struct name##_arguments { __VA_ARGS__ }; \
  extern "C" __global__ void __launch_bounds__(threads) name(const struct name##_arguments a)
// In place of `threads`: a kernel may take as many registers as still let `blocks` be resident on a
// multiprocessor.
#define RESIDENT(threads, blocks) threads, blocks
#define DEVICE static __device__ __forceinline__
// For an address that was read from a table. Without it the compiler uses generic loads, which might
// reach shared memory, and so cannot be moved past a store to it.
#define ASSUME_GLOBAL(pointer) __builtin_assume(__isGlobal(pointer))

extern __shared__ __align__(128) float shared[];

// Two values rounded to bf16, to nearest with ties to even. In memory, `low` comes first.
DEVICE unsigned pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// 2 to the power of `x`, in one instruction. A subnormal result becomes 0.
DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// The address of a wide load or store must be a multiple of 16.
DEVICE struct Words4 load16(const void* from) {
  uint4 words = *(const uint4*)from;
  struct Words4 loaded = {{words.x, words.y, words.z, words.w}};
  return loaded;
}

DEVICE void store16(void* to, struct Words4 words) {
  *(uint4*)to = make_uint4(words.w[0], words.w[1], words.w[2], words.w[3]);
}

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Starts a copy of 16 or 8 aligned bytes from global to shared memory (`cp.async`). Unless `is_read`,
// it writes zeros and does not touch `from`.
DEVICE void copy16_async(void* to, const void* from, int is_read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(is_read ? 16 : 0) : "memory");
}

DEVICE void copy8_async(void* to, const void* from, int is_read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(is_read ? 8 : 0) : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
DEVICE void wait_for_copies(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 x 8 matrices of bf16 from shared memory, by a whole warp (`ldmatrix`). Lane `8i + r`
// points to row `r` of matrix `i`. With g = lane / 4 and t = lane % 4, `m[i]` gets [g][2t] and [g][2t + 1].
DEVICE void load_matrices(unsigned m[4], const bf16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

// As `load_matrices`, but `m[i]` gets [2t][g] and [2t + 1][g].
DEVICE void load_matrices_transposed(unsigned m[4], const bf16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

// c (16 x 8) += a (16 x 16) * b (16 x 8) in bf16, by a whole warp. Each word is a pair along the inner
// dimension. A lane has the pairs from a[g][2t], a[g + 8][2t], a[g][2t + 8], a[g + 8][2t + 8] and from
// b[2t][g], b[2t + 8][g]; and `c` as in `mma`.
DEVICE void mma_bf16(float c[4], const unsigned a[4], const unsigned b[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// `x` rounded to the 10 bits of mantissa that a tensor core reads.
DEVICE unsigned to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// c (16 x 8) += a (16 x 8) * b (8 x 8), by a whole warp. With g = lane / 4 and t = lane % 4, a lane has
// a[g][t], a[g + 8][t], a[g][t + 4], a[g + 8][t + 4]; b[t][g], b[t + 4][g]; and
// c[g][2t], c[g][2t + 1], c[g + 8][2t], c[g + 8][2t + 1].
DEVICE void mma(float c[4], const unsigned a[4], const unsigned b[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
