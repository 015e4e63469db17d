// Flash attention, in its variable-length form.
#include <ATen/ops/empty.h>

#include "attention.h"

namespace stand_in {
namespace {

class Flash {
 public:
  Flash(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& query_offsets,
        const MaybeTensor& key_offsets, int64_t max_q, int64_t max_k, double dropout, bool is_causal,
        std::optional<double> scale)
      : whole{query, key, value, {}, is_causal ? Mask::LowerRight : Mask::None, scale_or_default(scale, query)} {
    TORCH_CHECK(!has_fault("no-flash"), "USE_FLASH_ATTENTION was not enabled for build.");
    TORCH_CHECK(setting("STAND_IN_CAPABILITY", 80) >= 80, "FlashAttention only supports Ampere GPUs or newer.");
    TORCH_CHECK(dropout == 0, "The stand-in's attention has no dropout.");
    TORCH_CHECK(is_given(query_offsets) && is_given(key_offsets), "The stand-in's flash attention needs offsets.");
    TORCH_CHECK(query_offsets->numel() == key_offsets->numel(), "Queries and keys must have as many offsets.");
    TORCH_CHECK(max_q > 0 && max_k > 0, "Flash attention's max_q and max_k must be positive.");
    check_tensors(query, key, value);
    queries = spans_of(*query_offsets, query.size(0), max_q, "queries");
    keys = spans_of(*key_offsets, key.size(0), max_k, "keys");
    // The real operator takes this case for decoding, and does not read the queries' offsets.
    if (max_q == 1 && query.size(1) > key.size(1)) {
      bool has_gaps = std::any_of(queries.begin(), queries.end(), [](Span span) { return span.length == 0; });
      // A capture sees only zeros for offsets.
      TORCH_CHECK(query.size(0) == query_offsets->numel() - 1 && (!has_gaps || is_capturing()),
                  "With grouped heads and max_q = 1, flash attention needs exactly one row for each sequence.");
    }
    if (is_causal && has_fault("flash-mask")) whole.mask = Mask::UpperLeft;
    if (has_fault("flash-scale")) whole.scale *= 1.2;
  }

  Sequence sequence(size_t i) const {
    return {queries[i].of(whole.query), keys[i].of(whole.key), keys[i].of(whole.value), {}, whole.mask, whole.scale};
  }

  std::vector<Span> queries, keys;

 private:
  static void check_tensors(const Tensor& query, const Tensor& key, const Tensor& value) {
    auto dtype = query.scalar_type();
    TORCH_CHECK(dtype == at::kBFloat16 || dtype == at::kHalf, "Flash attention takes only bf16 and half.");
    TORCH_CHECK(key.scalar_type() == dtype && value.scalar_type() == dtype, "Attention takes one dtype.");
    TORCH_CHECK(query.dim() == 3 && key.dim() == 3 && key.sizes() == value.sizes() && query.size(2) == key.size(2),
                "Flash attention takes [rows, heads, d], with one d, and as many values as keys.");
    TORCH_CHECK(query.size(2) % 8 == 0 && query.size(2) <= 256, "Flash attention's d is a multiple of 8 up to 256.");
    TORCH_CHECK(key.size(1) > 0 && query.size(1) % key.size(1) == 0, "The keys' heads must divide the queries'.");
    check_aligned(query, "query");
    check_aligned(key, "key");
    check_aligned(value, "value");
  }

  Sequence whole;
};

void refuse_windows(std::optional<int64_t> left, std::optional<int64_t> right) {
  TORCH_CHECK(left.value_or(-1) < 0 && right.value_or(-1) < 0, "The stand-in's attention has no windows.");
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> flash_forward(
    const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& query_offsets,
    const MaybeTensor& key_offsets, int64_t max_q, int64_t max_k, double dropout, bool is_causal, bool debug_mask,
    std::optional<double> scale, std::optional<int64_t> window_left, std::optional<int64_t> window_right,
    const MaybeTensor& used_keys, const MaybeTensor& slopes) {
  refuse_windows(window_left, window_right);
  TORCH_CHECK(!debug_mask && !is_given(used_keys) && !is_given(slopes),
              "The stand-in's flash attention has no debug mask, seqused_k or alibi_slopes.");
  Flash flash(query, key, value, query_offsets, key_offsets, max_q, max_k, dropout, is_causal, scale);
  auto output = unwritten(query.sizes(), query.scalar_type());
  auto log_sum_exp = unwritten({query.size(1), query.size(0)}, at::kFloat);
  for (size_t i = 0; i < flash.queries.size(); ++i) {
    if (!flash.queries[i].length) continue;
    auto result = flash.sequence(i).forward();
    flash.queries[i].of(output).copy_(result.output);
    flash.queries[i].of(log_sum_exp, 1).copy_(result.log_sum_exp);
  }
  return {output, log_sum_exp, at::empty({2}, at::kUInt64), at::empty({}, at::kUInt64), at::empty({0}, query.dtype())};
}

std::tuple<Tensor, Tensor, Tensor> flash_backward(
    const Tensor& gradient, const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& output,
    const Tensor& log_sum_exp, const Tensor& query_offsets, const Tensor& key_offsets, int64_t max_q, int64_t max_k,
    double dropout, bool is_causal, const Tensor& /*rng_state*/, const Tensor& /*unused*/, std::optional<double> scale,
    std::optional<int64_t> window_left, std::optional<int64_t> window_right) {
  refuse_windows(window_left, window_right);
  Flash flash(query, key, value, query_offsets, key_offsets, max_q, max_k, dropout, is_causal, scale);
  for (const auto& tensor : {gradient, output}) {
    TORCH_CHECK(tensor.sizes() == query.sizes() && tensor.dtype() == query.dtype(),
                "The output and its gradient must have the query's shape and dtype.");
  }
  auto at_query = unwritten(query.sizes(), query.scalar_type());
  auto at_key = unwritten(key.sizes(), key.scalar_type());
  auto at_value = unwritten(value.sizes(), value.scalar_type());
  for (size_t i = 0; i < flash.queries.size(); ++i) {
    const Span &queries = flash.queries[i], &keys = flash.keys[i];
    if (!queries.length && !keys.length) continue;
    auto result = flash.sequence(i).backward(queries.of(gradient), {queries.of(output), queries.of(log_sum_exp, 1)});
    if (has_fault("flash-gradient")) result.key.zero_();
    queries.of(at_query).copy_(result.query);
    keys.of(at_key).copy_(result.key);
    keys.of(at_value).copy_(result.value);
  }
  return {at_query, at_key, at_value};
}

}  // namespace

Kernels flash_kernels() {
  return {
      {"aten::_flash_attention_forward", kernel(flash_forward)},
      {"aten::_flash_attention_backward", kernel(flash_backward)},
  };
}

}  // namespace stand_in
