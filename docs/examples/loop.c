/* A loop in C over eight tensors, of which four fit on the device. */
#include <stdio.h>
#include <stdlib.h>

#include <twinmem/c/manager.h>

enum { TENSORS = 8, FLOATS = 1024 };

static void check(twinmem_status status) {
  if (status == TWINMEM_OK) return;
  fprintf(stderr, "%s\n", twinmem_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  const twinmem_options options = {
      .version = TWINMEM_C_VERSION, .device = "emulated", .model_data_limit = "16KiB"};
  twinmem_manager* manager = NULL;
  check(twinmem_create(&options, &manager));

  float values[FLOATS] = {0};
  int32_t ids[TENSORS];
  for (int i = 0; i < TENSORS; ++i) {
    check(twinmem_register(manager, NULL, TWINMEM_WEIGHT, values, sizeof values, &ids[i]));
  }

  for (int iteration = 0; iteration < 3; ++iteration) {
    for (int i = 0; i < TENSORS; ++i) {
      void* data = NULL;
      check(twinmem_transition(manager, ids[i], TWINMEM_COMPUTE, false));
      check(twinmem_adjust(manager));
      check(twinmem_data(manager, ids[i], &data));
      /* On a GPU, launch a kernel on `data` here. */
      for (int k = 0; k < FLOATS; ++k) ((float*)data)[k] += 1;
      check(twinmem_transition(manager, ids[i], TWINMEM_HOLD, false));
    }
    check(twinmem_end_iteration(manager));
    twinmem_statistics last;
    check(twinmem_last_iteration(manager, &last));
    printf("iteration %d moved %lld bytes\n", iteration, (long long)last.move_volume);
  }

  check(twinmem_read(manager, ids[0], values, sizeof values));
  printf("tensor 0 holds %g\n", values[0]);
  twinmem_destroy(manager);
  return 0;
}
