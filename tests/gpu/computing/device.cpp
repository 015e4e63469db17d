// Devices, streams and events, as libtorch's device-generic calls reach them.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "stand_in.h"

namespace stand_in {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr c10::StreamId DEFAULT_STREAM = 0, POOLED_STREAMS = 32;
thread_local DeviceIndex current_index = 0;
thread_local c10::StreamId current_stream_ids[GPUS] = {};

DeviceIndex index_of(Device device) {
  TORCH_CHECK(device.index() < GPUS, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current_index;
}

Stream stream_of(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(at::kCUDA, index_of(device)), id);
}

struct Event {
  bool is_captured = false;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return GPUS; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { current_index = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  void synchronizeDevice(DeviceIndex) const override { wait_for("device"); }

  Device exchangeDevice(Device device) const override {
    return Device(at::kCUDA, std::exchange(current_index, index_of(device)));
  }

  Stream getStream(Device device) const override { return stream_of(device, current_stream_ids[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream_of(device, DEFAULT_STREAM); }
  Stream getNewStream(Device device, int) const override { return getStreamFromGlobalPool(device, false); }
  void synchronizeStream(const Stream&) const override { wait_for("stream"); }

  Stream getStreamFromGlobalPool(Device device, bool) const override {
    static std::atomic<c10::StreamId> handed_out;
    return stream_of(device, 1 + handed_out++ % POOLED_STREAMS);
  }

  Stream exchangeStream(Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_stream_ids[index_of(stream.device())], stream.id()));
  }

  bool queryStream(const Stream&) const override {
    refuse_in_capture("a query of a stream");
    return true;
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void synchronizeEvent(void*) const override { wait_for("event"); }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    static_cast<Event*>(*event)->is_captured = is_capturing(stream);
  }

  // Autograd makes one stream wait for another when a leaf's node, still alive, was made on a different stream.
  void block(void* event, const Stream& stream) const override {
    if (event && static_cast<Event*>(event)->is_captured != is_capturing(stream)) {
      refuse_in_capture("a dependency between the capturing stream and another");
    }
  }

  bool queryEvent(void*) const override {
    refuse_in_capture("a query of an event");
    return true;
  }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return GPUS; }
  int getNumGPUs() const override { return GPUS; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void deviceSynchronize(DeviceIndex) const override { wait_for("device"); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
};

}  // namespace

Device current_device() { return Device(at::kCUDA, current_index); }

Stream current_stream() { return stream_of(current_device(), current_stream_ids[current_index]); }

}  // namespace stand_in

namespace at {

C10_REGISTER_GUARD_IMPL(CUDA, stand_in::Guard)

// libtorch looks for the hooks under this name.
using CUDAHooks = stand_in::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
