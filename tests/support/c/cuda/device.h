// What the stand-in driver and the kernels that it runs on the CPU know of each other.
struct Coordinate { unsigned x; };

struct HostKernel {
  void (*call)(const unsigned long long *arguments);
  const char *kinds;  // for each parameter, 'p' for a pointer or 'n' for a number
  char *shared_start, *shared_end;
};

// What a thread gives to an instruction that a whole warp runs, and gets from it.
struct Lane { unsigned long long value; int distance; unsigned a[4], b[2]; void *results; const void *row; };
enum Meeting { BARRIER, SHUFFLE, MMA_F16, MMA_BF16, MMA_S8, MMA_U8, LOAD_MATRICES, LOAD_TRANSPOSED_MATRICES };

extern "C" {
extern Coordinate threadIdx, blockIdx, blockDim;
void stand_in_meet(Meeting, int line, Lane *);
void stand_in_copy(void *to, const void *from, int bytes, int read);
void stand_in_commit_copies();
void stand_in_wait_for_copies(int but);
extern bool stand_in_counts_conflicts;
void stand_in_touch(const void *quad);
void stand_in_access(const void *shared, unsigned long bytes, bool is_write);
}
