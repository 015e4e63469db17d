// CUDA graphs. Their symbols are in libtorch_cuda.so, which a machine with no GPU cannot load, so this is a library of
// its own that is opened after it. Every function returns null, or the message of the exception that it caught.

#include <ATen/cuda/CUDAGraph.h>

#include "guarded.h"

using at::cuda::CUDAGraph;

extern "C" {

// The new graph takes its memory from the pool of `sibling`, if there is one.
const char* pl_graph_begin(CUDAGraph* sibling, CUDAGraph** out) {
  return guarded([&] {
    // If this fails the graph is never freed, since the allocator goes on pointing at it.
    *out = new CUDAGraph();
    (*out)->capture_begin(sibling ? sibling->pool() : c10::MempoolId_t{0, 0}, cudaStreamCaptureModeThreadLocal);
  });
}

const char* pl_graph_end(CUDAGraph* graph) {
  return guarded([&] { graph->capture_end(); });
}

const char* pl_graph_replay(CUDAGraph* graph) {
  return guarded([&] { graph->replay(); });
}

const char* pl_graph_free(CUDAGraph* graph) {
  return guarded([&] { delete graph; });
}
}
