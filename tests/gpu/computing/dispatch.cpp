// Gives every operator a CUDA kernel, which lends its tensors to the CPU's.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>

#include "stand_in.h"

namespace stand_in {
namespace {

const c10::KernelFunction* own_kernel(const c10::OperatorName& name) {
  static const Kernels kernels = [] {
    Kernels all = other_kernels();
    all.merge(flash_kernels());
    all.merge(efficient_kernels());
    return all;
  }();
  auto found = kernels.find(name.overload_name.empty() ? name.name : name.name + "." + name.overload_name);
  return found == kernels.end() ? nullptr : &found->second;
}

bool is_copy(const OperatorHandle& op) { return op.schema().name() == "aten::copy_"; }

c10::Device device_of_call(const OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& argument = op.schema().arguments()[i];
    if (arguments[i].isDevice()) return arguments[i].toDevice();
    visit_tensors({arguments[i]}, [&](const Tensor& tensor) {
      if (tensor.is_cpu() && (is_copy(op) || may_stay_on_host(op, argument, tensor))) return;
      if (!device) device = tensor.device();
      TORCH_CHECK(is_copy(op) || (tensor.is_cuda() && tensor.device() == *device),
                  "Expected all tensors to be on the same device, but ", op.schema().name(), " got ", argument.name(),
                  " on ", tensor.device());
    });
  }
  return device.value_or(current_device());
}

// The device tensors of one call, each with the CPU tensor that stands for it.
class Loans {
 public:
  using Lend = Tensor (*)(const Tensor&);

  Stack lend(const Stack& arguments, Lend make) {
    loans.clear();
    Stack lent;
    for (const auto& argument : arguments) {
      auto on_host = map_tensors(argument, [&](const Tensor& tensor) { return lend_one(tensor, make); });
      lent.push_back(argument.isDevice() ? IValue(c10::Device(at::kCPU)) : on_host);
    }
    return lent;
  }

  Stack give_back(const Stack& results) {
    for (const auto& loan : loans) follow_resize(loan.on_device, loan.on_host);
    Stack on_device;
    for (const auto& result : results) {
      on_device.push_back(map_tensors(result, [&](const Tensor& made) {
        for (const auto& loan : loans) {
          if (loan.on_host.is_same(made)) return loan.on_device;
        }
        return adopt(made);
      }));
    }
    return on_device;
  }

 private:
  Tensor lend_one(const Tensor& tensor, Lend make) {
    if (!tensor.is_cuda()) return tensor;
    for (const auto& loan : loans) {
      if (loan.on_device.is_same(tensor)) return loan.on_host;
    }
    loans.push_back({tensor, make(tensor)});
    return loans.back().on_host;
  }

  struct Loan {
    Tensor on_device, on_host;
  };
  std::vector<Loan> loans;
};

Tensor zeros_for(const Tensor& on_device) {
  // Only calloc spares the work of clearing pages that nothing reads.
  size_t bytes = on_device.storage().nbytes();
  void* zeros = calloc(bytes, 1);
  c10::DataPtr data(zeros, zeros, free, at::kCPU);
  c10::Storage host(c10::Storage::use_byte_size_t(), bytes, std::move(data), c10::GetCPUAllocator(), true);
  return shaped_like(on_device, std::move(host));
}

Tensor copy_for(const Tensor& on_device) {
  auto host = host_storage(on_device.storage().nbytes());
  if (host.nbytes()) std::memcpy(host.mutable_data(), borrow(on_device).storage().data(), host.nbytes());
  return shaped_like(on_device, std::move(host));
}

// A capture needs the shapes of the results, and may touch nothing. Its indices may not have been written yet, so the
// kernel runs on zeros. A few kernels, such as integer division, refuse zeros, and run on copies instead.
Stack rehearse(const OperatorHandle& op, const Stack& arguments, Loans& loans) {
  try {
    return compute(op, loans.lend(arguments, zeros_for));
  } catch (const c10::Error&) {
    return compute(op, loans.lend(arguments, copy_for));
  }
}

int64_t bytes_in(const Stack& values) {
  int64_t bytes = 0;
  visit_tensors(values, [&](const Tensor& tensor) { bytes += std::min(tensor.nbytes(), tensor.storage().nbytes()); });
  return bytes;
}

void count_operator(const OperatorHandle& op, const Stack& arguments, const Stack& results) {
  const auto& name = op.schema().name();
  if (name == "aten::resize_") return;
  // A look-up reads only what it gives, and what is written in place is among the arguments.
  bool is_look_up = name == "aten::index" || name == "aten::index_select";
  int64_t made = op.schema().is_mutable() ? 0 : bytes_in(results);
  since.traffic_bytes += made + (is_look_up ? made : bytes_in(arguments));
  ++since.operators;
}

Tensor transfer(const OperatorHandle& op, const Stack& arguments) {
  const auto& to = arguments[0].toTensor();
  bool is_blocking = !arguments[2].toBool();
  refuse_in_capture(to.is_cuda() ? "an upload" : "a download");
  compute(op, Loans().lend(arguments, borrow));
  if (to.is_cuda()) ++since.uploads;
  if (is_blocking) wait_for(to.is_cuda() ? "upload" : "download");
  return to;
}

void launch(const OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::DeviceGuard guard(device_of_call(op, arguments));
  if (is_copy(op) && (arguments[0].toTensor().is_cpu() || arguments[1].toTensor().is_cpu())) {
    stack->push_back(transfer(op, arguments));
    return;
  }
  check_launch(op, arguments);
  if (makes_host_wait(op, arguments)) wait_for(op.schema().name());

  Loans loans;
  Stack results;
  if (is_capturing()) {
    if (!is_capturing(current_stream())) refuse_in_capture(op.schema().name() + " on another stream");
    results = loans.give_back(rehearse(op, arguments, loans));
    record(op, arguments, results);
  } else {
    Stack lent = loans.lend(arguments, borrow);
    if (!is_deterministic()) refuse_racing_sums(op, lent);
    results = loans.give_back(compute(op, std::move(lent)));
    count_operator(op, arguments, results);
  }
  stack->insert(stack->end(), results.begin(), results.end());
}

// The CPU's kernels for views read and write only shapes, on any device.
bool only_shapes(const c10::FunctionSchema& schema) {
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || schema.name() == "aten::set_" || schema.name() == "aten::is_set_to";
}

void call_as_it_is(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(), c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

void record_stream(Tensor&, c10::Stream) {}

}  // namespace

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

void visit_tensors(const Stack& values, const std::function<void(const Tensor&)>& visit) {
  for (const auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isTensorList() || value.isOptionalTensorList()) visit_tensors(value.toListRef().vec(), visit);
  }
}

Stack compute(const OperatorHandle& op, Stack arguments) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  if (const auto* own = own_kernel(op.operator_name())) {
    own->callBoxed(op, cpu, &arguments);
  } else {
    op.redispatchBoxed(cpu, &arguments);
  }
  return arguments;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(at::kCUDA, device_allocator());
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    // The others are written in terms of these, on any device.
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !is_copy(*op) && !own_kernel(name)) continue;
    auto function = only_shapes(op->schema()) ? torch::CppFunction::makeFromBoxedFunction<call_as_it_is>()
                                              : torch::CppFunction::makeFromBoxedFunction<launch>();
    library.impl(c10::toString(name).c_str(), std::move(function));
  }
}

}  // namespace stand_in
