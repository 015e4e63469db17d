// A driver for a machine with four GPUs, as far as listing them goes.
//
//   CUDA_VISIBLE_DEVICES=0,1,2,3  The GPUs that it lists, in that order.
//   STAND_IN_MB=8192              Each GPU's memory.
//   STAND_IN_CAPABILITY=80        Each GPU's compute capability, where 80 means 8.0.
//   STAND_IN_DRIVER=13000         The driver's CUDA version.
//   STAND_IN_INIT_ERROR=0         The code that cuInit fails with.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

enum { GPUS = 4 };
static int visible[GPUS], visible_count;

static long setting(const char *name, long otherwise) {
  const char *value = getenv(name);
  return value ? atol(value) : otherwise;
}

CUresult cuInit(unsigned flags) {
  CUresult planted = setting("STAND_IN_INIT_ERROR", CUDA_SUCCESS);
  if (planted) return planted;
  char *next = getenv("CUDA_VISIBLE_DEVICES");
  if (!next) next = "0,1,2,3";
  // The list ends at the first entry that names no GPU, as it does for the real driver.
  visible_count = 0;
  while (visible_count < GPUS && *next >= '0' && *next <= '9') {
    long gpu = strtol(next, &next, 10);
    if (gpu >= GPUS) break;
    visible[visible_count++] = gpu;
    if (*next == ',') next++;
  }
  return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
  *version = setting("STAND_IN_DRIVER", 13000);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = visible_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *gpu, int ordinal) {
  if (ordinal < 0 || ordinal >= visible_count) return CUDA_ERROR_INVALID_DEVICE;
  *gpu = visible[ordinal];
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice gpu) {
  snprintf(name, size, "Stand-in GPU %d", gpu);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice gpu) {
  *bytes = setting("STAND_IN_MB", 8192) << 20;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
  long capability = setting("STAND_IN_CAPABILITY", 80);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability % 10; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}
