/* What a generated driver and the runtime know of each other. None of it is exported from a library. */
#include <stdint.h>

#include "tensor.h"

#pragma GCC visibility push(hidden)

enum { OPSETC_MAX_RANK = 32 };

typedef struct opsetc_context opsetc_context;
typedef struct opsetc_gpu opsetc_gpu;
typedef struct opsetc_model opsetc_model;
typedef struct { char *data; int64_t capacity; char is_on_gpu; } opsetc_slot;
typedef struct { opsetc_slot memory; int64_t shape[OPSETC_MAX_RANK]; } opsetc_stored;
typedef struct {
  opsetc_stored value, next;
  int64_t capacity; /* of the axis that `value` grows along in place, or 0 if it is packed */
  enum { OPSETC_UNCHANGED, OPSETC_REPLACED, OPSETC_GROWN } pending; /* by this run, if it succeeds */
  char is_set;
  struct { opsetc_slot entries, positions; int64_t count; } backup; /* of what an unfinished run wrote over */
} opsetc_variable;
typedef struct { const char *name, *type; uint8_t code, bits; int32_t rank; int64_t static_bytes; /* or 0 */ } opsetc_port;
typedef struct { const char *name; uint32_t leaf, subleaf; uint8_t reg, bit; } opsetc_feature;

/* Runs the tasks from `first` up to `end` of one kernel. */
typedef void opsetc_tasks(const int64_t *arguments, char *scratch, void *status, int64_t first, int64_t end);

/* What a library for a GPU adds to the runtime. See gpu.c. */
typedef struct {
  int (*open)(opsetc_context *, const opsetc_model *, opsetc_gpu **); /* even if it fails, a GPU is to be closed */
  int (*run)(opsetc_gpu *, const opsetc_tensor *inputs, opsetc_tensor *outputs, double *profile);
  void (*close)(opsetc_gpu *);
  void (*reset)(opsetc_gpu *);
  int (*allocate)(opsetc_gpu *, int64_t bytes, int64_t earlier_capacity, opsetc_slot *);
  void (*release)(opsetc_gpu *, opsetc_slot);
  void (*copy)(opsetc_gpu *, char *destination, const char *source, int64_t bytes);
  void (*copy_rows)(opsetc_gpu *, char *destination, int64_t destination_pitch, const char *source, int64_t source_pitch,
                    int64_t rows, int64_t bytes);
  void (*back_up)(opsetc_gpu *, const opsetc_variable *, const int64_t *positions, int item_size, int restores);
  char takes_cuda_memory;
} opsetc_backend;

typedef int opsetc_driver(opsetc_context *, const opsetc_tensor *inputs, opsetc_tensor *outputs, char *arena,
                          opsetc_slot *slots, opsetc_variable *variables);

struct opsetc_model {
  opsetc_driver *run, *prepare; /* the second takes only the context; see preparation.h */
  const opsetc_port *inputs, *outputs; /* each list ends with a null name, as does `features` */
  const opsetc_feature *features;
  const char *description;
  int64_t arena_bytes, scratch_bytes, prepared_bytes;
  const int64_t *slot_bytes, *variable_bytes; /* as far as they are known before a run */
  int32_t slots, variables, threads, useful_threads;
  const opsetc_backend *backend; /* null for a CPU, as is `gpu_program` */
  const struct opsetc_gpu_program *gpu_program;
};

/* The first of a library's variants that this CPU can run, or else the last, which `opsetc_create` will refuse. */
const opsetc_model *opsetc_choose(const opsetc_model *variants, int count);
opsetc_context *opsetc_create(const opsetc_model *chosen, int threads);
int opsetc_run(opsetc_context *, const opsetc_tensor *inputs, opsetc_tensor *outputs);
const char *opsetc_error(const opsetc_context *);
void opsetc_reset(opsetc_context *);
void opsetc_profile(opsetc_context *, double *seconds);
void opsetc_set_interrupt(opsetc_context *, int (*should_stop)(void *), void *data);
void opsetc_destroy(opsetc_context *);

/* For drivers. Those that return an int give 0, or an error code after recording a message. */
int opsetc_refuse(opsetc_context *, const char *message);
int opsetc_check_interrupt(opsetc_context *);
int opsetc_check_size(opsetc_context *, int64_t size, int64_t low, int64_t high, const char *what);
/* `count` is the number of elements by the driver's formula, which is wrong if some term of it overflows. */
int opsetc_check_shape(opsetc_context *, int rank, const int64_t *shape, int64_t count);
int opsetc_reserve(opsetc_context *, opsetc_slot *, int64_t bytes, int64_t kept_bytes);
char *opsetc_prepared(void);
int opsetc_reserve_scratch(opsetc_context *, int64_t bytes_a_thread);
int opsetc_output(opsetc_context *, int index, opsetc_tensor *outputs, const int64_t *shape);
int opsetc_load(opsetc_context *, opsetc_variable *, int rank, const int64_t *shape, int item_size, const char *what);
int opsetc_store(opsetc_context *, opsetc_variable *, int rank, const int64_t *shape, const char *data, int64_t bytes);
/* These two follow `opsetc_load`. One makes room for `shape` and more, and the other gives a packed copy. */
int opsetc_grow(opsetc_context *, opsetc_variable *, int rank, const int64_t *shape, int item_size, int axis, int64_t capacity);
void opsetc_pack(opsetc_context *, const opsetc_variable *, int rank, int item_size, int axis, char *destination);
/* Follows `opsetc_grow` of a cache [batch, heads, length, size], if each sample gets `count` entries at its own position.
   On a GPU, `positions` are in its memory. */
int opsetc_back_up(opsetc_context *, opsetc_variable *, const int64_t *positions, int64_t count, int item_size);
void opsetc_copy(opsetc_context *, char *destination, const char *source, int64_t bytes);
/* Gives the number of a check that failed in the kernel, or 0. No thread takes fewer tasks than `share`. */
int opsetc_launch(opsetc_context *, int step, opsetc_tasks *, const int64_t *arguments, int64_t tasks, int64_t share);

/* For a backend. */
__attribute__((format(printf, 3, 4))) int opsetc_report(opsetc_context *, int code, const char *format, ...);
int opsetc_drive(opsetc_context *, const opsetc_tensor *inputs, opsetc_tensor *outputs);
int opsetc_reserve_on_host(opsetc_context *, opsetc_slot *, int64_t bytes);
void opsetc_release(opsetc_context *, opsetc_slot *);
int64_t opsetc_port_bytes(const opsetc_port *, const int64_t *shape);
opsetc_gpu *opsetc_gpu_of(opsetc_context *);

/* For kernels. */
int opsetc_fail(void *status, int check);

#pragma GCC visibility pop

#define TRY(call) do { int failure = (call); if (failure) return failure; } while (0)
#define REQUIRE(condition, message) do { if (!(condition)) return opsetc_refuse(context, message); } while (0)
#define DATA(tensor) ((char *)(tensor).data + (tensor).byte_offset)

static inline int64_t dim_add(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? INT64_MIN : INT64_MAX) : sum;
}

static inline int64_t dim_mul(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? ((a < 0) != (b < 0) ? INT64_MIN : INT64_MAX) : product;
}

static inline int64_t dim_floordiv(int64_t a, int64_t b) {
  return b == 0 || b == -1 ? dim_mul(a, b) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t dim_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t dim_max(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t dim_power_of_two(int64_t a) {
  return a <= 1 ? 1 : dim_mul((int64_t)1 << (63 - __builtin_clzll(a - 1)), 2);
}

static inline void swap_slots(opsetc_slot *a, opsetc_slot *b) {
  opsetc_slot first = *a;
  *a = *b;
  *b = first;
}
