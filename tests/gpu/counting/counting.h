// A CUDA driver, runtime and cuBLAS that do nothing, for the real libtorch_cuda.so to run on through LD_PRELOAD.
//
// The host's checks, the caching allocator and autograd's threads are libtorch's own. Kernels are only counted.
// Device memory is mapped with no access, so a host read of it is a segmentation fault. Downloads give zeros.
//
//   NULL_CUDA_LOG=prefix       The log is prefix.PID.
//   NULL_CUDA_TRACE=1          The log gets a line for each launch too.
//   NULL_CUDA_GPUS=1           The number of GPUs.
//   NULL_CUDA_GB=79            Their memory.
//   NULL_CUDA_CAPABILITY=90    Their compute capability, where 90 means 9.0.
//   NULL_CUDA_DRIVER=13000     The driver's CUDA version.
//   NULL_CUDA_TAKEN_GB=0       The memory that other processes hold.
//   NULL_CUDA_TAKEN_FILE=path  That figure is read from this file at each query or allocation. No file means none.
//   NULL_CUDA_TAKEN_AFTER=n    They hold it only from launch n on.
//   NULL_CUDA_FAULT=n          Launch n fails, and so does everything after it.
//   NULL_CUDA_CODE=700         That failure's code.
//   NULL_CUDA_CUBLAS=1         cublasCreate finds no memory.
//   NULL_CUDA_NO_GRAPHS=1      A capture cannot begin.
//   NULL_CUDA_DOUBLE=x         A download of eight bytes gives this double.
//
// A launch is a kernel or a product outside a capture, or a whole graph. The log has these lines:
//
//   wait WHY key=value ...  The host waited for the device, a stream or an event. The keys are `struct counts`,
//                           since the last wait, then held_mb (the device memory held now) and reserved_mb (its peak).
//   free held_mb=N          Device memory was given back.
//   refused N MB            An allocation did not fit.
//   context on GPU N        That GPU was first used.
#pragma once

#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdbool.h>

// These names must not stand in for those of other libraries in the process.
#pragma GCC visibility push(hidden)

enum { MOST_GPUS = 16 };

struct counts {
  atomic_long kernels, gemms;
  atomic_long sets;             // Fills and copies within the device.
  atomic_long uploads, pinned;  // The second counts those uploads that come from pinned memory.
  atomic_long upload_bytes, mallocs;
  atomic_long captured;  // Whatever a capture recorded is counted here, and nowhere above.
  atomic_long captures, graphs;
  atomic_long flops16, flops32;  // A graph's products are added each time it is launched.
};

// log.c
extern struct counts since;
double setting(const char *name, double otherwise);
void open_log(void);
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_wait(const char *why);

// devices.c
extern atomic_long launches;
extern atomic_int sticky_error;
int capability(void);
void make_context(void);
cudaError_t fail(cudaError_t error);
cudaError_t count_launch(atomic_long *kind);

// memory.c
extern atomic_size_t held_bytes, peak_bytes;
size_t total_bytes(void);

// streams.c
bool is_recorded(cudaStream_t stream, long flops16, long flops32);

#pragma GCC visibility pop
