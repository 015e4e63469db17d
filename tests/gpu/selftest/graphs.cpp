// Capture and replay.
#include <ATen/DeviceAccelerator.h>
#include <ATen/core/grad_mode.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/_embedding_bag_forward_only.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/add.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/layer_norm.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "checks.h"

using at::cuda::CUDAGraph;

static c10::Stream side_stream() {
  static auto stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(at::Device("cuda:0"));
  return stream;
}

static void capture(CUDAGraph& graph, const std::function<void()>& body, c10::MempoolId_t pool = {0, 0}) {
  c10::StreamGuard guard(side_stream());
  graph.capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  try {
    body();
  } catch (...) {
    graph.capture_end();
    throw;
  }
  graph.capture_end();
}

static void expect_refused_in_capture(const std::function<void()>& body) {
  CUDAGraph graph;
  EXPECT_REFUSED("when stream is capturing", capture(graph, body));
  EXPECT_REFUSED("spoiled", graph.replay());
}

CHECK_THAT(a_capture_does_nothing_until_it_is_replayed) {
  auto count = integers({1, 2}, at::kFloat), divisor = integers({2}), number = at::tensor(3.0f)[0];
  Tensor result;
  CUDAGraph graph;
  capture(graph, [&] {
    count.add_(1);
    result = count.new_empty({0});
    at::add_out(result, count.mul(number), count.to(at::kInt).remainder(divisor));
  });
  EXPECT(is_close(count, integers({1, 2})) && is_all_nan(result));
  number.fill_(100);
  const void* address = result.data_ptr();
  graph.replay();
  EXPECT(is_close(result, integers({6, 10})));
  count.fill_(6);
  graph.replay();
  EXPECT(is_close(result, integers({22, 22})) && result.data_ptr() == address);
  Setting fault("STAND_IN_FAULT", "stale-graph");
  graph.replay();
  EXPECT(is_close(result, integers({22, 22})));
}

CHECK_THAT(replayed_training_steps_equal_direct_ones) {
  auto start = on_gpu({6, 16});
  auto rows = start.new_empty({4}, at::kLong), ends = start.new_empty({3}, at::kInt), rate = start.new_empty({});
  auto fresh = [&] {
    return Tensors{start.clone().requires_grad_(), start.mul(0), start.mul(0), start.new_zeros({})};
  };
  auto step = [&](Tensors& state) {
    auto x = at::layer_norm(state[0].index_select(0, rows), {16}).to(at::kBFloat16).view({4, 2, 8});
    auto output = std::get<0>(at::_flash_attention_forward(x, x, x, ends, ends, 4, 4, 0, true, false));
    auto loss = at::cat({output, x}).to(at::kFloat).sin().sum();
    auto gradient = gradients(loss, {state[0]}, loss.new_ones({}))[0];
    at::NoGradGuard no_grad;
    state[3].add_(1);
    at::_fused_adam_({state[0]}, {gradient}, {state[1]}, {state[2]}, {}, {state[3]}, rate, 0.9, 0.99, 0, 1e-8, false,
                     false);
    return std::get<0>(at::_embedding_bag_forward_only(gradient, rows, ends));
  };
  // The inputs are written only after the capture.
  auto direct = fresh(), replayed = fresh();
  Tensor sums;
  CUDAGraph graph;
  capture(graph, [&] { sums = step(replayed); });
  for (int i = 1; i <= 3; ++i) {
    rows.copy_(integers({i, 0, 5, i}));
    ends.copy_(integers({0, i, 4}));
    rate.fill_(0.1 * i);
    graph.replay();
    EXPECT(is_close(sums, step(direct), 0) && is_close(replayed[0], direct[0], 0));
  }
  EXPECT(!is_close(direct[0], start));
}

CHECK_THAT(a_replay_refuses_freed_inputs_and_racing_sums) {
  auto input = on_gpu({3}), same_row = integers({0, 0, 0});
  at::globalContext().setDeterministicAlgorithms(false, false);
  CUDAGraph graph, racing;
  capture(graph, [&] { input.exp(); });
  capture(racing, [&] { input.index_add(0, same_row, input); });
  graph.replay();
  EXPECT_REFUSED("not deterministic", racing.replay());
  input.reset();
  EXPECT_REFUSED("has been freed", graph.replay());
}

CHECK_THAT(a_capture_refuses_whatever_needs_the_host) {
  auto gpu = on_gpu({4}), pinned = at::randn({4}).pin_memory();
  auto default_stream = at::accelerator::getCurrentStream(0);
  c10::Event event(at::kCUDA);
  event.record(default_stream);
  EXPECT_REFUSED("non-default stream", CUDAGraph().capture_begin());
  EXPECT_REFUSED("no capture", CUDAGraph().replay());
  expect_refused_in_capture([&] { gpu.sum().item(); });
  expect_refused_in_capture([&] { gpu.cpu(); });
  expect_refused_in_capture([&] { gpu.nonzero(); });
  expect_refused_in_capture([&] { gpu.index({gpu.gt(0)}); });
  expect_refused_in_capture([&] { gpu.where(gpu.gt(0), pinned[0]); });
  expect_refused_in_capture([&] { gpu.copy_(pinned, true); });
  expect_refused_in_capture([&] { at::accelerator::synchronizeDevice(0); });
  expect_refused_in_capture([&] { at::accelerator::emptyCache(); });
  expect_refused_in_capture([&] { side_stream().synchronize(); });
  expect_refused_in_capture([&] { event.synchronize(); });
  expect_refused_in_capture([&] { event.block(side_stream()); });
  expect_refused_in_capture([&] {
    c10::StreamGuard guard(default_stream);
    gpu.exp();
  });
}

CHECK_THAT(a_replay_overwrites_the_results_of_later_graphs_in_its_pool) {
  auto input = on_gpu({4});
  Tensor early_result, late_result;
  c10::MempoolId_t pool;
  {
    CUDAGraph early, late;
    capture(early, [&] { early_result = input.exp().neg(); });
    pool = early.pool();
    capture(late, [&] { late_result = input.sin(); }, pool);
    early.replay();
    late.replay();
    EXPECT(is_close(early_result, input.exp().neg()) && is_close(late_result, input.sin()));
    early.replay();
    EXPECT(is_all_nan(late_result));
  }
  CUDAGraph graph;
  EXPECT_REFUSED("cannot be used again", capture(graph, [] {}, pool));
}
