/* The weights and the arena, each as one buffer if the device allows that, and otherwise as several.

   A tensor lies wholly in the last part that starts at or before it. The arena's parts may cover the same offsets, since
   tensors that overlap there are never alive together. Only gpu.c includes this file. */

typedef struct { int64_t start, bytes; char *data; } part;
typedef struct { part *parts; int64_t count; } region;

/* Says whether the host had the memory. A tensor that is too large gets a part to itself, which the device will refuse. */
static int divide(region *whole, const opsetc_gpu_layout *layout, int64_t largest) {
  if (!(whole->parts = calloc(layout->count + 1, sizeof *whole->parts))) return 0;
  part *last = NULL;
  for (const opsetc_gpu_block *block = layout->blocks; block < layout->blocks + layout->count; block++) {
    if (!last || block->offset + block->bytes - last->start > largest) (last = &whole->parts[whole->count++])->start = block->offset;
    last->bytes = dim_max(last->bytes, block->offset + block->bytes - last->start);
  }
  return 1;
}

static char *locate(const region *whole, int64_t offset) {
  const part *found = whole->parts + whole->count - 1;
  while (found->start > offset) found--;
  return found->data + (offset - found->start);
}
