// The settings and the log.
#include <unistd.h>

#include <fstream>
#include <mutex>

#include "stand_in.h"

namespace stand_in {

Counts since;

int64_t setting(const char* name, int64_t otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

bool has_fault(std::string_view name) {
  const char* planted = getenv("STAND_IN_FAULT");
  return planted && planted == name;
}

void wait_for(const std::string& why) {
  refuse_in_capture("a wait for " + why);
  static const char* prefix = getenv("STAND_IN_LOG");
  if (!prefix) return;
  static std::ofstream log(c10::str(prefix, ".", getpid()));
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  log << "wait " << why << " operators=" << since.operators.exchange(0) << " uploads=" << since.uploads.exchange(0)
      << " traffic_mb=" << (since.traffic_bytes.exchange(0) >> 20) << " captured=" << since.captured.exchange(0)
      << " captures=" << since.captures.exchange(0) << " graphs=" << since.graphs.exchange(0) << std::endl;
}

}  // namespace stand_in
