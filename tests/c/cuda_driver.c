// A driver for a machine with four GPUs, as far as listing them goes.
#include <stdio.h>
#include <stdlib.h>

static int visible[4], count;

int cuInit(unsigned flags) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  char *next = (char *)(list ? list : "0,1,2,3");
  for (count = 0; count < 4 && *next >= '0' && *next <= '3'; next += *next == ',') visible[count++] = strtol(next, &next, 10);
  return count ? 0 : 100;
}
int cuDeviceGetCount(int *out) { return *out = count, 0; }
int cuDeviceGet(int *out, int ordinal) { return *out = visible[ordinal], 0; }
int cuDeviceGetName(char *out, int size, int gpu) { return snprintf(out, size, "Stand-in GPU %d", gpu), 0; }
int cuDeviceTotalMem_v2(size_t *out, int gpu) { return *out = 8ul << 30, 0; }
int cuDeviceGetAttribute(int *out, int attribute, int gpu) { return *out = 8, 0; }
