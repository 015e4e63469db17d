// The calls that nvcc writes to register a kernel and to launch it.
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "counting.h"

struct kernel {
  const void *function;
  const char *name;
};

static void *kernels;
static pthread_mutex_t kernels_lock = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
} pushed;

static int compare_kernels(const void *left, const void *right) {
  const struct kernel *a = left, *b = right;
  return (a->function > b->function) - (a->function < b->function);
}

static const char *name_of(const void *function) {
  struct kernel key = {.function = function};
  pthread_mutex_lock(&kernels_lock);
  struct kernel **found = tfind(&key, &kernels, compare_kernels);
  const char *name = found ? (*found)->name : "unknown";
  pthread_mutex_unlock(&kernels_lock);
  return name;
}

void **__cudaRegisterFatBinary(void *image) { return image; }
void __cudaRegisterFatBinaryEnd(void **image) {}
void __cudaUnregisterFatBinary(void **image) {}
void __cudaRegisterVar(void **image) {}

void __cudaRegisterFunction(void **image, const void *function, const char *name) {
  struct kernel *kernel = malloc(sizeof *kernel);
  *kernel = (struct kernel){function, name};
  pthread_mutex_lock(&kernels_lock);
  tsearch(kernel, &kernels, compare_kernels);
  pthread_mutex_unlock(&kernels_lock);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed.grid = grid;
  pushed.block = block;
  pushed.shared_bytes = shared_bytes;
  pushed.stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  size_t blocks = (size_t)grid.x * grid.y * grid.z;
  unsigned threads = block.x * block.y * block.z;
  trace("kernel %zu %u %s\n", blocks, threads, name_of(function));
  if (!blocks || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024) {
    return fail(cudaErrorInvalidConfiguration);
  }
  if (is_recorded(stream, 0, 0)) return sticky_error;
  return count_launch(&since.kernels);
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return __cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
  return __cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = capability(), .binaryVersion = capability()};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
  *blocks = 2;
  return cudaSuccess;
}
