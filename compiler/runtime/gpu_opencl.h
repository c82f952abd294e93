/* gpu.c's device, through OpenCL 1.2. It is declared here, so building needs no headers.

   OpenCL has buffers where the driver wants pointers. So an address holds the number of a buffer in its top bits. */

enum { TAKES_CUDA_MEMORY = 0, OFFSET_BITS = 41, MOST_CHOICES = 64 };
enum { CL_ALLOCATION_FAILURE = -4, CL_OUT_OF_RESOURCES = -5, CL_OUT_OF_HOST_MEMORY = -6, CL_BUILD_FAILURE = -11, CL_INVALID_BUFFER_SIZE = -61 };
enum { CL_TYPE_GPU = 1 << 2, CL_READ_WRITE = 1, CL_READ_ONLY = 1 << 2, CL_COPY_HOST_POINTER = 1 << 5, CL_PROFILING = 1 << 1 };
enum { CL_DEVICE_TYPE = 0x1000, CL_SINGLE_FP_CONFIG = 0x101B, CL_EXACT_DIVISION = 1 << 7, CL_BUILD_LOG = 0x1183 };
enum { CL_HAS_FMA = 1 << 5, CL_LARGEST_BUFFER = 0x1010, CL_LOCAL_BYTES = 0x1023 };
enum { CL_KERNEL_LARGEST_GROUP = 0x11B0, CL_KERNEL_LOCAL_BYTES = 0x11B2 };
enum { CL_COMMAND_START = 0x1282, CL_COMMAND_END = 0x1283 };
#define CL_TYPE_ALL 0xFFFFFFFFu
#define WAITING unsigned waits, void *const *wait_list, void **event

#define DRIVER_FUNCTIONS(F) \
  F(int, clGetPlatformIDs, unsigned most, void **platforms, unsigned *count) \
  F(int, clGetDeviceIDs, void *platform, uint64_t type, unsigned most, void **devices, unsigned *count) \
  F(int, clGetDeviceInfo, void *device, unsigned what, size_t size, void *value, size_t *written) \
  F(void *, clCreateContext, const intptr_t *properties, unsigned count, void *const *devices, void *notify, void *user, int *code) \
  F(int, clReleaseContext, void *context) \
  F(void *, clCreateProgramWithSource, void *context, unsigned count, const char *const *texts, const size_t *lengths, int *code) \
  F(int, clBuildProgram, void *program, unsigned count, void *const *devices, const char *options, void *notify, void *user) \
  F(int, clGetProgramBuildInfo, void *program, void *device, unsigned what, size_t size, void *value, size_t *written) \
  F(int, clReleaseProgram, void *program) \
  F(void *, clCreateKernel, void *program, const char *name, int *code) \
  F(int, clSetKernelArg, void *kernel, unsigned index, size_t size, const void *value) \
  F(int, clGetKernelWorkGroupInfo, void *kernel, void *device, unsigned what, size_t size, void *value, size_t *written) \
  F(int, clReleaseKernel, void *kernel) \
  F(void *, clCreateBuffer, void *context, uint64_t flags, size_t size, void *host, int *code) \
  F(int, clReleaseMemObject, void *buffer) \
  F(void *, clCreateCommandQueue, void *context, void *device, uint64_t properties, int *code) \
  F(int, clReleaseCommandQueue, void *queue) \
  F(int, clEnqueueWriteBuffer, void *queue, void *buffer, unsigned blocks, size_t offset, size_t size, const void *host, WAITING) \
  F(int, clEnqueueReadBuffer, void *queue, void *buffer, unsigned blocks, size_t offset, size_t size, void *host, WAITING) \
  F(int, clEnqueueCopyBuffer, void *queue, void *from, void *to, size_t from_offset, size_t to_offset, size_t size, WAITING) \
  F(int, clEnqueueFillBuffer, void *queue, void *buffer, const void *pattern, size_t pattern_size, size_t offset, size_t size, WAITING) \
  F(int, clEnqueueNDRangeKernel, void *queue, void *kernel, unsigned axes, const size_t *first, const size_t *all, const size_t *group, WAITING) \
  F(int, clGetEventProfilingInfo, void *event, unsigned what, size_t size, void *value, size_t *written) \
  F(int, clReleaseEvent, void *event) \
  F(int, clFinish, void *queue)
#define DECLARE(type, name, ...) type (*name)(__VA_ARGS__);
#define NAME(type, name, ...) #name "\0"
static struct { DRIVER_FUNCTIONS(DECLARE) } cl;

#define CALL(q, name, ...) do { if (!(q)->fault.code) (q)->fault = (fault){cl.name(__VA_ARGS__), #name}; } while (0)
#define MAKE(q, name, ...) ((q)->fault.code ? NULL : ((q)->fault.call = #name, cl.name(__VA_ARGS__, &(q)->fault.code)))

static struct { void *id, *context, **programs, **weights; int64_t largest_buffer; uint64_t local_bytes; } device;

/* Kernel objects hold their arguments, so each queue has its own. Its first buffers are the parts of the weights. */
typedef struct { fault fault, late_fault; void *commands, **kernels, **buffers; int64_t buffer_count; char *seen_flags; } queue;

static char *address_of(int64_t number) { return (char *)((number + 1) << OFFSET_BITS); }
static void **buffer_of(queue *q, const char *address) { return &q->buffers[((int64_t)address >> OFFSET_BITS) - 1]; }
static int64_t offset_of(const char *address) { return (int64_t)address & (((int64_t)1 << OFFSET_BITS) - 1); }

static int describe_fault(opsetc_context *context, fault found) {
  const char *lack = found.code == CL_OUT_OF_HOST_MEMORY                                         ? "out of host memory: "
                     : found.code == CL_ALLOCATION_FAILURE || found.code == CL_INVALID_BUFFER_SIZE ? "out of GPU memory: "
                                                                                                 : "";
  return opsetc_report(context, *lack ? OPSETC_OUT_OF_MEMORY : OPSETC_DEVICE_FAILED, "%s%s failed with OpenCL error %d%s", lack, found.call,
                       found.code, found.code == CL_OUT_OF_RESOURCES ? " (the device is out of resources)" : "");
}

static void enter(void) {}
static void leave(void) {}

/* The one that OPSETC_OPENCL_DEVICE numbers, or else the first GPU, or else the first of any kind. */
static int choose_device(opsetc_context *context) {
  void *platforms[MOST_CHOICES], *ids[MOST_CHOICES];
  unsigned platform_count = 0, count = 0, added;
  if (cl.clGetPlatformIDs(MOST_CHOICES, platforms, &platform_count)) platform_count = 0;
  for (unsigned i = 0; i < dim_min(platform_count, MOST_CHOICES) && count < MOST_CHOICES; i++)
    if (!cl.clGetDeviceIDs(platforms[i], CL_TYPE_ALL, MOST_CHOICES - count, ids + count, &added)) count = dim_min(count + added, MOST_CHOICES);
  if (!count) return opsetc_report(context, OPSETC_DEVICE_FAILED, "there is no OpenCL device; pocl-opencl-icd makes one of the CPU");
  char *end, *wanted = getenv("OPSETC_OPENCL_DEVICE");
  if (wanted && *wanted) {
    unsigned long number = strtoul(wanted, &end, 10);
    if (*end || number >= count)
      return opsetc_report(context, OPSETC_DEVICE_FAILED, "OPSETC_OPENCL_DEVICE must be a number from 0 to %u", count - 1);
    device.id = ids[number];
    return 0;
  }
  device.id = ids[0];
  for (uint64_t type; count--;)
    if (!cl.clGetDeviceInfo(ids[count], CL_DEVICE_TYPE, sizeof type, &type, NULL) && type & CL_TYPE_GPU) device.id = ids[count];
  return 0;
}

static int report_build_log(opsetc_context *context, void *program) {
  size_t size = 0;
  cl.clGetProgramBuildInfo(program, device.id, CL_BUILD_LOG, 0, NULL, &size);
  char *log = calloc(size + 1, 1);
  if (log) cl.clGetProgramBuildInfo(program, device.id, CL_BUILD_LOG, size, log, NULL);
  opsetc_report(context, 0, "the OpenCL device cannot build the kernels: %s", log ? log : "");
  free(log);
  return OPSETC_DEVICE_FAILED;
}

static int check_limits(opsetc_context *context, queue *q, const opsetc_gpu_kernel *about) {
  size_t threads = 0;
  uint64_t local_bytes = 0;
  void *kernel = MAKE(q, clCreateKernel, device.programs[about->module], about->name);
  CALL(q, clGetKernelWorkGroupInfo, kernel, device.id, CL_KERNEL_LARGEST_GROUP, sizeof threads, &threads, NULL);
  CALL(q, clGetKernelWorkGroupInfo, kernel, device.id, CL_KERNEL_LOCAL_BYTES, sizeof local_bytes, &local_bytes, NULL);
  if (kernel) cl.clReleaseKernel(kernel);
  if (q->fault.code || (threads >= (size_t)about->threads && local_bytes <= device.local_bytes)) return 0;
  return opsetc_report(context, OPSETC_DEVICE_FAILED, "a kernel needs groups of %d work-items and %llu bytes of local memory, "
                       "but the OpenCL device allows it %zu and %llu", about->threads, (unsigned long long)local_bytes, threads,
                       (unsigned long long)device.local_bytes);
}

static int open_device(opsetc_context *context, const opsetc_gpu_program *program) {
  TRY(bind_driver(context, "libOpenCL.so.1", "there is no OpenCL driver", DRIVER_FUNCTIONS(NAME), &cl));
  TRY(choose_device(context));
  queue setup = {0}, *q = &setup;
  uint64_t floats = 0;
  if (!(device.programs = calloc(program->module_count + 1, sizeof(void *)))) q->fault = (fault){CL_OUT_OF_HOST_MEMORY, "calloc"};
  CALL(q, clGetDeviceInfo, device.id, CL_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
  CALL(q, clGetDeviceInfo, device.id, CL_LARGEST_BUFFER, sizeof device.largest_buffer, &device.largest_buffer, NULL);
  CALL(q, clGetDeviceInfo, device.id, CL_LOCAL_BYTES, sizeof device.local_bytes, &device.local_bytes, NULL);
  char options[80];
  snprintf(options, sizeof options, "-w%s%s", floats & CL_EXACT_DIVISION ? " -cl-fp32-correctly-rounded-divide-sqrt" : "",
           floats & CL_HAS_FMA ? " -DOPSETC_HAS_FMA" : "");
  device.context = MAKE(q, clCreateContext, NULL, 1, &device.id, NULL, NULL);
  for (int i = 0; i < program->module_count && !q->fault.code; i++) {
    device.programs[i] = MAKE(q, clCreateProgramWithSource, device.context, 1, &program->modules[i].text, NULL);
    CALL(q, clBuildProgram, device.programs[i], 1, &device.id, options, NULL, NULL);
    if (q->fault.code == CL_BUILD_FAILURE) return report_build_log(context, device.programs[i]);
  }
  for (int i = 0; i < program->kernel_count; i++) TRY(check_limits(context, q, &program->kernels[i]));
  if (q->fault.code) return describe_fault(context, q->fault);
  if (!divide(&weights, &program->weight_layout, device.largest_buffer) || !(device.weights = calloc(weights.count + 1, sizeof(void *))))
    q->fault = (fault){CL_OUT_OF_HOST_MEMORY, "calloc"};
  for (int i = 0; i < weights.count && !q->fault.code; i++) {
    part *p = &weights.parts[i];
    TRY(check_buffer_size(context, p->bytes, device.largest_buffer));
    device.weights[i] = MAKE(q, clCreateBuffer, device.context, CL_READ_ONLY | CL_COPY_HOST_POINTER, p->bytes, *program->weights + p->start);
    p->data = address_of(i);
  }
  return q->fault.code ? describe_fault(context, q->fault) : 0;
}

static void close_device(const opsetc_gpu_program *program) {
  for (int i = 0; device.programs && i < program->module_count; i++)
    if (device.programs[i]) cl.clReleaseProgram(device.programs[i]);
  for (int i = 0; device.weights && device.weights[i]; i++) cl.clReleaseMemObject(device.weights[i]);
  if (device.context) cl.clReleaseContext(device.context);
  free(device.programs);
  free(device.weights);
  memset(&device, 0, sizeof device);
}

static void open_queue(queue *q, const opsetc_gpu_program *program) {
  q->kernels = calloc(program->kernel_count + 1, sizeof(void *));
  q->buffers = calloc(weights.count + 1, sizeof(void *));
  q->seen_flags = malloc(program->check_count + 1);
  if (!q->kernels || !q->buffers || !q->seen_flags) {
    q->fault = (fault){CL_OUT_OF_HOST_MEMORY, "calloc"};
    return;
  }
  for (; q->buffer_count < weights.count; q->buffer_count++) q->buffers[q->buffer_count] = device.weights[q->buffer_count];
  q->commands = MAKE(q, clCreateCommandQueue, device.context, device.id, CL_PROFILING);
  for (int i = 0; i < program->kernel_count; i++)
    q->kernels[i] = MAKE(q, clCreateKernel, device.programs[program->kernels[i].module], program->kernels[i].name);
}

static void close_queue(queue *q, const opsetc_gpu_program *program) {
  for (int i = 0; q->kernels && i < program->kernel_count; i++)
    if (q->kernels[i]) cl.clReleaseKernel(q->kernels[i]);
  if (q->commands) cl.clReleaseCommandQueue(q->commands);
  free(q->kernels);
  free(q->buffers);
  free(q->seen_flags);
}

static fault new_buffer(queue *q, int64_t bytes, char **data) {
  fault result = {0, "clCreateBuffer"};
  int64_t number = 0;
  while (number < q->buffer_count && q->buffers[number]) number++;
  if (number == q->buffer_count) {
    void **grown = realloc(q->buffers, (number + 1) * sizeof *grown);
    if (!grown) return (fault){CL_OUT_OF_HOST_MEMORY, "realloc"};
    q->buffers = grown;
    q->buffer_count++;
  }
  q->buffers[number] = cl.clCreateBuffer(device.context, CL_READ_WRITE, bytes, NULL, &result.code);
  *data = address_of(number);
  return result;
}

static void free_buffer(queue *q, char *data) {
  cl.clReleaseMemObject(*buffer_of(q, data));
  *buffer_of(q, data) = NULL;
}

static void finish(queue *q) {
  int code = cl.clFinish(q->commands);
  if (!q->fault.code) q->fault = (fault){code, "clFinish"};
}

/* The caller has no queue of its own here, and its tensors are all on the host. */
static void wait_for_caller(queue *q) {}
static void wait_for_runs(queue *q) {}
static void mark_run(queue *q) {}

static void upload(queue *q, char *to, const char *from, int64_t bytes) {
  CALL(q, clEnqueueWriteBuffer, q->commands, *buffer_of(q, to), 0, offset_of(to), bytes, from, 0, NULL, NULL);
}

static void download(queue *q, char *to, const char *from, int64_t bytes) {
  CALL(q, clEnqueueReadBuffer, q->commands, *buffer_of(q, from), 0, offset_of(from), bytes, to, 0, NULL, NULL);
}

static void duplicate(queue *q, char *to, const char *from, int64_t bytes) {
  CALL(q, clEnqueueCopyBuffer, q->commands, *buffer_of(q, from), *buffer_of(q, to), offset_of(from), offset_of(to), bytes, 0, NULL, NULL);
}

static void store(queue *q, char *to, uint32_t value, int bytes) {
  CALL(q, clEnqueueFillBuffer, q->commands, *buffer_of(q, to), &value, bytes, offset_of(to), bytes, 0, NULL, NULL);
}

static void launch(queue *q, const opsetc_gpu_program *program, int index, const int64_t *arguments, int64_t blocks, double *seconds) {
  const opsetc_gpu_kernel *about = &program->kernels[index];
  void *kernel = q->kernels[index], *event = NULL;
  for (int i = 0; i < about->pointers; i++) {
    int64_t offset = offset_of((char *)arguments[i]);
    CALL(q, clSetKernelArg, kernel, i, sizeof(void *), buffer_of(q, (char *)arguments[i]));
    CALL(q, clSetKernelArg, kernel, about->pointers + i, sizeof offset, &offset);
  }
  for (int i = about->pointers; i < about->pointers + about->numbers; i++)
    CALL(q, clSetKernelArg, kernel, about->pointers + i, sizeof(int64_t), &arguments[i]);
  size_t group = about->threads, all = blocks * group;
  CALL(q, clEnqueueNDRangeKernel, q->commands, kernel, 1, NULL, &all, &group, 0, NULL, seconds ? &event : NULL);
  if (!event) return;
  uint64_t start = 0, end = 0;
  finish(q);
  CALL(q, clGetEventProfilingInfo, event, CL_COMMAND_START, sizeof start, &start, NULL);
  CALL(q, clGetEventProfilingInfo, event, CL_COMMAND_END, sizeof end, &end, NULL);
  cl.clReleaseEvent(event);
  *seconds += 1e-9 * (end - start);
}
