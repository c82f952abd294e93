/* A pool of threads that shares out the tasks of one kernel at a time. Only runtime.c includes this file.

   Each thread has a range of tasks, so that successive kernels touch the same data on the same core. It claims them
   piece by piece, then helps with the ranges of others: a thread that has lost its core holds up at most one piece. */

enum { PIECES_A_THREAD = 8, SPIN_NANOSECONDS = 200000 };

typedef struct pool pool;

typedef struct {
  _Alignas(64) _Atomic int64_t next;
  int64_t end;
  thread thread;
  pool *pool;
} worker;

struct pool {
  /* The job. It changes only while it is closed and no worker is inside. */
  _Alignas(64) opsetc_tasks *run;
  const int64_t *arguments;
  int64_t piece;
  int sharers;
  atomic_int is_open, epoch, is_stopping;
  _Alignas(64) atomic_int inside;
  _Alignas(64) atomic_int sleepers, status;
  gate gate;
  char *scratch;
  int64_t scratch_stride;
  int size, started; /* both count the calling thread */
  int process;       /* in which the workers run */
  worker *workers;
};

/* A forked child inherits no workers. A handler from pthread_atfork would outlive the library when it is unloaded. */
static void notice_fork(pool *p) {
  if (p->started && p->process != process_id()) p->started = 0;
}

/* One turn of a busy wait. Now and then it offers the core to whoever is being waited for. */
static void relax(unsigned turn) {
  if (turn % 256 == 255) yield_core();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

static void do_share(pool *p, int id) {
  char *scratch = p->scratch + id * p->scratch_stride;
  for (int i = 0; i < p->sharers; i++) {
    worker *owner = &p->workers[(id + i) % p->sharers];
    while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
      int64_t first = atomic_fetch_add(&owner->next, p->piece);
      if (first < owner->end) p->run(p->arguments, scratch, &p->status, first, dim_min(first + p->piece, owner->end));
    }
  }
}

static void *work(void *argument) {
  worker *self = argument;
  pool *p = self->pool;
  for (int seen = 0;;) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned turn = 0; p->epoch == seen; turn++) {
      relax(turn);
      if (turn % 256 == 255 && nanoseconds() > deadline) {
        p->sleepers++;
        wait_while(&p->gate, &p->epoch, seen);
        p->sleepers--;
      }
    }
    seen = p->epoch;
    if (p->is_stopping) return NULL;
    p->inside++;
    if (p->is_open && self - p->workers < p->sharers) do_share(p, self - p->workers);
    p->inside--;
  }
}

static void wake_workers(pool *p) {
  p->epoch++;
  if (p->sleepers) wake_all(&p->gate, &p->epoch);
}

static void start_workers(pool *p) {
  open_gate(&p->gate);
  p->process = process_id();
  p->inside = p->sleepers = 0;
  for (p->started = 1; p->started < p->size; p->started++) {
    worker *w = &p->workers[p->started];
    w->pool = p;
    if (start_thread(&w->thread, work, w)) break; /* fewer threads give the same results */
  }
}

static void stop_workers(pool *p) {
  notice_fork(p);
  if (!p->started) return;
  p->is_stopping = 1;
  wake_workers(p);
  for (int id = 1; id < p->started; id++) join_thread(&p->workers[id].thread);
}

static void run_tasks(pool *p, opsetc_tasks *run, const int64_t *arguments, int64_t tasks, int64_t share) {
  if (p->size == 1 || tasks < 2 * share) {
    if (tasks > 0) run(arguments, p->scratch, &p->status, 0, tasks);
    return;
  }
  if (!p->started) start_workers(p); /* in a forked child */
  p->run = run;
  p->arguments = arguments;
  p->sharers = dim_min(p->started, tasks / share);
  p->piece = dim_max(share, tasks / (p->sharers * PIECES_A_THREAD));
  for (int id = 0; id < p->sharers; id++) {
    atomic_store_explicit(&p->workers[id].next, tasks * id / p->sharers, memory_order_relaxed);
    p->workers[id].end = tasks * (id + 1) / p->sharers;
  }
  atomic_store_explicit(&p->is_open, 1, memory_order_release);
  wake_workers(p);
  do_share(p, 0);
  p->is_open = 0;
  for (unsigned turn = 0; p->inside; turn++) relax(turn);
}
