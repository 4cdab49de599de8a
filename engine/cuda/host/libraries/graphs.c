// The driver's events and graphs. Captured work does not run, and keeps the arguments that it was given.

#include "stand_in.h"

struct CUevent_st {
  // Null until the event is recorded.
  CUstream stream;
  size_t position;
};

struct CUgraph_st {
  struct Node { void (*run)(void*); void* argument; }* nodes;
  size_t count;
  // The NCCL kernels among the nodes.
  int collectives;
  bool is_spoiled;
  // The handles and the queued launches that still need it.
  atomic_int owners;
};

struct CUgraphExec_st {
  CUcontext context;
  CUgraph graph;
};

static __thread CUgraph own_capture;

bool stand_in_spoils_capture(void) {
  if (own_capture) own_capture->is_spoiled = true;
  return own_capture;
}

bool stand_in_captures(CUstream stream, void (*run)(void*), void* argument) {
  CUcontext context = stand_in_context();
  CUgraph graph = context && stream == context->stream ? context->capture : NULL;
  if (!graph) return false;
  graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof *graph->nodes);
  graph->nodes[graph->count++] = (struct Node){run, argument};
  return true;
}

void stand_in_count_collective(CUcontext context) {
  if (context->capture) {
    context->capture->collectives++;
  } else {
    context->collectives++;
  }
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  REQUIRE_CONTEXT();
  REQUIRE(flags == CU_EVENT_DISABLE_TIMING, CUDA_ERROR_INVALID_VALUE);
  *event = calloc(1, sizeof **event);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE_NO_CAPTURE();
  *event = (struct CUevent_st){stream, stand_in_position(stream)};
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  REQUIRE_STREAM(stream);
  REQUIRE_NO_CAPTURE();
  REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE);
  if (event->stream) stand_in_order(stream, event->stream, event->position);
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  REQUIRE_STREAM(event->stream);
  REQUIRE_NO_CAPTURE();
  CUcontext context = stand_in_context();
  context->waiters++;
  stand_in_wait_until(event->stream, event->position);
  context->waiters--;
  return context->failure;
}

CUresult cuEventDestroy_v2(CUevent event) {
  REQUIRE_CONTEXT();
  free(event);
  return CUDA_SUCCESS;
}

static void release(CUgraph graph) {
  if (--graph->owners) return;
  for (size_t node = 0; node < graph->count; node++) free(graph->nodes[node].argument);
  free(graph->nodes);
  free(graph);
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  REQUIRE_STREAM(stream);
  CUcontext context = stand_in_context();
  REQUIRE(stream == context->stream && mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(!context->capture, CUDA_ERROR_ILLEGAL_STATE);
  own_capture = context->capture = calloc(1, sizeof *own_capture);
  own_capture->owners = 1;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  REQUIRE_CONTEXT();
  CUcontext context = stand_in_context();
  REQUIRE(stream == context->stream && own_capture && own_capture == context->capture, CUDA_ERROR_ILLEGAL_STATE);
  *graph = own_capture;
  own_capture = context->capture = NULL;
  if (!(*graph)->is_spoiled) return CUDA_SUCCESS;
  release(*graph);
  *graph = NULL;
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  REQUIRE_CONTEXT();
  REQUIRE(graph && !flags, CUDA_ERROR_INVALID_VALUE);
  struct CUgraphExec_st own = {stand_in_context(), graph};
  graph->owners++;
  *executable = BOXED(own);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  release(graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  REQUIRE_CONTEXT();
  release(executable->graph);
  free(executable);
  return CUDA_SUCCESS;
}

static void run_graph(void* argument) {
  CUgraph graph = *(CUgraph*)argument;
  for (size_t node = 0; node < graph->count; node++) graph->nodes[node].run(graph->nodes[node].argument);
  release(graph);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE_NO_CAPTURE();
  CUcontext context = stand_in_context();
  REQUIRE(executable->context == context, CUDA_ERROR_INVALID_HANDLE);
  CUgraph graph = executable->graph;
  graph->owners++;
  context->collectives += graph->collectives;
  stand_in_queue(stream, run_graph, BOXED(graph));
  stand_in_log(context->ordinal, "launched a graph");
  // The other ranks may be waiting for it, while this one's host waits for theirs.
  if (graph->collectives) stand_in_start(stream);
  return CUDA_SUCCESS;
}
