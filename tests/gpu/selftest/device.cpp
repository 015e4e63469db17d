// The mistakes that the stand-in catches, and its memory, streams and events.
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/layer_norm.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checks.h"

CHECK_THAT(devices_do_not_mix) {
  auto host = at::randn({4, 4});
  auto gpu = host.cuda();
  auto other = gpu.to(at::Device("cuda:1"));
  EXPECT(is_close(gpu.mm(gpu).mul(2).add(host[0][0]), host.mm(host).mul(2).add(host[0][0])));
  EXPECT(other.exp().device() == other.device());
  EXPECT_REFUSED("same device", gpu.add(host));
  EXPECT_REFUSED("same device", gpu.mm(other));
  EXPECT_REFUSED("same device", at::cat({gpu, host}));
  EXPECT_REFUSED("same device", gpu.index_select(0, integers({0}).cpu()));
  EXPECT_REFUSED("invalid device", host.to(at::Device("cuda:4")));
}

CHECK_THAT(what_only_the_cpu_takes_is_refused) {
  EXPECT_REFUSED("", on_gpu({4, 4}).to_mkldnn());
  EXPECT_REFUSED("one dtype", at::layer_norm(on_gpu({2, 4}, at::kBFloat16), {4}, on_gpu({4}), on_gpu({4})));
}

CHECK_THAT(sums_race_unless_algorithms_are_deterministic) {
  auto terms = on_gpu({3, 2});
  auto sums = terms.new_zeros({3, 2});
  auto same_row = integers({0, 0, 0}, at::kLong);
  EXPECT(is_close(sums.index_add(0, same_row, terms)[0], terms.sum(0)));
  at::globalContext().setDeterministicAlgorithms(false, false);
  sums.index_add(0, integers({0, 0, 1}), terms);
  EXPECT_REFUSED("not deterministic", sums.index_add(0, same_row, terms));
  EXPECT_REFUSED("not deterministic", sums.scatter_add(0, same_row.view({3, 1}), terms));
}

CHECK_THAT(a_host_read_of_device_memory_faults) {
  auto gpu = on_gpu({1});
  const volatile float* address = gpu.data_ptr<float>();
  pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    _exit(*address > 0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT(WIFSIGNALED(status));
}

CHECK_THAT(memory_is_counted_and_runs_out) {
  constexpr int64_t MB = 1 << 20;
  Setting total("STAND_IN_MB", "10"), taken("STAND_IN_TAKEN_MB", "4");
  auto megabytes = [](int64_t count) { return at::empty({count * MB / 4}, at::kCUDA); };
  auto free_bytes = [] { return static_cast<int64_t>(at::accelerator::getMemoryInfo(0).first); };
  at::accelerator::emptyCache();
  at::accelerator::resetPeakStats(0);
  EXPECT(free_bytes() == 6 * MB && at::accelerator::getMemoryInfo(0).second == 10 * MB);
  auto kept = megabytes(1);
  megabytes(4);
  EXPECT_REFUSED("CUDA out of memory", megabytes(6));
  auto stats = at::accelerator::getDeviceStats(0);
  EXPECT(stats.allocated_bytes[0].current == MB && stats.allocated_bytes[0].peak == 5 * MB);
  EXPECT(stats.reserved_bytes[0].current == 5 * MB && free_bytes() == MB);
  at::accelerator::emptyCache();
  stats = at::accelerator::getDeviceStats(0);
  EXPECT(stats.reserved_bytes[0].current == MB && stats.reserved_bytes[0].peak == 5 * MB && free_bytes() == 5 * MB);
  EXPECT(is_all_nan(kept));
}

CHECK_THAT(pinned_memory_is_uploaded_on_a_side_stream) {
  c10::impl::VirtualGuardImpl guard(at::kCUDA);
  auto before = at::accelerator::getCurrentStream(0);
  auto side = guard.getStreamFromGlobalPool(at::Device("cuda:0"));
  at::accelerator::setCurrentStream(side);
  EXPECT(side != before && at::accelerator::getCurrentStream(0) == side);
  auto host = at::randn({8});
  auto pinned = host.pin_memory();
  EXPECT(pinned.is_pinned() && pinned.slice(0, 3).is_pinned() && !host.is_pinned());
  auto gpu = pinned.to(at::kCUDA, at::kFloat, true);
  c10::Event event(at::kCUDA);
  event.record(side);
  event.block(before);
  event.synchronize();
  at::accelerator::setCurrentStream(before);
  EXPECT(event.query() && is_close(gpu, host) && gpu.to(at::kCPU, at::kFloat, true).is_pinned());
}

CHECK_THAT(no_kernel_runs_without_an_image) {
  Setting fault("STAND_IN_FAULT", "no-kernel-image");
  auto gpu = on_gpu({2});
  EXPECT_REFUSED("CUDA error: no kernel image is available for execution on the device", gpu.add(1));
}
