// Device memory, pinned memory and copies.
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "counting.h"

struct region {
  const char *start;
  size_t bytes;
  enum cudaMemoryType type;
};

atomic_size_t held_bytes, peak_bytes;
static void *regions;
static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;

// Regions that overlap are equal, so any address inside one finds it.
static int compare_regions(const void *left, const void *right) {
  const struct region *a = left, *b = right;
  if (a->start + a->bytes <= b->start) return -1;
  return b->start + b->bytes <= a->start;
}

static cudaError_t map(void **address, size_t bytes, enum cudaMemoryType type) {
  *address = NULL;
  if (!bytes) return cudaSuccess;
  int access = type == cudaMemoryTypeHost ? PROT_READ | PROT_WRITE : PROT_NONE;
  void *start = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  struct region *region = malloc(sizeof *region);
  *region = (struct region){start, bytes, type};
  pthread_mutex_lock(&regions_lock);
  tsearch(region, &regions, compare_regions);
  pthread_mutex_unlock(&regions_lock);
  *address = start;
  return cudaSuccess;
}

// Returns the number of bytes that were mapped there.
static size_t unmap(void *address) {
  struct region key = {.start = address, .bytes = 1};
  size_t bytes = 0;
  pthread_mutex_lock(&regions_lock);
  struct region **found = tfind(&key, &regions, compare_regions);
  if (found) {
    struct region *region = *found;
    bytes = region->bytes;
    tdelete(&key, &regions, compare_regions);
    free(region);
    munmap(address, bytes);
  }
  pthread_mutex_unlock(&regions_lock);
  return bytes;
}

static enum cudaMemoryType type_at(const void *address) {
  struct region key = {.start = address, .bytes = 1};
  pthread_mutex_lock(&regions_lock);
  struct region **found = tfind(&key, &regions, compare_regions);
  enum cudaMemoryType type = found ? (*found)->type : cudaMemoryTypeUnregistered;
  pthread_mutex_unlock(&regions_lock);
  return type;
}

size_t total_bytes(void) { return setting("NULL_CUDA_GB", 79) * (1ul << 30); }

static double taken_gb(void) {
  if (launches < setting("NULL_CUDA_TAKEN_AFTER", 0)) return 0;
  const char *path = getenv("NULL_CUDA_TAKEN_FILE");
  if (!path) return setting("NULL_CUDA_TAKEN_GB", 0);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  double gb;
  if (fscanf(file, "%lf", &gb) != 1) gb = 0;
  fclose(file);
  return gb;
}

static size_t free_bytes(void) {
  size_t used = held_bytes + (size_t)(taken_gb() * (1ul << 30));
  return used < total_bytes() ? total_bytes() - used : 0;
}

cudaError_t cudaMemGetInfo(size_t *left, size_t *total) {
  make_context();
  *left = free_bytes();
  *total = total_bytes();
  return cudaSuccess;
}

// libtorch's allocator holds a lock around this, so nothing comes between the check and the count.
cudaError_t cudaMalloc(void **address, size_t bytes) {
  make_context();
  if (bytes > free_bytes()) {
    note("refused %zu MB\n", bytes >> 20);
    return fail(cudaErrorMemoryAllocation);
  }
  cudaError_t error = map(address, bytes, cudaMemoryTypeDevice);
  if (error) return error;
  since.mallocs++;
  held_bytes += bytes;
  if (held_bytes > peak_bytes) peak_bytes = held_bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  make_context();
  size_t bytes = unmap(address);
  held_bytes -= bytes;
  if (bytes) note("free held_mb=%zu\n", held_bytes >> 20);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  make_context();
  return map(address, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFreeHost(void *address) {
  unmap(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  *attributes = (struct cudaPointerAttributes){.type = type_at(address)};
  return cudaSuccess;
}

static void download(void *to, size_t bytes) {
  double planted = setting("NULL_CUDA_DOUBLE", 0);
  memset(to, 0, bytes);
  if (bytes == sizeof planted) memcpy(to, &planted, bytes);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  make_context();
  trace("copy %d %zu\n", kind, bytes);
  if (is_recorded(stream, 0, 0)) return sticky_error;
  if (kind == cudaMemcpyHostToDevice) {
    since.uploads++;
    since.pinned += type_at(from) == cudaMemoryTypeHost;
    since.upload_bytes += bytes;
  } else if (kind == cudaMemcpyDeviceToHost) {
    download(to, bytes);
  } else {
    since.sets++;
  }
  return sticky_error;
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream) {
  trace("memset %zu\n", bytes);
  if (!is_recorded(stream, 0, 0)) since.sets++;
  return sticky_error;
}
