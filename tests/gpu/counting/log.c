// The settings and the log.
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "counting.h"

struct counts since;
static FILE *log_file;
static bool tracing;

double setting(const char *name, double otherwise) {
  const char *value = getenv(name);
  return value ? atof(value) : otherwise;
}

static void open_log_now(void) {
  const char *prefix = getenv("NULL_CUDA_LOG");
  if (!prefix) return;
  char path[4096];
  snprintf(path, sizeof path, "%s.%d", prefix, getpid());
  log_file = fopen(path, "we");
  tracing = log_file && setting("NULL_CUDA_TRACE", 0);
}

void open_log(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_log_now);
}

// Each note is flushed, since a test may read the log while the process runs.
void note(const char *format, ...) {
  if (!log_file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log_file, format, arguments);
  va_end(arguments);
  fflush(log_file);
}

void trace(const char *format, ...) {
  if (!tracing) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log_file, format, arguments);
  va_end(arguments);
}

static long take(atomic_long *count) { return atomic_exchange(count, 0); }

static double take_cpu_ms(void) {
  static atomic_long before;
  struct timespec time;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  long now = time.tv_sec * 1000000000 + time.tv_nsec;
  return (now - atomic_exchange(&before, now)) / 1e6;
}

void log_wait(const char *why) {
  note("wait %s kernels=%ld gemms=%ld sets=%ld uploads=%ld pinned=%ld upload_kb=%ld mallocs=%ld captured=%ld "
       "captures=%ld graphs=%ld gflop16=%.1f gflop32=%.1f cpu_ms=%.2f held_mb=%zu reserved_mb=%zu\n",
       why, take(&since.kernels), take(&since.gemms), take(&since.sets), take(&since.uploads), take(&since.pinned),
       take(&since.upload_bytes) >> 10, take(&since.mallocs), take(&since.captured), take(&since.captures),
       take(&since.graphs), take(&since.flops16) / 1e9, take(&since.flops32) / 1e9, take_cpu_ms(), held_bytes >> 20,
       peak_bytes >> 20);
}
