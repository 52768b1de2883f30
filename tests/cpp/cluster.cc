#include "cluster.h"

#include <algorithm>
#include <cstring>

namespace xhost::test {
namespace {

constexpr std::chrono::duration<double> kLongestWait{kPatience};

JaxXhost_Bytes View(const std::string& text) { return {text.data(), text.size()}; }

void Assign(void* string, JaxXhost_Bytes text) {
  static_cast<std::string*>(string)->assign(text.data, text.size);
}

}  // namespace

const JaxXhost_Extension& Api() { return *JaxXhost_GetExtension(); }

Bytes Noise(size_t size, uint64_t seed) {
  // A prime period keeps bytes that are misplaced by a chunk, a page or a ring from looking right.
  constexpr size_t kPeriod = 65521;
  Bytes bytes(std::min(size, kPeriod), '\0');
  uint64_t state = (seed + 1) * 0x9e3779b97f4a7c15;
  for (char& byte : bytes) {
    state = state * 6364136223846793005 + 1442695040888963407;
    byte = static_cast<char>(state >> 56);
  }
  bytes.reserve(size);
  while (bytes.size() < size) bytes.append(bytes, 0, size - bytes.size());
  return bytes;
}

testing::AssertionResult Same(const Bytes& got, const Bytes& wanted) {
  if (got == wanted) return testing::AssertionSuccess();
  auto first = std::mismatch(got.begin(), got.end(), wanted.begin(), wanted.end()).first;
  return testing::AssertionFailure() << got.size() << " bytes differ from the " << wanted.size()
                                     << " wanted, first at " << first - got.begin();
}

void SleepMicroseconds(int64_t count) {
  std::this_thread::sleep_for(std::chrono::microseconds(count));
}

Outcome Outcome::Of(JaxXhost_Error* error) {
  if (!error) return {};
  Outcome outcome{error->code, error->peer, error->cause, error->message, error->cancelled};
  Api().Error_Destroy(error);
  return outcome;
}

testing::AssertionResult Ok(const Outcome& outcome) { return Failed(outcome, Outcome::kOk); }

testing::AssertionResult Failed(const Outcome& outcome, int code, const std::string& text) {
  return testing::AssertionResult(outcome.code == code &&
                                  outcome.message.find(text) != std::string::npos)
         << "code " << outcome.code << ": " << outcome.message;
}

Outcome Event::Wait(JaxXhost_Stage stage, double seconds) const {
  if (!event_) return rejection_;
  bool reached = false;
  Outcome outcome = Outcome::Of(Api().Event_Await(get(), stage, seconds, &reached));
  return reached ? outcome : Outcome{.code = Outcome::kPending, .message = "still pending"};
}

std::pair<uint64_t, uint64_t> Event::Progress() const {
  std::pair<uint64_t, uint64_t> bytes;
  Api().Event_Progress(get(), &bytes.first, &bytes.second);
  return bytes;
}

Outcome Event::Bind(JaxXhost_Spec spec, const std::string& if_peer_side) const {
  JaxXhost_Transfer_Args args{.struct_size = sizeof args, .specs = &spec, .num_specs = 1};
  args.if_peer_side = {if_peer_side.data(), if_peer_side.size()};
  return Outcome::Of(Api().Event_Bind(get(), &args));
}

std::string Event::PeerSide() const {
  std::string side;
  Api().Event_PeerSide(get(), Assign, &side);
  return side;
}

JaxXhost_Memory Whole(const Bytes& bytes, JaxXhost_Mode mode) {
  return {.data = const_cast<char*>(bytes.data()), .size = bytes.size(), .mode = mode};
}

JaxXhost_Spec Spec(int from, int to, JaxXhost_Memory src, JaxXhost_Memory dst, uint32_t leaf) {
  return {JAX_XHOST_DEVICE(from, 0), JAX_XHOST_DEVICE(to, 0), src, dst, leaf};
}

JaxXhost_Store MemoryStore::Callbacks() {
  auto put = [](void* self, JaxXhost_Bytes key, JaxXhost_Bytes value) {
    static_cast<MemoryStore*>(self)->Put({key.data, key.size}, {value.data, value.size});
    return true;
  };
  auto try_get = [](void* self, JaxXhost_Bytes key, char* value, size_t capacity) -> size_t {
    auto& store = *static_cast<MemoryStore*>(self);
    std::lock_guard lock(store.mutex_);
    auto found = store.values_.find({key.data, key.size});
    return found == store.values_.end() ? 0 : found->second.copy(value, capacity);
  };
  return {this, put, try_get, nullptr};
}

void MemoryStore::Put(const std::string& key, const std::string& value) {
  std::lock_guard lock(mutex_);
  values_[key] = value;
  changed_.notify_all();
}

std::string MemoryStore::Get(const std::string& key) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kLongestWait, [&] { return values_.contains(key); });
  return values_.at(key);
}

Session::Session(MemoryStore& store, int rank, int size, const Network& network) : rank_(rank) {
  JaxXhost_Session_Create_Args args{.struct_size = sizeof args,
                                    .process_index = rank,
                                    .process_count = size,
                                    .store = store.Callbacks(),
                                    .transport = network.transport,
                                    .stripes = network.stripes,
                                    .reports = true,
                                    .advertise = network.advertise,
                                    .encrypt = network.encrypt};
  EXPECT_TRUE(Ok(Outcome::Of(Api().Session_Create(&args))));
  session_ = args.session;
  listener_ = std::thread([this] {
    std::string text;
    while (int kind = Api().Session_NextNotice(session_, nullptr, Assign, &text)) {
      std::lock_guard lock(mutex_);
      notices_.emplace_back(kind, text);
      noticed_.notify_all();
    }
  });
}

Session::~Session() {
  Close();
  listener_.join();
  Api().Session_Destroy(session_);
}

Event Session::Start(const std::vector<JaxXhost_Spec>& specs, const CallOptions& options) {
  std::vector<JaxXhost_Event*> events(options.event_of_spec ? specs.size() : 0);
  JaxXhost_Transfer_Args args{.struct_size = options.struct_size,
                              .session = session_,
                              .specs = specs.data(),
                              .num_specs = specs.size(),
                              .events = events.empty() ? nullptr : events.data(),
                              .tag = View(options.tag),
                              .timeout_seconds = options.timeout,
                              .description = View(options.description),
                              .pages = options.pages,
                              .channels = options.channels.data(),
                              .num_channels = options.channels.size(),
                              .src_ties = options.src_ties.data(),
                              .num_src_ties = options.src_ties.size(),
                              .dst_ties = options.dst_ties.data(),
                              .num_dst_ties = options.dst_ties.size(),
                              .refusal = options.refusal,
                              .connect_only = options.connect_only,
                              .user_id = options.user_id,
                              .bind_later = options.bind_later,
                              .side = View(options.side),
                              .origin = options.origin,
                              .side_later = options.side_later};
  if (JaxXhost_Error* error = Api().CrossHostTransferBuffers(&args)) {
    return Event(Outcome::Of(error));
  }
  for (JaxXhost_Event* event : events) options.event_of_spec->emplace_back(event);
  return Event(args.event);
}

Event Session::Send(int to, const Bytes& from, const CallOptions& options) {
  return Start({Spec(rank_, to, Whole(from), {})}, options);
}

Event Session::Receive(int from, Bytes& into, const CallOptions& options) {
  return Start({Spec(from, rank_, {}, Whole(into))}, options);
}

Event Session::Refuse(JaxXhost_Channel channel, const char* reason, const std::string& tag) {
  return Start({}, {.tag = tag, .channels = {channel}, .refusal = reason});
}

Outcome Session::Check(JaxXhost_Channel channel, const std::string& tag) {
  return Outcome::Of(Api().Session_Check(session_, &channel, 1, View(tag)));
}

std::string Session::Stats() {
  std::string json;
  Api().Session_Stats(session_, Assign, &json);
  return json;
}

std::vector<std::string> Session::Notices(JaxXhost_NoticeKind kind, const std::string& text,
                                          size_t count) {
  std::vector<std::string> found;
  size_t seen = 0;
  std::unique_lock lock(mutex_);
  noticed_.wait_for(lock, kLongestWait, [&] {
    for (; seen < notices_.size() && found.size() < count; ++seen) {
      const auto& [its_kind, its_text] = notices_[seen];
      if (its_kind == kind && its_text.find(text) != std::string::npos) found.push_back(its_text);
    }
    return found.size() == count;
  });
  return found;
}

void Cluster::SetUp() {
  if (GetParam().stripes <= 0) return;
  // The first large send asks for the stripes.
  Bytes source(4 * MiB, 's'), target(4 * MiB, 't');
  Event send = a.Send(1, source, {.tag = "stripes"});
  ASSERT_TRUE(Ok(b.Receive(0, target, {.tag = "stripes"}).Wait()));
  ASSERT_TRUE(Ok(send.Wait()));
  size_t stripes = GetParam().stripes;
  for (Session* end : {&a, &b}) {
    ASSERT_EQ(end->Notices(JaxXhost_NoticeDebug, "added a stripe", stripes).size(), stripes);
  }
}

void Cluster::RoundTrip(int from, int to) {
  Bytes source = "x", target = "-";
  Event send = all[from]->Send(to, source, {.tag = "round trip"});
  EXPECT_TRUE(Ok(all[to]->Receive(from, target, {.tag = "round trip"}).Wait()));
  EXPECT_TRUE(Ok(send.Wait()));
}

}  // namespace xhost::test
