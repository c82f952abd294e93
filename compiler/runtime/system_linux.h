/* system.h for glibc, musl and Android's Bionic. */
#include <sys/auxv.h>
#include <sys/syscall.h>

#include "system_posix.h"
#include "cpu_quota.h"

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };

typedef struct {} gate;

static void open_gate(gate *g) {}
static void wait_while(gate *g, atomic_int *word, int seen) { syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0); }
static void wake_all(gate *g, atomic_int *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0); }

static int64_t nanoseconds(void) { return nanoseconds_of(CLOCK_MONOTONIC); }
static int64_t coarse_nanoseconds(void) { return nanoseconds_of(CLOCK_MONOTONIC_COARSE); }

/* The affinity mask, cut down to a container's CPU quota. */
static int usable_cores(void) {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : dim_min(CPU_COUNT(&allowed), cpu_quota(""));
}

static int has_arm_feature(const opsetc_feature *feature) { return getauxval(feature->leaf) >> feature->bit & 1; }
static int saves_avx512(void) { return 0; }

#ifdef __ANDROID__
/* Bionic has thread-local variables only since Android 10. A process has few keys, so one is taken only on a failure. */
static pthread_key_t message_key;
static atomic_int has_message_key;

static void make_message_key(void) { has_message_key = !pthread_key_create(&message_key, free); }

__attribute__((destructor)) static void delete_message_key(void) {
  if (atomic_exchange(&has_message_key, 0)) pthread_key_delete(message_key);
}

static char *creation_message(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static char shared[MESSAGE_BYTES]; /* if there is no key or no memory left */
  pthread_once(&once, make_message_key);
  if (has_message_key && !pthread_getspecific(message_key)) pthread_setspecific(message_key, calloc(1, MESSAGE_BYTES));
  return (has_message_key ? pthread_getspecific(message_key) : NULL) ?: shared;
}
#else
static char *creation_message(void) {
  static _Thread_local char message[MESSAGE_BYTES];
  return message;
}
#endif
