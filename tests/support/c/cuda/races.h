// Finds races on a block's shared memory: two threads that touch one place between two barriers, unless both only read,
// and any access to the target of an asynchronous copy that has not been waited for.
namespace races {

enum Access { READ, WRITE, START_COPY, END_COPY };
enum { NOBODY = -1, SEVERAL = -2 };

struct Cell { long period; short reader, writer; bool is_awaited; };
static std::vector<Cell> cells;  // for each byte, though a whole word is noted only at its first
static long period;

static void start(size_t bytes) { cells.assign(bytes, {}); }
static void pass_barrier() { period++; }

// Gives what is wrong, or null.
static const char *note(size_t offset, size_t bytes, Access access, int thread) {
  auto is_other = [=](int who) { return who != NOBODY && who != thread; };
  for (size_t at = offset; at < offset + bytes && at < cells.size(); at += 4) {
    Cell &cell = cells[at];
    if (cell.period != period) cell = {period, NOBODY, NOBODY, cell.is_awaited};
    if (cell.is_awaited && access != END_COPY) return "a race on shared memory with a copy that is under way";
    if (is_other(cell.writer) || (access != READ && is_other(cell.reader))) return "a race on shared memory between two barriers";
    if (access == READ) cell.reader = is_other(cell.reader) ? SEVERAL : thread;
    else cell.writer = thread;
    cell.is_awaited = access == START_COPY;
  }
  return nullptr;
}

}  // namespace races
