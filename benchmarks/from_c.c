/* Times a library whose prefix is `net`, or ONNX Runtime, from C, and prints JSON. breadth.py builds and runs it.

     from_c LIBRARY THREADS CALLS OUTPUTS [FILE CODE BITS RANK SIZE...]...     a file of raw bytes for each input
     from_c --onnxruntime LIBONNXRUNTIME CALLS MODEL SIZE                      a ReLU from f32 x[SIZE] to y[SIZE]  */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tensor.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void require(int condition, const char *what) {
  if (condition) return;
  fprintf(stderr, "from_c: cannot %s\n", what);
  exit(1);
}

static long peak_bytes(void) {
  char line[256];
  long kilobytes = 0;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &kilobytes);
  fclose(status);
  return 1024 * kilobytes;
}

/* Returns the words after those of this input. */
static char **read_input(char **words, opsetc_tensor *input) {
  FILE *file = fopen(*words++, "rb");
  *input = (opsetc_tensor){.device = {OPSETC_CPU, 0}, .dtype = {atoi(words[0]), atoi(words[1]), 1}, .ndim = atoi(words[2])};
  input->shape = calloc(input->ndim + 1, sizeof(int64_t));
  size_t bytes = (input->dtype.bits + 7) / 8;
  for (int axis = 0; axis < input->ndim; axis++) bytes *= input->shape[axis] = atol(words[3 + axis]);
  input->data = malloc(bytes + 1);
  require(file && fread(input->data, 1, bytes, file) == bytes, "read an input");
  fclose(file);
  return words + 3 + input->ndim;
}

static void time_library(int count, char **words) {
  int calls = atoi(words[2]), output_count = atoi(words[3]);
  opsetc_tensor *inputs = calloc(count, sizeof *inputs), *outputs = calloc(output_count, sizeof *outputs), *next = inputs;
  for (char **rest = words + 4; *rest;) rest = read_input(rest, next++);

  double start = now();
  void *library = dlopen(words[0], RTLD_NOW);
  require(library != NULL, "load the library");
  void *(*create)(int) = dlsym(library, "net_create");
  int (*run)(void *, const opsetc_tensor *, opsetc_tensor *) = dlsym(library, "net_run");
  void *context = create(atoi(words[1]));
  require(context != NULL, "create a context");
  double ready = now();
  require(!run(context, inputs, outputs), "run");
  double first = now();
  for (int call = 0; call < calls; call++) {
    for (int i = 0; i < output_count; i++) outputs[i].data = NULL;
    require(!run(context, inputs, outputs), "run");
  }
  double each = (now() - first) / calls;
  printf("{\"ready\": %g, \"first\": %g, \"call\": %g, \"peak\": %ld}\n", ready - start, first - ready, each, peak_bytes());
}

/* The wheel has no header. These are places in the table `OrtApi` of onnxruntime_c_api.h, which only ever grows. */
enum { CREATE_ENV = 3, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10, SET_THREADS = 24, WRAP_DATA = 49, CPU_MEMORY = 69 };
enum { LOG_ERRORS = 3, ELEMENT_FLOAT = 1 };
#define ORT(place, types, ...) require(!((void *(*)types)api[place])(__VA_ARGS__), #place)

static void time_onnx_runtime(char **words) {
  void *library = dlopen(words[0], RTLD_NOW), *environment, *options, *session, *memory, *values[2];
  require(library != NULL, "load ONNX Runtime");
  void **(**(*base)(void))(uint32_t) = dlsym(library, "OrtGetApiBase");
  void **api = (*base())(1);
  int calls = atoi(words[1]);
  int64_t size = atol(words[3]);
  const char *names[] = {"x", "y"};
  float *data[] = {calloc(size, sizeof(float)), calloc(size, sizeof(float))};
  data[0][0] = 2;
  ORT(CREATE_ENV, (int, const char *, void **), LOG_ERRORS, "", &environment);
  ORT(CREATE_OPTIONS, (void **), &options);
  ORT(SET_THREADS, (void *, int), options, 1);
  ORT(CREATE_SESSION, (void *, char *, void *, void **), environment, words[2], options, &session);
  ORT(CPU_MEMORY, (int, int, void **), 0, 0, &memory);
  for (int i = 0; i < 2; i++)
    ORT(WRAP_DATA, (void *, void *, size_t, int64_t *, size_t, int, void **), memory, data[i],
        size * sizeof(float), &size, 1, ELEMENT_FLOAT, values + i);
  double start = 0;
  for (int call = -1; call < calls; call++) { /* the first is not timed */
    if (!call) start = now();
    ORT(RUN, (void *, void *, const char **, void **, size_t, const char **, size_t, void **), session, NULL, names,
        values, 1, names + 1, 1, values + 1);
  }
  printf("{\"call\": %g}\n", (now() - start) / calls);
  require(data[1][0] == 2, "get the ReLU's result");
}

int main(int count, char **words) {
  require(count >= 5, "go without arguments");
  strcmp(words[1], "--onnxruntime") ? time_library(count, words + 1) : time_onnx_runtime(words + 2);
  return 0;
}
