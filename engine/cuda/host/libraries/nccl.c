// NCCL's stand-in, between the processes of one host, through shared memory. Nothing is buffered: a
// kernel, even a send's, spins until the other side takes part or its communicator is aborted.
//
// STAND_IN_FAULT=KIND:GPU:N makes that GPU's Nth group of calls go wrong:
//   network  the kernel never ends, and NCCL reports an error once the GPU's thread is blocked behind it
//   stall    the kernel never ends, and nothing is reported
//   wedge    as `network`, but not even an abort ends the kernel
//   hang     as `wedge`, but the error is reported at once
//   die      the process is killed

#include "stand_in.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define RANKS_MAX 8
#define CHUNK_BYTES (1 << 16)
#define CALLS_MAX 512

enum Kind { SEND, RECEIVE, ALL_REDUCE, REDUCE, BROADCAST, REDUCE_SCATTER, ALL_GATHER };

// What both sides of a transfer must agree on.
struct Label {
  size_t kind, bytes, root;
};

// What a communicator's ranks share. It starts as zeros.
struct World {
  atomic_int changes, joined;
  // The number of groups that each rank has begun to run.
  atomic_int begun[RANKS_MAX];
  // Each rank's GPU, counted from 1.
  atomic_int gpus[RANKS_MAX];
  // By sender and receiver.
  struct Channel {
    atomic_bool is_full;
    struct Label label;
    char values[CHUNK_BYTES];
  } channels[RANKS_MAX][RANKS_MAX];
};

struct Call {
  enum Kind kind;
  const char* from;
  char* to;
  // Of the call's type until it joins a group, and from then on of bytes.
  size_t count;
  // The root, or the other side.
  int rank;
};

struct Group {
  ncclComm_t comm;
  CUstream stream;
  int count;
  struct Call calls[CALLS_MAX];
};

// It is never freed, since queued work may outlive an abort.
struct ncclComm {
  struct World* world;
  CUcontext context;
  int size, rank;
  atomic_bool aborted;
  atomic_int failure;
  // A group that NCCL's own thread has yet to put in the stream.
  struct Group* unqueued;
  // Where the last group was queued. Groups run in order, whatever their streams.
  CUstream last_stream;
  size_t last_position;
};

// One side of moving `count` bytes.
struct Transfer {
  struct Channel* channel;
  struct Label label;
  const char* from;
  char* to;
  size_t count, moved;
};

static __thread int group_depth;
static __thread struct Group* group;
static __thread const char* last_error = "";

static ncclResult_t refuse(ncclResult_t status, const char* why) {
  last_error = why;
  return status;
}

static void announce(struct World* world) {
  world->changes++;
  syscall(SYS_futex, &world->changes, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

// Moves a chunk if the other side allows. Returns whether the transfer is over.
static bool advance(ncclComm_t comm, struct Transfer* own) {
  struct Channel* channel = own->channel;
  bool is_send = own->from, is_full = channel->is_full;
  size_t count = own->count - own->moved < CHUNK_BYTES ? own->count - own->moved : CHUNK_BYTES;
  if (!count) return !(is_send && is_full);
  if (is_send == is_full) return false;
  if (is_send) {
    channel->label = own->label;
    memcpy(channel->values, own->from + own->moved, count);
  } else if (memcmp(&channel->label, &own->label, sizeof own->label)) {
    fprintf(stderr, "NCCL's stand-in: two ranks made different calls\n");
    comm->failure = ncclInvalidUsage;
    return false;
  } else {
    memcpy(own->to + own->moved, channel->values, count);
  }
  own->moved += count;
  channel->is_full = is_send;
  announce(comm->world);
  return false;
}

// Runs transfers side by side, and those on one channel in order, until they end or are aborted.
static void run_transfers(ncclComm_t comm, struct Transfer* transfers, int count) {
  for (int left = count; left && !comm->aborted;) {
    int changes = comm->world->changes, before = left;
    for (int i = 0; i < count && !comm->failure; i++) {
      bool is_next = transfers[i].channel;
      for (int earlier = 0; earlier < i; earlier++) {
        is_next &= transfers[earlier].channel != transfers[i].channel || !transfers[earlier].from != !transfers[i].from;
      }
      if (is_next && advance(comm, &transfers[i])) transfers[i].channel = NULL, left--;
    }
    if (left == before) syscall(SYS_futex, &comm->world->changes, FUTEX_WAIT, changes, &(struct timespec){0, 20000000}, NULL, 0);
  }
}

static struct Transfer sending(ncclComm_t comm, int to, struct Label label, const char* values, size_t count) {
  return (struct Transfer){&comm->world->channels[comm->rank][to], label, values, NULL, count};
}

static struct Transfer receiving(ncclComm_t comm, int from, struct Label label, char* values, size_t count) {
  return (struct Transfer){&comm->world->channels[from][comm->rank], label, NULL, values, count};
}

// Each rank sends every other the values that it needs, and then works out its own result.
static void run_collective(ncclComm_t comm, struct Call call) {
  size_t count = call.count;
  struct Label label = {call.kind, count, call.rank};
  char* all = calloc(comm->size * count, sizeof *all);
  struct Transfer transfers[2 * RANKS_MAX];
  for (int rank = 0; rank < comm->size; rank++) {
    transfers[2 * rank] = sending(comm, rank, label, call.from + (call.kind == REDUCE_SCATTER ? rank * count : 0), count);
    transfers[2 * rank + 1] = receiving(comm, rank, label, all + rank * count, count);
  }
  run_transfers(comm, transfers, 2 * comm->size);
  if (call.kind == ALL_GATHER) {
    memcpy(call.to, all, comm->size * count * sizeof *all);
  } else if (call.kind == BROADCAST) {
    memcpy(call.to, all + call.rank * count, count * sizeof *all);
  } else if (call.kind != REDUCE || call.rank == comm->rank) {
    float* sums = (float*)all;
    size_t floats = count / sizeof(float);
    for (size_t at = floats; at < comm->size * floats; at++) sums[at % floats] += sums[at];
    memcpy(call.to, all, count * sizeof *all);
  }
  free(all);
}

static void inject_fault(ncclComm_t comm) {
  static int groups_run[GPUS_MAX];
  char kind[16];
  int gpu, nth, ordinal = comm->context->ordinal;
  const char* fault = getenv("STAND_IN_FAULT");
  if (!fault || sscanf(fault, "%15[a-z]:%d:%d", kind, &gpu, &nth) != 3 || gpu != ordinal || ++groups_run[ordinal] != nth) return;
  stand_in_log(ordinal, "met its fault");
  if (!strcmp(kind, "die")) kill(getpid(), SIGKILL);
  // If it came sooner, that thread's own next NCCL call could find it, and no watchdog would be needed.
  while (strcmp(kind, "hang") && !comm->aborted && !comm->context->waiters) usleep(1000);
  if (strcmp(kind, "stall")) comm->failure = ncclRemoteError;
  while (!comm->aborted || !strcmp(kind, "hang") || !strcmp(kind, "wedge")) usleep(1000);
}

static void run_group(void* argument) {
  struct Group* own = argument;
  ncclComm_t comm = own->comm;
  comm->world->begun[comm->rank]++;
  inject_fault(comm);
  struct Transfer transfers[CALLS_MAX];
  int count = 0;
  for (struct Call* call = own->calls; call < own->calls + own->count; call++) {
    struct Label label = {SEND, call->count, 0};
    if (call->kind == SEND) transfers[count++] = sending(comm, call->rank, label, call->from, call->count);
    if (call->kind == RECEIVE) transfers[count++] = receiving(comm, call->rank, label, call->to, call->count);
  }
  run_transfers(comm, transfers, count);
  for (struct Call* call = own->calls; call < own->calls + own->count; call++) {
    if (call->kind > RECEIVE) run_collective(comm, *call);
  }
  comm->context->collectives--;
}

const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t comm) { return last_error; }

ncclResult_t ncclGetVersion(int* version) {
  *version = stand_in_setting("STAND_IN_NCCL", 22800);
  return ncclSuccess;
}

// The id is the name of the shared memory.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static atomic_int made;
  snprintf(id->internal, sizeof id->internal, "/nccl-stand-in-%d-%d", getpid(), made++);
  shm_unlink(id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  struct ncclComm own = {NULL, stand_in_context(), size, rank};
  if (!own.context || size > RANKS_MAX || rank >= size) return refuse(ncclInvalidArgument, "no context, or no such rank");
  if (config->magic != 0xcafebeef || config->version < 21400 || config->size < 24) return refuse(ncclInvalidArgument, "a bad config");
  if (config->blocking) return refuse(ncclInvalidUsage, "a blocking communicator cannot be aborted safely");
  if (!stand_in_has_stack()) return refuse(ncclSystemError, "NCCL would overflow this thread's stack");
  int file = shm_open(id.internal, O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof *own.world)) return refuse(ncclSystemError, "no shared memory");
  own.world = mmap(NULL, sizeof *own.world, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  own.world->gpus[rank] = own.context->ordinal + 1;
  if (++own.world->joined == size) shm_unlink(id.internal);
  *comm = BOXED(own);
  stand_in_log(own.context->ordinal, "joined a communicator");
  return ncclInProgress;
}

// What was in progress ends only now, so whatever the caller has queued meanwhile runs out of order.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->aborted) return refuse(ncclInvalidArgument, "the communicator has been freed");
  *state = comm->world->joined < comm->size || comm->unqueued ? ncclInProgress : comm->failure;
  for (int rank = 0; rank < comm->size; rank++) {
    bool is_shared = rank != comm->rank && comm->world->gpus[rank] == comm->context->ordinal + 1;
    if (is_shared) *state = refuse(ncclInvalidUsage, "Duplicate GPU detected");
    // However late the second stream runs, it does once another rank waits for it.
    bool is_awaited = comm->world->begun[rank] > comm->world->begun[comm->rank];
    if (is_awaited && comm->context->second_stream) stand_in_start(comm->context->second_stream);
  }
  if (comm->unqueued) {
    CUstream stream = comm->unqueued->stream;
    bool is_captured = comm->context->capture;
    if (!is_captured && comm->last_stream && comm->last_stream != stream) stand_in_order(stream, comm->last_stream, comm->last_position);
    stand_in_count_collective(comm->context);
    stand_in_queue(stream, run_group, comm->unqueued);
    comm->last_stream = stream;
    comm->last_position = stand_in_position(stream);
    bool is_late = stream == comm->context->second_stream && stand_in_setting("STAND_IN_LATE_SECOND_STREAM", 0);
    // The other ranks may be waiting for it, while this one's host waits for theirs.
    if (!is_late && !is_captured) stand_in_start(stream);
    comm->unqueued = NULL;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  stand_in_log(comm->context->ordinal, comm->context->collectives ? "aborted a running kernel" : "freed a communicator");
  comm->aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  if (!group_depth) return refuse(ncclInvalidUsage, "not in a group");
  if (--group_depth || !group) return ncclSuccess;
  group->comm->unqueued = group;
  group = NULL;
  return ncclInProgress;
}

static ncclResult_t add(struct Call call, ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  CUcontext context = stand_in_context();
  if (context != comm->context || !stand_in_owns(context, stream)) return refuse(ncclInvalidArgument, "another GPU's context or stream");
  if (comm->aborted || comm->unqueued || comm->world->joined < comm->size) return refuse(ncclInvalidArgument, "the communicator is not ready");
  bool sums = call.kind == ALL_REDUCE || call.kind == REDUCE || call.kind == REDUCE_SCATTER;
  if (type != (sums ? ncclFloat32 : ncclUint8) || reduction != ncclSum || call.rank < 0 || call.rank >= comm->size) return refuse(ncclInvalidArgument, "a bad argument");
  size_t bytes = call.count *= sums ? sizeof(float) : 1;
  if ((call.from && !stand_in_holds(context, call.from, bytes * (call.kind == REDUCE_SCATTER ? comm->size : 1))) ||
      (call.to && !stand_in_holds(context, call.to, bytes * (call.kind == ALL_GATHER ? comm->size : 1)))) {
    return refuse(ncclInvalidArgument, "the values are not on this GPU");
  }
  if (!group_depth || (group && (group->comm != comm || group->stream != stream || group->count == CALLS_MAX))) return refuse(ncclInvalidUsage, "the stand-in takes no such group");
  if (!group) group = calloc(1, sizeof *group), group->comm = comm, group->stream = stream;
  group->calls[group->count++] = call;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add((struct Call){SEND, from, NULL, count, peer}, type, ncclSum, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add((struct Call){RECEIVE, NULL, to, count, peer}, type, ncclSum, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction, ncclComm_t comm,
                           cudaStream_t stream) {
  return add((struct Call){ALL_REDUCE, from, to, count}, type, reduction, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return add((struct Call){REDUCE, from, to, count, root}, type, reduction, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return add((struct Call){BROADCAST, from, to, count, root}, type, ncclSum, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t stream) {
  return add((struct Call){REDUCE_SCATTER, from, to, count}, type, reduction, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return add((struct Call){ALL_GATHER, from, to, count}, type, ncclSum, comm, stream);
}
