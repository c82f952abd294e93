/* Where the host's buffers come from. Only runtime.c includes this file. */

static int is_enough(int64_t capacity, int64_t bytes) { return bytes <= capacity; }

/* A buffer that is being appended to doubles. */
static int64_t capacity_for(int64_t bytes, int64_t kept_bytes) { return dim_max(dim_max(bytes, 2 * kept_bytes), CACHE_LINE); }

static opsetc_slot allocate(int64_t bytes) {
  int is_large = bytes >= HUGE_PAGE / 2;
  if (is_large) bytes = (bytes + HUGE_PAGE - 1) & -HUGE_PAGE;
  char *data = is_large ? allocate_large(bytes) : allocate_aligned(bytes);
  return (opsetc_slot){data, data ? bytes : 0};
}

static void deallocate(opsetc_slot slot) {
  if (slot.capacity >= HUGE_PAGE) free_large(slot.data, slot.capacity);
  else free_aligned(slot.data);
}
