/* Runs compiled libraries where Python cannot: under qemu or Wine, and on a device that is being tuned for.

     runner PREFIX THREADS SECONDS LIBRARY... < requests > replies

   After SECONDS, unless that is 0, SIGALRM ends it. It exits with 1 if any request failed.
   Numbers are little-endian int64, or double where said. A reply starts with 0, or with an error code and a text (its
   length, then its bytes). Starting up gives the first reply. No request depends on a reply, so they may come from a
   file. A `layout` is a type code, the bits of an element, the rank and the sizes. runner.py is the other side.

     FEED     index, layout, data                   sets an input for all libraries; no reply
     RUN      library, count, and for each output:  the rank, sizes and data of each output
              0, or 1 and the layout that it must have
     RESET    library                               nothing more
     PROFILE  library, outputs, kernels, runs, ns   after a run to warm up, runs as often or as long as that, whichever
                                                    is less but at least twice: the median seconds of each kernel (double)
     COMPARE  library, outputs, first               runs it, and for each output from `first` on, which must be f32:
                                                    the largest finite magnitude in the last run of library 0, and the
                                                    largest difference from that (two doubles) */
#define _GNU_SOURCE
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"
#include "system.h"

enum { FEED = 1, RUN, RESET, PROFILE, COMPARE };
enum { FIRST_LIBRARY = 4 }; /* among the arguments */
enum { FIRST_UNUSABLE = 100, LATER_UNUSABLE }; /* error codes for a library that cannot start */

typedef struct {
  void *context;
  int (*run)(void *, const opsetc_tensor *, opsetc_tensor *);
  const char *(*error)(const void *);
  void (*reset)(void *), (*profile)(void *, double *);
  opsetc_tensor *outputs; /* of the last run */
} library;

static FILE *replies;
static opsetc_tensor *inputs;
static int64_t input_count;
static int unusable = FIRST_UNUSABLE, has_failed;

#ifdef _WIN32
#include <fcntl.h>

static void *load(const char *path) { return LoadLibraryA(path); }
static void *look_up(void *handle, const char *name) { return GetProcAddress(handle, name); }

static const char *loading_error(void) {
  static char text[64];
  snprintf(text, sizeof text, "the library cannot be loaded: error %lu", GetLastError());
  return text;
}

/* Only the tuner gives a time limit, and it does not run here. */
static void set_up(int seconds) {
  _setmode(0, _O_BINARY);
  _setmode(1, _O_BINARY);
  replies = stdout;
}
#else
#include <dlfcn.h>
#include <poll.h>

static void *load(const char *path) { return dlopen(path, RTLD_NOW); }
static void *look_up(void *handle, const char *name) { return dlsym(handle, name); }
static const char *loading_error(void) { return dlerror(); }

/* Ends the process, even in the middle of a run, once nobody is left to read the replies. */
static void *watch_reader(void *unused) {
  while (poll(&(struct pollfd){.fd = fileno(replies)}, 1, -1) < 1) continue;
  _exit(1);
}

static void set_up(int seconds) {
  signal(SIGALRM, SIG_DFL);
  alarm(seconds);
  replies = fdopen(dup(1), "w");
  dup2(2, 1); /* a GPU's driver may print */
  start_thread(&(thread){0}, watch_reader, NULL);
}
#endif

static void put(const void *data, size_t bytes) { fwrite(data, 1, bytes, replies); }
static void put_number(int64_t number) { put(&number, sizeof number); }

static void put_error(int code, const char *message) {
  fprintf(stderr, "%s\n", message);
  has_failed = 1;
  put_number(code);
  put_number(strlen(message));
  put(message, strlen(message));
}

static _Noreturn void give_up(int code, const char *message) {
  put_error(code, message);
  fflush(replies);
  _exit(1);
}

static void *allocate(size_t bytes) {
  void *data = allocate_aligned(bytes + 1);
  if (!data) give_up(OPSETC_OUT_OF_MEMORY, "out of memory");
  return memset(data, 0, bytes);
}

static void take(void *data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) _exit(has_failed);
}

static int64_t take_number(void) {
  int64_t number;
  take(&number, sizeof number);
  return number;
}

static int64_t bytes_of(const opsetc_tensor *t) {
  int64_t bytes = (t->dtype.bits + 7) / 8;
  for (int axis = 0; axis < t->ndim; axis++) bytes *= t->shape[axis];
  return bytes;
}

static opsetc_tensor take_layout(void) {
  opsetc_tensor t = {.device = {OPSETC_CPU, 0}, .dtype.lanes = 1};
  t.dtype.code = take_number();
  t.dtype.bits = take_number();
  t.ndim = take_number();
  t.shape = allocate(t.ndim * sizeof *t.shape);
  take(t.shape, t.ndim * sizeof *t.shape);
  t.data = allocate(bytes_of(&t));
  return t;
}

static void release(opsetc_tensor *t) {
  free_aligned(t->data);
  free_aligned(t->shape);
}

static void feed(void) {
  int64_t index = take_number();
  if (index >= input_count) {
    opsetc_tensor *longer = allocate((index + 1) * sizeof *inputs);
    if (inputs) memcpy(longer, inputs, input_count * sizeof *inputs);
    free_aligned(inputs);
    inputs = longer;
    input_count = index + 1;
  }
  release(&inputs[index]);
  inputs[index] = take_layout();
  take(inputs[index].data, bytes_of(&inputs[index]));
}

/* Reads the number of outputs, and leaves them all to the context. */
static int64_t take_outputs(library *l) {
  int64_t count = take_number();
  free_aligned(l->outputs);
  l->outputs = allocate(count * sizeof *l->outputs);
  return count;
}

static int put_status(library *l, int code) {
  if (code) put_error(code, l->error(l->context));
  else put_number(0);
  return code;
}

static void run(library *l) {
  int64_t count = take_outputs(l);
  opsetc_tensor *own = allocate(count * sizeof *own);
  for (int64_t i = 0; i < count; i++)
    if (take_number()) l->outputs[i] = own[i] = take_layout();
  int code = put_status(l, l->run(l->context, inputs, l->outputs));
  for (int64_t i = 0; i < count; i++) {
    const opsetc_tensor *t = &l->outputs[i];
    if (!code) {
      put_number(t->ndim);
      put(t->shape, t->ndim * sizeof *t->shape);
      put(t->data, bytes_of(t));
    }
    release(&own[i]);
  }
  free_aligned(own);
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void profile(library *l) {
  take_outputs(l);
  int64_t kernels = take_number(), most = take_number(), duration = take_number(), runs = 0;
  double *seconds = allocate(most * kernels * sizeof *seconds), *column = allocate(most * sizeof *column);
  int code = l->run(l->context, inputs, l->outputs);
  for (int64_t end = nanoseconds() + duration; !code && runs < most && (runs < 2 || nanoseconds() < end); runs++) {
    l->profile(l->context, seconds + runs * kernels);
    code = l->run(l->context, inputs, l->outputs);
  }
  l->profile(l->context, NULL);
  put_status(l, code);
  for (int64_t kernel = 0; !code && kernel < kernels; kernel++) {
    for (int64_t i = 0; i < runs; i++) column[i] = seconds[i * kernels + kernel];
    qsort(column, runs, sizeof *column, ascending);
    put(&(double){(column[(runs - 1) / 2] + column[runs / 2]) / 2}, sizeof(double));
  }
  free_aligned(seconds);
  free_aligned(column);
}

static void compare(library *l, const library *reference) {
  int64_t count = take_outputs(l), first = take_number();
  int code = l->run(l->context, inputs, l->outputs);
  if (code) give_up(code, l->error(l->context)); /* its outputs may be what later requests compare with */
  put_number(0);
  for (int64_t i = first; i < count; i++) {
    const float *got = l->outputs[i].data, *want = reference->outputs[i].data;
    int64_t bytes = bytes_of(&l->outputs[i]);
    double largest = 0, difference = bytes == bytes_of(&reference->outputs[i]) ? 0 : INFINITY;
    for (int64_t at = 0; at < bytes / 4 && difference < INFINITY; at++) {
      if (!isfinite(want[at])) continue;
      largest = fmax(largest, fabs(want[at]));
      difference = isfinite(got[at]) ? fmax(difference, fabs((double)got[at] - want[at])) : INFINITY;
    }
    put((double[]){largest, difference}, 2 * sizeof(double));
  }
}

static void *symbol(void *handle, const char *prefix, const char *name) {
  char *full = allocate(strlen(prefix) + strlen(name) + 1);
  void *address = look_up(handle, strcat(strcpy(full, prefix), name));
  if (!address) give_up(unusable, loading_error());
  free_aligned(full);
  return address;
}

static library open_library(const char *path, const char *prefix, int threads) {
  void *handle = load(path);
  if (!handle) give_up(unusable, loading_error());
  void *(*create)(int) = symbol(handle, prefix, "_create");
  library l = {create(threads), symbol(handle, prefix, "_run"), symbol(handle, prefix, "_error"),
               symbol(handle, prefix, "_reset"), symbol(handle, prefix, "_profile")};
  if (!l.context) give_up(unusable, l.error(NULL));
  return l;
}

int main(int count, char **arguments) {
  if (count <= FIRST_LIBRARY) return fputs("usage: runner PREFIX THREADS SECONDS LIBRARY... < requests > replies\n", stderr), 2;
  set_up(atoi(arguments[3]));
  library *libraries = allocate(count * sizeof *libraries);
  for (int i = FIRST_LIBRARY; i < count; i++, unusable = LATER_UNUSABLE)
    libraries[i - FIRST_LIBRARY] = open_library(arguments[i], arguments[1], atoi(arguments[2]));
  put_number(0);
  while (!fflush(replies) && !ferror(replies)) {
    int64_t request = take_number();
    if (request == FEED) {
      feed();
      continue;
    }
    int64_t index = take_number();
    if (request < FEED || request > COMPARE || index < 0 || index >= count - FIRST_LIBRARY)
      give_up(OPSETC_BAD_ARGUMENT, "the requests are damaged");
    library *l = &libraries[index];
    if (request == RUN) run(l);
    if (request == RESET) l->reset(l->context), put_number(0);
    if (request == PROFILE) profile(l);
    if (request == COMPARE) compare(l, libraries);
  }
  _exit(1);
}
