// Loops and reductions. No sum uses atomics on floats, so a kernel gives the same bits every time.

#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define LANE ((int)threadIdx.x % 32)
#define WARP ((int)threadIdx.x / 32)
#define UNROLL _Pragma("unroll")

// Shares `0 .. count` among the threads of the whole grid, of the block or of the warp.
#define EACH_IN_GRID(i, count) \
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)
#define EACH_IN_BLOCK(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)
#define EACH_IN_WARP(i, count) for (int i = LANE; i < (count); i += 32)

// The first and the second of a pair of bf16 values.
DEVICE float low_bf16(unsigned pair) { return __uint_as_float(pair << 16); }

DEVICE float high_bf16(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }

DEVICE i64 row_of_warp(void) { return (i64)blockIdx.x * (blockDim.x / 32) + WARP; }

// Reductions over each `lanes` neighbouring lanes. Every one of those lanes gets the result.
DEVICE float lanes_sum(float x, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(0xffffffffu, x, step);
  return x;
}

DEVICE float lanes_max(float x, int lanes) {
  for (int step = lanes / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, step));
  return x;
}

// Gives each lane the `x` of the warp with its number, or `neutral`. It uses 32 shared floats.
DEVICE float across_warps(float x, float neutral) {
  if (LANE == 0) shared[WARP] = x;
  __syncthreads();
  x = LANE < (int)blockDim.x / 32 ? shared[LANE] : neutral;
  __syncthreads();
  return x;
}

DEVICE float block_sum(float x) { return lanes_sum(across_warps(lanes_sum(x, 32), 0.0f), 32); }

DEVICE float block_max(float x) { return lanes_max(across_warps(lanes_max(x, 32), MINUS_INFINITY), 32); }
