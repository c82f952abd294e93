/* gpu.c's device, through CUDA's driver API. It is declared here, so building needs no toolkit. */

enum { TAKES_CUDA_MEMORY = 1 };
enum { CUDA_INVALID_VALUE = 1, CUDA_OUT_OF_MEMORY = 2, CUDA_NO_DEVICE = 100, CUDA_UNSUPPORTED_PTX_VERSION = 222 };
enum { CUDA_NOT_READY = 600, CUDA_CAPTURE_IMPLICIT = 906 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum { STREAM_NON_BLOCKING = 1, EVENT_WITHOUT_TIMING = 2 };
enum { MOST_QUEUED_RUNS = 256 }; /* about where the driver's own queue fills */
#define LEGACY_STREAM ((void *)1)

/* Each gives a CUresult. A CUdeviceptr has 64 bits, and is passed as a pointer would be. */
#define DRIVER_FUNCTIONS(F) \
  F(cuInit, unsigned flags) \
  F(cuGetErrorString, int code, const char **text) \
  F(cuDeviceGet, int *device, int ordinal) \
  F(cuDeviceGetAttribute, int *value, int attribute, int device) \
  F(cuDevicePrimaryCtxRetain, void **context, int device) \
  F(cuDevicePrimaryCtxRelease_v2, int device) \
  F(cuCtxPushCurrent_v2, void *context) \
  F(cuCtxPopCurrent_v2, void **context) \
  F(cuModuleLoadData, void **module, const void *image) \
  F(cuModuleGetFunction, void **function, void *module, const char *name) \
  F(cuModuleUnload, void *module) \
  F(cuMemAlloc_v2, char **data, size_t bytes) \
  F(cuMemFree_v2, char *data) \
  F(cuMemHostAlloc, void **data, size_t bytes, unsigned flags) \
  F(cuMemFreeHost, void *data) \
  F(cuMemcpyHtoDAsync_v2, char *to, const void *from, size_t bytes, void *stream) \
  F(cuMemcpyDtoHAsync_v2, void *to, const char *from, size_t bytes, void *stream) \
  F(cuMemcpyDtoDAsync_v2, char *to, const char *from, size_t bytes, void *stream) \
  F(cuMemsetD8Async, char *to, unsigned char value, size_t count, void *stream) \
  F(cuMemsetD32Async, char *to, unsigned value, size_t count, void *stream) \
  F(cuLaunchKernel, void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, \
    unsigned block_z, unsigned shared_bytes, void *stream, void **arguments, void **extra) \
  F(cuStreamCreate, void **stream, unsigned flags) \
  F(cuStreamDestroy_v2, void *stream) \
  F(cuStreamSynchronize, void *stream) \
  F(cuStreamWaitEvent, void *stream, void *event, unsigned flags) \
  F(cuStreamIsCapturing, void *stream, int *status) \
  F(cuStreamGetCtx, void *stream, void **context) \
  F(cuGraphCreate, void **graph, unsigned flags) \
  F(cuGraphAddKernelNode_v2, void **node, void *graph, void *const *before, size_t count, const void *about) \
  F(cuGraphAddMemcpyNode, void **node, void *graph, void *const *before, size_t count, const void *about, void *context) \
  F(cuGraphAddMemsetNode, void **node, void *graph, void *const *before, size_t count, const void *about, void *context) \
  F(cuGraphExecKernelNodeSetParams_v2, void *executable, void *node, const void *about) \
  F(cuGraphExecMemcpyNodeSetParams, void *executable, void *node, const void *about, void *context) \
  F(cuGraphExecMemsetNodeSetParams, void *executable, void *node, const void *about, void *context) \
  F(cuGraphInstantiateWithFlags, void **executable, void *graph, unsigned long long flags) \
  F(cuGraphLaunch, void *executable, void *stream) \
  F(cuGraphExecDestroy, void *executable) \
  F(cuGraphDestroy, void *graph) \
  F(cuEventCreate, void **event, unsigned flags) \
  F(cuEventDestroy_v2, void *event) \
  F(cuEventRecord, void *event, void *stream) \
  F(cuEventQuery, void *event) \
  F(cuEventSynchronize, void *event) \
  F(cuEventElapsedTime, float *milliseconds, void *start, void *end)
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
#define NAME(name, ...) #name "\0"
static struct { DRIVER_FUNCTIONS(DECLARE) } cuda;

#define CALL(q, name, ...) do { if (!(q)->fault.code) (q)->fault = (fault){cuda.name(__VA_ARGS__), #name}; } while (0)

/* The documentation does not say what a call that fails leaves in its result. */
#define MAKE(q, name, made, ...) do { CALL(q, name, made, __VA_ARGS__); if ((q)->fault.code) *(made) = NULL; } while (0)

static struct { int number; void *context, **modules, **functions; int64_t largest_buffer; } device;

typedef struct {
  fault fault, late_fault; /* the second has shown in a queued run */
  void *stream, *own_stream; /* the first is the caller's during a queued run */
  void *start, *end, *caller_is_done;
  char *seen_flags; /* page-locked, since a copy to other memory waits for the stream */
  /* A ring with an event after each queued run that is not known to have ended. */
  struct { void *events[MOST_QUEUED_RUNS]; int64_t queued, ended; } runs;
} queue;

static int describe_fault(opsetc_context *context, fault found) {
  const char *text = NULL;
  if (found.code == CUDA_NO_DEVICE) return opsetc_report(context, OPSETC_DEVICE_FAILED, "there is no CUDA device");
  if (found.code == CUDA_UNSUPPORTED_PTX_VERSION)
    return opsetc_report(context, OPSETC_DEVICE_FAILED, "the NVIDIA driver is older than CUDA 13.0: update it to 580 or later");
  cuda.cuGetErrorString(found.code, &text);
  int is_memory = found.code == CUDA_OUT_OF_MEMORY;
  const char *summary = !is_memory ? "" : strcmp(found.call, "cuMemHostAlloc") ? "out of GPU memory: " : "out of host memory: ";
  return opsetc_report(context, is_memory ? OPSETC_OUT_OF_MEMORY : OPSETC_DEVICE_FAILED, "%s%s failed: %s (CUDA error %d)", summary,
                       found.call, text ? text : "unknown", found.code);
}

/* The primary context is the one that CUDA's runtime uses, so the caller's pointers are good in it. */
static void enter(void) { cuda.cuCtxPushCurrent_v2(device.context); }

static void leave(void) {
  void *popped;
  cuda.cuCtxPopCurrent_v2(&popped);
}

static void load_program(queue *q, const opsetc_gpu_program *program) {
  for (int i = 0; i < program->module_count && !q->fault.code; i++) {
    const opsetc_gpu_module *module = &program->modules[i];
    if (!module->binary || cuda.cuModuleLoadData(&device.modules[i], module->binary)) /* made for another GPU */
      MAKE(q, cuModuleLoadData, &device.modules[i], module->text);
  }
  for (int i = 0; i < program->kernel_count; i++)
    CALL(q, cuModuleGetFunction, &device.functions[i], device.modules[program->kernels[i].module], program->kernels[i].name);
  if (!weights.count) return;
  MAKE(q, cuStreamCreate, &q->stream, STREAM_NON_BLOCKING);
  for (part *p = weights.parts; p < weights.parts + weights.count; p++) {
    MAKE(q, cuMemAlloc_v2, &p->data, p->bytes);
    CALL(q, cuMemcpyHtoDAsync_v2, p->data, *program->weights + p->start, p->bytes, q->stream);
  }
  CALL(q, cuStreamSynchronize, q->stream);
  if (q->stream) cuda.cuStreamDestroy_v2(q->stream);
}

static int open_device(opsetc_context *context, const opsetc_gpu_program *program) {
  TRY(bind_driver(context, "libcuda.so.1", "there is no NVIDIA driver", DRIVER_FUNCTIONS(NAME), &cuda));
  queue setup = {0}, *q = &setup;
  int major = 0, minor = 0;
  CALL(q, cuInit, 0);
  CALL(q, cuDeviceGet, &device.number, 0);
  CALL(q, cuDeviceGetAttribute, &major, CAPABILITY_MAJOR, device.number);
  CALL(q, cuDeviceGetAttribute, &minor, CAPABILITY_MINOR, device.number);
  if (!q->fault.code && 10 * major + minor < program->capability)
    return opsetc_report(context, OPSETC_DEVICE_FAILED, "the library needs sm_%d or later, and the GPU is sm_%d%d; compile the model for it",
                         program->capability, major, minor);
  MAKE(q, cuDevicePrimaryCtxRetain, &device.context, device.number);
  if (q->fault.code) return describe_fault(context, q->fault);
  device.modules = calloc(program->module_count + 1, sizeof(void *));
  device.functions = calloc(program->kernel_count + 1, sizeof(void *));
  device.largest_buffer = INT64_MAX;
  if (!device.modules || !device.functions || !divide(&weights, &program->weight_layout, device.largest_buffer))
    return opsetc_report(context, OPSETC_OUT_OF_MEMORY, "out of memory for a context");
  enter();
  load_program(q, program);
  leave();
  return q->fault.code ? describe_fault(context, q->fault) : 0;
}

static void close_device(const opsetc_gpu_program *program) {
  if (!device.context) return;
  enter();
  for (int i = 0; device.modules && i < program->module_count; i++)
    if (device.modules[i]) cuda.cuModuleUnload(device.modules[i]);
  for (int i = 0; i < weights.count; i++)
    if (weights.parts[i].data) cuda.cuMemFree_v2(weights.parts[i].data);
  leave();
  cuda.cuDevicePrimaryCtxRelease_v2(device.number);
  free(device.modules);
  free(device.functions);
  memset(&device, 0, sizeof device);
}

/* Queues */

static void open_queue(queue *q, const opsetc_gpu_program *program) {
  /* A blocking stream would take turns with all that the process does on the default stream. */
  MAKE(q, cuStreamCreate, &q->own_stream, STREAM_NON_BLOCKING);
  q->stream = q->own_stream;
  MAKE(q, cuEventCreate, &q->start, 0);
  MAKE(q, cuEventCreate, &q->end, 0);
  MAKE(q, cuEventCreate, &q->caller_is_done, EVENT_WITHOUT_TIMING);
  MAKE(q, cuMemHostAlloc, (void **)&q->seen_flags, program->check_count + 1, 0);
}

static void close_queue(queue *q, const opsetc_gpu_program *program) {
  void *events[] = {q->start, q->end, q->caller_is_done};
  for (int i = 0; i < 3; i++)
    if (events[i]) cuda.cuEventDestroy_v2(events[i]);
  for (int i = 0; i < MOST_QUEUED_RUNS; i++)
    if (q->runs.events[i]) cuda.cuEventDestroy_v2(q->runs.events[i]);
  if (q->seen_flags) cuda.cuMemFreeHost(q->seen_flags);
  if (q->own_stream) cuda.cuStreamDestroy_v2(q->own_stream);
}

static fault new_buffer(queue *q, int64_t bytes, char **data) { return (fault){cuda.cuMemAlloc_v2(data, bytes), "cuMemAlloc_v2"}; }

static void finish(queue *q) {
  int code = cuda.cuStreamSynchronize(q->stream);
  if (!q->fault.code) q->fault = (fault){code, "cuStreamSynchronize"};
}

/* No queued work may use it. */
static void free_buffer(queue *q, char *data) { cuda.cuMemFree_v2(data); }

static void **end_of_run(queue *q, int64_t number) { return &q->runs.events[number % MOST_QUEUED_RUNS]; }

/* Waits for that queued run, and so for all before it. */
static void wait_for_run(queue *q, int64_t number) {
  if (number < q->runs.ended) return;
  int code = cuda.cuEventSynchronize(*end_of_run(q, number));
  if (!q->late_fault.code) q->late_fault = (fault){code, "cuEventSynchronize"};
  q->runs.ended = number + 1;
}

static void wait_for_runs(queue *q) { wait_for_run(q, q->runs.queued - 1); }

/* The caller may destroy its stream, so only this event is left of a queued run. */
static void mark_run(queue *q) {
  wait_for_run(q, q->runs.queued - MOST_QUEUED_RUNS);
  void **event = end_of_run(q, q->runs.queued);
  if (!*event) MAKE(q, cuEventCreate, event, EVENT_WITHOUT_TIMING);
  CALL(q, cuEventRecord, *event, q->stream);
  q->runs.queued += !q->fault.code;
}

static void wait_for_caller(queue *q) {
  CALL(q, cuEventRecord, q->caller_is_done, LEGACY_STREAM);
  CALL(q, cuStreamWaitEvent, q->stream, q->caller_is_done, 0);
}

static void upload(queue *q, char *to, const char *from, int64_t bytes) { CALL(q, cuMemcpyHtoDAsync_v2, to, from, bytes, q->stream); }
static void download(queue *q, char *to, const char *from, int64_t bytes) { CALL(q, cuMemcpyDtoHAsync_v2, to, from, bytes, q->stream); }
static void duplicate(queue *q, char *to, const char *from, int64_t bytes) { CALL(q, cuMemcpyDtoDAsync_v2, to, from, bytes, q->stream); }

static void store(queue *q, char *to, uint32_t value, int bytes) {
  if (bytes == 1) CALL(q, cuMemsetD8Async, to, value, 1, q->stream);
  else CALL(q, cuMemsetD32Async, to, value, 1, q->stream);
}

static void launch(queue *q, const opsetc_gpu_program *program, int index, const int64_t *arguments, int64_t blocks, double *seconds) {
  const opsetc_gpu_kernel *kernel = &program->kernels[index];
  void *addresses[OPSETC_MOST_ARGUMENTS];
  for (int i = 0; i < kernel->pointers + kernel->numbers; i++) addresses[i] = (void *)&arguments[i];
  if (blocks > INT32_MAX && !q->fault.code) q->fault = (fault){CUDA_INVALID_VALUE, "a launch of over 2^31 blocks"};
  if (seconds) CALL(q, cuEventRecord, q->start, q->stream);
  CALL(q, cuLaunchKernel, device.functions[index], blocks, 1, 1, kernel->threads, 1, 1, 0, q->stream, addresses, NULL);
  if (!seconds) return;
  float milliseconds = 0;
  CALL(q, cuEventRecord, q->end, q->stream);
  finish(q);
  CALL(q, cuEventElapsedTime, &milliseconds, q->start, q->end);
  *seconds += 1e-3 * milliseconds;
}
