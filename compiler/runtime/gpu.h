/* What the driver of a GPU's library knows of gpu.c. Pointers to tensors are the GPU's, unless they are staged. */
#pragma GCC visibility push(hidden)

enum { OPSETC_MOST_ARGUMENTS = 256 };

/* Its arguments are `pointers` addresses and then `numbers` i64. */
typedef struct { const char *name; int32_t module, threads, pointers, numbers; } opsetc_gpu_kernel;

/* Some kernels, each form ending with a null byte: machine code or null, and PTX or OpenCL C. */
typedef struct { const char *binary, *text; } opsetc_gpu_module;

/* The tensors of the weights or of the arena, by rising offsets. */
typedef struct { int64_t offset, bytes; } opsetc_gpu_block;
typedef struct { const opsetc_gpu_block *blocks; int64_t count; } opsetc_gpu_layout;

/* The kernels of gpu_state_kernels.py, from `first_state_kernel` on, if some variable grows in place. */
enum { OPSETC_COPY_BYTES, OPSETC_COPY_QUADS, OPSETC_BACK_UP };

typedef struct opsetc_gpu_program {
  const opsetc_gpu_module *modules;
  const opsetc_gpu_kernel *kernels;
  const char *const *checks; /* the message for each flag that a kernel may set */
  int32_t module_count, kernel_count, check_count, staging_count, capability, first_state_kernel;
  char *const *weights;
  opsetc_gpu_layout weight_layout, arena_layout;
} opsetc_gpu_program;

extern const opsetc_backend opsetc_gpu_backend;

/* Only a library for CUDA has these three. */
int opsetc_enqueue(opsetc_context *, const opsetc_tensor *inputs, opsetc_tensor *outputs, void *stream);
int opsetc_wait(opsetc_context *);
int opsetc_pending(opsetc_context *);

/* The addresses of the tensors that start at those offsets. */
char *opsetc_gpu_weights(opsetc_context *, int64_t offset);
char *opsetc_gpu_arena(opsetc_context *, int64_t offset);
char *opsetc_gpu_flags(opsetc_context *);
int opsetc_gpu_output(opsetc_context *, int index, opsetc_tensor *outputs, const int64_t *shape);
/* These only queue their work. An error shows when the host next waits. */
void opsetc_gpu_launch(opsetc_context *, int step, int kernel, const int64_t *arguments, int64_t blocks);
void opsetc_gpu_write(opsetc_context *, char *destination, int64_t value, int bytes);
/* These wait for all that is queued, unless the first can take its value from an input on the host, with no stream. */
int opsetc_gpu_read(opsetc_context *, void *host, const char *source, int64_t bytes);
/* Sets `*host` to buffer number `index` on the host, with a copy of `source` unless that is null. */
int opsetc_gpu_stage(opsetc_context *, int index, const char *source, int64_t bytes, char **host);
int opsetc_gpu_unstage(opsetc_context *, char *destination, const char *host, int64_t bytes);

#pragma GCC visibility pop
