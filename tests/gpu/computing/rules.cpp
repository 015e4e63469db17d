// Where a GPU asks more of a call than the CPU does.
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "stand_in.h"

namespace stand_in {
namespace {

const IValue& argument_named(const OperatorHandle& op, const Stack& arguments, std::string_view name) {
  return arguments[op.schema().argumentIndexWithName(name).value()];
}

// The real kernel reads the steps and the rate as floats, and the lists as flat arrays.
void check_adam(const OperatorHandle& op, const Stack& arguments) {
  Stack floats = {argument_named(op, arguments, "state_steps"), argument_named(op, arguments, "lr")};
  visit_tensors(floats, [](const Tensor& tensor) {
    TORCH_CHECK(tensor.is_cuda() && tensor.scalar_type() == at::kFloat && tensor.numel() == 1,
                "Fused Adam's lr and steps must be single f32 values on the device.");
  });
  auto parameters = arguments[0].toTensorVector();
  for (const char* list : {"grads", "exp_avgs", "exp_avg_sqs"}) {
    auto others = argument_named(op, arguments, list).toTensorVector();
    TORCH_CHECK(others.size() == parameters.size(), "Fused Adam needs one of ", list, " for each parameter.");
    for (size_t i = 0; i < others.size(); ++i) {
      const Tensor &parameter = parameters[i], &other = others[i];
      bool same_order = other.strides() == parameter.strides() || (other.is_contiguous() && parameter.is_contiguous());
      TORCH_CHECK(other.dtype() == parameters[0].dtype() && other.sizes() == parameter.sizes() && same_order &&
                      parameter.is_non_overlapping_and_dense(),
                  "Fused Adam's parameters and ", list, " must have the same dtype and the same dense layout.");
    }
  }
}

void check_one_dtype(const OperatorHandle& op, const Stack& arguments) {
  visit_tensors(arguments, [&](const Tensor& tensor) {
    TORCH_CHECK(tensor.dtype() == arguments[0].toTensor().dtype(), op.schema().name(), " takes one dtype on a GPU.");
  });
}

}  // namespace

bool may_stay_on_host(const OperatorHandle& op, const c10::Argument& argument, const Tensor& tensor) {
  const auto& name = op.schema().name();
  // Only dropout reads these.
  for (const char* unread : {"philox_seed", "philox_offset", "rng_state", "unused"}) {
    if (argument.name() == unread) return true;
  }
  // A single number is passed along with the launch.
  bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  if (tensor.dim() != 0 || is_written) return false;
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() || op.hasTag(at::Tag::pointwise) ||
         name == "aten::fill_" || name == "aten::masked_fill_" || name == "aten::where";
}

bool makes_host_wait(const OperatorHandle& op, const Stack& arguments) {
  const auto& name = op.schema().name();
  bool found = false;
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    visit_tensors({arguments[1]}, [&](const Tensor& index) { found |= index.scalar_type() == at::kBool; });
    return found;
  }
  // Unlike other operators, this one uploads a single number from the host and waits for it.
  if (name == "aten::where") {
    visit_tensors(arguments, [&](const Tensor& tensor) { found |= tensor.is_cpu(); });
    return found;
  }
  if (name == "aten::repeat_interleave") return argument_named(op, arguments, "output_size").isNone();
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool is_deterministic() {
  return at::globalContext().deterministicAlgorithms() && !at::globalContext().deterministicAlgorithmsWarnOnly();
}

// These hold at the call, or at its capture. A replay does not ask again.
void check_launch(const OperatorHandle& op, const Stack& arguments) {
  const auto& name = op.schema().name();
  bool is_kernel = name != "aten::resize_" && name != "aten::_local_scalar_dense";
  TORCH_CHECK(!is_kernel || !has_fault("no-kernel-image"),
              "CUDA error: no kernel image is available for execution on the device");
  if (name == "aten::_fused_adam_" || name == "aten::_fused_adamw_") check_adam(op, arguments);
  if (name == "aten::native_layer_norm" || name == "aten::_fused_rms_norm") check_one_dtype(op, arguments);
  if (name == "aten::_flash_attention_backward" || name == "aten::_efficient_attention_backward") {
    TORCH_CHECK(is_deterministic(), name, " is not deterministic on a GPU unless deterministic algorithms are on.");
  }
}

// A GPU does these sums with atomic additions, so three or more terms that are not zero have no fixed result.
void refuse_racing_sums(const OperatorHandle& op, const Stack& arguments) {
  const auto& name = op.schema().name();
  bool whole_rows = name == "aten::index_add" || name == "aten::index_add_";
  if (!whole_rows && name != "aten::scatter_add" && name != "aten::scatter_add_") return;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  auto terms = arguments[0].toTensor().ne(0).to(at::kInt);
  auto dimension = arguments[1].toInt();
  const auto& index = arguments[2].toTensor();
  auto added = arguments[3].toTensor().ne(0).to(at::kInt);
  terms = whole_rows ? terms.index_add(dimension, index, added) : terms.scatter_add(dimension, index, added);
  TORCH_CHECK(terms.le(2).all().item<bool>(), name, " is not deterministic on a GPU with these indices.");
}

}  // namespace stand_in
