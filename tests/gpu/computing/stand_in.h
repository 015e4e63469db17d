// A GPU made of the CPU: a libtorch_cuda.so that runs the CPU's kernels under the CUDA dispatch key.
//
// As a GPU does, it refuses tensors of two devices in one operator, faults when the host reads its memory, and runs out
// of memory. It also refuses what a GPU would get wrong in silence, such as sums whose order is left to chance.
// Memory that nothing has written holds NaN, or -1 as an integer. All work is done by the time its call returns.
//
//   STAND_IN_MB=8192        Each GPU's memory.
//   STAND_IN_TAKEN_MB=0     How much of it other processes hold.
//   STAND_IN_CAPABILITY=80  Below 80 there is no flash attention, and no efficient attention in bf16.
//   STAND_IN_LOG=prefix     prefix.PID gets a line at each wait of the host, with the counts since the last:
//                           wait WHY operators= uploads= traffic_mb= captured= captures= graphs=
//   STAND_IN_FAULT=name     Plants one of these faults:
//     flash-mask            Flash attention's causal mask is aligned at the upper left.
//     flash-scale           Its scale is 20% too large.
//     flash-gradient        Its gradient at the keys is zero.
//     no-flash              It throws, as where it was not built.
//     efficient-bias        Efficient attention ignores its bias.
//     efficient-gradient    Its gradient at the values is halved.
//     efficient-mask        Its custom_mask_type 2 acts as 1.
//     segment-sum           _embedding_bag_forward_only drops each bag's last entry.
//     stale-graph           Only a graph's first replay does any work.
//     no-kernel-image       Every kernel throws, as on a GPU that libtorch was not built for.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace stand_in {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using MaybeTensor = std::optional<Tensor>;

constexpr c10::DeviceIndex GPUS = 4;

inline bool is_given(const MaybeTensor& tensor) { return tensor && tensor->defined(); }

// log.cpp
struct Counts {
  std::atomic<int64_t> operators, uploads, traffic_bytes, captured, captures, graphs;
};
extern Counts since;
int64_t setting(const char* name, int64_t otherwise);
bool has_fault(std::string_view name);
void wait_for(const std::string& why);

// device.cpp
c10::Device current_device();
c10::Stream current_stream();

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
c10::Storage host_storage(size_t bytes);
void poison(const c10::Storage& host);
/// A tensor with the model's dtype, shape and strides over this storage, and on its device.
Tensor shaped_like(const Tensor& model, c10::Storage storage);
/// The CPU's view of a device tensor. Its storage loses its data when the device's is freed.
Tensor borrow(const Tensor& on_device);
/// Makes a device tensor of what a CPU kernel made.
Tensor adopt(const Tensor& made);
/// Gives a device tensor the shape, and if need be the storage, that a kernel gave to the CPU's view of it.
void follow_resize(const Tensor& on_device, const Tensor& on_host);

// dispatch.cpp
/// Changes each tensor in a value, which may be a list.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change);
void visit_tensors(const Stack& values, const std::function<void(const Tensor&)>& visit);
/// Runs an operator on CPU tensors, and returns its results.
Stack compute(const OperatorHandle& op, Stack arguments);

// rules.cpp
bool may_stay_on_host(const OperatorHandle& op, const c10::Argument& argument, const Tensor& tensor);
bool makes_host_wait(const OperatorHandle& op, const Stack& arguments);
void check_launch(const OperatorHandle& op, const Stack& arguments);
bool is_deterministic();
void refuse_racing_sums(const OperatorHandle& op, const Stack& arguments);

// graphs.cpp
bool is_capturing();
bool is_capturing(c10::Stream stream);
void refuse_in_capture(const std::string& what);
void note_allocation(const c10::Storage& host);
void free_between_replays(const c10::Storage& host);
void record(const OperatorHandle& op, Stack arguments, Stack results);

// Kernels that the CPU lacks, or has in another form. They go by the operator's full name, and take CPU tensors.
using Kernels = std::map<std::string, c10::KernelFunction>;
Kernels flash_kernels();
Kernels efficient_kernels();
Kernels other_kernels();

template <class Function>
c10::KernelFunction kernel(Function* function) {
  return c10::KernelFunction::makeFromUnboxedRuntimeFunction(function);
}

}  // namespace stand_in
