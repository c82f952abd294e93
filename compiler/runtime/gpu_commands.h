/* What a driver asks of the GPU, as data, so that CUDA can compare a run with an earlier one. Only gpu.c includes this. */

/* Any other kind is the number of a kernel, whose words are its count of blocks and then its arguments. */
enum {
  COPY = -1,       /* destination, source, bytes */
  STORE_BYTE = -2, /* destination, value */
  STORE_WORD = -3
};

/* A command is an array of words, which starts with these. */
enum { KIND, LENGTH, WORDS };

static void issue(queue *q, const opsetc_gpu_program *program, const int64_t *command, double *seconds) {
  const int64_t *words = command + WORDS;
  if (command[KIND] >= 0) launch(q, program, command[KIND], words + 1, words[0], seconds);
  else if (command[KIND] == COPY) duplicate(q, (char *)words[0], (char *)words[1], words[2]);
  else store(q, (char *)words[0], words[1], command[KIND] == STORE_BYTE ? 1 : 4);
}

/* What commands make up when they are submitted. The last is not worth a graph, or would not fit one. */
typedef enum { WHOLE_RUN, PART_OF_A_RUN, ONE_OFF } stretch;

#ifdef OPSETC_FOR_CUDA
#include "gpu_cuda_graphs.h"
#else
/* OpenCL 1.2 has no graphs, so nothing is held back. Its queues have no limit either: a Loop would fill the host's memory
   with commands, and Ctrl-C would wait for all of them. */
enum { MOST_QUEUED_COMMANDS = 1024 };
typedef struct { int64_t count; char has_submitted; } recorder;

static void defer(recorder *r, queue *q, const opsetc_gpu_program *program, const int64_t *command) {
  issue(q, program, command, NULL);
  if (++r->count % MOST_QUEUED_COMMANDS == 0) finish(q);
}

static int submit(recorder *r, queue *q, const opsetc_gpu_program *program, stretch what) { return r->count = 0; }
static int repeat(recorder *r, queue *q) { return 0; }
static void forget_memory(recorder *r, opsetc_slot memory) {}
static void close_recorder(recorder *r) {}
#endif
