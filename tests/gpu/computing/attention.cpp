#include "attention.h"

#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cmath>

namespace stand_in {
namespace {

// Gives [heads, rows, d] in f32, with each grouped head repeated for its queries.
Tensor by_head(const Tensor& rows, int64_t heads) {
  auto result = rows.to(at::kFloat).transpose(0, 1);
  return heads == rows.size(1) ? result : result.repeat_interleave(heads / rows.size(1), 0);
}

// Undoes that for a gradient, which is summed over each group.
Tensor by_row(const Tensor& gradient, const Tensor& like) {
  return gradient.unflatten(0, {like.size(1), -1}).sum(1).transpose(0, 1);
}

Tensor rounded(const Tensor& tensor, at::ScalarType dtype) { return tensor.to(dtype).to(at::kFloat); }

Tensor scores_of(const Sequence& sequence) {
  int64_t heads = sequence.query.size(1), queries = sequence.query.size(0), keys = sequence.key.size(0);
  auto scores = by_head(sequence.query, heads).bmm(by_head(sequence.key, heads).mT()).mul_(sequence.scale);
  if (sequence.bias.defined()) scores.add_(sequence.bias);
  if (sequence.mask == Mask::None) return scores;
  int64_t diagonal = sequence.mask == Mask::LowerRight ? keys - queries : 0;
  return scores.masked_fill_(at::ones({queries, keys}, at::kBool).triu_(diagonal + 1), -INFINITY);
}

}  // namespace

std::vector<Span> spans_of(const Tensor& offsets, int64_t rows, int64_t longest, const char* what) {
  TORCH_CHECK(offsets.scalar_type() == at::kInt && offsets.dim() == 1 && offsets.is_contiguous(),
              "The offsets of the ", what, " must be a contiguous vector of int32.");
  TORCH_CHECK(offsets.numel() >= 2 && offsets.numel() <= 65536, "One launch takes from 1 to 65535 sequences.");
  const auto* ends = offsets.const_data_ptr<int32_t>();
  std::vector<Span> spans;
  for (int64_t i = 1; i < offsets.numel(); ++i) {
    Span span{ends[i - 1], ends[i] - ends[i - 1]};
    TORCH_CHECK(span.start >= 0 && span.length >= 0 && ends[i] <= rows, "The offsets of the ", what,
                " must rise, and stay within the ", rows, " rows.");
    TORCH_CHECK(span.length <= longest, "A sequence has ", span.length, " ", what, ", but the maximum given is ",
                longest, ".");
    spans.push_back(span);
  }
  return spans;
}

void check_aligned(const Tensor& tensor, const char* what) {
  int64_t elements = 16 / tensor.element_size();
  TORCH_CHECK(tensor.stride(-1) == 1, "The last dimension of the ", what, " must be contiguous.");
  bool is_aligned = tensor.storage_offset() % elements == 0;
  for (int64_t i = 0; i + 1 < tensor.dim(); ++i) is_aligned &= tensor.size(i) <= 1 || tensor.stride(i) % elements == 0;
  TORCH_CHECK(is_aligned, "The ", what, " is not correctly aligned: its offset ", tensor.storage_offset(),
              " and its strides ", tensor.strides(), " must be multiples of ", elements, ".");
}

Tensor unwritten(at::IntArrayRef sizes, at::ScalarType dtype) { return at::full(sizes, NAN, dtype); }

double scale_or_default(std::optional<double> scale, const Tensor& query) {
  return scale.value_or(1 / std::sqrt(query.size(-1)));
}

Sequence::Output Sequence::forward() const {
  int64_t queries = query.size(0), heads = query.size(1);
  if (!queries || !key.size(0)) return {at::zeros({queries, heads, value.size(2)}), at::zeros({heads, queries})};
  auto scores = scores_of(*this);
  auto largest = scores.amax(-1, true);
  auto is_blind = largest.eq(-INFINITY);
  auto weights = scores.sub_(largest.masked_fill_(is_blind, 0)).exp_();
  auto total = weights.sum(-1, true).masked_fill_(is_blind, 1);
  // The kernels round the weights before the product, and divide by their sum after it.
  auto output = rounded(weights, query.scalar_type()).bmm(by_head(value, heads)).div_(total);
  return {output.transpose(0, 1), total.log().add_(largest).squeeze(-1)};
}

Sequence::Gradients Sequence::backward(const Tensor& gradient, const Output& saved) const {
  int64_t heads = query.size(1);
  if (!query.size(0) || !key.size(0)) {
    return {at::zeros(query.sizes()), at::zeros(key.sizes()), at::zeros(value.sizes()), at::zeros({})};
  }
  auto weights = scores_of(*this).sub_(saved.log_sum_exp.unsqueeze(-1)).exp_();
  auto at_output = by_head(gradient, heads);
  auto expected = at_output.mul(by_head(saved.output, heads)).sum(-1, true);
  auto at_scores = at_output.bmm(by_head(value, heads).mT()).sub_(expected).mul_(weights);
  at_scores = rounded(at_scores, query.scalar_type());
  return {
      by_row(at_scores.bmm(by_head(key, heads)).mul_(scale), query),
      by_row(at_scores.mT().bmm(by_head(query, heads)).mul_(scale), key),
      by_row(rounded(weights, query.scalar_type()).mT().bmm(at_output), value),
      at_scores,
  };
}

}  // namespace stand_in
