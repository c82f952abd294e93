/* C and C++. Four threads each pass an image through the models `layer` and `halves`, over and
   over and with contexts of their own. It writes their last results, as f16. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "halves.h"
#include "layer.h"

enum { THREADS = 4, ROWS = 40, DEPTH = 96, COLUMNS = 80 };

static float images[THREADS][ROWS * DEPTH];
static uint16_t results[THREADS][ROWS * COLUMNS];

static void *serve(void *image) {
  int64_t shape[] = {ROWS, DEPTH};
  opsetc_tensor in = {image, {OPSETC_CPU, 0}, 2, {OPSETC_FLOAT, 32, 1}, shape, NULL, 0}, between, out;
  layer_context *layer = layer_create(2);
  halves_context *halves = halves_create(1);
  memset(&between, 0, sizeof between);
  memset(&out, 0, sizeof out);
  for (int run = 0; run < 20; run++)
    if (layer_run(layer, &in, &between) || halves_run(halves, &between, &out)) return image;
  memcpy(results[((float *)image - images[0]) / (ROWS * DEPTH)], out.data, sizeof results[0]);
  layer_destroy(layer);
  halves_destroy(halves);
  return NULL;
}

int main(void) {
  pthread_t threads[THREADS];
#ifdef _WIN32
  _setmode(0, _O_BINARY);
  _setmode(1, _O_BINARY);
#endif
  if (fread(images, sizeof images, 1, stdin) != 1) return 1;
  if (layer_run(NULL, NULL, NULL) != OPSETC_BAD_ARGUMENT || !*layer_error(NULL) || *halves_error(NULL)) return 2;
  for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, serve, images[i]);
  for (int i = 0; i < THREADS; i++) {
    void *failure;
    if (pthread_join(threads[i], &failure) || failure) return 3;
  }
  return fwrite(results, sizeof results, 1, stdout) != 1;
}
