/* Queues runs of test_cuda_streams.py's model, which picks columns and adds 1, as a user of the driver API would. */
#include <assert.h>
#include <cuda.h>
#include <string.h>

#include "net.h"

int main(void) {
  float x[] = {10, 20, 30, 40}, y[4];
  int64_t picks[] = {3, 0, 2, 2, /* and from the second on, */ 9}, shape[] = {1, 4};
  CUcontext context;
  CUstream stream;
  CUdeviceptr memory;
  assert(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent(context));
  assert(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) && !cuMemAlloc(&memory, 256));
  assert(!cuMemcpyHtoDAsync(memory, x, sizeof x, stream) && !cuMemcpyHtoDAsync(memory + 64, picks, sizeof picks, stream));

  net_context *net = net_create(0);
  opsetc_tensor in[] = {{(void *)memory, {OPSETC_CUDA, 0}, 2, {OPSETC_FLOAT, 32, 1}, shape, NULL, 0},
                        {(void *)memory, {OPSETC_CUDA, 0}, 1, {OPSETC_INT, 64, 1}, shape + 1, NULL, 64}};
  opsetc_tensor out = {(void *)memory, {OPSETC_CUDA, 0}, 2, {OPSETC_FLOAT, 32, 1}, shape, NULL, 128};
  assert(!net_enqueue(net, in, &out, stream) && !net_enqueue(net, in, &out, stream) && net_pending(net) == 2);
  assert(!cuMemcpyDtoHAsync(y, memory + 128, sizeof y, stream) && !cuStreamSynchronize(stream));
  assert(!net_pending(net) && !net_wait(net) && y[0] == 41 && y[1] == 11 && y[2] == 31 && y[3] == 31);

  in[1].byte_offset += sizeof *picks;
  assert(!net_enqueue(net, in, &out, stream) && net_wait(net) == OPSETC_CHECK_FAILED && strstr(net_error(net), "out of range"));
  assert(!net_enqueue(net, in, &out, NULL) && net_run(net, in, &out) == OPSETC_CHECK_FAILED && !net_wait(net));
  assert(net_enqueue(NULL, in, &out, stream) == OPSETC_BAD_ARGUMENT && net_wait(NULL) == OPSETC_BAD_ARGUMENT);
  assert(!net_enqueue(net, in, &out, stream));
  net_destroy(net);
}
