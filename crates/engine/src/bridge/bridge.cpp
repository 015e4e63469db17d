// The libtorch calls that tch lacks. Every function returns null, or the message of the exception that it caught.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/addcmul.h>
#include <c10/core/AutogradState.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/headeronly/version.h>

#include <deque>

#include "guarded.h"

using at::Tensor;
using torch::autograd::variable_list;

namespace {

Tensor* call(const char* name, torch::jit::Stack stack) {
  at::NoGradGuard no_grad;
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return new Tensor(stack.front().toTensor());
}

// It returns null, or why it failed.
using Backward = const char* (*)(void* closure, Tensor** gradients, Tensor** input_gradients);
using Release = void (*)(void* closure);

// An autograd node whose backward pass is a Rust closure.
struct RustNode : torch::autograd::Node {
  RustNode(void* closure, Backward backward, Release release) : closure(closure, release), backward(backward) {}

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(closure, "this graph has been differentiated already");
    std::vector<Tensor*> given, taken(num_outputs());
    for (auto& gradient : gradients) given.push_back(new Tensor(std::move(gradient)));
    const char* failure = backward(closure.get(), given.data(), taken.data());
    TORCH_CHECK(!failure, failure);
    variable_list results;
    for (auto* gradient : taken) results.push_back(*std::unique_ptr<Tensor>(gradient));
    return results;
  }

  void release_variables() override { closure.reset(); }

  std::unique_ptr<void, Release> closure;
  Backward backward;
};

// The values of `custom_mask_type`.
constexpr int64_t NO_MASK = 0, CAUSAL_FROM_LOWER_RIGHT = 2;

Tensor efficient_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                           const std::optional<Tensor>& bias, const std::optional<Tensor>& query_offsets,
                           const std::optional<Tensor>& key_offsets, std::optional<int64_t> bound, int64_t mask) {
  // The backward pass refuses a bound above the rows that there are.
  auto within = [&](const Tensor& rows) { return bound ? std::min(*bound, rows.size(1)) : bound; };
  bool keeps_log_sums = at::GradMode::is_enabled();
  return std::get<0>(at::_efficient_attention_forward(queries, keys, values, bias, query_offsets, key_offsets,
                                                      within(queries), within(keys), 0.0, mask, keeps_log_sums));
}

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
                    const Tensor* step, const Tensor* lr, double beta1, double beta2, double epsilon) {
  return guarded([&] {
    at::NoGradGuard no_grad;
    at::_fused_adam_({*parameter}, {*gradient}, {*mean}, {*square}, {}, {*step}, *lr, beta1, beta2, 0, epsilon, false,
                     false);
  });
}

const char* pl_linear_gelu(const Tensor* x, const Tensor* weight, const Tensor* bias, Tensor** out) {
  return guarded([&] { *out = new Tensor(at::_addmm_activation(*bias, *x, weight->t(), 1, 1, /*use_gelu=*/true)); });
}

const char* pl_add_scaled(const Tensor* x, const Tensor* y, double scale, Tensor** out) {
  return guarded([&] { *out = new Tensor(x->add(*y, scale)); });
}

const char* pl_add_product_into(Tensor* out, const Tensor* x, const Tensor* a, const Tensor* b, double scale) {
  return guarded([&] { at::addcmul_out(*out, *x, *a, *b, scale); });
}

const char* pl_masked_attention(const Tensor* queries, const Tensor* keys, const Tensor* values, const Tensor* mask,
                                Tensor** out) {
  return guarded([&] { *out = new Tensor(efficient_attention(*queries, *keys, *values, *mask, {}, {}, {}, NO_MASK)); });
}

const char* pl_varlen_attention(const Tensor* queries, const Tensor* keys, const Tensor* values,
                                const Tensor* query_offsets, const Tensor* key_offsets, int64_t bound, Tensor** out) {
  return guarded([&] {
    if (queries->scalar_type() == at::kFloat) {
      *out = new Tensor(efficient_attention(queries->unsqueeze(0), keys->unsqueeze(0), values->unsqueeze(0), {},
                                            *query_offsets, *key_offsets, bound, CAUSAL_FROM_LOWER_RIGHT));
    } else {
      *out = new Tensor(std::get<0>(at::_flash_attention_forward(*queries, *keys, *values, *query_offsets, *key_offsets,
                                                                 bound, bound, 0.0, /*is_causal=*/true, false)));
    }
  });
}

const char* pl_copy_without_waiting(const Tensor* to, const Tensor* from) {
  return guarded([&] {
    at::NoGradGuard no_grad;
    to->copy_(from->is_cpu() ? from->pin_memory() : *from, /*non_blocking=*/true);
  });
}

const char* pl_start_gpu(int index) {
  return guarded([&] {
    at::accelerator::setDeviceIndex(index);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  });
}

const char* pl_leave_default_stream(int index) {
  return guarded([&] {
    if (at::accelerator::getCurrentStream(index).id() != 0) return;
    at::accelerator::synchronizeDevice(index);
    c10::Device device(at::kCUDA, index);
    at::accelerator::setCurrentStream(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device));
  });
}

const char* pl_keep_pace(int index, size_t most_ahead) {
  // Never destroyed, since at exit the driver may be gone first.
  static thread_local auto& marks = *new std::deque<c10::Event>;
  return guarded([&] {
    marks.emplace_back(at::kCUDA).record(at::accelerator::getCurrentStream(index));
    if (marks.size() <= most_ahead) return;
    if (!marks.front().query()) marks.front().synchronize();
    marks.pop_front();
  });
}

const char* pl_gpu_held_bytes(int index, int64_t* now, int64_t* peak) {
  return guarded([&] {
    auto stats = at::accelerator::getDeviceStats(index);
    *now = stats.reserved_bytes[0].current;
    *peak = std::max(stats.reserved_bytes[0].peak, stats.allocated_bytes[0].peak);
  });
}

const char* pl_gpu_reset_peak(int index) {
  return guarded([&] { at::accelerator::resetPeakStats(index); });
}

const char* pl_gpu_free_bytes(int index, size_t* bytes) {
  return guarded([&] { *bytes = at::accelerator::getMemoryInfo(index).first; });
}

const char* pl_gpu_empty_cache() {
  return guarded([&] { at::accelerator::emptyCache(); });
}
}
