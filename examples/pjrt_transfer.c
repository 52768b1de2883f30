/* Two processes load the jax_xhost plugin over XLA's CPU plugin, and one sends an array into a
 * PJRT_Buffer that the other has already allocated. No Python runs in either.
 *
 *   pip install --no-deps --target build/xla xla-cpu-pjrt==0.0.1
 *   XLA=build/xla/xla_plugins/xla_cpu_pjrt
 *   INCLUDE=$(python -c 'import jax_xhost; print(jax_xhost.pjrt.include_dir())')
 *   PLUGIN=$(python -c 'import jax_xhost; print(jax_xhost.pjrt.plugin_path())')
 *   cc -I$XLA/include -I$INCLUDE examples/pjrt_transfer.c -ldl -o build/pjrt_transfer
 *   JAX_XHOST_PJRT_PLUGIN=$XLA/xla_cpu_pjrt.so build/pjrt_transfer $PLUGIN
 */
#define _DEFAULT_SOURCE

#include <dlfcn.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "jax_xhost/extension.h"
#include "pjrt_c_api.h"

enum { kElements = 256 };

static const PJRT_Api* api;
static const JaxXhost_Extension* xhost;
static PJRT_Client* client;
static PJRT_Device* device;

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check_pjrt(PJRT_Error* error) {
  if (!error) return;
  PJRT_Error_Message_Args args = {.struct_size = sizeof args, .error = error};
  api->PJRT_Error_Message(&args);
  fail(strndup(args.message, args.message_size));
}

static void check_xhost(JaxXhost_Error* error) {
  if (error) fail(error->message);
}

/* Declares a PJRT function's argument struct as `args`, and calls the function. */
#define PJRT_CALL(args, function, ...)                              \
  function##_Args args = {.struct_size = sizeof args, __VA_ARGS__}; \
  check_pjrt(api->function(&args))

/* ---- The key-value store ----
 * A real job has one already, for its PJRT client. This one is memory that fork() leaves shared. */

enum { kEntries = 64, kMaxText = 1024 };

static struct Store {
  atomic_int count;
  struct Entry {
    atomic_bool written;
    char key[kMaxText], value[kMaxText];
    size_t key_size, value_size;
  } entries[kEntries];
}* store;

static PJRT_Error* store_put(PJRT_KeyValuePutCallback_Args* args) {
  int index = store->count++;
  if (index >= kEntries || args->key_size > kMaxText || args->value_size > kMaxText) {
    return (*args->callback_error)(PJRT_Error_Code_RESOURCE_EXHAUSTED, "full", 4);
  }
  struct Entry* entry = &store->entries[index];
  memcpy(entry->key, args->key, entry->key_size = args->key_size);
  memcpy(entry->value, args->value, entry->value_size = args->value_size);
  entry->written = true;
  return NULL;
}

static void keep_value(char* value) { (void)value; }

static PJRT_Error* store_get(PJRT_KeyValueGetCallback_Args* args) {
  for (int waited_ms = 0; waited_ms <= args->timeout_in_ms; ++waited_ms) {
    for (int index = kEntries - 1; index >= 0; --index) {
      struct Entry* entry = &store->entries[index];
      if (entry->written && entry->key_size == args->key_size &&
          memcmp(entry->key, args->key, args->key_size) == 0) {
        args->value = entry->value;
        args->value_size = entry->value_size;
        args->value_deleter_callback = keep_value;
        return NULL;
      }
    }
    usleep(1000);
  }
  return (*args->callback_error)(PJRT_Error_Code_DEADLINE_EXCEEDED, "no such key", 11);
}

/* ---- Ordinary PJRT ---- */

static void await_pjrt(PJRT_Event* event) {
  PJRT_CALL(await, PJRT_Event_Await, .event = event);
  PJRT_CALL(destroy, PJRT_Event_Destroy, .event = event);
}

static PJRT_Buffer* upload(const int32_t values[kElements]) {
  const int64_t size = kElements;
  PJRT_CALL(args, PJRT_Client_BufferFromHostBuffer, .client = client, .device = device,
            .data = values, .type = PJRT_Buffer_Type_S32, .dims = &size, .num_dims = 1,
            .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall);
  await_pjrt(args.done_with_host_buffer);
  return args.buffer;
}

static void download(PJRT_Buffer* buffer, int32_t values[kElements]) {
  PJRT_CALL(args, PJRT_Buffer_ToHostBuffer, .src = buffer, .dst = values,
            .dst_size = kElements * sizeof *values);
  await_pjrt(args.event);
}

static uintptr_t address_of(PJRT_Buffer* buffer) {
  PJRT_CALL(args, PJRT_Buffer_UnsafePointer, .buffer = buffer);
  return args.buffer_pointer;
}

/* ---- The extension ---- */

static void load(const char* plugin_path) {
  void* plugin = dlopen(plugin_path, RTLD_NOW);
  if (!plugin) fail(dlerror());
  const PJRT_Api* (*get_api)(void) = (const PJRT_Api* (*)(void))dlsym(plugin, "GetPjrtApi");
  if (!get_api || !(api = get_api())) fail("no PJRT plugin: is JAX_XHOST_PJRT_PLUGIN set?");

  const PJRT_Extension_Base* node = api->extension_start;
  while (node && (int)node->type != JAX_XHOST_EXTENSION_TYPE) node = node->next;
  xhost = (const JaxXhost_Extension*)node;
  if (!xhost || xhost->abi_version < JAX_XHOST_ABI_VERSION) fail("no jax_xhost extension");
  PJRT_CALL(initialize, PJRT_Plugin_Initialize, .extension_start = NULL);
}

static JaxXhost_Session* open_session(int process) {
  /* The CUDA plugin would take most of a GPU's memory, and both processes use the first one. */
  const PJRT_NamedValue option = {.struct_size = sizeof option,
                                  .name = "preallocate",
                                  .name_size = strlen("preallocate"),
                                  .type = PJRT_NamedValue_kBool,
                                  .bool_value = false,
                                  .value_size = 1};
  PJRT_CALL(create, PJRT_Client_Create, .create_options = &option, .num_options = 1,
            .kv_put_callback = store_put, .kv_get_callback = store_get);
  client = create.client;
  PJRT_CALL(devices, PJRT_Client_AddressableDevices, .client = client);
  device = devices.addressable_devices[0];

  /* The CPU plugin's clients do not know of each other, so we number the processes ourselves. */
  JaxXhost_Session_Create_Args args = {.struct_size = sizeof args,
                                       .client = client,
                                       .client_args = &create,
                                       .process_index = process,
                                       .process_count = 2};
  check_xhost(xhost->Session_Create(&args));
  return args.session;
}

static void send_into_existing_buffer(JaxXhost_Session* session, int process) {
  int32_t values[kElements];
  for (int i = 0; i < kElements; ++i) values[i] = process == 0 ? i * i : -1;
  PJRT_Buffer* buffer = upload(values);
  const uintptr_t address = address_of(buffer);

  /* Both processes give the same devices. Each fills in the end that it holds. */
  JaxXhost_Spec spec = {.src_device = JAX_XHOST_DEVICE(0, 0), .dst_device = JAX_XHOST_DEVICE(1, 0)};
  (process == 0 ? &spec.src : &spec.dst)->buffer = buffer;
  JaxXhost_Transfer_Args args = {.struct_size = sizeof args,
                                 .session = session,
                                 .specs = &spec,
                                 .num_specs = 1,
                                 .timeout_seconds = 60};
  check_xhost(xhost->CrossHostTransferBuffers(&args));

  bool ended;
  check_xhost(xhost->Event_Await(args.event, JaxXhost_Ended, INFINITY, &ended));
  xhost->Event_Destroy(args.event);

  if (process == 1) {
    download(buffer, values);
    int right = 0;
    for (int i = 0; i < kElements; ++i) right += values[i] == i * i;
    if (right != kElements || address_of(buffer) != address) fail("the transfer went wrong");
    printf("process 1 received %d values in place: %d, %d, %d ... %d\n", right, values[0],
           values[1], values[2], values[kElements - 1]);
  }
  PJRT_CALL(destroy, PJRT_Buffer_Destroy, .buffer = buffer);
}

static int in_two_processes(const char* plugin_path, void (*body)(JaxXhost_Session*, int)) {
  store = mmap(NULL, sizeof *store, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const pid_t child = store == MAP_FAILED ? -1 : fork();
  if (child < 0) fail("cannot start the second process");
  const int process = child == 0 ? 1 : 0;

  load(plugin_path);
  JaxXhost_Session* session = open_session(process);
  body(session, process);
  xhost->Session_Destroy(session);
  PJRT_CALL(destroy, PJRT_Client_Destroy, .client = client);

  int status = 0;
  return process == 0 && (waitpid(child, &status, 0) != child || status != 0);
}

int main(int argc, char** argv) {
  if (argc != 2) fail("usage: pjrt_transfer <path of the jax_xhost plugin>");
  return in_two_processes(argv[1], send_into_existing_buffer);
}
