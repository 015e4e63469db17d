// Device memory, which is host memory behind an address that the host cannot use, and pinned memory.
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <mutex>

#include "stand_in.h"

namespace stand_in {
namespace {

using c10::Storage;

// No address with this bit can be mapped.
constexpr uintptr_t ON_DEVICE = 1ul << 62;

struct Block {
  Storage host;
  int64_t bytes;
  c10::DeviceIndex gpu;
};

// What has been freed stays reserved until the cache is emptied, as in libtorch's caching allocator.
struct Account {
  c10::CachingAllocator::Stat allocated, reserved;
};

int64_t total_bytes() { return setting("STAND_IN_MB", 8192) << 20; }

int64_t usable_bytes() { return total_bytes() - (setting("STAND_IN_TAKEN_MB", 0) << 20); }

class DeviceMemory : public c10::DeviceAllocator {
 public:
  static DeviceMemory& get() {
    // Tensors may be freed after the statics are, so this is never destroyed.
    static auto* memory = new DeviceMemory;
    return *memory;
  }

  c10::DataPtr take_over(Storage host) {
    auto device = current_device();
    auto bytes = static_cast<int64_t>(host.nbytes());
    {
      std::lock_guard lock(mutex);
      auto& account = accounts[device.index()];
      check_fits(account, bytes);
      account.allocated.increase(bytes);
      account.reserved.increase(std::max<int64_t>(account.allocated.current - account.reserved.current, 0));
    }
    note_allocation(host);
    auto* address = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(host.data()) | ON_DEVICE);
    return {address, new Block{std::move(host), bytes, device.index()}, release, device};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    free_between_replays(block->host);
    std::lock_guard lock(get().mutex);
    get().accounts[block->gpu].allocated.decrease(block->bytes);
  }

  c10::DataPtr allocate(size_t bytes) override {
    {
      // The host might not have what the device is about to refuse.
      std::lock_guard lock(mutex);
      check_fits(accounts[current_device().index()], bytes);
    }
    auto host = host_storage(bytes);
    poison(host);
    return take_over(std::move(host));
  }

  void emptyCache(c10::MempoolId_t) override {
    refuse_in_capture("emptying the cache");
    std::lock_guard lock(mutex);
    for (auto& account : accounts) account.reserved.decrease(account.reserved.current - account.allocated.current);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex gpu) override {
    std::lock_guard lock(mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = accounts.at(gpu).allocated;
    stats.reserved_bytes[0] = accounts.at(gpu).reserved;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex gpu) override {
    std::lock_guard lock(mutex);
    return {std::max<int64_t>(usable_bytes() - accounts.at(gpu).reserved.current, 0), total_bytes()};
  }

  void resetPeakStats(c10::DeviceIndex gpu) override {
    std::lock_guard lock(mutex);
    accounts.at(gpu).allocated.reset_peak();
    accounts.at(gpu).reserved.reset_peak();
  }

  bool initialized() override { return true; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "The stand-in has no raw copies."); }

 private:
  static void check_fits(const Account& account, int64_t bytes) {
    bool fits = account.allocated.current + bytes <= std::max(usable_bytes(), account.reserved.current);
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
  }

  std::mutex mutex;
  std::array<Account, GPUS> accounts;
};

class PinnedMemory : public c10::Allocator {
 public:
  static PinnedMemory& get() {
    static auto* memory = new PinnedMemory;
    return *memory;
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto host = host_storage(bytes);
    void* address = host.mutable_data();
    std::lock_guard lock(mutex);
    if (address) blocks.emplace(address, std::move(host));
    return {address, address, release, at::kCPU};
  }

  static void release(void* address) {
    std::lock_guard lock(get().mutex);
    get().blocks.erase(address);
  }

  bool holds(const void* address) {
    std::lock_guard lock(mutex);
    auto block = blocks.lower_bound(address);
    return block != blocks.end() && address < static_cast<const char*>(block->first) + block->second.nbytes();
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  std::mutex mutex;
  std::map<const void*, Storage, std::greater<>> blocks;
};

}  // namespace

c10::Allocator* device_allocator() { return &DeviceMemory::get(); }

c10::Allocator* pinned_allocator() { return &PinnedMemory::get(); }

bool is_pinned(const void* address) { return PinnedMemory::get().holds(address); }

Storage host_storage(size_t bytes) { return Storage(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true); }

void poison(const Storage& host) {
  if (host.data()) std::memset(host.mutable_data(), 0xFF, host.nbytes());
}

Tensor shaped_like(const Tensor& model, Storage storage) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

Tensor borrow(const Tensor& on_device) {
  auto* block = on_device.storage().data_ptr().cast_context<Block>(DeviceMemory::release);
  TORCH_CHECK(block, "This tensor's memory did not come from the device's allocator.");
  return shaped_like(on_device, block->host);
}

Tensor adopt(const Tensor& made) {
  size_t bytes = made.storage().nbytes();
  bool is_shared = !made.storage().unique();
  Storage host = is_shared ? host_storage(bytes) : made.storage();
  if (is_shared && bytes) std::memcpy(host.mutable_data(), made.storage().data(), bytes);
  auto data = DeviceMemory::get().take_over(std::move(host));
  return shaped_like(made, Storage(Storage::use_byte_size_t(), bytes, std::move(data), device_allocator(), true));
}

void follow_resize(const Tensor& on_device, const Tensor& on_host) {
  size_t bytes = on_host.storage().nbytes();
  if (bytes > on_device.storage().nbytes()) {
    if (on_device.storage().nbytes()) refuse_in_capture("growing a tensor");
    // The data moves to a new storage, so a graph that recorded the old address finds it freed.
    auto data = on_host.storage().set_data_ptr({nullptr, at::kCPU});
    Storage host(Storage::use_byte_size_t(), bytes, std::move(data), c10::GetCPUAllocator(), true);
    on_device.storage().set_data_ptr_noswap(DeviceMemory::get().take_over(std::move(host)));
    on_device.storage().set_nbytes(bytes);
  }
  if (on_host.sizes() != on_device.sizes() || on_host.strides() != on_device.strides()) {
    on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides());
  }
}

}  // namespace stand_in
