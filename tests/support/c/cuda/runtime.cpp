// As much of libcudart.so.13 as TVM's runtime needs, on top of the stand-in driver.

#include <cstdlib>
#include <cuda.h>

enum { TO_DEVICE = 1, TO_HOST = 2 };  // of cudaMemcpyKind

static int enter() {
  static thread_local CUcontext context;
  return context ? 0 : cuInit(0) | cuDevicePrimaryCtxRetain(&context, 0) | cuCtxPushCurrent(context);
}

extern "C" {
int cudaSetDevice(int device) { return device | enter(); }
int cudaGetDevice(int *device) { return *device = 0, enter(); }
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 1 << 30, 0; }
int cudaGetLastError() { return 0; }
int cudaPeekAtLastError() { return 0; }
const char *cudaGetErrorString(int) { return "the stand-in failed"; }
const char *cudaGetErrorName(int) { return "the stand-in failed"; }
CUresult cuGetErrorName(CUresult code, const char **text) { return cuGetErrorString(code, text); }
int cudaMalloc(CUdeviceptr *address, size_t bytes) { return *address = 0, bytes ? cuMemAlloc(address, bytes) : 0; }
int cudaStreamSynchronize(CUstream stream) { return enter() | cuStreamSynchronize(stream); }
int cudaFree(CUdeviceptr address) { return cudaStreamSynchronize(0) | (address ? cuMemFree(address) : 0); }

int cudaMemcpyAsync(void *to, void *from, size_t bytes, int kind, CUstream stream) {
  if (!bytes) return 0;
  if (kind == TO_DEVICE) return cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, stream);
  if (kind == TO_HOST) return cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, stream);
  return cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, arguments, extra);
}
}

// TVM links to these too, and no test may reach them.
#define UNUSED(name) extern "C" void unused_##name() asm(#name); void unused_##name() { abort(); }
UNUSED(cuDeviceGetName) UNUSED(cuFuncSetAttribute) UNUSED(cuTensorMapEncodeTiled) UNUSED(cudaDeviceGetAttribute)
UNUSED(cudaEventCreate) UNUSED(cudaEventDestroy) UNUSED(cudaEventElapsedTime) UNUSED(cudaEventRecord)
UNUSED(cudaEventSynchronize) UNUSED(cudaFreeHost) UNUSED(cudaGetDeviceProperties) UNUSED(cudaGraphDestroy)
UNUSED(cudaGraphExecDestroy) UNUSED(cudaGraphInstantiate) UNUSED(cudaGraphLaunch) UNUSED(cudaMallocHost)
UNUSED(cudaMemcpyPeerAsync) UNUSED(cudaStreamBeginCapture) UNUSED(cudaStreamCreate)
UNUSED(cudaStreamCreateWithFlags) UNUSED(cudaStreamDestroy) UNUSED(cudaStreamEndCapture) UNUSED(cudaStreamWaitEvent)
