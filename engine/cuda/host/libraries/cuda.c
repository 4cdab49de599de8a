// The driver's stand-in. A GPU's memory is the host's, and its kernels run through ../src/shim.c.

#include "stand_in.h"

#include <fcntl.h>
#include <sys/mman.h>

// Larger allocations start as zeros, since filling them with NaNs would take the host's memory.
#define POISONED_BYTES_MAX (64 << 20)

struct Allocation {
  // Null for pinned host memory.
  CUcontext context;
  char* start;
  size_t bytes;
  struct Allocation* next;
};

struct CUmod_st {
  CUcontext context;
  struct Image image;
};

struct CUfunc_st {
  struct CUmod_st module;
  char name[64];
  unsigned shared_bytes_allowed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[GPUS_MAX];
static struct Allocation* allocations;
static atomic_bool initialized;
static __thread CUcontext current;

long stand_in_setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

void stand_in_log(int ordinal, const char* event) {
  int file = getenv("STAND_IN_LOG") ? open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
  if (file >= 0) dprintf(file, "%d cuda:%d %s\n", getpid(), ordinal, event), close(file);
}

CUcontext stand_in_context(void) { return current && current->retained ? current : NULL; }

bool stand_in_holds(CUcontext context, const void* start, size_t bytes) {
  pthread_mutex_lock(&lock);
  const char* first = start;
  struct Allocation* own = allocations;
  while (own && !(own->context == context && first >= own->start && first + bytes <= own->start + own->bytes)) own = own->next;
  pthread_mutex_unlock(&lock);
  return own;
}

bool stand_in_has_stack(void) {
  pthread_attr_t attributes;
  size_t bytes;
  pthread_getattr_np(pthread_self(), &attributes);
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_destroy(&attributes);
  return bytes > 4 << 20;
}

static int gpus(void) { return stand_in_setting("STAND_IN_GPUS", 8); }

static size_t total_bytes(void) { return (size_t)stand_in_setting("STAND_IN_MIB", 16384) << 20; }

static size_t unused_bytes(CUcontext context) {
  return total_bytes() - ((size_t)stand_in_setting("STAND_IN_TAKEN_MIB", 0) << 20) - context->used_bytes;
}

// NCCL turns on peer access between a process's GPUs. A call that changes the memory map may then wait
// for all their kernels, including an NCCL kernel that is itself waiting for the caller's GPU.
static void wait_for_peers(void) {
  for (CUcontext peer = contexts; peer < contexts + GPUS_MAX; peer++) {
    if (peer != current && peer->collectives) stand_in_log(current->ordinal, "waits for a peer's kernel");
    while (peer != current && peer->collectives) usleep(1000);
  }
}

// CUDA's exit handlers may wait for the work of any context that is still open.
__attribute__((destructor)) static void at_exit(void) {
  for (CUcontext context = contexts; context < contexts + GPUS_MAX; context++) {
    while (context->collectives) usleep(1000);
  }
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  switch (status) {
    case CUDA_ERROR_INVALID_VALUE: *text = "invalid argument"; break;
    case CUDA_ERROR_OUT_OF_MEMORY: *text = "out of memory"; break;
    case CUDA_ERROR_INVALID_CONTEXT: *text = "invalid device context"; break;
    case CUDA_ERROR_INVALID_HANDLE: *text = "invalid resource handle"; break;
    case CUDA_ERROR_LAUNCH_FAILED: *text = "unspecified launch failure"; break;
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: *text = "operation not permitted when stream is capturing"; break;
    default: *text = NULL;
  }
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = stand_in_setting("STAND_IN_DRIVER", 13000);
  return *version ? CUDA_SUCCESS : CUDA_ERROR_STUB_LIBRARY;
}

CUresult cuInit(unsigned flags) {
  REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(gpus() > 0, CUDA_ERROR_NO_DEVICE);
  // A number of GPUs that cannot be stands for a status that no header knows yet.
  REQUIRE(gpus() <= GPUS_MAX, (CUresult)gpus());
  initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  REQUIRE(initialized, CUDA_ERROR_NOT_INITIALIZED);
  *count = gpus();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE(initialized, CUDA_ERROR_NOT_INITIALIZED);
  REQUIRE(ordinal >= 0 && ordinal < gpus(), CUDA_ERROR_INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUDA_ERROR_INVALID_VALUE);
  int capability = stand_in_setting("STAND_IN_CAPABILITY", 90);
  *value = is_major ? capability / 10 : capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice device) {
  snprintf(name, len, "a stand-in for a GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
  *bytes = total_bytes();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  REQUIRE(initialized, CUDA_ERROR_NOT_INITIALIZED);
  *context = &contexts[device];
  contexts[device].ordinal = device;
  contexts[device].retained++;
  stand_in_log(device, "opened");
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  REQUIRE(contexts[device].retained, CUDA_ERROR_INVALID_CONTEXT);
  contexts[device].retained--;
  stand_in_log(device, contexts[device].used_bytes ? "closed with memory in use" : "closed");
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  REQUIRE_CONTEXT();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING && !current->stream, CUDA_ERROR_INVALID_VALUE);
  *stream = current->stream = stand_in_open_stream(current);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  REQUIRE_CONTEXT();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING && priority < 0 && !current->second_stream, CUDA_ERROR_INVALID_VALUE);
  *stream = current->second_stream = stand_in_open_stream(current);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  REQUIRE_STREAM(stream);
  stand_in_close_stream(stream);
  *(stream == current->stream ? &current->stream : &current->second_stream) = NULL;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE_NO_CAPTURE();
  stand_in_wait(stream);
  return current->failure;
}

CUresult cuStreamQuery(CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE(!current->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return stand_in_is_idle(stream) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuMemGetInfo_v2(size_t* free_bytes, size_t* total) {
  REQUIRE_CONTEXT();
  *total = total_bytes();
  *free_bytes = unused_bytes(current);
  return CUDA_SUCCESS;
}

// `owner` is null for pinned host memory.
static CUresult allocate(CUcontext owner, void** start, size_t bytes) {
  REQUIRE_CONTEXT();
  REQUIRE_NO_CAPTURE();
  REQUIRE(bytes, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(!owner || bytes <= unused_bytes(owner), CUDA_ERROR_OUT_OF_MEMORY);
  wait_for_peers();
  *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(*start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  if (bytes <= POISONED_BYTES_MAX) memset(*start, 0xff, bytes);
  if (owner) owner->used_bytes += bytes, stand_in_log(owner->ordinal, "allocated");
  pthread_mutex_lock(&lock);
  struct Allocation allocation = {owner, *start, bytes, allocations};
  allocations = BOXED(allocation);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

// It does not wait for the GPU's own stream, so work that still uses the memory crashes.
static CUresult release(CUcontext owner, void* start) {
  REQUIRE_CONTEXT();
  REQUIRE_NO_CAPTURE();
  wait_for_peers();
  pthread_mutex_lock(&lock);
  struct Allocation** link = &allocations;
  while (*link && !((*link)->context == owner && (*link)->start == start)) link = &(*link)->next;
  struct Allocation* own = *link;
  if (own) *link = own->next;
  pthread_mutex_unlock(&lock);
  REQUIRE(own, CUDA_ERROR_INVALID_VALUE);
  if (owner) owner->used_bytes -= own->bytes;
  munmap(start, own->bytes);
  free(own);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) { return allocate(current, (void**)address, bytes); }

CUresult cuMemFree_v2(CUdeviceptr address) { return release(current, (void*)address); }

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned flags) { return allocate(NULL, start, bytes); }

CUresult cuMemFreeHost(void* start) { return release(NULL, start); }

struct Copy {
  void* to;
  // Null to write zeros.
  const void* from;
  size_t bytes;
};

static void run_copy(void* argument) {
  struct Copy* copy = argument;
  copy->from ? memcpy(copy->to, copy->from, copy->bytes) : memset(copy->to, 0, copy->bytes);
}

// A copy with pageable memory at its `host` end may wait for the stream, so here it does. A graph
// would read the host's memory at each launch, long after it has been reused, so here that is refused.
static CUresult queue_copy(struct Copy copy, CUdeviceptr device, const void* host, CUstream stream) {
  REQUIRE_STREAM(stream);
  REQUIRE(stand_in_holds(current, (void*)device, copy.bytes), CUDA_ERROR_INVALID_VALUE);
  if (host) REQUIRE_NO_CAPTURE();
  stand_in_queue(stream, run_copy, BOXED(copy));
  if (host && !stand_in_holds(NULL, host, copy.bytes)) {
    stand_in_log(current->ordinal, "copied pageable memory");
    stand_in_wait(stream);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return queue_copy((struct Copy){(void*)to, from, bytes}, to, from, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return queue_copy((struct Copy){to, (void*)from, bytes}, from, to, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  REQUIRE(!value && to % 4 == 0, CUDA_ERROR_INVALID_VALUE);
  return queue_copy((struct Copy){(void*)to, NULL, 4 * count}, to, NULL, stream);
}

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  REQUIRE_CONTEXT();
  struct CUmod_st own = {current, *(const struct Image*)data};
  bool suits = own.image.architecture == stand_in_setting("STAND_IN_CAPABILITY", 90);
  REQUIRE(!strcmp(own.image.magic, IMAGE_MAGIC) && suits, CUDA_ERROR_NO_BINARY_FOR_GPU);
  // Loading takes a while, in which the process's other GPUs reach their next transfer.
  for (CUcontext peer = contexts; peer < contexts + GPUS_MAX; peer++) {
    if (peer != current && peer->retained) usleep(500000);
  }
  wait_for_peers();
  *module = BOXED(own);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  REQUIRE_CONTEXT();
  free(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE_CONTEXT();
  REQUIRE(shim_argument_bytes(name), CUDA_ERROR_NOT_FOUND);
  struct CUfunc_st own = {*module, .shared_bytes_allowed = 48 << 10};
  snprintf(own.name, sizeof own.name, "%s", name);
  *function = BOXED(own);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE);
  function->shared_bytes_allowed = value;
  return CUDA_SUCCESS;
}

struct Launch {
  CUfunction function;
  unsigned blocks_x, blocks_y, threads, shared_bytes;
  size_t bytes;
  uint64_t words[64];
};

static void run_launch(void* argument) {
  struct Launch* launch = argument;
  struct CUmod_st* module = &launch->function->module;
  if (module->context->failure) return;
  const char* fault = shim_launch(launch->function->name, module->image.head_dim, module->image.exact, launch->blocks_x,
                                  launch->blocks_y, launch->threads, launch->shared_bytes, launch->words, launch->bytes);
  if (!fault) return;
  fprintf(stderr, "the stand-in cannot run %s: %s\n", launch->function->name, fault);
  module->context->failure = CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
  REQUIRE_STREAM(stream);
  REQUIRE(function->module.context == current, CUDA_ERROR_INVALID_HANDLE);
  REQUIRE(grid_z == 1 && block_y == 1 && block_z == 1 && !extra, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(shared_bytes <= function->shared_bytes_allowed, CUDA_ERROR_INVALID_VALUE);
  struct Launch launch = {function, grid_x, grid_y, block_x, shared_bytes, shim_argument_bytes(function->name)};
  REQUIRE(launch.bytes <= sizeof launch.words, CUDA_ERROR_INVALID_VALUE);
  memcpy(launch.words, parameters[0], launch.bytes);
  stand_in_queue(stream, run_launch, BOXED(launch));
  return CUDA_SUCCESS;
}
