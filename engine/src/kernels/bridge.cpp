// The libtorch calls that tch lacks. Every function returns null, or the message of the exception that it caught.

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fused_adam.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/headeronly/version.h>

using at::Tensor;
using torch::autograd::variable_list;

namespace {

template <typename Body>
const char* guarded(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

Tensor* call(const char* name, torch::jit::Stack stack) {
  at::NoGradGuard no_grad;
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return new Tensor(stack.front().toTensor());
}

using Backward = bool (*)(void* closure, Tensor** gradients, Tensor** input_gradients);
using Release = void (*)(void* closure);

// An autograd node whose backward pass is a Rust closure.
struct RustNode : torch::autograd::Node {
  RustNode(void* closure, Backward backward, Release release) : closure(closure, release), backward(backward) {}

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(closure, "this graph has been differentiated already");
    std::vector<Tensor*> given, taken(num_outputs());
    for (auto& gradient : gradients) given.push_back(new Tensor(std::move(gradient)));
    TORCH_CHECK(backward(closure.get(), given.data(), taken.data()), "a backward pass failed");
    variable_list results;
    for (auto* gradient : taken) results.push_back(*std::unique_ptr<Tensor>(gradient));
    return results;
  }

  void release_variables() override { closure.reset(); }

  std::unique_ptr<void, Release> closure;
  Backward backward;
};

}  // namespace

extern "C" {

const char* pl_pack_weight(const Tensor* weight, Tensor** out) {
  return guarded([&] { *out = call("mkldnn::_reorder_linear_weight", {*weight, c10::IValue()}); });
}

const char* pl_linear(const Tensor* x, const Tensor* weight, const Tensor* bias, Tensor** out) {
  return guarded([&] {
    c10::List<std::optional<at::Scalar>> no_scalars;
    auto maybe_bias = bias ? c10::IValue(*bias) : c10::IValue();
    *out = call("mkldnn::_linear_pointwise", {*x, *weight, maybe_bias, "none", no_scalars, ""});
  });
}

const char* pl_set_backward(const Tensor* const* outputs, size_t output_count, const Tensor* const* inputs,
                            size_t input_count, void* closure, Backward backward, Release release) {
  return guarded([&] {
    auto node = std::make_shared<RustNode>(closure, backward, release);
    for (size_t i = 0; i < input_count; ++i) node->add_next_edge(torch::autograd::impl::gradient_edge(*inputs[i]));
    for (size_t i = 0; i < output_count; ++i) torch::autograd::set_history(*outputs[i], node);
  });
}

const char* pl_version() { return TORCH_VERSION; }

bool pl_grad_enabled() { return at::GradMode::is_enabled(); }

const char* pl_parallel_for(int64_t count, int64_t grain, const void* closure,
                            bool (*body)(const void* closure, int64_t start, int64_t end)) {
  return guarded([&] {
    at::parallel_for(0, count, grain,
                     [&](int64_t start, int64_t end) { TORCH_CHECK(body(closure, start, end), "a kernel failed"); });
  });
}

const char* pl_adam(const Tensor* parameter, const Tensor* gradient, const Tensor* mean, const Tensor* square,
                    const Tensor* step, double lr, double beta1, double beta2, double epsilon) {
  return guarded([&] {
    at::NoGradGuard no_grad;
    at::_fused_adam_({*parameter}, {*gradient}, {*mean}, {*square}, {}, {*step}, lr, beta1, beta2, 0, epsilon, false,
                     false);
  });
}

const char* pl_gpu_peak_bytes(int index, bool reset, int64_t* bytes) {
  return guarded([&] {
    *bytes = at::accelerator::getDeviceStats(index).allocated_bytes[0].peak;
    if (reset) at::accelerator::resetPeakStats(index);
  });
}
}
