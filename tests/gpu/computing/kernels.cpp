// The small kernels that the CPU lacks, or whose results on a GPU differ from the CPU's.
#include <ATen/ops/_embedding_bag_forward_only.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/ones.h>

#include <cfloat>
#include <numeric>

#include "stand_in.h"

namespace stand_in {
namespace {

// A GPU computes the narrow dtypes in f32, and rounds once.
Tensor widened(const Tensor& tensor) { return tensor.scalar_type() == at::kDouble ? tensor : tensor.to(at::kFloat); }

Tensor& addmm_activation_out(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar& beta,
                             const at::Scalar& alpha, bool use_gelu, Tensor& out) {
  TORCH_CHECK(bias.dtype() == left.dtype() && right.dtype() == left.dtype() && out.dtype() == left.dtype(),
              "_addmm_activation takes one dtype.");
  auto sum = widened(bias).addmm(widened(left), widened(right), beta, alpha);
  out.resize_(sum.sizes());
  return out.copy_(use_gelu ? at::gelu(sum, "tanh") : sum.relu());
}

Tensor addmm_activation(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar& beta,
                        const at::Scalar& alpha, bool use_gelu) {
  auto out = left.new_empty({0});
  return addmm_activation_out(bias, left, right, beta, alpha, use_gelu, out);
}

void check_out_dtype(const Tensor& left, const Tensor& right, at::ScalarType dtype) {
  bool widens = dtype == at::kFloat && at::isReducedFloatingType(left.scalar_type());
  TORCH_CHECK(left.dtype() == right.dtype() && (dtype == left.scalar_type() || widens),
              "A product's factors have one dtype, and its out_dtype is that or f32.");
}

Tensor mm_dtype(const Tensor& left, const Tensor& right, at::ScalarType dtype) {
  check_out_dtype(left, right, dtype);
  return widened(left).mm(widened(right)).to(dtype);
}

Tensor bmm_dtype(const Tensor& left, const Tensor& right, at::ScalarType dtype) {
  check_out_dtype(left, right, dtype);
  return widened(left).bmm(widened(right)).to(dtype);
}

Tensor addmm_dtype(const Tensor& bias, const Tensor& left, const Tensor& right, at::ScalarType dtype,
                   const at::Scalar& beta, const at::Scalar& alpha) {
  check_out_dtype(left, right, dtype);
  return widened(bias).addmm(widened(left), widened(right), beta, alpha).to(dtype);
}

std::vector<int64_t> last_dimensions(at::IntArrayRef shape) {
  std::vector<int64_t> dimensions(shape.size());
  std::iota(dimensions.begin(), dimensions.end(), -static_cast<int64_t>(shape.size()));
  return dimensions;
}

std::tuple<Tensor, Tensor> rms_norm(const Tensor& input, at::IntArrayRef shape, const MaybeTensor& weight,
                                    std::optional<double> epsilon) {
  auto wide = widened(input).contiguous();
  auto factor = wide.square().mean(last_dimensions(shape), true).add_(epsilon.value_or(FLT_EPSILON)).rsqrt_();
  auto output = wide.mul(factor);
  if (is_given(weight)) output.mul_(*weight);
  return {output.to(input.scalar_type()), factor};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& gradient, const Tensor& input, at::IntArrayRef shape,
                                             const Tensor& factor, const MaybeTensor& weight,
                                             std::array<bool, 2> wanted) {
  auto normed = widened(input).mul(factor);
  auto at_normed = is_given(weight) ? widened(gradient).mul(*weight) : widened(gradient);
  auto along = at_normed.mul(normed).mean(last_dimensions(shape), true);
  Tensor at_input, at_weight;
  if (wanted[0]) at_input = at_normed.sub(normed.mul(along)).mul_(factor).to(input.scalar_type());
  if (wanted[1]) at_weight = normed.mul(gradient).sum_to_size(shape).to(input.scalar_type());
  return {at_input, at_weight};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> embedding_bag(const Tensor& weight, const Tensor& indices,
                                                         const Tensor& offsets, bool by_frequency, int64_t mode,
                                                         bool sparse, const MaybeTensor& given_factors,
                                                         bool has_last_offset, int64_t padding_index) {
  // The real kernel takes this for granted.
  TORCH_CHECK(indices.is_contiguous() && offsets.is_contiguous(), "A bag's indices and offsets must be contiguous.");
  // On a GPU the last bag runs to the end of the indices, whatever a last offset says.
  auto starts = has_last_offset ? offsets.slice(0, 0, -1) : offsets;
  auto ends = starts.roll(-1);
  ends.slice(0, -1).fill_(indices.numel());
  TORCH_CHECK(ends.ge(starts).all().item<bool>(), "The bags' offsets must rise, and stay within the indices.");

  auto wide = widened(weight);
  MaybeTensor factors = is_given(given_factors) ? MaybeTensor(widened(*given_factors)) : std::nullopt;
  if (has_fault("segment-sum")) {
    auto last_entries = ends.masked_select(ends.gt(starts)).sub(1).to(at::kLong);
    factors = factors.value_or(at::ones(indices.sizes(), wide.dtype())).index_fill(0, last_entries, 0);
  }
  auto results = at::_embedding_bag_forward_only(wide, indices, starts, by_frequency, mode, sparse, factors, false,
                                                 padding_index);
  std::get<0>(results) = std::get<0>(results).to(weight.scalar_type());
  return results;
}

}  // namespace

Kernels other_kernels() {
  return {
      {"aten::_addmm_activation", kernel(addmm_activation)},
      {"aten::_addmm_activation.out", kernel(addmm_activation_out)},
      {"aten::mm.dtype", kernel(mm_dtype)},
      {"aten::bmm.dtype", kernel(bmm_dtype)},
      {"aten::addmm.dtype", kernel(addmm_dtype)},
      {"aten::_fused_rms_norm", kernel(rms_norm)},
      {"aten::_fused_rms_norm_backward", kernel(rms_norm_backward)},
      {"aten::_embedding_bag_forward_only", kernel(embedding_bag)},
  };
}

}  // namespace stand_in
