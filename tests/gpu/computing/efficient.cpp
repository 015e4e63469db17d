// Memory-efficient attention, in its dense form and its variable-length one.
#include <ATen/ops/empty.h>

#include "attention.h"

namespace stand_in {
namespace {

// The logarithms of each sequence are padded to a multiple of this.
constexpr int64_t LOG_SUM_EXP_ALIGNMENT = 32;

class Efficient {
 public:
  // One sequence: an entry of the batch, and its rows there.
  struct Place {
    int64_t entry;
    Span queries, keys;

    Tensor at_queries(const Tensor& tensor) const { return queries.of(tensor[entry]); }
    Tensor at_keys(const Tensor& tensor) const { return keys.of(tensor[entry]); }
  };

  Efficient(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& bias, double dropout,
            int64_t mask, std::optional<double> scale)
      : whole{query, key, value, bias.value_or(Tensor()), static_cast<Mask>(mask), scale_or_default(scale, query)} {
    TORCH_CHECK(dropout == 0, "The stand-in's attention has no dropout.");
    TORCH_CHECK(mask >= 0 && mask <= 2, "custom_mask_type must be 0, 1 or 2.");
    check_tensors(query, key, value);
    if (is_given(bias)) check_bias(*bias, query, key);
    if (whole.mask == Mask::LowerRight && has_fault("efficient-mask")) whole.mask = Mask::UpperLeft;
  }

  std::vector<Place> places(const MaybeTensor& query_offsets, const MaybeTensor& key_offsets, int64_t max_q,
                            int64_t max_k) const {
    int64_t entries = whole.query.size(0), query_rows = whole.query.size(1), key_rows = whole.key.size(1);
    TORCH_CHECK(is_given(query_offsets) == is_given(key_offsets), "Queries and keys need offsets, or neither does.");
    std::vector<Place> all;
    if (!is_given(query_offsets)) {
      for (int64_t entry = 0; entry < entries; ++entry) all.push_back({entry, {0, query_rows}, {0, key_rows}});
      return all;
    }
    TORCH_CHECK(entries == 1, "With offsets, the batch must have one entry.");
    TORCH_CHECK(query_offsets->numel() == key_offsets->numel(), "Queries and keys must have as many offsets.");
    // The real forward pass takes both, and reads the wrong part of the bias.
    TORCH_CHECK(!whole.bias.defined(), "Efficient attention takes offsets or a bias, but not both.");
    auto queries = spans_of(*query_offsets, query_rows, max_q, "queries");
    auto keys = spans_of(*key_offsets, key_rows, max_k, "keys");
    for (size_t i = 0; i < queries.size(); ++i) all.push_back({0, queries[i], keys[i]});
    return all;
  }

  // The real kernels promise nothing for queries that come before the first key, so those sequences stay unwritten.
  bool is_written(const Place& place) const {
    if (!place.keys.length) return false;
    return whole.mask != Mask::LowerRight || place.keys.length >= place.queries.length;
  }

  Sequence sequence(const Place& place) const {
    Tensor bias = whole.bias.defined() && !has_fault("efficient-bias") ? whole.bias[place.entry] : Tensor();
    return {place.at_queries(whole.query), place.at_keys(whole.key), place.at_keys(whole.value), bias, whole.mask,
            whole.scale};
  }

 private:
  static void check_tensors(const Tensor& query, const Tensor& key, const Tensor& value) {
    auto dtype = query.scalar_type();
    bool has_bf16 = setting("STAND_IN_CAPABILITY", 80) >= 80;
    TORCH_CHECK(dtype == at::kFloat || dtype == at::kHalf || (dtype == at::kBFloat16 && has_bf16),
                "Efficient attention has no kernel for ", dtype, " on this GPU.");
    TORCH_CHECK(key.scalar_type() == dtype && value.scalar_type() == dtype, "Attention takes one dtype.");
    TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4,
                "Efficient attention takes [batch, rows, heads, d].");
    TORCH_CHECK(query.size(0) == key.size(0) && query.size(3) == key.size(3) &&
                    key.sizes().slice(0, 3) == value.sizes().slice(0, 3),
                "The shapes of the queries, keys and values do not agree.");
    TORCH_CHECK(query.size(2) == key.size(2), "Efficient attention has no grouped heads.");
    int64_t elements = 16 / query.element_size();
    TORCH_CHECK(query.size(3) % elements == 0 && value.size(3) % elements == 0,
                "Efficient attention's d must be a multiple of ", elements, ".");
    check_aligned(query, "query");
    check_aligned(key, "key");
    check_aligned(value, "value");
  }

  static void check_bias(const Tensor& bias, const Tensor& query, const Tensor& key) {
    TORCH_CHECK(bias.dtype() == query.dtype(), "The bias must have the query's dtype.");
    TORCH_CHECK(bias.sizes().equals({query.size(0), query.size(2), query.size(1), key.size(1)}),
                "The bias must be [batch, heads, queries, keys]. It is not broadcast.");
    check_aligned(bias, "bias");
  }

  Sequence whole;
};

std::tuple<Tensor, Tensor, Tensor, Tensor, int64_t, int64_t> efficient_forward(
    const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& bias,
    const MaybeTensor& query_offsets, const MaybeTensor& key_offsets, std::optional<int64_t> given_max_q,
    std::optional<int64_t> given_max_k, double dropout, int64_t mask, bool keeps_log_sum_exp,
    std::optional<double> scale, const MaybeTensor& used_keys, std::optional<int64_t> window) {
  TORCH_CHECK(!is_given(used_keys) && !window.value_or(0), "The stand-in's attention has no seqlen_k or windows.");
  Efficient efficient(query, key, value, bias, dropout, mask, scale);
  bool is_packed = is_given(query_offsets);
  TORCH_CHECK(!is_packed || given_max_q, "With offsets, efficient attention needs max_seqlen_q.");
  int64_t max_q = is_packed ? *given_max_q : query.size(1), heads = query.size(2);
  auto places = efficient.places(query_offsets, key_offsets, max_q, given_max_k.value_or(key.size(1)));

  int64_t padded = (max_q + LOG_SUM_EXP_ALIGNMENT - 1) / LOG_SUM_EXP_ALIGNMENT * LOG_SUM_EXP_ALIGNMENT;
  auto output = unwritten({query.size(0), query.size(1), heads, value.size(3)}, query.scalar_type());
  int64_t sequences = places.size();
  auto log_sum_exp = unwritten({sequences, heads, keeps_log_sum_exp ? padded : 0}, at::kFloat);
  for (size_t i = 0; i < places.size(); ++i) {
    if (!efficient.is_written(places[i])) continue;
    auto result = efficient.sequence(places[i]).forward();
    places[i].at_queries(output).copy_(result.output);
    if (keeps_log_sum_exp) log_sum_exp[i].narrow(1, 0, places[i].queries.length).copy_(result.log_sum_exp);
  }
  int64_t max_k = given_max_k.value_or(is_packed ? 0 : key.size(1));
  return {output, log_sum_exp, at::empty({}, at::kLong), at::empty({}, at::kLong), max_q, max_k};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(
    const Tensor& gradient, const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& bias,
    const Tensor& output, const MaybeTensor& query_offsets, const MaybeTensor& key_offsets, int64_t max_q,
    int64_t max_k, const Tensor& log_sum_exp, double dropout, const Tensor& /*philox_seed*/,
    const Tensor& /*philox_offset*/, int64_t mask, bool bias_needs_gradient, std::optional<double> scale,
    std::optional<int64_t> key_splits, std::optional<int64_t> window, bool shares_storage) {
  if (!gradient.defined()) return {};
  TORCH_CHECK(!window.value_or(0) && !shares_storage, "The stand-in's attention has no windows or joint gradients.");
  TORCH_CHECK(key_splits.value_or(1) <= 1, "Splitting the keys is not deterministic.");
  Efficient efficient(query, key, value, bias, dropout, mask, scale);
  if (is_given(query_offsets)) {
    TORCH_CHECK(max_q > 0 && max_q <= query.size(1) && max_k > 0 && max_k <= key.size(1),
                "The backward pass needs max_seqlen_q and max_seqlen_k from 1 to the number of rows.");
  }
  auto places = efficient.places(query_offsets, key_offsets, max_q, max_k);
  TORCH_CHECK(log_sum_exp.size(2) > 0 || !query.size(1), "The backward pass needs compute_log_sumexp.");
  TORCH_CHECK(gradient.sizes() == output.sizes() && gradient.dtype() == query.dtype() && output.is_contiguous(),
              "The output must be contiguous, and its gradient must have its shape and dtype.");

  auto at_query = unwritten(query.sizes(), query.scalar_type());
  auto at_key = unwritten(key.sizes(), key.scalar_type());
  auto at_value = unwritten(value.sizes(), value.scalar_type());
  auto at_bias = bias_needs_gradient ? unwritten(bias.value().sizes(), query.scalar_type()) : Tensor();
  for (size_t i = 0; i < places.size(); ++i) {
    const auto& place = places[i];
    if (!efficient.is_written(place)) continue;
    Sequence::Output saved{place.at_queries(output), log_sum_exp[i].narrow(1, 0, place.queries.length)};
    auto result = efficient.sequence(place).backward(place.at_queries(gradient), saved);
    if (has_fault("efficient-gradient")) result.value.mul_(0.5);
    place.at_queries(at_query).copy_(result.query);
    place.at_keys(at_key).copy_(result.key);
    place.at_keys(at_value).copy_(result.value);
    if (bias_needs_gradient) at_bias[place.entry].copy_(result.bias);
  }
  return {at_query, at_key, at_value, at_bias};
}

}  // namespace

Kernels efficient_kernels() {
  return {
      {"aten::_efficient_attention_forward", kernel(efficient_forward)},
      {"aten::_efficient_attention_backward", kernel(efficient_backward)},
  };
}

}  // namespace stand_in
