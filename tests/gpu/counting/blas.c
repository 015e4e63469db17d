// cuBLAS and cuBLASLt. Each product counts as one launch, though it may take two.
// Their headers are not installed, and each function here names its parameters only as far as the last that it reads.
#include <library_types.h>
#include <stdlib.h>

#include "counting.h"

enum { SUCCESS = 0, ALLOC_FAILED = 3, EXECUTION_FAILED = 13 };
enum { TENSOR_OP_MODES = 3 };

struct handle {
  cudaStream_t stream;
};

struct layout {
  cudaDataType type;
  long rows, columns;
};

// Descriptions that nothing reads only need an address.
static char placeholder;

static const char *type_name(cudaDataType type) {
  switch (type) {
    case CUDA_R_16BF: return "bf16";
    case CUDA_R_16F: return "f16";
    case CUDA_R_32F: return "f32";
    default: return "f64";
  }
}

static int gemm(cudaStream_t stream, long m, long n, long k, long batch, cudaDataType type) {
  trace("gemm %ld %ld %ld %ld %s\n", m, n, k, batch, type_name(type));
  long flops = 2 * m * n * k * batch;
  long flops16 = type == CUDA_R_16BF || type == CUDA_R_16F ? flops : 0;
  if (is_recorded(stream, flops16, flops - flops16)) return SUCCESS;
  since.flops16 += flops16;
  since.flops32 += flops - flops16;
  return count_launch(&since.gemms) ? EXECUTION_FAILED : SUCCESS;
}

int cublasCreate_v2(struct handle **handle) {
  if (setting("NULL_CUDA_CUBLAS", 0)) return ALLOC_FAILED;
  *handle = calloc(1, sizeof **handle);
  return SUCCESS;
}

int cublasDestroy_v2(struct handle *handle) {
  free(handle);
  return SUCCESS;
}

int cublasSetStream_v2(struct handle *handle, cudaStream_t stream) {
  handle->stream = stream;
  return SUCCESS;
}

int cublasSetMathMode(struct handle *handle, int mode) {
  if (mode & TENSOR_OP_MODES) trace("tf32\n");
  return SUCCESS;
}

int cublasGetMathMode(struct handle *handle, int *mode) {
  *mode = 0;
  return SUCCESS;
}

int cublasGetPointerMode_v2(struct handle *handle, int *mode) {
  *mode = 0;
  return SUCCESS;
}

int cublasSetPointerMode_v2(void) { return SUCCESS; }
int cublasSetWorkspace_v2(void) { return SUCCESS; }

int cublasSdot_v2(struct handle *handle, int n) { return gemm(handle->stream, 1, 1, n, 1, CUDA_R_32F); }

int cublasSgemv_v2(struct handle *handle, int transpose, int m, int n) {
  return gemm(handle->stream, m, n, 1, 1, CUDA_R_32F);
}

int cublasSgemm_v2(struct handle *handle, int transpose_a, int transpose_b, int m, int n, int k) {
  return gemm(handle->stream, m, n, k, 1, CUDA_R_32F);
}

int cublasDgemm_v2(struct handle *handle, int transpose_a, int transpose_b, int m, int n, int k) {
  return gemm(handle->stream, m, n, k, 1, CUDA_R_64F);
}

int cublasGemmEx(struct handle *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha, void *a,
                 cudaDataType type) {
  return gemm(handle->stream, m, n, k, 1, type);
}

int cublasSgemmStridedBatched(struct handle *handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha,
                              void *a, int lda, long stride_a, void *b, int ldb, long stride_b, void *beta, void *c,
                              int ldc, long stride_c, int batch) {
  return gemm(handle->stream, m, n, k, batch, CUDA_R_32F);
}

int cublasGemmStridedBatchedEx(struct handle *handle, int transpose_a, int transpose_b, int m, int n, int k,
                               void *alpha, void *a, cudaDataType type, int lda, long stride_a, void *b, int type_b,
                               int ldb, long stride_b, void *beta, void *c, int type_c, int ldc, long stride_c,
                               int batch) {
  return gemm(handle->stream, m, n, k, batch, type);
}

int cublasLtMatrixLayoutCreate(struct layout **layout, cudaDataType type, long rows, long columns) {
  *layout = malloc(sizeof **layout);
  **layout = (struct layout){type, rows, columns};
  return SUCCESS;
}

int cublasLtMatrixLayoutDestroy(struct layout *layout) {
  free(layout);
  return SUCCESS;
}

int cublasLtMatmulDescCreate(void **description) {
  *description = &placeholder;
  return SUCCESS;
}

int cublasLtMatmulPreferenceCreate(void **preference) {
  *preference = &placeholder;
  return SUCCESS;
}

int cublasLtMatrixLayoutSetAttribute(void) { return SUCCESS; }
int cublasLtMatmulDescSetAttribute(void) { return SUCCESS; }
int cublasLtMatmulDescDestroy(void) { return SUCCESS; }
int cublasLtMatmulPreferenceSetAttribute(void) { return SUCCESS; }
int cublasLtMatmulPreferenceDestroy(void) { return SUCCESS; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *description, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return SUCCESS;
}

int cublasLtMatmul(void *handle, void *description, void *alpha, void *a, struct layout *layout_a, void *b,
                   void *layout_b, void *beta, void *c, void *layout_c, void *d, struct layout *layout_d,
                   void *algorithm, void *workspace, size_t workspace_bytes, cudaStream_t stream) {
  long k = layout_a->rows * layout_a->columns / layout_d->rows;
  return gemm(stream, layout_d->rows, layout_d->columns, k, 1, layout_a->type);
}
