// CUDA graphs. A capture records operators with the memory that they use, and a replay runs them on it again.
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "stand_in.h"

namespace stand_in {
namespace {

// Its tensors are the CPU's views of the device's, so they keep nothing on the device alive.
struct Step {
  OperatorHandle op;
  Stack arguments, results;
  bool may_race;
};

struct Recording {
  struct Allocation {
    c10::Storage host;
    size_t last_step = 0;
  };

  std::vector<Step> steps;
  std::unordered_map<c10::StorageImpl*, Allocation> allocations;
  std::string refusal;
  bool was_replayed = false;
};

// One capture runs at a time, and autograd's thread takes part in it.
std::recursive_mutex graphs_mutex;
std::atomic<Recording*> capture;
std::optional<c10::Stream> capturing_stream;

// The living graphs of each pool, in the order of their capture.
auto& pools = *new std::map<c10::MempoolId_t, std::vector<Recording*>>;

bool is_freed(const c10::Storage& host) { return host.nbytes() && !host.data(); }

Tensor as_recorded(const Tensor& tensor) {
  if (tensor.is_cuda()) return borrow(tensor);
  auto number = tensor.detach().clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) number.unsafeGetTensorImpl()->set_wrapped_number(true);
  return number;
}

void visit_storages(const Step& step, const std::function<void(const c10::Storage&)>& visit) {
  for (const auto* values : {&step.arguments, &step.results}) {
    visit_tensors(*values, [&](const Tensor& tensor) { visit(tensor.storage()); });
  }
}

void run_step(const Step& step) {
  if (step.may_race) refuse_racing_sums(step.op, step.arguments);
  Stack results = compute(step.op, step.arguments);
  std::vector<Tensor> places;
  visit_tensors(step.results, [&](const Tensor& place) { places.push_back(place); });
  size_t next = 0;
  visit_tensors(results, [&](const Tensor& made) {
    const auto& place = places.at(next++);
    if (made.is_alias_of(place)) return;
    size_t bytes = place.storage().nbytes();
    TORCH_CHECK(made.sizes() == place.sizes() && made.storage().nbytes() == bytes, step.op.schema().name(),
                " gave another shape in a replay than in its capture.");
    if (bytes) std::memcpy(place.storage().mutable_data(), made.storage().data(), bytes);
  });
}

// What a capture made and has since freed is given memory only from its first use in a replay to its last.
class Scratch {
 public:
  ~Scratch() { release_through(SIZE_MAX); }

  void provide(const c10::Storage& host, size_t last_step) {
    host.set_data_ptr_noswap(c10::GetCPUAllocator()->allocate(host.nbytes()));
    poison(host);
    held.emplace(last_step, host);
  }

  void release_through(size_t step) {
    while (!held.empty() && held.begin()->first <= step) {
      held.begin()->second.set_data_ptr_noswap({nullptr, at::kCPU});
      held.erase(held.begin());
    }
  }

 private:
  std::multimap<size_t, c10::Storage> held;
};

void run_steps(const Recording& recording) {
  Scratch scratch;
  for (size_t i = 0; i < recording.steps.size(); ++i) {
    const auto& step = recording.steps[i];
    visit_storages(step, [&](const c10::Storage& host) {
      if (!is_freed(host)) return;
      auto own = recording.allocations.find(host.unsafeGetStorageImpl());
      TORCH_CHECK(own != recording.allocations.end(),
                  "CUDA error: an illegal memory access was encountered. A replay of ", step.op.schema().name(),
                  " uses a tensor from outside its capture that has been freed.");
      scratch.provide(host, own->second.last_step);
    });
    run_step(step);
    scratch.release_through(i);
  }
}

void poison_allocations(const Recording& recording) {
  for (const auto& entry : recording.allocations) poison(entry.second.host);
}

Recording& recording_of(cudaGraph_t graph) { return *reinterpret_cast<Recording*>(graph); }

}  // namespace

bool is_capturing() { return capture; }

bool is_capturing(c10::Stream stream) {
  std::lock_guard lock(graphs_mutex);
  return stream == capturing_stream;
}

void refuse_in_capture(const std::string& what) {
  if (!capture) return;
  std::lock_guard lock(graphs_mutex);
  capture.load()->refusal = what;
  TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing: ", what);
}

void note_allocation(const c10::Storage& host) {
  if (!capture || !is_capturing(current_stream())) return;
  std::lock_guard lock(graphs_mutex);
  capture.load()->allocations[host.unsafeGetStorageImpl()].host = host;
}

// A graph may still hold the storage, and tells by the missing data that it was freed. Autograd's thread can let go of a
// capture's last tensors after the backward pass has returned, and must not take them from under a replay.
void free_between_replays(const c10::Storage& host) {
  std::lock_guard lock(graphs_mutex);
  host.set_data_ptr_noswap({nullptr, at::kCPU});
}

void record(const OperatorHandle& op, Stack arguments, Stack results) {
  for (auto* values : {&arguments, &results}) {
    for (auto& value : *values) value = value.isDevice() ? c10::Device(at::kCPU) : map_tensors(value, as_recorded);
  }
  std::lock_guard lock(graphs_mutex);
  Recording& recording = *capture;
  Step step{op, std::move(arguments), std::move(results), !is_deterministic()};
  visit_storages(step, [&](const c10::Storage& host) {
    auto own = recording.allocations.find(host.unsafeGetStorageImpl());
    if (own != recording.allocations.end()) own->second.last_step = recording.steps.size();
  });
  recording.steps.push_back(std::move(step));
  ++since.captured;
}

}  // namespace stand_in

namespace at::cuda {

CUDAGraph::CUDAGraph(bool keep_graph)
    : graph_(reinterpret_cast<cudaGraph_t>(new stand_in::Recording)),
      capture_stream_(stand_in::current_stream()),
      keep_graph_(keep_graph) {}

CUDAGraph::~CUDAGraph() {
  using namespace stand_in;
  std::lock_guard lock(graphs_mutex);
  auto* recording = &recording_of(graph_);
  if (capture == recording) {
    std::fputs("A CUDA graph was destroyed during its capture, which would leave a GPU's stream unusable.\n", stderr);
    std::abort();
  }
  auto& graphs = pools[mempool_id_];
  graphs.erase(std::remove(graphs.begin(), graphs.end(), recording), graphs.end());
  delete recording;
}

void CUDAGraph::capture_begin(MempoolId_t pool, cudaStreamCaptureMode) {
  using namespace stand_in;
  static CaptureId_t pools_made = 0;
  std::lock_guard lock(graphs_mutex);
  auto stream = current_stream();
  refuse_in_capture("another capture");
  TORCH_CHECK(!capture_ended_, "This CUDAGraph already holds a capture.");
  TORCH_CHECK(stream.id() != 0, "CUDA graphs must be captured on a non-default stream.");
  // The real allocator fails an assertion if any of such a pool's memory is still cached.
  TORCH_CHECK(!pools.count(pool) || !pools[pool].empty() || pool == MempoolId_t(),
              "This pool cannot be used again, as all of its graphs have been destroyed.");
  mempool_id_ = pool == MempoolId_t() ? MempoolId_t(++pools_made, 0) : pool;
  pools[mempool_id_].push_back(&recording_of(graph_));
  capture_stream_ = CUDAStream(stream);
  capturing_stream = stream;
  capture = &recording_of(graph_);
  ++since.captures;
}

void CUDAGraph::capture_end() {
  using namespace stand_in;
  std::lock_guard lock(graphs_mutex);
  TORCH_CHECK(capture == &recording_of(graph_), "This CUDAGraph is not being captured.");
  TORCH_CHECK(current_stream() == capturing_stream, "Capture must end on the same stream it began on.");
  capture = nullptr;
  capturing_stream.reset();
  capture_ended_ = true;
  poison_allocations(recording_of(graph_));
}

void CUDAGraph::replay() {
  using namespace stand_in;
  std::lock_guard lock(graphs_mutex);
  auto& recording = recording_of(graph_);
  refuse_in_capture("a replay");
  TORCH_CHECK(capture_ended_, "This CUDAGraph has no capture to replay.");
  TORCH_CHECK(recording.refusal.empty(), "This CUDAGraph's capture was spoiled by ", recording.refusal, ".");
  ++since.graphs;
  if (std::exchange(recording.was_replayed, true) && has_fault("stale-graph")) return;
  c10::DeviceGuard guard(capture_stream_.device());
  run_steps(recording);
  // A later capture in the same pool may have put its results where this one keeps its scratch.
  const auto& graphs = pools[mempool_id_];
  for (auto later = graphs.rbegin(); *later != &recording; ++later) poison_allocations(**later);
}

MempoolId_t CUDAGraph::pool() {
  TORCH_CHECK(capture_ended_, "This CUDAGraph has no pool before its capture has ended.");
  return mempool_id_;
}

}  // namespace at::cuda
