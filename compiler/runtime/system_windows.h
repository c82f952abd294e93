/* system.h for Windows 10 and later. It calls only kernel32 and the Universal C Runtime, so MSVC and MinGW both link it. */
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <stdio.h>
#include <windows.h>

typedef struct { HANDLE handle; void *(*work)(void *), *argument; } thread;

static DWORD WINAPI enter_thread(void *t) { return ((thread *)t)->work(((thread *)t)->argument), 0; }

static int start_thread(thread *t, void *(*work)(void *), void *argument) {
  *t = (thread){NULL, work, argument};
  return !(t->handle = CreateThread(NULL, 2 << 20, enter_thread, t, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL));
}

static void join_thread(thread *t) {
  WaitForSingleObject(t->handle, INFINITE);
  CloseHandle(t->handle);
}

/* WaitOnAddress would need one more library in every program. */
typedef struct { SRWLOCK lock; CONDITION_VARIABLE change; } gate;

static void open_gate(gate *g) { *g = (gate){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }

static void wait_while(gate *g, atomic_int *word, int seen) {
  AcquireSRWLockExclusive(&g->lock);
  if (*word == seen) SleepConditionVariableSRW(&g->change, &g->lock, INFINITE, 0);
  ReleaseSRWLockExclusive(&g->lock);
}

static void wake_all(gate *g, atomic_int *word) {
  AcquireSRWLockExclusive(&g->lock);
  ReleaseSRWLockExclusive(&g->lock);
  WakeAllConditionVariable(&g->change);
}

static void yield_core(void) { SwitchToThread(); }
static void nap(void) { Sleep(1); }
static int process_id(void) { return 1; } /* it only tells a forked child from its parent */

/* The mask is 0 for a process whose threads are in several groups of processors. */
static int usable_cores(void) {
  DWORD_PTR own, all;
  if (GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own) return __builtin_popcountll(own);
  return dim_max(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), 1);
}

static int64_t nanoseconds(void) {
  LARGE_INTEGER now, rate;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&rate);
  return now.QuadPart / rate.QuadPart * 1000000000 + now.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

static int64_t coarse_nanoseconds(void) { return GetTickCount64() * 1000000; }

static void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, CACHE_LINE); }
static void free_aligned(void *data) { _aligned_free(data); }
static void *allocate_large(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE); }
static void free_large(void *data, size_t bytes) { VirtualFree(data, 0, MEM_RELEASE); }

/* MSVC has vsnprintf only as an inline function round this. */
static void format_text(char *text, size_t size, const char *format, va_list arguments) {
  __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, size, format, NULL, arguments);
}

static int has_arm_feature(const opsetc_feature *feature) {
  if (!strcmp(feature->name, "dotprod")) return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
  return strcmp(feature->name, "i8mm") || IsProcessorFeaturePresent(PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE);
}

static int saves_avx512(void) { return 0; }

static char *creation_message(void) {
  static _Thread_local char message[MESSAGE_BYTES];
  return message;
}
