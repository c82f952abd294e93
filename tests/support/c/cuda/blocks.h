// Runs a kernel's blocks on the CPU, with a fiber for each thread. Only driver.cpp includes this file.
//
// A warp runs as far as it can before the next one starts, and the order is reversed for every other block. Shared
// memory starts as NaNs, and races.h watches each access to it. An asynchronous copy lands only when its thread waits.
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include "device.h"
#include "races.h"

Coordinate threadIdx, blockIdx, blockDim;
bool stand_in_counts_conflicts;
extern "C" { long stand_in_shared_accesses, stand_in_bank_conflicts; }

namespace blocks {

enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = (1 << 20) + 320 /* staggered over the cache's sets */ };

struct Copy { void *to; const void *from; int bytes, read, group; };
struct Fiber {
  jmp_buf place;
  bool exists, is_done, at_barrier;
  Meeting meeting;
  int line, copy_groups;
  Lane *lane;
  std::deque<Copy> copies;
  std::vector<uintptr_t> touched;  // quads of shared memory, in order
};
static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler;
static sigjmp_buf escape;
static const HostKernel *kernel;
static const unsigned long long *arguments;

// Ends the launch, from a fiber or from between them.
static const char *complaint;
static void refuse(const char *why) {
  if ((complaint = why)) siglongjmp(escape, 1);
}

static bool is_shared(const void *address) { return kernel->shared_start <= address && address < kernel->shared_end; }

static void access(const void *address, size_t bytes, races::Access kind, int thread) {
  refuse(races::note((const char *)address - kernel->shared_start, bytes, kind, thread));
}

static void yield() {
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;; yield()) {
    kernel->call(arguments);
    fibers[threadIdx.x].is_done = true;
  }
}

// swapcontext makes a system call, so ucontext only starts a fiber.
static void resume(unsigned thread) {
  static char *stacks = (char *)mmap(nullptr, (size_t)MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  static ucontext_t start;
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (std::exchange(fibers[thread].exists, true)) _longjmp(fibers[thread].place, 1);
  getcontext(&start);
  start.uc_stack = {stacks + (size_t)thread * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

static void shuffle(Fiber *warp) {
  unsigned long long values[WARP];
  for (int i = 0; i < WARP; i++) values[i] = warp[i].is_done ? ~0ull : warp[i].lane->value;
  for (int i = 0; i < WARP; i++)
    if (!warp[i].is_done) warp[i].lane->value = values[(i ^ warp[i].lane->distance) % WARP];
}

static float half(Meeting kind, const unsigned *registers, int i) {
  uint16_t bits = registers[i / 2] >> 16 * (i % 2);
  return kind == MMA_F16 ? std::bit_cast<_Float16>(bits) : std::bit_cast<float>((unsigned)bits << 16);
}

// From the PTX ISA, "Matrix Fragments for mma.m16n8k16 with floating point type". It leaves the rounding open, so this
// takes the worse one, toward zero.
static void multiply(Fiber *warp) {
  float a[16][16], b[8][16];
  for (int lane = 0; lane < WARP; lane++) {
    int group = lane >> 2, place = lane % 4;
    for (int i = 0; i < 8; i++)
      a[i < 2 || (4 <= i && i < 6) ? group : group + 8][place * 2 + (i & 1) + (i < 4 ? 0 : 8)] = half(warp->meeting, warp[lane].lane->a, i);
    for (int i = 0; i < 4; i++) b[group][place * 2 + (i & 1) + (i < 2 ? 0 : 8)] = half(warp->meeting, warp[lane].lane->b, i);
  }
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) {
      int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      float *sums = (float *)warp[lane].lane->results;
      double sum = sums[i];
      for (int k = 0; k < 16; k++) sum += (double)a[row][k] * b[column][k];
      sums[i] = std::bit_cast<double>(std::bit_cast<uint64_t>(sum) >> 29 << 29);
    }
}

// From "Matrix Fragments for mma.m16n8k32".
static void multiply_bytes(Fiber *warp) {
  int a[16][32], b[8][32];
  for (int lane = 0; lane < WARP; lane++) {
    int group = lane >> 2, place = lane % 4;
    for (int i = 0; i < 16; i++) {
      uint8_t byte = warp[lane].lane->a[i / 4] >> 8 * (i % 4);
      a[i % 8 < 4 ? group : group + 8][place * 4 + (i & 3) + (i < 8 ? 0 : 16)] = warp->meeting == MMA_U8 ? byte : (int8_t)byte;
    }
    for (int i = 0; i < 8; i++) b[group][place * 4 + (i & 3) + (i < 4 ? 0 : 16)] = (int8_t)(warp[lane].lane->b[i / 4] >> 8 * (i % 4));
  }
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) {
      int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      for (int k = 0; k < 32; k++) ((unsigned *)warp[lane].lane->results)[i] += a[row][k] * b[column][k];
    }
}

// From "Warp-level matrix load instruction: ldmatrix", for .m8n8.x4.b16.
static void load_matrices(Fiber *warp) {
  for (int lane = 0; lane < WARP; lane++)
    if (!is_shared(warp[lane].lane->row) || (uintptr_t)warp[lane].lane->row % 16) refuse("a misaligned row of a matrix, or one outside shared memory");
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 8; i++) {
      int row = lane / 4, column = lane % 4 * 2 + i % 2;
      if (warp->meeting == LOAD_TRANSPOSED_MATRICES) std::swap(row, column);
      auto elements = (const uint16_t *)warp[i / 2 * 8 + row].lane->row;
      access(elements + column / 2 * 2, 4, races::READ, warp - fibers + lane);
      ((uint16_t *)warp[lane].lane->results)[i] = elements[column];
    }
}

// Until each thread has ended or is at a barrier. These three give what went wrong, or null.
static const char *run_warp(unsigned first, bool backward) {
  unsigned count = std::min<unsigned>(WARP, blockDim.x - first);
  for (Fiber *warp = fibers + first;;) {
    Fiber *leader = nullptr;
    unsigned waiting = 0, ended = 0;
    for (unsigned n = 0; n < count; n++) {
      unsigned i = backward ? count - 1 - n : n;
      if (!warp[i].is_done && !warp[i].at_barrier) resume(first + i);
      ended += warp[i].is_done;
      if (warp[i].is_done || warp[i].at_barrier) continue;
      leader = leader ? leader : &warp[i];
      waiting += warp[i].line == leader->line;
    }
    if (!leader) return nullptr;
    if (waiting + (leader->meeting == SHUFFLE ? ended : 0) != WARP) return "a part of a warp ran a whole warp's instruction";
    switch (leader->meeting) {
      case SHUFFLE: shuffle(warp); break;
      case MMA_F16: case MMA_BF16: multiply(warp); break;
      case MMA_S8: case MMA_U8: multiply_bytes(warp); break;
      default: load_matrices(warp);
    }
  }
}

// The threads of a GEMM make the same accesses in the same order. Eight of them are served at once, if no two of their
// distinct quads are in the same four banks.
static void count_conflicts() {
  for (Fiber *eight = fibers; eight + 8 <= fibers + blockDim.x; eight += 8)
    for (size_t n = 0; n < eight->touched.size(); n++) {
      std::set<uintptr_t> quads, banks;
      for (int i = 0; i < 8; i++)
        if (n < eight[i].touched.size()) quads.insert(eight[i].touched[n]), banks.insert(eight[i].touched[n] % 8);
      stand_in_shared_accesses++, stand_in_bank_conflicts += quads.size() > banks.size();
    }
}

static const char *run_block() {
  static bool backward;
  backward = !backward;
  memset(kernel->shared_start, 0xFF, kernel->shared_end - kernel->shared_start);
  for (unsigned i = 0; i < blockDim.x; i++) {
    fibers[i].is_done = fibers[i].at_barrier = false;
    fibers[i].copies.clear(), fibers[i].touched.clear();
  }
  for (unsigned warps = (blockDim.x + WARP - 1) / WARP;;) {
    races::pass_barrier();
    for (unsigned n = 0; n < warps; n++)
      if (const char *fault = run_warp(WARP * (backward ? warps - 1 - n : n), backward)) return fault;
    int line = 0;
    for (unsigned i = 0; i < blockDim.x; i++) {
      if (!std::exchange(fibers[i].at_barrier, false)) continue;
      if (line && line != fibers[i].line) return "the threads of a block are at different barriers";
      line = fibers[i].line;
    }
    if (line) continue;
    count_conflicts();
    bool is_copying = std::any_of(fibers, fibers + blockDim.x, [](const Fiber &x) { return !x.copies.empty(); });
    return is_copying ? "a block ended before its copies" : nullptr;
  }
}

static const char *run(const HostKernel *chosen, const unsigned long long *values, unsigned count, unsigned threads) {
  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  struct sigaction catching = {}, earlier[std::size(signals)];
  catching.sa_handler = [](int number) { siglongjmp(escape, number); };
  for (size_t i = 0; i < std::size(signals); i++) sigaction(signals[i], &catching, &earlier[i]);
  kernel = chosen, arguments = values, blockDim.x = threads, complaint = nullptr;
  races::start(kernel->shared_end - kernel->shared_start);
  const char *volatile fault = nullptr;
  if (int number = sigsetjmp(escape, 1))
    fault = complaint ? complaint
            : number == SIGSEGV ? "an address outside every allocation"
            : number == SIGFPE ? "a division by zero" : "a misaligned address, or an index outside a local or shared array";
  for (blockIdx.x = count; !fault && blockIdx.x--;) fault = run_block();
  for (size_t i = 0; i < std::size(signals); i++) sigaction(signals[i], &earlier[i], nullptr);
  for (int i = 0; fault && i < MOST_THREADS; i++) fibers[i].exists = false;
  return fault;
}

}  // namespace blocks

void stand_in_meet(Meeting meeting, int line, Lane *lane) {
  blocks::Fiber &fiber = blocks::fibers[threadIdx.x];
  fiber.meeting = meeting, fiber.line = line, fiber.lane = lane, fiber.at_barrier = meeting == BARRIER;
  blocks::yield();
}

void stand_in_access(const void *shared, size_t bytes, bool is_write) {
  blocks::access(shared, bytes, is_write ? races::WRITE : races::READ, threadIdx.x);
}

void stand_in_touch(const void *quad) {
  if (blocks::is_shared(quad)) blocks::fibers[threadIdx.x].touched.push_back((uintptr_t)quad / 16);
}

// From the PTX ISA, "cp.async", "cp.async.commit_group" and "cp.async.wait_group". A copy that reads nothing may name any
// address, which on the CPU can even be one in shared memory.
void stand_in_copy(void *to, const void *from, int bytes, int read) {
  blocks::Fiber &fiber = blocks::fibers[threadIdx.x];
  if (!blocks::is_shared(to) || (read && blocks::is_shared(from))) blocks::refuse("a copy that is not from global to shared memory");
  if (((uintptr_t)to | (uintptr_t)from) % bytes || read > bytes) blocks::refuse("a misaligned copy, or one that reads more than it writes");
  if (stand_in_counts_conflicts && bytes == 16) stand_in_touch(to);
  blocks::access(to, bytes, races::START_COPY, threadIdx.x);
  fiber.copies.push_back({to, from, bytes, read, fiber.copy_groups});
}

void stand_in_commit_copies() { blocks::fibers[threadIdx.x].copy_groups++; }

void stand_in_wait_for_copies(int but) {
  blocks::Fiber &fiber = blocks::fibers[threadIdx.x];
  for (; !fiber.copies.empty() && fiber.copies.front().group < fiber.copy_groups - but; fiber.copies.pop_front()) {
    blocks::Copy copy = fiber.copies.front();
    blocks::access(copy.to, copy.bytes, races::END_COPY, threadIdx.x);
    memset(copy.to, 0, copy.bytes);
    if (copy.read) memcpy(copy.to, copy.from, copy.read);
  }
}
