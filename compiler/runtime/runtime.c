/* The runtime inside every compiled library: contexts, memory, errors and the check of the CPU.
   It is built for the baseline of the architecture, so it can refuse a CPU that the kernels would crash. */
#define _GNU_SOURCE
#include "runtime.h"

#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"
#include "allocator.h"
#include "cpu_features.h"
#include "half_rounding.h"
#include "threads.h"

enum { MOST_THREADS = 1024, SMALL_PAGE = 4096 };
static const int64_t INTERRUPT_NANOSECONDS = 100000000;
static const int64_t MOST_BYTES = (int64_t)1 << 40;
static const int64_t MOST_EMPTY_EXTENT = (int64_t)1 << 31; /* a kernel may still walk the other axes of an empty tensor */

struct opsetc_context {
  pool pool;
  const opsetc_model *model;
  opsetc_gpu *gpu; /* if there is one, it has the arena, and the slots and the variables are in its memory */
  opsetc_slot arena, scratch, *slots;
  opsetc_stored *outputs; /* those that the caller left to us */
  opsetc_variable *variables;
  int output_count;
  double *profile;
  struct { int (*should_stop)(void *); void *data; int64_t due; /* 0 until a run's first trip */ } interrupt;
  char message[MESSAGE_BYTES];
};

int opsetc_report(opsetc_context *context, int code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  format_text(context ? context->message : creation_message(), MESSAGE_BYTES, format, arguments);
  va_end(arguments);
  return code;
}

int opsetc_refuse(opsetc_context *context, const char *message) {
  return opsetc_report(context, OPSETC_CHECK_FAILED, "%s", message);
}

int opsetc_fail(void *status, int check) {
  atomic_store_explicit((atomic_int *)status, check, memory_order_relaxed);
  return 0;
}

const char *opsetc_error(const opsetc_context *context) { return context ? context->message : creation_message(); }

/* Memory */

void opsetc_release(opsetc_context *context, opsetc_slot *slot) {
  if (slot->is_on_gpu) context->model->backend->release(context->gpu, *slot);
  else deallocate(*slot);
  *slot = (opsetc_slot){0};
}

static int reserve(opsetc_context *context, opsetc_slot *slot, int64_t bytes, int64_t kept_bytes, int is_on_gpu) {
  if (slot->data && bytes >= 0 && is_enough(slot->capacity, bytes)) return 0;
  opsetc_slot larger = {0};
  if (bytes >= 0 && bytes <= MOST_BYTES) {
    if (is_on_gpu) TRY(context->model->backend->allocate(context->gpu, bytes, slot->capacity, &larger));
    else larger = allocate(capacity_for(bytes, kept_bytes));
  }
  if (!larger.data)
    return opsetc_report(context, OPSETC_OUT_OF_MEMORY, "out of %smemory for %lld bytes", is_on_gpu ? "GPU " : "", (long long)bytes);
  opsetc_copy(context, larger.data, slot->data, kept_bytes);
  opsetc_release(context, slot);
  *slot = larger;
  return 0;
}

int opsetc_reserve(opsetc_context *context, opsetc_slot *slot, int64_t bytes, int64_t kept_bytes) {
  return reserve(context, slot, bytes, kept_bytes, context->gpu != NULL);
}

int opsetc_reserve_on_host(opsetc_context *context, opsetc_slot *slot, int64_t bytes) {
  return reserve(context, slot, bytes, 0, 0);
}

int opsetc_reserve_scratch(opsetc_context *context, int64_t bytes) {
  pool *p = &context->pool;
  if (bytes <= p->scratch_stride) return 0;
  bytes = dim_add(bytes, SMALL_PAGE - 1) & -SMALL_PAGE;
  TRY(opsetc_reserve_on_host(context, &context->scratch, dim_mul(bytes, p->size)));
  p->scratch = context->scratch.data;
  p->scratch_stride = bytes;
  return 0;
}

void opsetc_copy(opsetc_context *context, char *destination, const char *source, int64_t bytes) {
  if (bytes <= 0) return;
  if (context->gpu) context->model->backend->copy(context->gpu, destination, source, bytes);
  else memmove(destination, source, bytes);
}

#include "preparation.h"

/* Inputs and outputs */

static int64_t element_count(int rank, const int64_t *shape) {
  int64_t count = 1;
  for (int axis = 0; axis < rank; axis++) count = dim_mul(count, dim_max(shape[axis], 0));
  return count;
}

int64_t opsetc_port_bytes(const opsetc_port *port, const int64_t *shape) {
  return dim_mul(element_count(port->rank, shape), (port->bits + 7) / 8);
}

static int check_tensor(opsetc_context *context, const char *role, const opsetc_port *port, const opsetc_tensor *t) {
#define REFUSE(format, ...) opsetc_report(context, OPSETC_BAD_ARGUMENT, "%s '%s' " format, role, port->name, ##__VA_ARGS__)
  int takes_cuda = context->gpu && context->model->backend->takes_cuda_memory;
  if (t->device.device_type != OPSETC_CPU && !(takes_cuda && t->device.device_type == OPSETC_CUDA))
    return REFUSE("must be on the CPU (device type 1)%s", takes_cuda ? " or in CUDA's memory (2)" : "");
  if (t->dtype.code != port->code || t->dtype.bits != port->bits || t->dtype.lanes != 1)
    return REFUSE("must be %s {%d, %d, 1}, but has the type {%d, %d, %d}", port->type, port->code, port->bits,
                  t->dtype.code, t->dtype.bits, t->dtype.lanes);
  if (t->ndim != port->rank) return REFUSE("must have %d axes, but has %d", port->rank, t->ndim);
  if (t->ndim && !t->shape) return REFUSE("has no shape");
  int64_t count = element_count(t->ndim, t->shape);
  if (count && !t->data) return REFUSE("has no data");
  for (int64_t axis = t->ndim - 1, step = 1; count && t->strides && axis >= 0; step = dim_mul(step, t->shape[axis--]))
    if (t->shape[axis] != 1 && t->strides[axis] != step) return REFUSE("must be packed in row-major order");
  return 0;
#undef REFUSE
}

int opsetc_check_size(opsetc_context *context, int64_t size, int64_t low, int64_t high, const char *what) {
  if (low <= size && size <= high) return 0;
  const char *bound = low == high ? "" : size < low ? "at least " : "at most ";
  return opsetc_report(context, OPSETC_BAD_ARGUMENT, "%s must be %s%lld, but is %lld", what, bound,
                (long long)(size < low ? low : high), (long long)size);
}

int opsetc_check_shape(opsetc_context *context, int rank, const int64_t *shape, int64_t count) {
  int64_t extent = 1, actual = element_count(rank, shape);
  for (int axis = 0; axis < rank; axis++) extent = dim_mul(extent, dim_max(shape[axis], 1));
  if (!actual && extent > MOST_EMPTY_EXTENT)
    return opsetc_refuse(context, "the other axes of an empty tensor would multiply to more than 2**31");
  return count == actual ? 0 : opsetc_refuse(context, "the sizes of a tensor overflow");
}

int opsetc_output(opsetc_context *context, int index, opsetc_tensor *outputs, const int64_t *shape) {
  const opsetc_port *port = &context->model->outputs[index];
  opsetc_tensor *t = &outputs[index];
  opsetc_stored *own = &context->outputs[index];
  if (!t->data || t->shape == own->shape) { /* left to us, now or in the last run */
    int64_t bytes = opsetc_port_bytes(port, shape);
    if (!bytes) TRY(opsetc_check_shape(context, port->rank, shape, 0));
    TRY(opsetc_reserve_on_host(context, &own->memory, bytes));
    memcpy(own->shape, shape, port->rank * sizeof *shape);
    *t = (opsetc_tensor){own->memory.data, {OPSETC_CPU, 0}, port->rank, {port->code, port->bits, 1}, own->shape};
    return 0;
  }
  TRY(check_tensor(context, "output", port, t));
  for (int axis = 0; axis < port->rank; axis++)
    if (t->shape[axis] != shape[axis])
      return opsetc_report(context, OPSETC_BAD_ARGUMENT, "axis %d of output '%s' must be %lld, but is %lld", axis, port->name,
                    (long long)shape[axis], (long long)t->shape[axis]);
  return 0;
}

#include "variables.h"

/* Running */

int opsetc_launch(opsetc_context *context, int step, opsetc_tasks *run, const int64_t *arguments, int64_t tasks, int64_t share) {
  int64_t start = context->profile ? nanoseconds() : 0;
  run_tasks(&context->pool, run, arguments, tasks, share);
  if (context->profile) context->profile[step] += 1e-9 * (nanoseconds() - start);
  return context->pool.status;
}

void opsetc_profile(opsetc_context *context, double *seconds) { context->profile = seconds; }

void opsetc_set_interrupt(opsetc_context *context, int (*should_stop)(void *), void *data) {
  context->interrupt.should_stop = should_stop;
  context->interrupt.data = data;
}

int opsetc_check_interrupt(opsetc_context *context) {
  if (!context->interrupt.should_stop) return 0;
  int64_t now = coarse_nanoseconds(), due = context->interrupt.due; /* a trip may be very short */
  if (now < due) return 0;
  if (due && context->interrupt.should_stop(context->interrupt.data))
    return opsetc_report(context, OPSETC_INTERRUPTED, "the run was interrupted");
  context->interrupt.due = now + INTERRUPT_NANOSECONDS;
  return 0;
}

opsetc_gpu *opsetc_gpu_of(opsetc_context *context) { return context->gpu; }

int opsetc_drive(opsetc_context *context, const opsetc_tensor *inputs, opsetc_tensor *outputs) {
  return context->model->run(context, inputs, outputs, context->arena.data, context->slots, context->variables);
}

int opsetc_run(opsetc_context *context, const opsetc_tensor *inputs, opsetc_tensor *outputs) {
  if (!context) return opsetc_report(NULL, OPSETC_BAD_ARGUMENT, "the context is null");
  const opsetc_model *model = context->model;
  if ((model->inputs->name && !inputs) || (model->outputs->name && !outputs))
    return opsetc_report(context, OPSETC_BAD_ARGUMENT, "the array of inputs or of outputs is null");
  for (int i = 0; model->inputs[i].name; i++) TRY(check_tensor(context, "input", &model->inputs[i], &inputs[i]));
  notice_fork(&context->pool);
  context->interrupt.due = 0;
  atomic_store_explicit(&context->pool.status, 0, memory_order_relaxed);
  int failure = context->gpu ? model->backend->run(context->gpu, inputs, outputs, context->profile)
                             : opsetc_drive(context, inputs, outputs);
  for (int i = 0; i < model->variables; i++) settle_variable(&context->variables[i], !failure);
  return failure;
}

void opsetc_destroy(opsetc_context *context) {
  if (!context) return;
  stop_workers(&context->pool);
  for (int i = 0; context->slots && i < context->model->slots; i++) opsetc_release(context, &context->slots[i]);
  for (int i = 0; context->outputs && i < context->output_count; i++) opsetc_release(context, &context->outputs[i].memory);
  for (int i = 0; context->variables && i < context->model->variables; i++) release_variable(context, &context->variables[i]);
  opsetc_release(context, &context->arena);
  opsetc_release(context, &context->scratch);
  if (context->gpu) context->model->backend->close(context->gpu);
  free_aligned(context->slots);
  free_aligned(context->outputs);
  free_aligned(context->variables);
  free_aligned(context->pool.workers);
  free_aligned(context);
  prepared.users--;
}

static void *zeroed(size_t count, size_t size) {
  void *data = allocate_aligned(count * size + 1);
  return data ? memset(data, 0, count * size) : NULL;
}

/* Takes all the memory whose size is known, so that a run of a static model takes none. */
static int reserve_static_memory(opsetc_context *context, const opsetc_model *model) {
  if (!context->gpu) TRY(opsetc_reserve(context, &context->arena, model->arena_bytes, 0));
  for (int i = 0; i < model->slots; i++) TRY(opsetc_reserve(context, &context->slots[i], model->slot_bytes[i], 0));
  for (int i = 0; i < model->variables; i++) {
    TRY(opsetc_reserve(context, &context->variables[i].value.memory, model->variable_bytes[i], 0));
    TRY(opsetc_reserve(context, &context->variables[i].next.memory, model->variable_bytes[i], 0));
  }
  for (int i = 0; i < context->output_count; i++)
    TRY(opsetc_reserve_on_host(context, &context->outputs[i].memory, model->outputs[i].static_bytes));
  return opsetc_reserve_scratch(context, model->scratch_bytes);
}

static int prepare(opsetc_context *context, const opsetc_model *model, int threads) {
  context->model = model;
  prepared.users++;
  context->pool.size = dim_min(model->useful_threads, MOST_THREADS);
  if (context->pool.size > 1)
    context->pool.size = dim_min(context->pool.size, threads > 0 ? threads : model->threads ? model->threads : usable_cores());
  while (model->outputs[context->output_count].name) context->output_count++;
  context->pool.workers = zeroed(context->pool.size, sizeof(worker));
  context->slots = zeroed(model->slots, sizeof(opsetc_slot));
  context->outputs = zeroed(context->output_count, sizeof(opsetc_stored));
  context->variables = zeroed(model->variables, sizeof(opsetc_variable));
  if (!context->pool.workers || !context->slots || !context->outputs || !context->variables)
    return opsetc_report(context, OPSETC_OUT_OF_MEMORY, "out of memory for a context");
  if (model->backend) TRY(model->backend->open(context, model, &context->gpu));
  TRY(reserve_static_memory(context, model));
  if (context->pool.size > 1) start_workers(&context->pool);
  return prepare_weights(context);
}

/* Choosing the code for this CPU */

static const opsetc_feature *missing_feature(const opsetc_model *model) {
  known_answers known = {0};
  for (const opsetc_feature *feature = model->features; feature->name; feature++)
    if (!has_feature(&known, feature)) return feature;
  return NULL;
}

static const opsetc_model *_Atomic suitable; /* remembered, since a virtual machine traps each CPUID */

const opsetc_model *opsetc_choose(const opsetc_model *variants, int count) {
  for (int i = 0; !suitable && i < count; i++)
    if (!missing_feature(&variants[i])) suitable = &variants[i];
  return suitable ? suitable : &variants[count - 1];
}

opsetc_context *opsetc_create(const opsetc_model *model, int threads) {
  if (model != suitable) {
    const char *name = missing_feature(model)->name;
    opsetc_report(NULL, 0, "the library needs %s, which this CPU lacks; compile the model for this CPU", name);
    return NULL;
  }
  opsetc_context *context = zeroed(1, sizeof *context);
  if (context && !prepare(context, model, threads)) return context;
  opsetc_report(NULL, 0, "%s", context ? context->message : "out of memory for a context");
  opsetc_destroy(context);
  return NULL;
}
