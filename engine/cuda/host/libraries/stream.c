// A stream: a queue of work, and a thread that runs it as late as a GPU might. Work that reads memory
// which the host has since reused therefore gives wrong numbers.

#include "stand_in.h"

// A real stream's queue is finite too, so even a launch can block behind a kernel that never ends.
#define DEPTH 1024

struct CUstream_st {
  CUcontext context;
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  struct Work { void (*run)(void*); void* argument; } work[DEPTH];
  // Counts of work: all so far, that which may run, and that which has.
  size_t queued, started, done;
  // Threads that wait for only a part of the work.
  int partial_waiters;
  bool closed;
};

static void* run_work(void* argument) {
  CUstream stream = argument;
  pthread_mutex_lock(&stream->lock);
  while (!stream->closed || stream->done < stream->started) {
    if (stream->done == stream->started) {
      pthread_cond_wait(&stream->changed, &stream->lock);
      continue;
    }
    struct Work work = stream->work[stream->done % DEPTH];
    pthread_mutex_unlock(&stream->lock);
    work.run(work.argument);
    free(work.argument);
    pthread_mutex_lock(&stream->lock);
    if (++stream->done == stream->started || stream->partial_waiters) pthread_cond_broadcast(&stream->changed);
  }
  pthread_mutex_unlock(&stream->lock);
  shim_release();
  return NULL;
}

CUstream stand_in_open_stream(CUcontext context) {
  CUstream stream = calloc(1, sizeof *stream);
  stream->context = context;
  pthread_mutex_init(&stream->lock, NULL);
  pthread_cond_init(&stream->changed, NULL);
  pthread_create(&stream->thread, NULL, run_work, stream);
  return stream;
}

bool stand_in_owns(CUcontext context, CUstream stream) {
  return stream && (stream == context->stream || stream == context->second_stream);
}

void stand_in_close_stream(CUstream stream) {
  pthread_mutex_lock(&stream->lock);
  stream->closed = true;
  pthread_mutex_unlock(&stream->lock);
  stand_in_start(stream);
  pthread_join(stream->thread, NULL);
  free(stream);
}

void stand_in_start(CUstream stream) {
  pthread_mutex_lock(&stream->lock);
  stream->started = stream->queued;
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&stream->lock);
}

void stand_in_wait(CUstream stream) {
  stand_in_start(stream);
  pthread_mutex_lock(&stream->lock);
  stream->context->waiters++;
  while (stream->done < stream->started) pthread_cond_wait(&stream->changed, &stream->lock);
  stream->context->waiters--;
  pthread_mutex_unlock(&stream->lock);
}

size_t stand_in_position(CUstream stream) {
  pthread_mutex_lock(&stream->lock);
  size_t position = stream->queued;
  pthread_mutex_unlock(&stream->lock);
  return position;
}

void stand_in_wait_until(CUstream stream, size_t position) {
  pthread_mutex_lock(&stream->lock);
  if (stream->started < position) stream->started = position;
  pthread_cond_broadcast(&stream->changed);
  stream->partial_waiters++;
  while (stream->done < position) pthread_cond_wait(&stream->changed, &stream->lock);
  stream->partial_waiters--;
  pthread_mutex_unlock(&stream->lock);
}

struct Order {
  CUstream other;
  size_t position;
};

static void run_order(void* argument) {
  struct Order* order = argument;
  stand_in_wait_until(order->other, order->position);
}

void stand_in_order(CUstream stream, CUstream other, size_t position) {
  struct Order order = {other, position};
  stand_in_queue(stream, run_order, BOXED(order));
}

static size_t backlog(CUstream stream) {
  pthread_mutex_lock(&stream->lock);
  size_t count = stream->queued - stream->done;
  pthread_mutex_unlock(&stream->lock);
  return count;
}

bool stand_in_is_idle(CUstream stream) {
  stand_in_start(stream);
  return backlog(stream) == 0;
}

void stand_in_queue(CUstream stream, void (*run)(void*), void* argument) {
  if (stand_in_captures(stream, run, argument)) return;
  // One place is kept for another thread that queues at the same time.
  if (backlog(stream) >= DEPTH - 1) stand_in_wait(stream);
  pthread_mutex_lock(&stream->lock);
  stream->work[stream->queued++ % DEPTH] = (struct Work){run, argument};
  pthread_mutex_unlock(&stream->lock);
}
