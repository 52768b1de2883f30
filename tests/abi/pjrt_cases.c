/* Two-process cases for the C table, on real PJRT buffers: pjrt_cases <plugin> <case>.
 * They borrow the example's set-up. */
#define main example_main
#include "../../examples/pjrt_transfer.c"
#undef main

#define TEXT(line) #line
#define EXPECT_AT(line, condition, text) \
  ((condition) ? (void)0 : fail("line " TEXT(line) ": " text))
#define EXPECT(condition) EXPECT_AT(__LINE__, condition, #condition)

enum { kMaxSpecs = 3, kBlank = -1, kDeadlineSeconds = 60 };

static void fill(int32_t values[kElements], int seed) {
  for (int i = 0; i < kElements; ++i) values[i] = seed * 1000 + i;
}

static PJRT_Buffer* filled(int seed) {
  int32_t values[kElements];
  fill(values, seed);
  return upload(values);
}

static bool holds(PJRT_Buffer* buffer, int seed) {
  int32_t values[kElements], expected[kElements];
  fill(expected, seed);
  download(buffer, values);
  return memcmp(values, expected, sizeof values) == 0;
}

static JaxXhost_Spec spec_from(int sender, int process, PJRT_Buffer* buffer) {
  JaxXhost_Spec spec = {.src_device = JAX_XHOST_DEVICE(sender, 0),
                        .dst_device = JAX_XHOST_DEVICE(1 - sender, 0)};
  (process == sender ? &spec.src : &spec.dst)->buffer = buffer;
  return spec;
}

static JaxXhost_Transfer_Args call(JaxXhost_Session* session, const JaxXhost_Spec* spec) {
  return (JaxXhost_Transfer_Args){.struct_size = sizeof(JaxXhost_Transfer_Args),
                                  .session = session,
                                  .specs = spec,
                                  .num_specs = 1,
                                  .timeout_seconds = 30};
}

static JaxXhost_Event* start(JaxXhost_Transfer_Args args) {
  check_xhost(xhost->CrossHostTransferBuffers(&args));
  return args.event;
}

static int code_of(JaxXhost_Error* error) {
  if (!error) return 0;
  const int code = error->code;
  EXPECT(code != 0 && strlen(error->message) > 0);
  xhost->Error_Destroy(error);
  return code;
}

/* Waits for the event, destroys it, and returns its error's code or 0. */
static int finish(JaxXhost_Event* event) {
  bool ended = false;
  const int code = code_of(xhost->Event_Await(event, JaxXhost_Ended, INFINITY, &ended));
  EXPECT(ended);
  xhost->Event_Destroy(event);
  return code;
}

static bool stays_pending(JaxXhost_Event* event) {
  bool ended = true;
  check_xhost(xhost->Event_Await(event, JaxXhost_Ended, 0.2, &ended));
  return !ended;
}

/* Returns once the other process has come here too. */
static void meet(JaxXhost_Session* session, int process) {
  const JaxXhost_Spec specs[] = {spec_from(0, process, filled(0)),
                                 spec_from(1, process, filled(0))};
  JaxXhost_Transfer_Args args = call(session, specs);
  args.num_specs = 2;
  args.tag = (JaxXhost_Bytes){"meet", 4};
  EXPECT(finish(start(args)) == 0);
}

/* A buffer that is not ready until `produce` or `spoil` is called with its manager. */
static PJRT_Buffer* unready(PJRT_Buffer_Type type,
                            PJRT_AsyncHostToDeviceTransferManager** manager) {
  const int64_t size = kElements;
  PJRT_ShapeSpec shape = {
      .struct_size = sizeof shape, .dims = &size, .num_dims = 1, .element_type = type};
  PJRT_CALL(memory, PJRT_Device_DefaultMemory, .device = device);
  PJRT_CALL(create, PJRT_Client_CreateBuffersForAsyncHostToDevice, .client = client,
            .shape_specs = &shape, .num_shape_specs = 1, .memory = memory.memory);
  PJRT_CALL(retrieve, PJRT_AsyncHostToDeviceTransferManager_RetrieveBuffer,
            .transfer_manager = *manager = create.transfer_manager);
  return retrieve.buffer_out;
}

static void produce(PJRT_AsyncHostToDeviceTransferManager* manager, int seed) {
  int32_t values[kElements];
  fill(values, seed);
  PJRT_CALL(args, PJRT_AsyncHostToDeviceTransferManager_TransferData, .transfer_manager = manager,
            .data = values, .transfer_size = sizeof values, .is_last_transfer = true);
  await_pjrt(args.done_with_h2d_transfer);
}

static void spoil(PJRT_AsyncHostToDeviceTransferManager* manager) {
  PJRT_CALL(args, PJRT_AsyncHostToDeviceTransferManager_SetBufferError, .transfer_manager = manager,
            .error_code = PJRT_Error_Code_INTERNAL, .error_message = "spoilt",
            .error_message_size = 6);
}

/* One call with `forward` specs from process 0 and `backward` from process 1, and an event each. */
static void exchange(JaxXhost_Session* session, int process, int forward, int backward) {
  JaxXhost_Spec specs[kMaxSpecs];
  PJRT_Buffer* buffers[kMaxSpecs];
  JaxXhost_Event* events[kMaxSpecs] = {NULL};
  const int count = forward + backward;
  for (int i = 0; i < count; ++i) {
    const int sender = i < forward ? 0 : 1;
    buffers[i] = filled(process == sender ? i + 1 : kBlank);
    specs[i] = spec_from(sender, process, buffers[i]);
  }
  JaxXhost_Transfer_Args args = call(session, specs);
  args.num_specs = count;
  args.events = events;
  JaxXhost_Event* whole = start(args);
  for (int i = 0; i < count; ++i) EXPECT(events[i] && finish(events[i]) == 0);
  for (int i = 0; i < count; ++i) EXPECT(holds(buffers[i], i + 1));
  uint64_t done, total;
  xhost->Event_Progress(whole, &done, &total);
  EXPECT(done == total && total == count * kElements * sizeof(int32_t));
  EXPECT(finish(whole) == 0);
}

static void one_way(JaxXhost_Session* session, int process) { exchange(session, process, 1, 0); }
static void both_ways(JaxXhost_Session* session, int process) { exchange(session, process, 1, 1); }
static void two_and_one(JaxXhost_Session* session, int process) {
  exchange(session, process, 2, 1);
}

/* `late`'s buffer becomes ready only after both processes have seen that nothing moves. */
static void waits_for_buffer(JaxXhost_Session* session, int process, int late) {
  PJRT_AsyncHostToDeviceTransferManager* manager = NULL;
  const int seed = process == 0 ? 7 : kBlank;
  PJRT_Buffer* buffer = process == late ? unready(PJRT_Buffer_Type_S32, &manager) : filled(seed);
  const JaxXhost_Spec spec = spec_from(0, process, buffer);
  JaxXhost_Event* event = start(call(session, &spec));
  meet(session, process);
  EXPECT(stays_pending(event));
  meet(session, process);
  if (manager) produce(manager, seed);
  EXPECT(finish(event) == 0 && holds(buffer, 7));
}

static void late_source(JaxXhost_Session* session, int process) {
  waits_for_buffer(session, process, 0);
}

static void late_destination(JaxXhost_Session* session, int process) {
  waits_for_buffer(session, process, 1);
}

static void late_dependency(JaxXhost_Session* session, int process) {
  PJRT_AsyncHostToDeviceTransferManager* manager;
  PJRT_CALL(ready, PJRT_Buffer_ReadyEvent, .buffer = unready(PJRT_Buffer_Type_S32, &manager));
  const JaxXhost_Dependency dependency = {.kind = JaxXhost_AfterPjrtEvent, .handle = ready.event};
  PJRT_Buffer* buffer = filled(process == 0 ? 7 : kBlank);
  const JaxXhost_Spec spec = spec_from(0, process, buffer);
  JaxXhost_Transfer_Args args = call(session, &spec);
  args.dependencies = &dependency;
  args.num_dependencies = process;
  JaxXhost_Event* event = start(args);
  EXPECT(stays_pending(event) && (process == 0 || holds(buffer, kBlank)));
  meet(session, process);
  produce(manager, 0);
  EXPECT(finish(event) == 0 && holds(buffer, 7));
}

/* A later call must not take the turn of an earlier one whose buffer is not ready. */
static void order_survives_a_late_buffer(JaxXhost_Session* session, int process) {
  PJRT_AsyncHostToDeviceTransferManager* manager = NULL;
  PJRT_Buffer* first = process == 0 ? unready(PJRT_Buffer_Type_S32, &manager) : filled(kBlank);
  PJRT_Buffer* second = filled(process == 0 ? 2 : kBlank);
  const JaxXhost_Spec specs[] = {spec_from(0, process, first), spec_from(0, process, second)};
  JaxXhost_Event* earlier = start(call(session, &specs[0]));
  JaxXhost_Event* later = start(call(session, &specs[1]));
  meet(session, process);
  if (manager) produce(manager, 1);
  EXPECT(finish(earlier) == 0 && finish(later) == 0);
  EXPECT(holds(first, 1) && holds(second, 2));
}

static void failed_producer(JaxXhost_Session* session, int process) {
  PJRT_AsyncHostToDeviceTransferManager* manager = NULL;
  PJRT_Buffer* buffer = process == 0 ? unready(PJRT_Buffer_Type_S32, &manager) : filled(kBlank);
  const JaxXhost_Spec spec = spec_from(0, process, buffer);
  JaxXhost_Event* event = start(call(session, &spec));
  if (manager) spoil(manager);
  const int code = finish(event);
  EXPECT(process == 0 ? code != 0 && code != JaxXhost_Timeout : code == JaxXhost_PeerFailed);
  EXPECT(process == 0 || holds(buffer, kBlank));
  meet(session, process);
}

static void source_deleted_in_flight(JaxXhost_Session* session, int process) {
  PJRT_Buffer* buffer = filled(process == 0 ? 7 : kBlank);
  const JaxXhost_Spec spec = spec_from(0, process, buffer);
  if (process == 1) meet(session, process);
  JaxXhost_Event* event = start(call(session, &spec));
  if (process == 0) {
    PJRT_CALL(deleted, PJRT_Buffer_Delete, .buffer = buffer);
    for (int i = 0; i < 64; ++i) filled(kBlank); /* Takes the memory, if it was let go. */
    meet(session, process);
  }
  EXPECT(finish(event) == 0 && (process == 0 || holds(buffer, 7)));
}

static void other_type_of_equal_size(JaxXhost_Session* session, int process) {
  PJRT_AsyncHostToDeviceTransferManager* manager;
  PJRT_Buffer* buffer = unready(process ? PJRT_Buffer_Type_F32 : PJRT_Buffer_Type_S32, &manager);
  produce(manager, process);
  const JaxXhost_Spec spec = spec_from(0, process, buffer);
  EXPECT(finish(start(call(session, &spec))) == JaxXhost_Mismatch && holds(buffer, process));
  meet(session, process);
}

static bool refused(JaxXhost_Transfer_Args args) {
  return code_of(xhost->CrossHostTransferBuffers(&args)) == JaxXhost_InvalidArgument;
}

/* Both processes make the same mistakes, so their channel goes on afterwards. */
static void bad_arguments(JaxXhost_Session* session, int process) {
  PJRT_Buffer* buffer = filled(process);
  const JaxXhost_Spec good = spec_from(0, process, buffer);
  JaxXhost_Spec spec;
  JaxXhost_Memory* mine = process == 0 ? &spec.src : &spec.dst;
  JaxXhost_Transfer_Args args;
#define REFUSED(mistake) spec = good, args = call(session, &spec), mistake, EXPECT(refused(args))

  EXPECT(code_of(xhost->CrossHostTransferBuffers(NULL)) == JaxXhost_InvalidArgument);
  EXPECT(code_of(xhost->Session_Create(NULL)) == JaxXhost_InvalidArgument);
  REFUSED(args.struct_size = sizeof(size_t));
  REFUSED(args.session = NULL);
  REFUSED(args.specs = NULL);
  REFUSED(args.num_dependencies = 1);
  REFUSED(args.timeout_seconds = -1);
  REFUSED(args.timeout_seconds = NAN);
  REFUSED(args.tag.size = 1);
  REFUSED(spec.src_device = JAX_XHOST_DEVICE(2, 0));
  REFUSED(spec.dst_device = -1);
  REFUSED(spec.src_device = spec.dst_device = JAX_XHOST_DEVICE(1 - process, 0));
  REFUSED((mine->buffer = NULL, mine->size = 4));
  REFUSED(mine->mode = 99);
  const int64_t one = 1, too_many = kElements + 1;
  const JaxXhost_Region beyond = {
      .element_bits = 32, .rank = 1, .extents = &too_many, .strides = &one};
  REFUSED(mine->region = &beyond);
  const JaxXhost_Dependency unknown = {.kind = 99};
  REFUSED((args.dependencies = &unknown, args.num_dependencies = 1));
  PJRT_CALL(deleted, PJRT_Buffer_Delete, .buffer = filled(0));
  REFUSED(mine->buffer = deleted.buffer);

  JaxXhost_Session_Create_Args create = {
      .struct_size = sizeof create, .process_index = 2, .process_count = 2};
  EXPECT(code_of(xhost->Session_Create(&create)) == JaxXhost_InvalidArgument);
  EXPECT(holds(buffer, process));
  both_ways(session, process);
}

static void (*chosen)(JaxXhost_Session*, int);

static void run_chosen(JaxXhost_Session* session, int process) {
  alarm(kDeadlineSeconds);
  chosen(session, process);
}

int main(int argc, char** argv) {
  EXPECT(argc == 3);
#define CASE(name) \
  if (strcmp(argv[2], #name) == 0) chosen = name
  CASE(one_way);
  CASE(both_ways);
  CASE(two_and_one);
  CASE(late_source);
  CASE(late_destination);
  CASE(late_dependency);
  CASE(order_survives_a_late_buffer);
  CASE(failed_producer);
  CASE(source_deleted_in_flight);
  CASE(other_type_of_equal_size);
  CASE(bad_arguments);
  EXPECT(chosen);
  return in_two_processes(argv[1], run_chosen);
}
