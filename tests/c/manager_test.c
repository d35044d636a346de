/* Drives the C interface as a program in C would. Its argument is the path of a plug-in. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <twinmem/c/manager.h>

enum { SIZE = 4096, COUNT = 3 };

static int failures = 0;

static void check(bool holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, what, twinmem_last_error());
  ++failures;
}

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == TWINMEM_OK)
#define FAILS(call, status, part) \
  CHECK((call) == (status) && strstr(twinmem_last_error(), part) != NULL)

/* Tensor i has the id i, and all its bytes are i. Two fit on the device. */
static twinmem_manager* open_manager(const char* policy, const twinmem_policy* plugin) {
  const char* device = getenv("TWINMEM_TEST_DEVICE");
  const twinmem_options options = {.version = TWINMEM_C_VERSION,
                                   .device = device != NULL ? device : "emulated",
                                   .model_data_limit = "8KiB",
                                   .policy = policy,
                                   .plugin = plugin};
  twinmem_manager* manager = NULL;
  OK(twinmem_create(&options, &manager));
  for (int i = 0; i < COUNT; ++i) {
    char values[SIZE];
    int32_t id = -1;
    memset(values, i, SIZE);
    OK(twinmem_register(manager, "w", TWINMEM_WEIGHT, values, SIZE, &id));
    CHECK(id == i);
  }
  return manager;
}

static int on_device(twinmem_manager* manager) {
  int mask = 0;
  for (int id = 0; id < COUNT; ++id) {
    twinmem_tensor_info info = {0};
    OK(twinmem_info(manager, id, &info));
    if (info.on_device) mask |= 1 << id;
  }
  return mask;
}

static void use(twinmem_manager* manager, int32_t id, bool read_only) {
  char values[SIZE] = {0};
  OK(twinmem_transition(manager, id, TWINMEM_COMPUTE, read_only));
  OK(twinmem_adjust(manager));
  if (!read_only) {
    OK(twinmem_read(manager, id, values, SIZE));
    ++values[SIZE - 1];
    OK(twinmem_write(manager, id, values, SIZE));
  }
  OK(twinmem_transition(manager, id, TWINMEM_HOLD_AFTER_FWD, false));
}

static void test_geminis_case(void) {
  const int order[] = {0, 1, 2, 0, 1};
  const int expected[2][5] = {{1, 3, 6, 5, 6}, {3, 3, 5, 5, 6}};
  twinmem_manager* manager = open_manager("gemini", NULL);
  twinmem_statistics stats = {0};
  FAILS(twinmem_last_iteration(manager, &stats), TWINMEM_STATE_ERROR, "no iteration has ended");
  for (int64_t iteration = 0; iteration < 2; ++iteration) {
    for (int i = 0; i < 5; ++i) {
      use(manager, order[i], false);
      CHECK(on_device(manager) == expected[iteration][i]);
    }
    int64_t volume = 0;
    OK(twinmem_move_volume(manager, &volume));
    CHECK(volume == (8 - 2 * iteration) * SIZE);
    OK(twinmem_end_iteration(manager));
    OK(twinmem_last_iteration(manager, &stats));
    CHECK(stats.iteration == iteration && stats.move_volume == volume);
    CHECK(stats.steady == (iteration == 1) && stats.evictions == 3);
  }
  OK(twinmem_totals(manager, &stats));
  CHECK(stats.h2d_bytes == 8 * SIZE && stats.h2d_bytes_by_kind[TWINMEM_WEIGHT] == 8 * SIZE);
  CHECK(stats.d2h_bytes == 6 * SIZE && stats.d2h_bytes_by_kind[TWINMEM_GRADIENT] == 0);
  CHECK(stats.peak_model_bytes == 2 * SIZE);
  for (int id = 0; id < COUNT; ++id) {
    char values[SIZE] = {0};
    OK(twinmem_read(manager, id, values, SIZE));
    CHECK(values[0] == id && values[SIZE - 1] == id + (id == 2 ? 2 : 4));
  }
  twinmem_destroy(manager);
}

static void test_reads_under_a_plugin(const char* path) {
  twinmem_manager* manager = open_manager(path, NULL);
  for (int i = 0; i < 3 * COUNT; ++i) {
    use(manager, i % COUNT, true);
    if (i % COUNT == COUNT - 1) OK(twinmem_end_iteration(manager));
  }
  twinmem_statistics stats = {0};
  OK(twinmem_totals(manager, &stats));
  CHECK(stats.evictions > 0 && stats.d2h_bytes == 0);
  twinmem_destroy(manager);
}

static void test_life_of_a_payload(void) {
  twinmem_manager* manager = open_manager(NULL, NULL);
  twinmem_tensor_info info = {0};
  char values[4] = {1, 1, 1, 1};
  void* data = NULL;
  int32_t id = -1;
  OK(twinmem_register(manager, "g", TWINMEM_GRADIENT, NULL, 0, &id));
  FAILS(twinmem_transition(manager, id, TWINMEM_COMPUTE, false), TWINMEM_STATE_ERROR, "FREE");
  FAILS(twinmem_read(manager, id, values, 4), TWINMEM_STATE_ERROR, "FREE");
  OK(twinmem_reset_payload(manager, id, NULL, 4));
  OK(twinmem_read(manager, id, values, 4));
  CHECK(values[0] == 0 && values[3] == 0);
  FAILS(twinmem_data(manager, id, &data), TWINMEM_STATE_ERROR, "is HOLD");
  OK(twinmem_transition(manager, id, TWINMEM_COMPUTE, false));
  FAILS(twinmem_data(manager, id, &data), TWINMEM_STATE_ERROR, "not on the device");
  OK(twinmem_adjust(manager));
  OK(twinmem_data(manager, id, &data));
  CHECK(data != NULL);
  OK(twinmem_transition(manager, id, TWINMEM_FREE, false));
  OK(twinmem_info(manager, id, &info));
  CHECK(info.state == TWINMEM_FREE && info.bytes == 0 && !info.on_device);
  OK(twinmem_unregister(manager, id));
  FAILS(twinmem_info(manager, id, &info), TWINMEM_INVALID_ARGUMENT, "no tensor has the id 3");

  for (id = 0; id < COUNT; ++id) OK(twinmem_transition(manager, id, TWINMEM_COMPUTE, false));
  FAILS(twinmem_adjust(manager), TWINMEM_OUT_OF_MEMORY, "model_data_limit");
  CHECK(on_device(manager) == 0);
  twinmem_destroy(manager);
}

static twinmem_manager* called_back = NULL;

static const char* call_back(void* state, const twinmem_context* request, twinmem_ids* victims) {
  (void)state;
  (void)request;
  (void)victims;
  return twinmem_adjust(called_back) == TWINMEM_POLICY_ERROR ? twinmem_last_error() : NULL;
}

static void test_own_policy(void) {
  const twinmem_policy plugin = {.version = TWINMEM_PLUGIN_VERSION, .evict = call_back};
  called_back = open_manager(NULL, &plugin);
  use(called_back, 0, false);
  use(called_back, 1, false);
  OK(twinmem_transition(called_back, 2, TWINMEM_COMPUTE, false));
  FAILS(twinmem_adjust(called_back), TWINMEM_POLICY_ERROR, "called back into its manager");
  CHECK(on_device(called_back) == 3);
  twinmem_destroy(called_back);
}

static void test_bad_options(void) {
  twinmem_manager* manager = NULL;
  twinmem_options options = {.version = TWINMEM_C_VERSION + 1, .device = "emulated"};
  FAILS(twinmem_create(NULL, &manager), TWINMEM_INVALID_ARGUMENT, "options is NULL");
  FAILS(twinmem_create(&options, &manager), TWINMEM_INVALID_ARGUMENT, "version 2");
  options.version = TWINMEM_C_VERSION;
  FAILS(twinmem_create(&options, NULL), TWINMEM_INVALID_ARGUMENT, "manager is NULL");
  options.policy = "best";
  FAILS(twinmem_create(&options, &manager), TWINMEM_INVALID_ARGUMENT, "no policy named");
  options.device = "cuda:999";
  FAILS(twinmem_create(&options, &manager), TWINMEM_DEVICE_ERROR, "cuda:999");
  options.host_limit = "plenty";
  FAILS(twinmem_create(&options, &manager), TWINMEM_INVALID_ARGUMENT, "host_limit");
  CHECK(manager == NULL);
  twinmem_destroy(NULL);
}

static void test_bad_arguments(void) {
  twinmem_manager* manager = open_manager("lru", NULL);
  char values[SIZE] = {0};
  int32_t id = -1;
  FAILS(twinmem_adjust(NULL), TWINMEM_INVALID_ARGUMENT, "manager is NULL");
  FAILS(twinmem_transition(NULL, 0, TWINMEM_HOLD, false), TWINMEM_INVALID_ARGUMENT, "NULL");
  FAILS(twinmem_transition(manager, 0, 5, false), TWINMEM_INVALID_ARGUMENT, "twinmem_state");
  FAILS(twinmem_register(manager, "", 4, NULL, 1, &id), TWINMEM_INVALID_ARGUMENT, "twinmem_kind");
  FAILS(twinmem_register(manager, "", 0, NULL, -1, &id), TWINMEM_INVALID_ARGUMENT, "-1 bytes");
  FAILS(twinmem_register(manager, "", 0, NULL, INT64_MAX, &id), TWINMEM_HOST_MEMORY_ERROR, "RAM");
  FAILS(twinmem_read(manager, 0, values, SIZE - 1), TWINMEM_INVALID_ARGUMENT, "4096 bytes");
  FAILS(twinmem_write(manager, 0, NULL, SIZE), TWINMEM_INVALID_ARGUMENT, "data is NULL");
  FAILS(twinmem_totals(manager, NULL), TWINMEM_INVALID_ARGUMENT, "statistics is NULL");
  CHECK(id == -1);
  twinmem_destroy(manager);
}

int main(int count, char** arguments) {
  if (count != 2) return EXIT_FAILURE;
  test_geminis_case();
  test_reads_under_a_plugin(arguments[1]);
  test_life_of_a_payload();
  test_own_policy();
  test_bad_options();
  test_bad_arguments();
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
