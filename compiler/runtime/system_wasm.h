/* system.h for WebAssembly. loader.mjs gives the imports, and has started the workers before any of this runs.
   Only the calling thread allocates, and it never sleeps, which a page's own thread may not. */
#include <stdio.h>

#define IMPORTED(name) __attribute__((import_module("env"), import_name(name)))
#define EXPORTED(name) __attribute__((export_name(name)))

IMPORTED("milliseconds") double milliseconds(void); /* since 1970 */
IMPORTED("hand_to_worker") int hand_to_worker(void *(*work)(void *), void *argument, char *stack_top);

static int64_t nanoseconds(void) { return milliseconds() * 1e6; }
static int64_t coarse_nanoseconds(void) { return nanoseconds(); }

/* For the kernels that seed random numbers. That of the C library would need WASI. A browser's clock is coarse,
   so this one never gives the same time twice. */
int clock_gettime(int clock, int64_t *time) {
  static int64_t last;
  int64_t now = last = dim_max(nanoseconds(), last + 1);
  time[0] = now / 1000000000;
  time[1] = now % 1000000000;
  return 0;
}

/* Memory never shrinks, and the C library rounds each size up to a power of two. So blocks are kept in a list, in order
   of address, and take the first gap that is large enough. A context has few, and a run seldom changes them. */
typedef struct block { _Alignas(CACHE_LINE) struct block *next; uint64_t end; } block;

enum { WASM_PAGE = 1 << 16, WORKER_STACK = 1 << 20 };
extern char __heap_base[];
static block *blocks;

EXPORTED("allocate") void *allocate_aligned(size_t bytes) {
  uint64_t size = sizeof(block) + ((uint64_t)bytes + CACHE_LINE - 1 & -CACHE_LINE);
  uint64_t start = (uintptr_t)__heap_base + CACHE_LINE - 1 & -CACHE_LINE;
  block **link = &blocks;
  for (; *link && start + size > (uintptr_t)*link; link = &(*link)->next) start = (*link)->end;
  int64_t missing = (int64_t)((start + size + WASM_PAGE - 1) / WASM_PAGE) - __builtin_wasm_memory_size(0);
  if (missing > 0 && __builtin_wasm_memory_grow(0, missing) == SIZE_MAX) return NULL;
  block *taken = (block *)(uintptr_t)start;
  *taken = (block){*link, start + size};
  return (*link = taken) + 1;
}

EXPORTED("release") void free_aligned(void *data) {
  block **link = &blocks;
  while (*link && *link + 1 != data) link = &(*link)->next;
  if (*link) *link = (*link)->next;
}

static void *allocate_large(int64_t bytes) { return bytes < SIZE_MAX ? allocate_aligned(bytes) : NULL; }
static void free_large(void *data, size_t bytes) { free_aligned(data); }

typedef struct {} thread, gate;

static int start_thread(thread *t, void *(*work)(void *), void *argument) {
  char *stack = allocate_aligned(WORKER_STACK);
  return !stack || hand_to_worker(work, argument, stack + WORKER_STACK);
}

/* A worker calls this, once it has its own stack. */
EXPORTED("work") void run_in_worker(void *(*work)(void *), void *argument) { work(argument); }

static void join_thread(thread *t) {} /* the loader ends the workers, and drops the whole memory */
static void open_gate(gate *g) {}

static void wait_while(gate *g, atomic_int *word, int seen) {
  __builtin_wasm_memory_atomic_wait32((int *)word, seen, -1);
}

static void wake_all(gate *g, atomic_int *word) {
  __builtin_wasm_memory_atomic_notify((int *)word, UINT_MAX);
}

static void yield_core(void) {}
static void nap(void) {}
static int process_id(void) { return 1; }
static int usable_cores(void) { return 1; } /* the loader always gives a number */
static int has_arm_feature(const opsetc_feature *feature) { return 0; }

static char *creation_message(void) {
  static char message[MESSAGE_BYTES];
  return message;
}

#define format_text vsnprintf
