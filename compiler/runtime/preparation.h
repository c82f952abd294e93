/* Weights that the library works out from those that it stores, once for all of its contexts. Only runtime.c includes
   this file. */

static struct {
  opsetc_slot memory;
  atomic_int is_ready, users;
  atomic_int preparer; /* not a mutex, which a forked child could inherit while it is held */
} prepared;

char *opsetc_prepared(void) { return prepared.memory.data; }

static int prepare_weights(opsetc_context *context) {
  const opsetc_model *model = context->model;
  while (model->prepared_bytes && !prepared.is_ready) {
    if (atomic_exchange(&prepared.preparer, process_id()) == process_id()) {
      nap();
      continue;
    }
    int failure = 0;
    if (!prepared.is_ready) {
      failure = opsetc_reserve_on_host(context, &prepared.memory, model->prepared_bytes);
      if (!failure) failure = model->prepare(context, NULL, NULL, NULL, NULL, NULL);
      prepared.is_ready = !failure;
    }
    prepared.preparer = 0;
    if (failure) return failure;
  }
  return 0;
}

/* They outlast the contexts, so that making one stays quick. At exit, other threads may still be running. */
__attribute__((destructor)) static void forget_prepared_weights(void) {
  if (prepared.users) return;
  prepared.is_ready = 0;
  deallocate(prepared.memory);
  prepared.memory = (opsetc_slot){0};
}
