/* Lets a TVM RPC server, which calls only packed functions, run a shell command in a process of its own. A crash in the
   server's own process would end it for good. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <signal.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* TVMFFIAny, of tvm/ffi/c_api.h. Only integers pass through here. */
typedef struct { int32_t type_index, padding; int64_t value; } any;
enum { INTEGER = 1, STILL_RUNNING = -1 };

/* Runs job.sh in the session's folder, which is where this library lies. Gives the process, or -1. */
int __tvm_ffi_start(void *self, const any *arguments, int32_t count, any *result) {
  Dl_info library;
  dladdr(__tvm_ffi_start, &library);
  pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* the script ends in `exec`, so this takes the runner down with the session */
    signal(SIGPIPE, SIG_DFL);
    if (!chdir(dirname((char *)library.dli_fname))) execl("/bin/sh", "sh", "job.sh", (char *)0);
    _exit(127);
  }
  *result = (any){INTEGER, 0, child};
  return 0;
}

/* Gives the process's exit status as a shell does, or STILL_RUNNING. The client keeps its calls short with this. */
int __tvm_ffi_check(void *self, const any *arguments, int32_t count, any *result) {
  int status = 0;
  int has_ended = waitpid(arguments[0].value, &status, WNOHANG) != 0;
  *result = (any){INTEGER, 0, !has_ended ? STILL_RUNNING : WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status)};
  return 0;
}
