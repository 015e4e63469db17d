// Streams, events and graphs. One capture runs at a time, on one stream.
#include <stdlib.h>

#include "counting.h"

struct CUgraph_st {
  atomic_long nodes, flops16, flops32;
};

struct CUgraphExec_st {
  long flops16, flops32;
};

struct CUevent_st {
  bool is_captured;
};

// The stream is set last and cleared first, so a thread that sees it sees the rest.
static struct {
  _Atomic(cudaStream_t) stream;
  cudaGraph_t graph;
  unsigned long long id;
  atomic_bool is_spoiled;
} capture;

static bool is_capturing(cudaStream_t stream) { return stream && stream == capture.stream; }

// What a capture forbids also spoils it, so that ending it fails too.
static cudaError_t spoil_capture(cudaError_t error) {
  capture.is_spoiled = true;
  return fail(error);
}

bool is_recorded(cudaStream_t stream, long flops16, long flops32) {
  if (!is_capturing(stream)) return false;
  since.captured++;
  capture.graph->nodes++;
  capture.graph->flops16 += flops16;
  capture.graph->flops32 += flops32;
  return true;
}

static cudaError_t wait_for(const char *why) {
  if (capture.stream) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  make_context();
  log_wait(why);
  return sticky_error;
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for("device"); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for("stream"); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for("event"); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

// libtorch keeps flags in the low bits of a stream's address.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = aligned_alloc(64, 64);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (is_capturing(stream)) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  return sticky_error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (capture.stream && event->is_captured && !stream) return spoil_capture(cudaErrorStreamCaptureImplicit);
  return sticky_error;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->is_captured = is_capturing(stream);
  return sticky_error;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->is_captured) return spoil_capture(cudaErrorCapturedEvent);
  return sticky_error;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 0;
  return sticky_error;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  if (is_capturing(stream)) {
    *status = capture.is_spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
  if (id) *id = capture.id;
  if (graph) *graph = capture.graph;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (setting("NULL_CUDA_NO_GRAPHS", 0)) return fail(cudaErrorNotSupported);
  if (!stream) return fail(cudaErrorStreamCaptureUnsupported);
  if (capture.stream) return fail(cudaErrorIllegalState);
  since.captures++;
  capture.id++;
  capture.graph = calloc(1, sizeof *capture.graph);
  capture.is_spoiled = false;
  capture.stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  *graph = NULL;
  if (!is_capturing(stream)) return fail(cudaErrorIllegalState);
  capture.stream = NULL;
  if (capture.is_spoiled) {
    free(capture.graph);
    return fail(cudaErrorStreamCaptureInvalidated);
  }
  *graph = capture.graph;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
  *ready = malloc(sizeof **ready);
  **ready = (struct CUgraphExec_st){graph->flops16, graph->flops32};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  trace("graph\n");
  since.flops16 += ready->flops16;
  since.flops32 += ready->flops32;
  return count_launch(&since.graphs);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  free(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  free(ready);
  return cudaSuccess;
}
