/* Runs on the caller's stream. Only gpu.c includes this file. */

/* Notes which queued runs have ended, with no wait. */
static void poll_runs(queue *q) {
  for (; q->runs.ended < q->runs.queued && !q->late_fault.code; q->runs.ended++) {
    int code = cuda.cuEventQuery(*end_of_run(q, q->runs.ended));
    if (code && code != CUDA_NOT_READY) q->late_fault = (fault){code, "cuEventQuery"};
    if (code) return;
  }
}

/* It comes before any call that would spoil a capture. */
static int check_stream(opsetc_gpu *gpu, void *stream) {
  int is_capturing = 0, code = cuda.cuStreamIsCapturing(stream, &is_capturing);
  if (code == CUDA_CAPTURE_IMPLICIT || (!code && is_capturing))
    return opsetc_report(gpu->context, OPSETC_BAD_ARGUMENT, "a run cannot be queued on a stream that is being captured; it launches "
                         "a CUDA graph of its own, so end the capture before it");
  if (code) return describe_fault(gpu->context, (fault){code, "cuStreamIsCapturing"});
  void *owner;
  if ((code = cuda.cuStreamGetCtx(stream, &owner))) return describe_fault(gpu->context, (fault){code, "cuStreamGetCtx"});
  if (owner == device.context) return 0;
  return opsetc_report(gpu->context, OPSETC_BAD_ARGUMENT, "the stream belongs to another GPU or CUDA context than the primary one of GPU 0");
}

static int enqueue(opsetc_gpu *gpu, const opsetc_tensor *inputs, opsetc_tensor *outputs, void *stream) {
  queue *q = &gpu->queue;
  TRY(check_stream(gpu, stream));
  poll_runs(q);
  if (q->late_fault.code || failed_check(gpu)) TRY(settle_queued_runs(gpu));
  /* Runs share the context's buffers, so they take turns whatever their streams. */
  if (q->runs.ended < q->runs.queued) CALL(q, cuStreamWaitEvent, stream, *end_of_run(q, q->runs.queued - 1), 0);
  TRY(report_fault(gpu));
  q->stream = stream;
  gpu->is_queued = 1;
  int failure = opsetc_run(gpu->context, inputs, outputs);
  gpu->is_queued = 0;
  q->stream = q->own_stream;
  return failure;
}

static int check_context(opsetc_context *context) {
  return !context ? opsetc_report(NULL, OPSETC_BAD_ARGUMENT, "the context is null") : is_forked() ? refuse_fork(context) : 0;
}

int opsetc_enqueue(opsetc_context *context, const opsetc_tensor *inputs, opsetc_tensor *outputs, void *stream) {
  TRY(check_context(context));
  enter();
  int failure = enqueue(opsetc_gpu_of(context), inputs, outputs, stream);
  leave();
  return failure;
}

int opsetc_wait(opsetc_context *context) {
  TRY(check_context(context));
  opsetc_gpu *gpu = opsetc_gpu_of(context);
  enter();
  int failure = settle_queued_runs(gpu);
  free_retired(gpu);
  leave();
  return failure;
}

int opsetc_pending(opsetc_context *context) {
  if (!context || is_forked()) return 0;
  queue *q = &opsetc_gpu_of(context)->queue;
  enter();
  poll_runs(q);
  if (q->late_fault.code) wait_for_runs(q); /* a fault ends them all, but their events never say so */
  leave();
  return q->runs.queued - q->runs.ended;
}
