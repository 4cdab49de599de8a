// cuBLAS's stand-in: `cublasGemmEx` as its manual defines it, column-major, queued in the handle's stream.

#include "stand_in.h"

struct cublasContext {
  CUcontext context;
  CUstream stream;
  bool has_workspace, sums_in_f32;
};

struct Matrix {
  const void* values;
  size_t leading;
  bool transposed, is_bf16;
};

struct Gemm {
  size_t m, n, k;
  struct Matrix a, b;
  float alpha, beta;
  struct Matrix c;
};

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_INITIALIZED ? "the library was not initialized" : "an unsupported value or parameter";
}

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
  *value = property == MAJOR_VERSION ? 13 : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  struct cublasContext own = {stand_in_context(), NULL};
  if (!own.context) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = BOXED(own);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->has_workspace = false;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  handle->has_workspace = (uintptr_t)workspace % 256 == 0 && stand_in_holds(handle->context, workspace, bytes);
  return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->sums_in_f32 = mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  free(handle);
  return CUBLAS_STATUS_SUCCESS;
}

// The element of `op(matrix)`.
static inline float element(struct Matrix matrix, size_t row, size_t col) {
  size_t at = matrix.transposed ? row * matrix.leading + col : col * matrix.leading + row;
  if (!matrix.is_bf16) return ((const float*)matrix.values)[at];
  return (union { uint32_t bits; float value; }){(uint32_t)((const uint16_t*)matrix.values)[at] << 16}.value;
}

// Stores an element of a matrix that is not transposed. bf16 rounds to nearest, ties to even.
static inline void set_element(struct Matrix matrix, size_t row, size_t col, float value) {
  size_t at = col * matrix.leading + row;
  uint32_t bits = (union { float value; uint32_t bits; }){value}.bits;
  if (!matrix.is_bf16) ((float*)matrix.values)[at] = value;
  else ((uint16_t*)matrix.values)[at] = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A band of `op(a)`'s rows at a time, made dense, so that the innermost loop is contiguous.
#define BAND 32

static void run_gemm(void* argument) {
  struct Gemm gemm = *(struct Gemm*)argument;
  float(*band)[BAND] = calloc(gemm.k, sizeof *band);
  for (size_t first = 0; first < gemm.m; first += BAND) {
    size_t rows = gemm.m - first < BAND ? gemm.m - first : BAND;
    for (size_t term = 0; term < gemm.k; term++) {
      for (size_t row = 0; row < rows; row++) band[term][row] = element(gemm.a, first + row, term);
    }
    for (size_t col = 0; col < gemm.n; col++) {
      float sums[BAND] = {0};
      for (size_t term = 0; term < gemm.k; term++) {
        float b = element(gemm.b, term, col);
        for (size_t row = 0; row < BAND; row++) sums[row] += band[term][row] * b;
      }
      // With a beta of 0, `c` is not read, and may hold NaNs.
      for (size_t row = 0; row < rows; row++) {
        float before = gemm.beta ? gemm.beta * element(gemm.c, first + row, col) : 0;
        set_element(gemm.c, first + row, col, gemm.alpha * sums[row] + before);
      }
    }
  }
  free(band);
}

// Whether `op(matrix)` can be `rows × cols`, within the GPU's memory.
static bool is_valid(CUcontext context, struct Matrix matrix, size_t rows, size_t cols) {
  size_t height = matrix.transposed ? cols : rows, width = matrix.transposed ? rows : cols, bytes = matrix.is_bf16 ? 2 : 4;
  return matrix.leading >= height && (uintptr_t)matrix.values % bytes == 0 &&
         stand_in_holds(context, matrix.values, ((width - 1) * matrix.leading + height) * bytes);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void* alpha, const void* a, cudaDataType a_type, int a_leading, const void* b,
                            cudaDataType b_type, int b_leading, const void* beta, void* c, cudaDataType c_type,
                            int c_leading, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  CUcontext context = stand_in_context();
  if (context != handle->context || handle->stream != context->stream) return CUBLAS_STATUS_NOT_INITIALIZED;
  // cuBLAS would allocate within the graph.
  if (context->capture && !handle->has_workspace) return CUBLAS_STATUS_NOT_SUPPORTED;
  bool is_bf16 = a_type == CUDA_R_16BF;
  if (a_type != b_type || !(is_bf16 || a_type == CUDA_R_32F)) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (c_type != CUDA_R_32F && c_type != a_type) return CUBLAS_STATUS_NOT_SUPPORTED;
  // cuBLAS might add partial sums in bf16, which this does not imitate.
  if (c_type == CUDA_R_16BF && !handle->sums_in_f32) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (compute != CUBLAS_COMPUTE_32F || algorithm != CUBLAS_GEMM_DEFAULT) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (m <= 0 || n <= 0 || k <= 0 || op_a > CUBLAS_OP_T || op_b > CUBLAS_OP_T) return CUBLAS_STATUS_INVALID_VALUE;
  struct Gemm gemm = {m, n, k, {a, a_leading, op_a != CUBLAS_OP_N, is_bf16}, {b, b_leading, op_b != CUBLAS_OP_N, is_bf16},
                      *(const float*)alpha, *(const float*)beta, {c, c_leading, false, c_type == CUDA_R_16BF}};
  if (!is_valid(context, gemm.a, m, k) || !is_valid(context, gemm.b, k, n) || !is_valid(context, gemm.c, m, n)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  stand_in_queue(handle->stream, run_gemm, BOXED(gemm));
  return CUBLAS_STATUS_SUCCESS;
}
