// NVML as it answers inside a MIG slice, where the parent GPU's processes may not be listed.
// libtorch asks for that list while it words an out-of-memory error, and so fails with an internal assertion instead.

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4 };

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **gpu) {
  *gpu = gpu;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void *gpu, unsigned *count, void *processes) { return NO_PERMISSION; }

// libtorch insists on finding these, though it does not call them here.
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
