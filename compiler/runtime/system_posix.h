/* The part of system.h that Linux and macOS share. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t thread;

static int start_thread(thread *t, void *(*work)(void *), void *argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
#ifndef __GLIBC__
  pthread_attr_setstacksize(&attributes, 2 << 20); /* musl's default is 128 KB */
#endif
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* signals belong to the program's own threads */
  int failure = pthread_create(t, &attributes, work, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return failure;
}

static void join_thread(thread *t) { pthread_join(*t, NULL); }
static void yield_core(void) { sched_yield(); }
static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL); }
static int process_id(void) { return getpid(); }

static int64_t nanoseconds_of(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void *allocate_aligned(size_t bytes) {
  void *data;
  return posix_memalign(&data, CACHE_LINE, bytes) ? NULL : data;
}

static void free_aligned(void *data) { free(data); }

/* `bytes` is a multiple of HUGE_PAGE. Those spare the TLB, and make the cache sets that a buffer falls in predictable. */
static void *allocate_large(size_t bytes) {
  char *mapped = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) return NULL;
  int64_t skipped = -(uintptr_t)mapped & (HUGE_PAGE - 1);
  if (skipped) munmap(mapped, skipped);
  munmap(mapped + skipped + bytes, HUGE_PAGE - skipped);
#ifdef MADV_HUGEPAGE
  madvise(mapped + skipped, bytes, MADV_HUGEPAGE);
#endif
  return mapped + skipped;
}

static void free_large(void *data, size_t bytes) { munmap(data, bytes); }

#define format_text vsnprintf
