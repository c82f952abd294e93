/* system.h for macOS 11 and later. */
#include <sys/sysctl.h>

#include "system_posix.h"

/* A public futex came only with macOS 14.4. */
typedef struct { pthread_mutex_t lock; pthread_cond_t change; } gate;

static void open_gate(gate *g) { *g = (gate){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}; }

static void wait_while(gate *g, atomic_int *word, int seen) {
  pthread_mutex_lock(&g->lock);
  if (*word == seen) pthread_cond_wait(&g->change, &g->lock);
  pthread_mutex_unlock(&g->lock);
}

static void wake_all(gate *g, atomic_int *word) {
  pthread_mutex_lock(&g->lock);
  pthread_cond_broadcast(&g->change);
  pthread_mutex_unlock(&g->lock);
}

/* CLOCK_MONOTONIC has only microseconds here. */
static int64_t nanoseconds(void) { return nanoseconds_of(CLOCK_UPTIME_RAW); }
static int64_t coarse_nanoseconds(void) { return nanoseconds_of(CLOCK_UPTIME_RAW_APPROX); }

/* 0 if this version does not know the name. */
static int system_fact(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

/* The performance cores, since a kernel would wait for its piece on an efficiency core. */
static int usable_cores(void) {
  return system_fact("hw.perflevel0.logicalcpu") ?: dim_max(system_fact("hw.logicalcpu"), 1);
}

/* Every Mac with Apple silicon has the others. */
static int has_arm_feature(const opsetc_feature *feature) {
  return strcmp(feature->name, "i8mm") || system_fact("hw.optional.arm.FEAT_I8MM");
}

/* macOS starts to save a thread's wide registers only when the thread first uses them. */
static int saves_avx512(void) { return system_fact("hw.optional.avx512f"); }

static char *creation_message(void) {
  static _Thread_local char message[MESSAGE_BYTES];
  return message;
}
