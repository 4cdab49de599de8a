// What the stand-in libraries share. They are as strict and as unhelpful as NVIDIA's may be: work waits
// in its stream until something needs it, and every call needs its context to be current.
//
// Variables that tests set:
//   STAND_IN_GPUS, STAND_IN_MIB          how many GPUs there are (8), and each one's memory (16,384)
//   STAND_IN_TAKEN_MIB                   what other processes use of that (0)
//   STAND_IN_NCCL                        NCCL's version (22800)
//   STAND_IN_DRIVER, STAND_IN_CAPABILITY the driver's CUDA version (13000), and the GPUs' (90)
//   STAND_IN_LATE_SECOND_STREAM=1        the second stream's collectives run as late as they may, not as soon
//   STAND_IN_LOG                         a file that gets a line for each notable call
//   STAND_IN_FAULT=KIND:GPU:N            what befalls that GPU's Nth group of NCCL calls: see nccl.c

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef WITH_NVIDIA_HEADERS
#include <cublas_v2.h>
#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>
#else
#include "types.h"
#endif

#define GPUS_MAX 16

#define REQUIRE(condition, status) \
  if (!(condition)) return status
#define REQUIRE_CONTEXT() REQUIRE(stand_in_context(), CUDA_ERROR_INVALID_CONTEXT)
#define REQUIRE_STREAM(given) \
  REQUIRE_CONTEXT(); \
  REQUIRE(stand_in_owns(stand_in_context(), given), CUDA_ERROR_INVALID_HANDLE); \
  REQUIRE(!stand_in_context()->failure, stand_in_context()->failure)
// For a call that is not allowed while a graph is captured.
#define REQUIRE_NO_CAPTURE() REQUIRE(!stand_in_spoils_capture(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

// A GPU's primary context.
struct CUctx_st {
  int ordinal, retained;
  size_t used_bytes;
  // NCCL kernels that have been queued and have not ended.
  atomic_int collectives;
  // Threads that are blocked until its work is done.
  atomic_int waiters;
  // The first failure of its work, after which nothing runs.
  atomic_int failure;
  // The compute stream, and the one with a higher priority.
  struct CUstream_st *stream, *second_stream;
  // What has been captured of the compute stream, while a capture is in progress.
  struct CUgraph_st* capture;
};

// What NVRTC's stand-in compiles a module to. The kernels themselves are in the driver's stand-in.
struct Image {
  char magic[8];
  int architecture, head_dim, exact;
};
#define IMAGE_MAGIC "standin"

long stand_in_setting(const char* name, long otherwise);
void stand_in_log(int ordinal, const char* event);
// The calling thread's context, if it is open.
CUcontext stand_in_context(void);
// Whether the bytes lie within one allocation of the context's.
bool stand_in_holds(CUcontext context, const void* start, size_t bytes);
// Whether the calling thread's stack is as large as NVIDIA's libraries may need.
bool stand_in_has_stack(void);

CUstream stand_in_open_stream(CUcontext context);
// Whether `stream` is one of the context's.
bool stand_in_owns(CUcontext context, CUstream stream);
void stand_in_close_stream(CUstream stream);
// Queues `run(argument)`, and then `free(argument)`. It blocks while the queue is full. During a capture,
// the graph gets them instead.
void stand_in_queue(CUstream stream, void (*run)(void*), void* argument);
// Lets the stream's work start, without waiting for it.
void stand_in_start(CUstream stream);
void stand_in_wait(CUstream stream);
bool stand_in_is_idle(CUstream stream);
// The count of all the work that the stream has been given.
size_t stand_in_position(CUstream stream);
// Runs the stream's work up to `position`, and no further, and waits for it.
void stand_in_wait_until(CUstream stream, size_t position);
// Makes the later work of `stream` wait for that of `other`, up to `position`.
void stand_in_order(CUstream stream, CUstream other, size_t position);

// Adds `run(argument)` to the graph that is being captured of `stream`, if there is one.
bool stand_in_captures(CUstream stream, void (*run)(void*), void* argument);
// Counts an NCCL kernel that is about to be queued: now, or at each launch of the graph that gets it.
void stand_in_count_collective(CUcontext context);
// Whether this thread is capturing a graph. If so, the capture is now invalid.
bool stand_in_spoils_capture(void);

// A copy on the heap, as `stand_in_queue` takes its argument.
#define BOXED(value) memcpy(malloc(sizeof(value)), &(value), sizeof(value))

// From ../src/shim.c.
const char* shim_launch(const char* name, int head_dim, int exact, unsigned blocks_x, unsigned blocks_y,
                        unsigned block_threads, unsigned shared_bytes, const void* words, size_t bytes);
size_t shim_argument_bytes(const char* name);
void shim_release(void);
