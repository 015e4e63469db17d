// What the driver and the runtime say of the devices, and their errors.
#include <cuda.h>
#include <limits.h>
#include <stdio.h>

#include "counting.h"

#define NAME "Null H100"
enum { RUNTIME_VERSION = 13000, MULTIPROCESSORS = 132, WARP = 32, SHARED_BYTES = 232448 };

atomic_long launches;
atomic_int sticky_error;
static atomic_bool has_context[MOST_GPUS];
static _Thread_local int current_gpu;
static _Thread_local cudaError_t last_error;

int capability(void) { return setting("NULL_CUDA_CAPABILITY", 90); }

void make_context(void) {
  if (!atomic_exchange(&has_context[current_gpu], true)) note("context on GPU %d\n", current_gpu);
}

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

cudaError_t count_launch(atomic_long *kind) {
  make_context();
  ++*kind;
  if (++launches == setting("NULL_CUDA_FAULT", 0)) sticky_error = setting("NULL_CUDA_CODE", cudaErrorIllegalAddress);
  return sticky_error;
}

// The driver and the runtime number their attributes alike.
static int attribute_value(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrMaxGridDimX: return INT_MAX;
    case cudaDevAttrWarpSize: return WARP;
    default: return SHARED_BYTES;  // The others that libtorch asks for are sizes of shared memory.
  }
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
  *version = setting("NULL_CUDA_DRIVER", RUNTIME_VERSION);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  int wanted = setting("NULL_CUDA_GPUS", 1);
  *count = wanted < MOST_GPUS ? wanted : MOST_GPUS;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *gpu, int ordinal) {
  *gpu = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice gpu) {
  snprintf(name, size, NAME);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice gpu) {
  *bytes = total_bytes();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
  *value = attribute_value(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context[gpu];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)&has_context[current_gpu];
  return CUDA_SUCCESS;
}

// libtorch asks this first, so a process that only lists the GPUs through the driver leaves no log.
cudaError_t cudaGetDeviceCount(int *count) {
  open_log();
  if (setting("NULL_CUDA_DRIVER", RUNTIME_VERSION) < RUNTIME_VERSION) return cudaErrorInsufficientDriver;
  cuDeviceGetCount(count);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *gpu) {
  *gpu = current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  int count;
  cuDeviceGetCount(&count);
  if (gpu < 0 || gpu >= count) return fail(cudaErrorInvalidDevice);
  current_gpu = gpu;
  make_context();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  cuDriverGetVersion(version);
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = RUNTIME_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
  *properties = (struct cudaDeviceProp){
      .name = NAME,
      .totalGlobalMem = total_bytes(),
      .major = capability() / 10,
      .minor = capability() % 10,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = SHARED_BYTES,
      .sharedMemPerMultiprocessor = 233472,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT_MAX, 65535, 65535},
      .l2CacheSize = 50 << 20,
      .unifiedAddressing = 1,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
  *value = attribute_value(attribute);
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError(void) { return sticky_error ? (cudaError_t)sticky_error : last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

static CUresult succeed(void) { return CUDA_SUCCESS; }

// libtorch looks up many of the driver's functions at once, and needs an answer from none of them here.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  *function = succeed;
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
