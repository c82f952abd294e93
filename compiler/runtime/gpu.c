/* The part of the runtime that a library for a GPU adds. CUDA and OpenCL differ only in the header that it includes.

   Every tensor lives on the GPU. Inputs and outputs pass through buffers of the context's own, so one run's commands
   differ from the last's only where sizes or variables do, and CUDA can replay them as a graph. */
#define _GNU_SOURCE
#include "runtime.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "gpu.h"

/* The first call of the driver that failed since this was cleared. Later ones are skipped. */
typedef struct { int code; const char *call; } fault;

/* Fills `functions`, one for each name in the null-separated list. The library stays loaded: drivers keep threads. */
static int bind_driver(opsetc_context *context, const char *library, const char *advice, const char *names, void *functions) {
  void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!handle) return opsetc_report(context, OPSETC_DEVICE_FAILED, "%s (%s)", advice, dlerror());
  for (void *found; *names && (found = dlsym(handle, names)); names += strlen(names) + 1)
    functions = mempcpy(functions, &found, sizeof found);
  dlclose(handle);
  return *names ? opsetc_report(context, OPSETC_DEVICE_FAILED, "%s is too old: it lacks %s", library, names) : 0;
}

static int check_buffer_size(opsetc_context *context, int64_t bytes, int64_t largest) {
  if (bytes <= largest) return 0;
  return opsetc_report(context, OPSETC_OUT_OF_MEMORY, "out of GPU memory: one tensor takes %lld bytes, but the device's largest buffer "
                       "is %lld bytes", (long long)bytes, (long long)largest);
}

#include "gpu_regions.h"

static region weights; /* `open_device` fills it */

#ifdef OPSETC_FOR_CUDA
#include "gpu_cuda.h"
#else
#include "gpu_opencl.h"
#endif
#include "gpu_commands.h"

enum { SMALLEST_BUFFER = 64, MOST_SPARE_BYTES = 64 << 20, MOST_RETIRED_BYTES = 64 << 20, MOST_RETIRED = 256, QUAD_BYTES = 16 };

typedef struct { opsetc_slot memory; int64_t shape[OPSETC_MAX_RANK]; } port_buffer;

struct opsetc_gpu {
  queue queue;
  recorder recorder;
  opsetc_context *context;
  const opsetc_model *model;
  int input_count, output_count;
  const opsetc_tensor *given; /* the caller's inputs, during a run */
  port_buffer *buffers;       /* the inputs, then the outputs */
  opsetc_tensor *tensors;
  region arena;
  opsetc_slot flags, *staging;
  struct { opsetc_slot buffers[MOST_RETIRED]; int count; int64_t bytes; } retired; /* queued work may still use them */
  double *profile;
  char is_user;
  char is_repeatable; /* a run with the last one's shapes would give the commands of its graph */
  char is_queued;     /* this run is on the caller's stream */
  char has_queued;    /* some run, and has not waited for it since */
  /* The variables are at stake once the host counts on work that the GPU may yet fail to do. */
  struct { char in_queued_runs, in_this_run; } at_stake;
  char has_lost_state;
};

/* The kernels and the weights are on the GPU once, for as long as any context needs them. */
static struct { pthread_mutex_t lock; int users; pid_t process; } sharing = {PTHREAD_MUTEX_INITIALIZER};

static int is_forked(void) { return sharing.process && sharing.process != getpid(); }

static int refuse_fork(opsetc_context *context) {
  return opsetc_report(context, OPSETC_DEVICE_FAILED, "a forked process cannot use the GPU that its parent opened");
}

/* Waiting */

static int report_fault(opsetc_gpu *gpu) {
  fault found = gpu->queue.fault;
  gpu->queue.fault = (fault){0};
  gpu->has_lost_state |= found.code && gpu->at_stake.in_this_run;
  return found.code ? describe_fault(gpu->context, found) : 0;
}

/* The message of a check that has failed on the GPU, as far as the host has seen, or null. */
static const char *failed_check(opsetc_gpu *gpu) {
  const opsetc_gpu_program *program = gpu->model->gpu_program;
  const char *raised = memchr(gpu->queue.seen_flags, 1, program->check_count);
  return raised ? program->checks[raised - gpu->queue.seen_flags] : NULL;
}

static void fetch_flags(opsetc_gpu *gpu) {
  int count = gpu->model->gpu_program->check_count;
  if (count) download(&gpu->queue, gpu->queue.seen_flags, gpu->flags.data, count);
}

static void clear_flags(opsetc_gpu *gpu) {
  int count = gpu->model->gpu_program->check_count;
  memset(gpu->queue.seen_flags, 0, count);
  if (count) upload(&gpu->queue, gpu->flags.data, gpu->queue.seen_flags, count);
  finish(&gpu->queue);
}

/* The GPU must be idle, with no commands held back. */
static void free_retired(opsetc_gpu *gpu) {
  while (gpu->retired.count) {
    opsetc_slot buffer = gpu->retired.buffers[--gpu->retired.count];
    forget_memory(&gpu->recorder, buffer);
    free_buffer(&gpu->queue, buffer.data);
  }
  gpu->retired.bytes = 0;
}

/* Waits for the runs that were queued on the caller's streams, and reports what went wrong in them. */
static int settle_queued_runs(opsetc_gpu *gpu) {
  if (!gpu->has_queued) return 0;
  wait_for_runs(&gpu->queue);
  fault found = gpu->queue.late_fault;
  gpu->queue.late_fault = (fault){0};
  const char *check = failed_check(gpu);
  gpu->has_lost_state |= (found.code || check) && gpu->at_stake.in_queued_runs;
  gpu->has_queued = gpu->at_stake.in_queued_runs = 0;
  if (!found.code && !check) return 0;
  report_fault(gpu); /* one of this run's, which the earlier one outranks */
  clear_flags(gpu);
  char cause[1024];
  int failure = found.code ? describe_fault(gpu->context, found) : opsetc_refuse(gpu->context, check);
  snprintf(cause, sizeof cause, "%s", opsetc_error(gpu->context));
  return opsetc_report(gpu->context, failure, "a queued run failed: %s", cause);
}

static void submit_held(opsetc_gpu *gpu, stretch what) { submit(&gpu->recorder, &gpu->queue, gpu->model->gpu_program, what); }

/* Waits for the GPU, and reports what went wrong there first. */
static int settle(opsetc_gpu *gpu) {
  submit_held(gpu, PART_OF_A_RUN);
  TRY(settle_queued_runs(gpu));
  fetch_flags(gpu);
  finish(&gpu->queue);
  free_retired(gpu);
  int failure = report_fault(gpu);
  const char *check = failed_check(gpu);
  if (failure || check) clear_flags(gpu); /* after a fault too, or the next run would be blamed */
  return failure ? failure : check ? opsetc_refuse(gpu->context, check) : 0;
}

/* Queues the commands so far, ahead of something that no graph can hold. */
static void interrupt(opsetc_gpu *gpu, stretch what) {
  gpu->is_repeatable = 0;
  submit_held(gpu, what);
}

/* Commands */

static void give_command(opsetc_gpu *gpu, const int64_t *command, double *seconds) {
  if (gpu->profile) issue(&gpu->queue, gpu->model->gpu_program, command, seconds);
  else defer(&gpu->recorder, &gpu->queue, gpu->model->gpu_program, command);
}

static void give_launch(opsetc_gpu *gpu, int kernel, const int64_t *arguments, int64_t blocks, double *seconds) {
  const opsetc_gpu_kernel *about = &gpu->model->gpu_program->kernels[kernel];
  int64_t count = about->pointers + about->numbers, command[WORDS + 1 + OPSETC_MOST_ARGUMENTS];
  if (blocks <= 0) return;
  command[KIND] = kernel;
  command[LENGTH] = WORDS + 1 + count;
  command[WORDS] = blocks;
  memcpy(command + WORDS + 1, arguments, count * sizeof *arguments);
  give_command(gpu, command, seconds);
}

static void launch_for_state(opsetc_gpu *gpu, int which, const int64_t *arguments, int64_t threads) {
  const opsetc_gpu_program *program = gpu->model->gpu_program;
  int kernel = program->first_state_kernel + which, block = program->kernels[kernel].threads;
  gpu->at_stake.in_this_run = 1;
  give_launch(gpu, kernel, arguments, (threads + block - 1) / block, NULL);
}

/* For drivers */

char *opsetc_gpu_weights(opsetc_context *context, int64_t offset) { return locate(&weights, offset); }

char *opsetc_gpu_arena(opsetc_context *context, int64_t offset) { return locate(&opsetc_gpu_of(context)->arena, offset); }

char *opsetc_gpu_flags(opsetc_context *context) { return opsetc_gpu_of(context)->flags.data; }

static int prepare_buffer(opsetc_gpu *gpu, int index, const opsetc_port *port, const int64_t *shape) {
  port_buffer *buffer = &gpu->buffers[index];
  TRY(opsetc_reserve(gpu->context, &buffer->memory, opsetc_port_bytes(port, shape), 0));
  if (port->rank) memcpy(buffer->shape, shape, port->rank * sizeof *shape);
  gpu->tensors[index] = (opsetc_tensor){.data = buffer->memory.data, .shape = buffer->shape};
  return 0;
}

int opsetc_gpu_output(opsetc_context *context, int index, opsetc_tensor *outputs, const int64_t *shape) {
  opsetc_gpu *gpu = opsetc_gpu_of(context);
  return prepare_buffer(gpu, gpu->input_count + index, &gpu->model->outputs[index], shape);
}

void opsetc_gpu_launch(opsetc_context *context, int step, int kernel, const int64_t *arguments, int64_t blocks) {
  opsetc_gpu *gpu = opsetc_gpu_of(context);
  give_launch(gpu, kernel, arguments, blocks, gpu->profile ? gpu->profile + step : NULL);
}

void opsetc_gpu_write(opsetc_context *context, char *destination, int64_t value, int bytes) {
  for (int i = 0; i < bytes; i += bytes < 4 ? 1 : 4) {
    int64_t piece = value >> 8 * i & (bytes < 4 ? UINT8_MAX : UINT32_MAX);
    give_command(opsetc_gpu_of(context), (int64_t[]){bytes < 4 ? STORE_BYTE : STORE_WORD, WORDS + 2, (int64_t)(destination + i), piece}, NULL);
  }
}

static int fetch(opsetc_gpu *gpu, void *host, const char *source, int64_t bytes) {
  interrupt(gpu, PART_OF_A_RUN);
  if (bytes > 0) download(&gpu->queue, host, source, bytes);
  return settle(gpu);
}

int opsetc_gpu_read(opsetc_context *context, void *host, const char *source, int64_t bytes) {
  opsetc_gpu *gpu = opsetc_gpu_of(context);
  /* The work before this run on the caller's stream may yet write to an input in page-locked memory. */
  for (int i = 0; bytes && !gpu->is_queued && i < gpu->input_count; i++) {
    uint64_t offset = (int64_t)source - (int64_t)gpu->tensors[i].data, size = opsetc_port_bytes(&gpu->model->inputs[i], gpu->given[i].shape);
    if (gpu->given[i].device.device_type != OPSETC_CPU || offset >= size) continue;
    memcpy(host, DATA(gpu->given[i]) + offset, bytes);
    gpu->is_repeatable = 0;
    return 0;
  }
  return fetch(gpu, host, source, bytes);
}

int opsetc_gpu_stage(opsetc_context *context, int index, const char *source, int64_t bytes, char **host) {
  opsetc_slot *slot = &opsetc_gpu_of(context)->staging[index];
  TRY(opsetc_reserve_on_host(context, slot, bytes));
  *host = slot->data;
  return source ? fetch(opsetc_gpu_of(context), *host, source, bytes) : 0;
}

int opsetc_gpu_unstage(opsetc_context *context, char *destination, const char *host, int64_t bytes) {
  opsetc_gpu *gpu = opsetc_gpu_of(context);
  interrupt(gpu, PART_OF_A_RUN);
  if (bytes > 0) upload(&gpu->queue, destination, host, bytes);
  return settle(gpu);
}

/* For the runtime */

/* A buffer that is outgrown doubles, up to a point, or a decoder would allocate for every token. */
static int allocate_on_gpu(opsetc_gpu *gpu, int64_t bytes, int64_t earlier_capacity, opsetc_slot *slot) {
  TRY(check_buffer_size(gpu->context, bytes, device.largest_buffer));
  int64_t roomy = dim_min(dim_min(2 * earlier_capacity, bytes + MOST_SPARE_BYTES), device.largest_buffer);
  opsetc_slot made = {NULL, dim_max(dim_max(bytes, roomy), SMALLEST_BUFFER), 1};
  gpu->is_repeatable = 0;
  enter();
  fault found = new_buffer(&gpu->queue, made.capacity, &made.data);
  leave();
  if (found.code) return describe_fault(gpu->context, found);
  *slot = made;
  return 0;
}

/* Freeing takes a wait, so it is left to the next one, unless that would hold much memory. */
static void release_on_gpu(opsetc_gpu *gpu, opsetc_slot slot) {
  if (is_forked()) return;
  gpu->retired.buffers[gpu->retired.count++] = slot;
  gpu->retired.bytes += slot.capacity;
  if (gpu->retired.count < MOST_RETIRED && gpu->retired.bytes <= MOST_RETIRED_BYTES) return;
  enter();
  interrupt(gpu, ONE_OFF);
  wait_for_runs(&gpu->queue);
  finish(&gpu->queue);
  free_retired(gpu);
  leave();
}

static void copy_on_gpu(opsetc_gpu *gpu, char *destination, const char *source, int64_t bytes) {
  if (destination != source) give_command(gpu, (int64_t[]){COPY, WORDS + 3, (int64_t)destination, (int64_t)source, bytes}, NULL);
}

/* CUDA's own copy in two dimensions may refuse a pitch that it did not choose, and a graph cannot update it. */
static void copy_rows_on_gpu(opsetc_gpu *gpu, char *to, int64_t to_pitch, const char *from, int64_t from_pitch, int64_t rows, int64_t bytes) {
  int unit = ((int64_t)to | to_pitch | (int64_t)from | from_pitch | bytes) % QUAD_BYTES ? 1 : QUAD_BYTES;
  int64_t arguments[] = {(int64_t)to, (int64_t)from, rows, bytes / unit, to_pitch / unit, from_pitch / unit};
  launch_for_state(gpu, unit == 1 ? OPSETC_COPY_BYTES : OPSETC_COPY_QUADS, arguments, rows * bytes / unit);
}

static void back_up_on_gpu(opsetc_gpu *gpu, const opsetc_variable *v, const int64_t *positions, int item_size, int restores) {
  const int64_t *shape = v->value.shape, entry_bytes = shape[3] * item_size;
  int64_t arguments[] = {(int64_t)v->value.memory.data, (int64_t)v->backup.entries.data, (int64_t)positions, (int64_t)v->backup.positions.data,
                         shape[0], shape[1], v->backup.count, entry_bytes, shape[2], v->capacity, restores};
  launch_for_state(gpu, OPSETC_BACK_UP, arguments, shape[0] * shape[1] * v->backup.count * entry_bytes);
}

static void reset_on_gpu(opsetc_gpu *gpu) { gpu->has_lost_state = gpu->at_stake.in_queued_runs = 0; }

/* Running */

static int take_inputs(opsetc_gpu *gpu, const opsetc_tensor *inputs) {
  gpu->given = inputs;
  for (int i = 0; i < gpu->input_count; i++) {
    const opsetc_port *port = &gpu->model->inputs[i];
    if (port->rank && memcmp(gpu->buffers[i].shape, inputs[i].shape, port->rank * sizeof(int64_t))) gpu->is_repeatable = 0;
    TRY(prepare_buffer(gpu, i, port, inputs[i].shape));
    int64_t bytes = opsetc_port_bytes(port, inputs[i].shape);
    if (bytes) (inputs[i].device.device_type == OPSETC_CPU ? upload : duplicate)(&gpu->queue, gpu->tensors[i].data, DATA(inputs[i]), bytes);
  }
  return 0;
}

static int give_outputs(opsetc_gpu *gpu, opsetc_tensor *outputs) {
  const opsetc_tensor *own = gpu->tensors + gpu->input_count;
  for (int i = 0; i < gpu->output_count; i++) TRY(opsetc_output(gpu->context, i, outputs, own[i].shape));
  for (int i = 0; i < gpu->output_count; i++) {
    int64_t bytes = opsetc_port_bytes(&gpu->model->outputs[i], own[i].shape);
    if (bytes) (outputs[i].device.device_type == OPSETC_CPU ? download : duplicate)(&gpu->queue, DATA(outputs[i]), own[i].data, bytes);
  }
  return 0;
}

static int queue_work(opsetc_gpu *gpu) {
  recorder *r = &gpu->recorder;
  if (gpu->is_repeatable && !gpu->profile && repeat(r, &gpu->queue)) return 0;
  gpu->is_repeatable = !gpu->model->variables; /* a variable changes buffers or sizes with each run */
  r->has_submitted = 0;
  int failure = opsetc_drive(gpu->context, gpu->tensors, gpu->tensors + gpu->input_count);
  /* Even a failed run's commands are carried out: they may move a variable, or hold the check that explains it. */
  stretch what = failure ? ONE_OFF : r->has_submitted ? PART_OF_A_RUN : WHOLE_RUN;
  gpu->is_repeatable &= submit(r, &gpu->queue, gpu->model->gpu_program, what) && what == WHOLE_RUN;
  return failure;
}

/* Adds to `*count` the tensors that are in a GPU's memory. Another GPU's work could not be waited for. */
static int count_on_gpu(opsetc_gpu *gpu, const char *role, const opsetc_port *ports, const opsetc_tensor *tensors, int *count) {
  for (int i = 0; ports[i].name; i++) {
    if (!tensors[i].data || tensors[i].device.device_type == OPSETC_CPU) continue;
    if (tensors[i].device.device_id)
      return opsetc_report(gpu->context, OPSETC_BAD_ARGUMENT, "%s '%s' is on GPU %d, but the library runs on GPU 0; "
                           "CUDA_VISIBLE_DEVICES chooses which that is", role, ports[i].name, tensors[i].device.device_id);
    ++*count;
  }
  return 0;
}

/* Leaves a queued run to the GPU, and says whether that worked. */
static int hand_over(opsetc_gpu *gpu) {
  fetch_flags(gpu);
  mark_run(&gpu->queue);
  if (gpu->queue.fault.code) return 0;
  gpu->has_queued = 1;
  gpu->at_stake.in_queued_runs = gpu->model->variables > 0;
  return 1;
}

static int run_in_context(opsetc_gpu *gpu, const opsetc_tensor *inputs, opsetc_tensor *outputs) {
  int on_gpu = 0;
  TRY(count_on_gpu(gpu, "input", gpu->model->inputs, inputs, &on_gpu));
  TRY(count_on_gpu(gpu, "output", gpu->model->outputs, outputs, &on_gpu));
  for (int i = 0; i < gpu->input_count; i++) on_gpu += !inputs[i].data; /* an empty one is nowhere */
  int waits = !gpu->is_queued || on_gpu < gpu->input_count + gpu->output_count;
  if (waits) TRY(settle_queued_runs(gpu));
  if (gpu->has_lost_state)
    return opsetc_report(gpu->context, OPSETC_BAD_ARGUMENT, "the state was lost when a run failed on the GPU; reset it first");
  if (on_gpu && !gpu->is_queued) wait_for_caller(&gpu->queue);
  int failure = take_inputs(gpu, inputs);
  if (!failure) failure = queue_work(gpu);
  if (!failure) failure = give_outputs(gpu, outputs);
  if (!failure && !waits && hand_over(gpu)) return 0;
  int earlier = settle(gpu); /* even after a failure, since the GPU may still be reading the caller's memory */
  if (earlier || failure) return earlier ? earlier : failure;
  return opsetc_check_interrupt(gpu->context); /* the host may have been through a Loop's trips long before the GPU */
}

static int run_on_gpu(opsetc_gpu *gpu, const opsetc_tensor *inputs, opsetc_tensor *outputs, double *profile) {
  if (is_forked()) return refuse_fork(gpu->context);
  gpu->profile = profile;
  enter();
  int failure = run_in_context(gpu, inputs, outputs);
  leave();
  gpu->at_stake.in_this_run = 0;
  return failure;
}

#ifdef OPSETC_FOR_CUDA
#include "gpu_cuda_streams.h"
#endif

/* Contexts */

static void close_shared(const opsetc_gpu_program *program) {
  close_device(program);
  free(weights.parts);
  weights = (region){0};
}

static int reserve_own_memory(opsetc_gpu *gpu) {
  const opsetc_model *model = gpu->model;
  if (!divide(&gpu->arena, &model->gpu_program->arena_layout, device.largest_buffer))
    return opsetc_report(gpu->context, OPSETC_OUT_OF_MEMORY, "out of memory for a context");
  for (part *p = gpu->arena.parts; p < gpu->arena.parts + gpu->arena.count; p++) {
    opsetc_slot memory;
    TRY(allocate_on_gpu(gpu, p->bytes, 0, &memory));
    p->data = memory.data;
  }
  for (int i = 0; i < gpu->input_count + gpu->output_count; i++) {
    const opsetc_port *port = i < gpu->input_count ? &model->inputs[i] : &model->outputs[i - gpu->input_count];
    TRY(opsetc_reserve(gpu->context, &gpu->buffers[i].memory, port->static_bytes, 0));
  }
  TRY(opsetc_reserve(gpu->context, &gpu->flags, model->gpu_program->check_count, 0));
  clear_flags(gpu);
  return report_fault(gpu);
}

static int open_on_gpu(opsetc_context *context, const opsetc_model *model, opsetc_gpu **opened) {
  const opsetc_gpu_program *program = model->gpu_program;
  if (is_forked()) return refuse_fork(context);
  opsetc_gpu *gpu = *opened = calloc(1, sizeof *gpu);
  if (!gpu) return opsetc_report(context, OPSETC_OUT_OF_MEMORY, "out of memory for a context");
  gpu->context = context;
  gpu->model = model;
  while (model->inputs[gpu->input_count].name) gpu->input_count++;
  while (model->outputs[gpu->output_count].name) gpu->output_count++;
  int ports = gpu->input_count + gpu->output_count;
  gpu->buffers = calloc(ports + 1, sizeof *gpu->buffers);
  gpu->tensors = calloc(ports + 1, sizeof *gpu->tensors);
  gpu->staging = calloc(program->staging_count + 1, sizeof *gpu->staging);
  if (!gpu->buffers || !gpu->tensors || !gpu->staging)
    return opsetc_report(context, OPSETC_OUT_OF_MEMORY, "out of memory for a context");

  pthread_mutex_lock(&sharing.lock);
  int failure = sharing.users ? 0 : open_device(context, program);
  if (failure) close_shared(program);
  else sharing.users++, sharing.process = getpid(), gpu->is_user = 1;
  pthread_mutex_unlock(&sharing.lock);
  if (failure) return failure;

  enter();
  open_queue(&gpu->queue, program);
  failure = report_fault(gpu);
  if (!failure) failure = reserve_own_memory(gpu);
  leave();
  return failure;
}

static void close_on_gpu(opsetc_gpu *gpu) {
  const opsetc_gpu_program *program = gpu->model->gpu_program;
  for (int i = 0; gpu->buffers && i < gpu->input_count + gpu->output_count; i++) opsetc_release(gpu->context, &gpu->buffers[i].memory);
  for (int i = 0; gpu->staging && i < program->staging_count; i++) opsetc_release(gpu->context, &gpu->staging[i]);
  if (gpu->is_user && !is_forked()) {
    enter();
    /* Nothing else is left to tell of it. */
    if (settle_queued_runs(gpu)) fprintf(stderr, "opsetc: a context was destroyed after %s\n", opsetc_error(gpu->context));
    opsetc_release(gpu->context, &gpu->flags);
    free_retired(gpu);
    close_recorder(&gpu->recorder);
    for (int i = 0; i < gpu->arena.count; i++)
      if (gpu->arena.parts[i].data) free_buffer(&gpu->queue, gpu->arena.parts[i].data);
    close_queue(&gpu->queue, program);
    leave();
    pthread_mutex_lock(&sharing.lock);
    if (!--sharing.users) close_shared(program);
    pthread_mutex_unlock(&sharing.lock);
  }
  free(gpu->buffers);
  free(gpu->tensors);
  free(gpu->staging);
  free(gpu->arena.parts);
  free(gpu);
}

const opsetc_backend opsetc_gpu_backend = {
    open_on_gpu, run_on_gpu, close_on_gpu, reset_on_gpu, allocate_on_gpu, release_on_gpu, copy_on_gpu, copy_rows_on_gpu,
    back_up_on_gpu, TAKES_CUDA_MEMORY};
