// Wrong arguments give an error, touch nothing and take no turn.
#include <cmath>

#include "cluster.h"

namespace xhost::test {
namespace {

testing::AssertionResult Rejected(JaxXhost_Error* error, const std::string& text) {
  return Failed(Outcome::Of(error), JaxXhost_InvalidArgument, text);
}

TEST(Arguments, WrongSessionsAreNotCreatedAndReleaseTheirStore) {
  using Args = JaxXhost_Session_Create_Args;
  const std::pair<const char*, void (*)(Args&)> cases[] = {
      {"use auto, shm, tcp or rdma", [](Args& args) { args.transport = "udp"; }},
      {"stripes is 17", [](Args& args) { args.stripes = 17; }},
      {"stripes is -2", [](Args& args) { args.stripes = -2; }},
      {"process_index 1", [](Args& args) { args.process_index = 1; }},
      {"process_index -1", [](Args& args) { args.process_index = -1; }},
      {"need a store", [](Args& args) { args.process_count = 2; }},
      {"no-such-card", [](Args& args) { args.network_interface = "no-such-card"; }},
  };
  for (const auto& [text, spoil] : cases) {
    int releases = 0;
    Args args{.struct_size = sizeof args, .process_count = 1};
    args.store = {.context = &releases,
                  .release = [](void* count) { ++*static_cast<int*>(count); }};
    spoil(args);
    EXPECT_TRUE(Rejected(Api().Session_Create(&args), text));
    EXPECT_EQ(args.session, nullptr);
    EXPECT_EQ(releases, 1) << text;
  }
  Args truncated{.struct_size = offsetof(Args, ports) - 1, .process_count = 1};
  EXPECT_TRUE(Rejected(Api().Session_Create(&truncated), "struct_size"));
  EXPECT_TRUE(Rejected(Api().Session_Create(nullptr), "struct_size"));
}

// A valid receive of eight 32-bit elements, until a test spoils it.
struct Receive {
  explicit Receive(Session& session) { args.session = session.get(); }

  Bytes target = Bytes(32, '-');
  int64_t extents[2] = {2, 4}, strides[2] = {4, 1}, indices[2] = {1, 0};
  JaxXhost_Region region{32, 2, 0, extents, strides, indices, 0};
  JaxXhost_Spec spec = Spec(0, 1, {}, {.data = target.data(), .size = 32, .region = &region});
  JaxXhost_Channel channel{0, false};
  JaxXhost_Dependency dependency{JaxXhost_SendAfterStream};
  JaxXhost_Transfer_Args args{.struct_size = sizeof args,
                              .dependencies = &dependency,
                              .specs = &spec,
                              .num_specs = 1,
                              .channels = &channel,
                              .num_channels = 1};
};

TEST(Arguments, WrongTransfersAreRejectedAndTakeNoTurn) {
  static const std::string kLongTag(1025, 't');
  const std::pair<const char*, void (*)(Receive&)> cases[] = {
      {"struct_size", [](Receive& r) { r.args.struct_size = 8; }},
      {"null", [](Receive& r) { r.args.session = nullptr; }},
      {"null", [](Receive& r) { r.args.specs = nullptr; }},
      {"null", [](Receive& r) { r.args.tag.size = 3; }},
      {"null", [](Receive& r) { r.args.num_dst_ties = 1; }},
      {"null", [](Receive& r) { r.spec.dst.data = nullptr; }},
      {"limits", [](Receive& r) { r.args.tag = {kLongTag.data(), kLongTag.size()}; }},
      {"timeout", [](Receive& r) { r.args.timeout_seconds = -1; }},
      {"timeout", [](Receive& r) { r.args.timeout_seconds = NAN; }},
      {"no other process", [](Receive& r) { r.channel.peer = 1; }},
      {"no other process", [](Receive& r) { r.channel.peer = 2; }},
      {"no specs", [](Receive& r) { r.args.refusal = "no"; }},
      {"dependency", [](Receive& r) { r.args.num_dependencies = 1; }},
      {"no device", [](Receive& r) { r.spec.src_device = -1; }},
      {"no device", [](Receive& r) { r.spec.src_device = JAX_XHOST_DEVICE(2, 0); }},
      {"neither", [](Receive& r) { r.spec.dst_device = 0; }},
      {"no CUDA device", [](Receive& r) { r.args.cuda = true; }},
      {"client", [](Receive& r) { r.spec.dst.buffer = reinterpret_cast<PJRT_Buffer*>(&r); }},
      {"copies 0 bytes into 32", [](Receive& r) { r.spec.src_device = r.spec.dst_device; }},
      {"absurd", [](Receive& r) { r.spec.dst.size = ~uint64_t{0}; }},
      {"mode 6", [](Receive& r) { r.spec.dst.mode = JaxXhost_Snapshot; }},
      {"mode 99", [](Receive& r) { r.spec.dst.mode = 99; }},
      {"cannot add", [](Receive& r) { r.spec.dst.mode = JaxXhost_AddBFloat16; }},
      {"cannot add",
       [](Receive& r) { r.region.element_bits = 8, r.spec.dst.mode = JaxXhost_AddByTable; }},
      {"needs a region",
       [](Receive& r) { r.spec.dst.region = nullptr, r.spec.dst.mode = JaxXhost_AddFloat; }},
      {"element_bits", [](Receive& r) { r.region.element_bits = 0; }},
      {"element_bits", [](Receive& r) { r.region.element_bits = 12; }},
      {"out of range", [](Receive& r) { r.region.rank = JAX_XHOST_MAX_RANK + 1; }},
      {"out of range", [](Receive& r) { r.region.offset = -1; }},
      {"out of range", [](Receive& r) { r.region.index_dim = 2; }},
      {"negative", [](Receive& r) { r.extents[1] = -1; }},
      {"negative", [](Receive& r) { r.strides[1] = -1; }},
      {"negative", [](Receive& r) { r.indices[1] = -1; }},
      {"reaches element 8", [](Receive& r) { r.region.offset = 1; }},
      {"reaches element 7", [](Receive& r) { r.spec.dst.size = 31; }},
      {"reaches element 11", [](Receive& r) { r.indices[1] = 2; }},
      {"overflows", [](Receive& r) { r.strides[1] = INT64_MAX; }},
      {"overflows", [](Receive& r) { r.indices[0] = int64_t{1} << 62; }},
  };
  MemoryStore store;
  Session a(store, 0, 2, kShm), b(store, 1, 2, kShm);
  Bytes source = Bytes(16, 'x') + Bytes(16, 'y');
  Event send = a.Send(1, source);
  for (const auto& [text, spoil] : cases) {
    Receive receive(b);
    spoil(receive);
    EXPECT_TRUE(Rejected(Api().CrossHostTransferBuffers(&receive.args), text)) << text;
    EXPECT_EQ(receive.args.event, nullptr);
  }
  Receive valid(b);
  ASSERT_TRUE(Ok(Outcome::Of(Api().CrossHostTransferBuffers(&valid.args))));
  ASSERT_TRUE(Ok(Event(valid.args.event).Wait()));
  ASSERT_TRUE(Ok(send.Wait()));
  EXPECT_EQ(valid.target, Bytes(16, 'y') + Bytes(16, 'x'));
}

TEST(Arguments, TheOtherEntriesCheckTheirs) {
  MemoryStore store;
  Session session(store, 0, 2, kShm);
  Event empty = session.Start({});
  EXPECT_TRUE(Ok(empty.Wait()));
  EXPECT_TRUE(Rejected(Api().Event_Await(empty.get(), 9, 0, nullptr), "stage 9"));
  EXPECT_TRUE(Rejected(Api().Event_Await(nullptr, 0, 0, nullptr), "null"));
  EXPECT_FALSE(Api().Event_Cancel(nullptr));
  EXPECT_TRUE(Rejected(Api().Session_Check(session.get(), nullptr, 1, {}), "null"));
  for (int peer : {-1, 0, 2}) {
    EXPECT_TRUE(Rejected(Api().Session_SendNote(session.get(), peer, {"x", 1}), "another process"));
  }
}

}  // namespace
}  // namespace xhost::test
