// The attention operators and their gradients, against the CPU's scaled_dot_product_attention.
#include <ATen/Context.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>

#include "checks.h"

namespace {

constexpr int64_t HEADS = 4, D = 16;
enum { NO_MASK, UPPER_LEFT, LOWER_RIGHT };

// One sequence is empty, one has keys but no queries, and rows are left over at the end.
const std::vector<int> QUERY_ENDS = {0, 3, 3, 3, 8}, KEY_ENDS = {0, 7, 7, 9, 14};
constexpr int64_t QUERY_ROWS = 10, KEY_ROWS = 16;

// Queries, keys and values as [rows, heads, d].
Tensors packed(at::ScalarType dtype, int64_t key_heads = HEADS, int64_t d = D) {
  return {on_gpu({QUERY_ROWS, HEADS, d}, dtype).requires_grad_(),
          on_gpu({KEY_ROWS, key_heads, d}, dtype).requires_grad_(),
          on_gpu({KEY_ROWS, key_heads, d}, dtype).requires_grad_()};
}

Tensor flash(const Tensors& x, bool is_causal = true, int64_t max_q = 5, int64_t max_k = 7, double dropout = 0) {
  return std::get<0>(at::_flash_attention_forward(x[0], x[1], x[2], integers(QUERY_ENDS), integers(KEY_ENDS), max_q,
                                                  max_k, dropout, is_causal, false));
}

Tensor efficient(const Tensors& x, int64_t mask = LOWER_RIGHT, int64_t max_q = 5, bool log_sum_exp = true) {
  return std::get<0>(at::_efficient_attention_forward(x[0].unsqueeze(0), x[1].unsqueeze(0), x[2].unsqueeze(0), {},
                                                      integers(QUERY_ENDS), integers(KEY_ENDS), max_q, 7, 0, mask,
                                                      log_sum_exp))[0];
}

Tensor dense(const Tensors& x, const Tensor& bias) {
  return std::get<0>(at::_efficient_attention_forward(x[0], x[1], x[2], bias, {}, {}, {}, {}, 0, NO_MASK, true, 0.3));
}

// The reference takes all the sequences at once, under a mask.
Tensor packed_reference(const Tensors& x, int mask) {
  auto visible = at::zeros({QUERY_ROWS, KEY_ROWS}, at::kBool);
  for (size_t i = 1; i < QUERY_ENDS.size(); ++i) {
    auto block = visible.slice(0, QUERY_ENDS[i - 1], QUERY_ENDS[i]).slice(1, KEY_ENDS[i - 1], KEY_ENDS[i]).fill_(true);
    if (mask != NO_MASK) block.copy_(block.tril(mask == LOWER_RIGHT ? block.size(1) - block.size(0) : 0));
  }
  auto by_head = [&](int i) { return x[i].transpose(0, 1); };
  return at::scaled_dot_product_attention(by_head(0), by_head(1), by_head(2), visible, 0, false, {}, true)
      .transpose(0, 1);
}

Tensors on_host_in_f32(const Tensors& inputs) {
  Tensors copies;
  for (const auto& input : inputs) copies.push_back(input.detach().cpu().to(at::kFloat).requires_grad_());
  return copies;
}

// Gives a letter for each result that is wrong: the output, and the gradients at the queries, keys and values.
std::string wrong_parts(const Tensors& inputs, const Tensor& output, int mask) {
  auto on_host = on_host_in_f32(inputs);
  auto reference = packed_reference(on_host, mask);
  auto at_output = on_gpu(output.sizes(), output.scalar_type());
  auto found = gradients(output, inputs, at_output);
  auto wanted = gradients(reference, on_host, at_output.cpu().to(at::kFloat));
  found.insert(found.begin(), output);
  wanted.insert(wanted.begin(), reference);
  double tolerance = output.scalar_type() == at::kFloat ? 1e-5 : 2e-2;
  std::string wrong;
  for (int i = 0; i < 4; ++i) {
    int64_t rows = i < 2 ? QUERY_ENDS.back() : KEY_ENDS.back();
    EXPECT(is_all_nan(found[i].slice(0, rows)));
    if (!is_close(found[i].slice(0, 0, rows), wanted[i].slice(0, 0, rows), tolerance)) wrong += "oqkv"[i];
  }
  return wrong;
}

bool dense_is_right() {
  Tensors x = {on_gpu({2, 5, HEADS, D}), on_gpu({2, 7, HEADS, D}), on_gpu({2, 7, HEADS, 8}), on_gpu({5, 8})};
  x[3].select(1, 2).fill_(-INFINITY);
  for (auto& input : x) input.requires_grad_();
  auto host = on_host_in_f32(x);
  auto output = dense(x, x[3].slice(1, 0, 7).expand({2, HEADS, 5, 7}));
  auto by_head = [&](int i) { return host[i].transpose(1, 2); };
  auto reference =
      at::scaled_dot_product_attention(by_head(0), by_head(1), by_head(2), host[3].slice(1, 0, 7), 0, false, 0.3)
          .transpose(1, 2);
  auto at_output = on_gpu(output.sizes());
  auto found = gradients(output, x, at_output), wanted = gradients(reference, host, at_output.cpu());
  bool is_right = is_close(output, reference);
  for (size_t i = 0; i < x.size(); ++i) is_right &= is_close(found[i], wanted[i]);
  return is_right;
}

}  // namespace

CHECK_THAT(flash_attention_is_right) {
  for (auto dtype : {at::kBFloat16, at::kHalf}) {
    for (int64_t key_heads : {HEADS, HEADS / 2}) {
      auto x = packed(dtype, key_heads);
      EXPECT(wrong_parts(x, flash(x), LOWER_RIGHT).empty());
      EXPECT(wrong_parts(x, flash(x, false, 64, 64), NO_MASK).empty());
    }
  }
}

CHECK_THAT(efficient_attention_is_right) {
  for (auto dtype : {at::kFloat, at::kBFloat16}) {
    for (int mask : {NO_MASK, UPPER_LEFT, LOWER_RIGHT}) {
      auto x = packed(dtype);
      EXPECT(wrong_parts(x, efficient(x, mask), mask).empty());
    }
  }
  EXPECT(dense_is_right());
}

CHECK_THAT(flash_attention_refuses_what_a_gpu_cannot_do) {
  auto x = packed(at::kBFloat16);
  EXPECT_REFUSED("only bf16 and half", flash(packed(at::kFloat)));
  EXPECT_REFUSED("multiple of 8", flash(packed(at::kHalf, HEADS, 12)));
  EXPECT_REFUSED("up to 256", flash(packed(at::kHalf, HEADS, 264)));
  EXPECT_REFUSED("must divide", flash(packed(at::kHalf, 3)));
  EXPECT_REFUSED("maximum given is 4", flash(x, true, 4, 7));
  EXPECT_REFUSED("maximum given is 6", flash(x, true, 5, 6));
  EXPECT_REFUSED("no dropout", flash(x, true, 5, 7, 0.1));
  EXPECT_REFUSED("stay within", flash({x[0].slice(0, 0, 7), x[1], x[2]}));
  EXPECT_REFUSED("contiguous", flash({packed(at::kBFloat16, HEADS, 2 * D)[0].slice(2, 0, 2 * D, 2), x[1], x[2]}));
  EXPECT_REFUSED("aligned", flash({packed(at::kBFloat16, HEADS, D + 4)[0].slice(2, 0, D), x[1], x[2]}));
  auto grouped = packed(at::kHalf, 1);
  auto ends = integers({0, 1, 2});
  EXPECT_REFUSED("one row for each",
                 at::_flash_attention_forward(grouped[0], grouped[1], grouped[2], ends, ends, 1, 1, 0, true, false));
  EXPECT_REFUSED("int32",
                 at::_flash_attention_forward(x[0], x[1], x[2], ends.to(at::kLong), ends, 1, 1, 0, true, false));
  Setting turing("STAND_IN_CAPABILITY", "75");
  EXPECT_REFUSED("Ampere", flash(x));
}

CHECK_THAT(efficient_attention_refuses_what_a_gpu_cannot_do) {
  auto x = packed(at::kFloat);
  EXPECT_REFUSED("no grouped heads", efficient(packed(at::kFloat, 2)));
  EXPECT_REFUSED("multiple of 4", efficient(packed(at::kFloat, HEADS, 6)));
  EXPECT_REFUSED("multiple of 8", efficient(packed(at::kHalf, HEADS, 12)));
  EXPECT_REFUSED("custom_mask_type", efficient(x, 3));
  EXPECT_REFUSED("maximum given is 4", efficient(x, NO_MASK, 4));
  EXPECT_REFUSED("number of rows", gradients(efficient(x, NO_MASK, QUERY_ROWS + 1), x, x[0]));
  EXPECT_REFUSED("compute_log_sumexp", gradients(efficient(x, NO_MASK, 5, false), x, x[0]));
  Tensors batch = {on_gpu({1, 5, HEADS, D}), on_gpu({1, 7, HEADS, D}), on_gpu({1, 7, HEADS, D})};
  EXPECT_REFUSED("aligned", dense(batch, on_gpu({1, HEADS, 5, 7})));
  EXPECT_REFUSED("not broadcast", dense(batch, on_gpu({1, 1, 5, 8}).slice(3, 0, 7)));
  EXPECT_REFUSED("query's dtype", dense(batch, on_gpu({1, HEADS, 5, 8}, at::kHalf).slice(3, 0, 7)));
}

CHECK_THAT(attention_has_gradients_only_when_deterministic) {
  auto x = packed(at::kBFloat16);
  for (bool warn_only : {false, true}) {
    at::globalContext().setDeterministicAlgorithms(warn_only, warn_only);
    EXPECT_REFUSED("not deterministic", gradients(flash(x), x, x[0]));
    EXPECT_REFUSED("not deterministic", gradients(efficient(x), x, x[0]));
  }
}

CHECK_THAT(planted_faults_spoil_attention) {
  auto x = packed(at::kBFloat16);
  auto wrong_with = [&](const char* name, bool is_flash, int mask) {
    Setting fault("STAND_IN_FAULT", name);
    return wrong_parts(x, is_flash ? flash(x) : efficient(x), mask);
  };
  EXPECT(wrong_with("flash-mask", true, UPPER_LEFT).empty());
  EXPECT(wrong_with("flash-scale", true, LOWER_RIGHT) == "oqkv");
  EXPECT(wrong_with("flash-gradient", true, LOWER_RIGHT) == "k");
  EXPECT(wrong_with("efficient-mask", false, UPPER_LEFT).empty());
  EXPECT(wrong_with("efficient-gradient", false, LOWER_RIGHT) == "v");
  EXPECT_REFUSED("not enabled", wrong_with("no-flash", true, LOWER_RIGHT));
  Setting fault("STAND_IN_FAULT", "efficient-bias");
  EXPECT(!dense_is_right());
}
