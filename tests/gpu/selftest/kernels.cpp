// The smaller operators, against the CPU's or against values worked out by hand.
#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/_embedding_bag_forward_only.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/where.h>

#include "checks.h"

static void expect_as_on_the_cpu(const Tensors& inputs, const std::function<Tensor(const Tensors&)>& function) {
  Tensors on_device, on_host;
  for (const auto& input : inputs) {
    on_host.push_back(input.cpu().requires_grad_());
    on_device.push_back(input.detach().requires_grad_());
  }
  auto actual = function(on_device), expected = function(on_host);
  auto at_output = at::randn(expected.sizes());
  auto found = gradients(actual, on_device, at_output.cuda()), wanted = gradients(expected, on_host, at_output);
  EXPECT(actual.is_cuda() && is_close(actual, expected));
  for (size_t i = 0; i < inputs.size(); ++i) EXPECT(is_close(found[i], wanted[i]));
}

CHECK_THAT(norms_choices_and_losses_have_the_cpus_gradients) {
  expect_as_on_the_cpu({on_gpu({2, 3, 8}), on_gpu({8})}, [](auto& x) { return at::rms_norm(x[0], {8}, x[1], 1e-5); });
  expect_as_on_the_cpu({on_gpu({3, 8})}, [](auto& x) { return at::rms_norm(x[0], {8}); });
  expect_as_on_the_cpu({on_gpu({8})}, [](auto& x) { return at::where(x[0].gt(0), x[0], 0.5); });
  expect_as_on_the_cpu({on_gpu({3, 4})}, [](auto& x) {
    return at::nll_loss(x[0].log_softmax(1), integers({1, -100, 3}, at::kLong).to(x[0].device()));
  });
}

CHECK_THAT(bags_sum_segments_to_the_end_of_the_indices) {
  auto rows = integers({1, 10, 100}, at::kBFloat16).view({3, 1});
  auto sums = [&](const std::vector<int>& offsets, bool has_last) {
    auto indices = integers({0, 1, 2, 2, 0}), starts = integers(offsets);
    return std::get<0>(at::_embedding_bag_forward_only(rows, indices, starts, false, 0, false, {}, has_last));
  };
  EXPECT(is_close(sums({0, 2, 2}, false).flatten(), integers({11, 0, 201})));
  EXPECT(is_close(sums({0, 2, 3}, true).flatten(), integers({11, 201})));
  EXPECT_REFUSED("must rise", sums({0, 3, 2}, false));
  Setting fault("STAND_IN_FAULT", "segment-sum");
  EXPECT(is_close(sums({0, 2, 2}, false).flatten(), integers({1, 0, 200})));
}

CHECK_THAT(adam_takes_its_rate_and_steps_as_floats_on_the_device) {
  auto parameter = on_gpu({2, 2});
  auto gradient = on_gpu({2, 2});
  auto one = parameter.new_ones({});
  auto step = [&](const Tensor& rate, const Tensor& count, const Tensor& at_parameter) {
    at::_fused_adam_({parameter}, {at_parameter}, {one.new_zeros({2, 2})}, {one.new_zeros({2, 2})}, {}, {count}, rate,
                     0.9, 0.99, 0, 1e-12, false, false);
  };
  // The first step moves each number by the rate.
  auto expected = parameter.sub(gradient.sign(), 0.25);
  step(one.mul(0.25), one, gradient);
  EXPECT(is_close(parameter, expected));
  EXPECT_REFUSED("same device", step(one.cpu(), one, gradient));
  EXPECT_REFUSED("same device", step(one, one.cpu(), gradient));
  EXPECT_REFUSED("f32", step(one.to(at::kDouble), one, gradient));
  EXPECT_REFUSED("f32", step(one, one.to(at::kLong), gradient));
  EXPECT_REFUSED("layout", step(one, one, gradient.t()));
}

CHECK_THAT(the_fused_gelu_is_the_tanh_form) {
  auto bias = on_gpu({8}), left = on_gpu({16, 4}), right = on_gpu({4, 8});
  auto fused = at::_addmm_activation(bias, left, right, 1, 1, true);
  EXPECT(is_close(fused, at::gelu(bias.addmm(left, right), "tanh")));
  EXPECT(!is_close(fused, at::gelu(bias.addmm(left, right))));
}

CHECK_THAT(outputs_may_have_another_dtype) {
  auto wide = on_gpu({4, 4}), narrow = on_gpu({4, 4}, at::kBFloat16);
  for (auto out : {narrow.new_empty({4, 4}), narrow.new_empty({0})}) {
    at::add_out(out, wide, narrow);
    EXPECT(is_close(out, wide.add(narrow).to(at::kBFloat16), 0));
  }
  auto product = narrow.to(at::kFloat).mm(narrow.to(at::kFloat));
  EXPECT(is_close(at::mm(narrow, narrow, at::kFloat), product));
  EXPECT(is_close(at::addmm(wide, narrow, narrow, at::kFloat), product.add(wide)));
  EXPECT_REFUSED("dtype", at::mm_out(wide, narrow, narrow));
}
