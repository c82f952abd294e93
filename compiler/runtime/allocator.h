/* Where the host's buffers come from. Only runtime.c includes this file. */

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

static int is_enough(int64_t capacity, int64_t bytes) { return bytes <= capacity; }

/* A buffer that is being appended to doubles. */
static int64_t capacity_for(int64_t bytes, int64_t kept_bytes) { return dim_max(dim_max(bytes, 2 * kept_bytes), CACHE_LINE); }

static opsetc_slot allocate(int64_t bytes) {
  void *data;
  if (bytes < HUGE_PAGE / 2) return posix_memalign(&data, CACHE_LINE, bytes) ? (opsetc_slot){0} : (opsetc_slot){data, bytes};
  /* Huge pages spare the TLB, and make the cache sets that a buffer falls in predictable. */
  bytes = (bytes + HUGE_PAGE - 1) & -HUGE_PAGE;
  char *mapped = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return (opsetc_slot){0};
  int64_t skipped = -(uintptr_t)mapped & (HUGE_PAGE - 1);
  if (skipped) munmap(mapped, skipped);
  munmap(mapped + skipped + bytes, HUGE_PAGE - skipped);
  madvise(mapped + skipped, bytes, MADV_HUGEPAGE);
  return (opsetc_slot){mapped + skipped, bytes};
}

static void deallocate(opsetc_slot slot) {
  if (slot.capacity >= HUGE_PAGE) munmap(slot.data, slot.capacity);
  else free(slot.data);
}
