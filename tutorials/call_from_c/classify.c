/* Reads images of 3 x 32 x 32 floats from standard input, passes each through two models, and prints its scores. */
#include <stdio.h>

#include "classifier.h"
#include "encoder.h"

static float pixels[3 * 32 * 32];

static int fail(const char *message) {
  fprintf(stderr, "classify: %s\n", message);
  return 1;
}

int main(void) {
  encoder_context *encoder = encoder_create(0); /* 0: as many threads as there are cores */
  if (!encoder) return fail(encoder_error(NULL));
  classifier_context *classifier = classifier_create(1);
  if (!classifier) return fail(classifier_error(NULL));

  int64_t shape[] = {1, 3, 32, 32};
  opsetc_tensor image = {pixels, {OPSETC_CPU, 0}, 4, {OPSETC_FLOAT, 32, 1}, shape, NULL, 0};
  opsetc_tensor embedding = {0}, scores = {0}; /* with no data, so the contexts provide them */
  while (fread(pixels, sizeof pixels, 1, stdin) == 1) {
    if (encoder_run(encoder, &image, &embedding)) return fail(encoder_error(encoder));
    if (classifier_run(classifier, &embedding, &scores)) return fail(classifier_error(classifier));
    for (int64_t i = 0; i < scores.shape[1]; i++) printf("%.7f ", ((const float *)scores.data)[i]);
    printf("\n");
  }

  classifier_destroy(classifier);
  encoder_destroy(encoder);
  return 0;
}
