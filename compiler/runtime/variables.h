/* What a context keeps from one run to the next. Only runtime.c includes this file.

   A run writes a second buffer, or the spare capacity past a variable's end, and that becomes its value once the run has
   succeeded. Only a cache whose samples differ in length is written over, and then a backup can undo it. */

/* Saving also keeps the positions. */
static void copy_backup(opsetc_context *context, opsetc_variable *v, const int64_t *positions, int item_size, int restores) {
  const int64_t *shape = v->value.shape, bytes = shape[3] * item_size;
  if (context->gpu) return context->model->backend->back_up(context->gpu, v, positions, item_size, restores);
  if (!restores) memcpy(v->backup.positions.data, positions, shape[0] * sizeof *positions);
  for (int64_t row = 0; row < shape[0] * shape[1]; row++) {
    int64_t first = dim_min(dim_max(positions[row / shape[1]], 0), shape[2]), count = dim_min(v->backup.count, shape[2] - first);
    char *own = v->value.memory.data + (row * v->capacity + first) * bytes;
    char *kept = v->backup.entries.data + row * v->backup.count * bytes;
    opsetc_copy(context, restores ? own : kept, restores ? kept : own, count * bytes);
  }
}

int opsetc_back_up(opsetc_context *context, opsetc_variable *v, const int64_t *positions, int64_t count, int item_size) {
  const int64_t *shape = v->value.shape;
  int may_overwrite = context->gpu && shape[2]; /* asking the GPU for the positions would cost more than a backup */
  for (int64_t sample = 0; !context->gpu && sample < shape[0]; sample++) may_overwrite |= dim_max(positions[sample], 0) < shape[2];
  if (!may_overwrite) return 0;
  count = dim_min(count, shape[2]);
  TRY(opsetc_reserve(context, &v->backup.entries, shape[0] * shape[1] * count * shape[3] * item_size, 0));
  TRY(opsetc_reserve(context, &v->backup.positions, shape[0] * sizeof *positions, 0));
  v->backup.count = count;
  copy_backup(context, v, positions, item_size, 0);
  return 0;
}

int opsetc_load(opsetc_context *context, opsetc_variable *v, int rank, const int64_t *shape, int item_size, const char *what) {
  if (v->is_set && v->backup.count) /* only within a run can a GPU copy */
    copy_backup(context, v, (int64_t *)v->backup.positions.data, item_size, 1);
  v->backup.count = 0;
  for (int axis = 0; axis < rank; axis++) {
    if (!v->is_set) v->value.shape[axis] = dim_max(shape[axis], 0);
    else if (shape[axis] >= 0 && v->value.shape[axis] != shape[axis])
      return opsetc_report(context, OPSETC_BAD_ARGUMENT, "axis %d of %s must be %lld, but an earlier run made it %lld; reset the state first",
                           axis, what, (long long)shape[axis], (long long)v->value.shape[axis]);
  }
  if (v->is_set) return 0;
  v->capacity = 0;
  return opsetc_reserve(context, &v->value.memory, dim_mul(element_count(rank, v->value.shape), item_size), 0);
}

int opsetc_store(opsetc_context *context, opsetc_variable *v, int rank, const int64_t *shape, const char *data, int64_t bytes) {
  TRY(opsetc_reserve(context, &v->next.memory, bytes, 0));
  opsetc_copy(context, v->next.memory.data, data, bytes);
  memcpy(v->next.shape, shape, rank * sizeof *shape);
  v->pending = OPSETC_REPLACED;
  return 0;
}

/* The bytes of one position of `axis`. */
static int64_t position_bytes(const opsetc_variable *v, int rank, int item_size, int axis) {
  return dim_mul(element_count(rank - axis - 1, v->value.shape + axis + 1), item_size);
}

static void copy_rows(opsetc_context *context, char *to, int64_t to_pitch, const char *from, int64_t from_pitch, int64_t rows, int64_t bytes) {
  if (context->gpu) context->model->backend->copy_rows(context->gpu, to, to_pitch, from, from_pitch, rows, bytes);
  else while (rows--) memcpy(to + rows * to_pitch, from + rows * from_pitch, bytes);
}

/* Copies the value to where `axis` has that capacity. Its own buffer will do if the capacity at least doubles: the later
   half of the rows then lands past all of them, and so on down to the first, which is in place. */
static void lay_out(opsetc_context *context, const opsetc_variable *v, int64_t bytes, int axis, int64_t capacity, char *destination) {
  const char *source = v->value.memory.data;
  int64_t length = v->value.shape[axis], from = (v->capacity ? v->capacity : length) * bytes, to = capacity * bytes;
  int spreads = destination == source;
  for (int64_t first, end = length && bytes ? element_count(axis, v->value.shape) : 0; end > spreads; end = first) {
    first = spreads ? (end + 1) / 2 : 0;
    copy_rows(context, destination + first * to, to, source + first * from, from, end - first, length * bytes);
  }
}

void opsetc_pack(opsetc_context *context, const opsetc_variable *v, int rank, int item_size, int axis, char *destination) {
  lay_out(context, v, position_bytes(v, rank, item_size, axis), axis, v->value.shape[axis], destination);
}

int opsetc_grow(opsetc_context *context, opsetc_variable *v, int rank, const int64_t *shape, int item_size, int axis, int64_t capacity) {
  if (capacity != v->capacity) {
    int64_t bytes = position_bytes(v, rank, item_size, axis), total = dim_mul(dim_mul(element_count(axis, shape), capacity), bytes);
    int stays = is_enough(v->value.memory.capacity, total) && capacity / 2 >= dim_max(v->capacity, v->value.shape[axis]);
    opsetc_slot target = stays ? v->value.memory : (opsetc_slot){0};
    TRY(opsetc_reserve(context, &target, total, 0));
    lay_out(context, v, bytes, axis, capacity, target.data);
    if (!stays) opsetc_release(context, &v->value.memory);
    v->value.memory = target;
    v->capacity = capacity;
  }
  memcpy(v->next.shape, shape, rank * sizeof *shape);
  v->pending = OPSETC_GROWN;
  return 0;
}

static void settle_variable(opsetc_variable *v, int has_succeeded) {
  if (has_succeeded && v->pending) {
    memcpy(v->value.shape, v->next.shape, sizeof v->value.shape);
    v->is_set = 1;
    v->backup.count = 0;
    if (v->pending == OPSETC_REPLACED) {
      swap_slots(&v->value.memory, &v->next.memory);
      v->capacity = 0;
    }
  }
  v->pending = OPSETC_UNCHANGED;
}

static void release_variable(opsetc_context *context, opsetc_variable *v) {
  opsetc_release(context, &v->value.memory);
  opsetc_release(context, &v->next.memory);
  opsetc_release(context, &v->backup.entries);
  opsetc_release(context, &v->backup.positions);
}

void opsetc_reset(opsetc_context *context) {
  for (int i = 0; context && i < context->model->variables; i++) context->variables[i].is_set = 0;
  if (context && context->gpu) context->model->backend->reset(context->gpu);
}
