/* Commands are held back until the host must wait or the run ends, and then launched together as a CUDA graph.

   Lists with the same kinds of commands in the same order share a graph, which is built when the second comes. Later
   ones only update the nodes that differ, as a decoder's lengths do. Graphs are built node by node: capturing a stream
   would make other threads' calls fail. */

enum { MOST_GRAPHS = 16, MOST_NODES = 20000, FEWEST_NODES = 4 };
enum { MEMORY_OF_DEVICE = 2 };

/* CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMSET_NODE_PARAMS and CUDA_MEMCPY3D. */
typedef struct { void *function; unsigned grid[3], block[3], shared_bytes; void **arguments, **extra, *kernel, *context; } kernel_node;
typedef struct { int64_t to; size_t pitch; unsigned value, element_bytes; size_t width, height; } memset_node;
typedef struct { size_t x, y, z, level; int memory; void *host; int64_t address; void *array, *reserved; size_t pitch, height; } memcpy_end;
typedef struct { memcpy_end from, to; size_t bytes, height, depth; } memcpy_node;

typedef struct { int64_t *words, length, count; uint64_t hash; /* of the kinds */ } command_list;

typedef struct {
  command_list list; /* what the nodes hold; it has no words until the graph is built */
  void *graph, *executable, **nodes;
  int64_t last_use;
  char is_refused; /* by the driver, so it is not tried again */
} recording;

typedef struct {
  command_list held;
  int64_t capacity, clock;
  recording recordings[MOST_GRAPHS], *last;
  char has_submitted; /* some commands of this run */
  char is_too_long;   /* for a graph, so until the next submission nothing is held back for Ctrl-C to wait for */
} recorder;

#define EACH_COMMAND(command, list) \
  for (int64_t *command = (list).words; command != (list).words + (list).length; command += command[LENGTH])

/* A launch that is under way is not affected. */
static void drop_graph(recording *g) {
  if (g->executable) cuda.cuGraphExecDestroy(g->executable);
  if (g->graph) cuda.cuGraphDestroy(g->graph);
  free(g->nodes);
  free(g->list.words);
  g->graph = g->executable = g->nodes = NULL;
  g->list.words = NULL;
}

/* Updates node number `index` if the graph is built, and otherwise adds it after the one before. Gives a CUresult. */
static int set_node(recording *g, int64_t index, const opsetc_gpu_program *program, int64_t *command) {
#define SET(Kind, suffix, ...) (g->executable ? cuda.cuGraphExec##Kind##NodeSetParams##suffix(g->executable, *node, __VA_ARGS__) \
                                              : cuda.cuGraphAdd##Kind##Node##suffix(node, g->graph, before, index > 0, __VA_ARGS__))
  void **node = g->nodes + index, **before = index ? node - 1 : NULL, *arguments[OPSETC_MOST_ARGUMENTS];
  int64_t *words = command + WORDS;
  if (command[KIND] == COPY) {
    memcpy_end from = {.memory = MEMORY_OF_DEVICE, .address = words[1]}, to = {.memory = MEMORY_OF_DEVICE, .address = words[0]};
    return SET(Memcpy, , &(memcpy_node){from, to, words[2], 1, 1}, device.context);
  }
  if (command[KIND] < 0) return SET(Memset, , &(memset_node){words[0], 0, words[1], command[KIND] == STORE_BYTE ? 1 : 4, 1, 1}, device.context);
  if (words[0] > INT32_MAX) return CUDA_INVALID_VALUE;
  for (int i = 0; i < command[LENGTH] - WORDS - 1; i++) arguments[i] = words + 1 + i;
  kernel_node about = {device.functions[command[KIND]], {words[0], 1, 1}, {program->kernels[command[KIND]].threads, 1, 1}, 0, arguments};
  return SET(Kernel, _v2, &about);
#undef SET
}

/* These two say whether the graph now does what `list` does. */

static int build_graph(recording *g, const opsetc_gpu_program *program, command_list list) {
  void *made;
  int64_t index = 0;
  g->nodes = calloc(list.count, sizeof *g->nodes);
  g->list.words = malloc(list.length * sizeof *list.words);
  if (!g->nodes || !g->list.words || cuda.cuGraphCreate(&made, 0)) return 0;
  g->graph = made; /* which must outlive the executable one, since updates name its nodes */
  memcpy(g->list.words, list.words, list.length * sizeof *list.words);
  EACH_COMMAND(command, list)
    if (set_node(g, index++, program, command)) return 0;
  if (cuda.cuGraphInstantiateWithFlags(&made, g->graph, 0)) return 0;
  g->executable = made;
  return 1;
}

static int update_graph(recording *g, const opsetc_gpu_program *program, command_list list) {
  int64_t index = 0;
  EACH_COMMAND(command, list) {
    int64_t *old = g->list.words + (command - list.words), bytes = command[LENGTH] * sizeof *command;
    if (memcmp(old, command, bytes)) {
      if (old[KIND] != command[KIND] || set_node(g, index, program, command)) return 0;
      memcpy(old, command, bytes);
    }
    index++;
  }
  return 1;
}

/* Null for a list of a new form, which takes the place of the one that was used longest ago. */
static recording *find_recording(recorder *r) {
  recording *oldest = r->recordings;
  for (recording *g = r->recordings; g < r->recordings + MOST_GRAPHS; g++) {
    if (g->list.hash == r->held.hash && g->list.length == r->held.length && g->list.count == r->held.count) {
      g->last_use = ++r->clock;
      return g;
    }
    if (g->last_use < oldest->last_use) oldest = g;
  }
  drop_graph(oldest);
  *oldest = (recording){{NULL, r->held.length, r->held.count, r->held.hash}, .last_use = ++r->clock};
  return NULL;
}

/* Launches the graph of the last submission again, and says whether there is one. */
static int repeat(recorder *r, queue *q) {
  if (!r->last || !r->last->executable) return 0;
  CALL(q, cuGraphLaunch, r->last->executable, q->stream);
  return 1;
}

/* Queues the commands that are held back, and says whether they went as a graph. */
static int submit(recorder *r, queue *q, const opsetc_gpu_program *program, stretch what) {
  r->is_too_long = 0;
  if (!r->held.count) return 0;
  int is_wanted = !q->fault.code && (what == WHOLE_RUN || (what == PART_OF_A_RUN && r->held.count >= FEWEST_NODES));
  recording *g = r->last = is_wanted ? find_recording(r) : NULL;
  if (g && !g->is_refused && !(g->executable ? update_graph : build_graph)(g, program, r->held)) {
    drop_graph(g);
    g->is_refused = 1;
  }
  int is_graph = repeat(r, q);
  if (!is_graph) EACH_COMMAND(command, r->held) issue(q, program, command, NULL);
  r->held = (command_list){r->held.words};
  r->has_submitted = 1;
  return is_graph;
}

/* Says whether the list can take a command of that length. */
static int make_room(recorder *r, int64_t length) {
  if (r->is_too_long || r->held.count == MOST_NODES) return 0;
  if (r->held.length + length <= r->capacity) return 1;
  int64_t capacity = 2 * (r->held.length + length), *words = realloc(r->held.words, capacity * sizeof *words);
  if (words) r->held.words = words, r->capacity = capacity;
  return words != NULL;
}

static void defer(recorder *r, queue *q, const opsetc_gpu_program *program, const int64_t *command) {
  if (!make_room(r, command[LENGTH])) {
    submit(r, q, program, ONE_OFF);
    r->has_submitted = r->is_too_long = 1;
    return issue(q, program, command, NULL);
  }
  memcpy(r->held.words + r->held.length, command, command[LENGTH] * sizeof *command);
  r->held.length += command[LENGTH];
  r->held.count++;
  r->held.hash = (r->held.hash ^ command[KIND]) * 0x100000001B3 + 1; /* FNV's prime */
}

/* A kernel's arguments are only numbers to the driver, but it ties a copy or a store to the allocations that they name. */
static void forget_memory(recorder *r, opsetc_slot memory) {
  for (recording *g = r->recordings; g < r->recordings + MOST_GRAPHS; g++) {
    int is_tied = 0;
    if (!g->executable) continue;
    EACH_COMMAND(command, g->list)
      for (int i = 0; command[KIND] < 0 && i < (command[KIND] == COPY ? 2 : 1); i++)
        is_tied |= (uint64_t)(command[WORDS + i] - (int64_t)memory.data) < (uint64_t)memory.capacity;
    if (is_tied) drop_graph(g);
  }
}

static void close_recorder(recorder *r) {
  for (int i = 0; i < MOST_GRAPHS; i++) drop_graph(&r->recordings[i]);
  free(r->held.words);
}
