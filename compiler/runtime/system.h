/* What the runtime needs of a system. Each header below defines the same things:

     thread, start_thread, join_thread   start_thread gives 0 if it succeeds
     gate, open_gate, wait_while, wake_all
                                         a thread sleeps while a word has some value; it may also wake for no reason
     yield_core, nap, process_id, usable_cores
     nanoseconds, coarse_nanoseconds
     allocate_aligned, free_aligned, allocate_large, free_large
     format_text                         as vsnprintf
     creation_message                    MESSAGE_BYTES of the calling thread's own
     has_arm_feature
     saves_avx512                        even where XGETBV says that it does not */

enum { MESSAGE_BYTES = 1024, CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

#if defined(_WIN32)
#include "system_windows.h"
#elif defined(__wasm__)
#include "system_wasm.h"
#elif defined(__APPLE__)
#include "system_macos.h"
#else
#include "system_linux.h"
#endif
