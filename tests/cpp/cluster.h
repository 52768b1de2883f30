// Several sessions in one process, driven through the C table alone.
#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "jax_xhost/extension.h"

namespace xhost::test {

// Seconds after which a wait counts as a hang. No test that passes waits this long.
inline constexpr double kPatience = 40;
inline constexpr size_t KiB = 1 << 10, MiB = 1 << 20;

const JaxXhost_Extension& Api();

using Bytes = std::string;
Bytes Noise(size_t size, uint64_t seed);
// Names the first difference rather than printing megabytes.
testing::AssertionResult Same(const Bytes& got, const Bytes& wanted);
void SleepMicroseconds(int64_t count);

struct Outcome {
  static constexpr int kOk = 0, kPending = -1;
  static Outcome Of(JaxXhost_Error* error);  // Destroys it.

  int code = kOk;
  int peer = -1;
  uint64_t cause = 0;
  std::string message;
  bool cancelled = false;
};
testing::AssertionResult Ok(const Outcome& outcome);
testing::AssertionResult Failed(const Outcome& outcome, int code, const std::string& text = "");

class Event {
 public:
  Event() = default;
  explicit Event(JaxXhost_Event* event) : event_(event, Api().Event_Destroy) {}
  explicit Event(Outcome rejection) : rejection_(std::move(rejection)) {}

  // For a call that was not accepted, why not.
  Outcome Wait(JaxXhost_Stage stage = JaxXhost_Released, double seconds = kPatience) const;
  bool Pending() const { return Wait(JaxXhost_Ended, 0).code == Outcome::kPending; }
  bool Cancel() const { return Api().Event_Cancel(get()); }
  std::pair<uint64_t, uint64_t> Progress() const;
  Outcome Bind(JaxXhost_Spec spec, const std::string& if_peer_side = "") const;
  std::string PeerSide() const;
  Outcome Supply(const Bytes& bytes) const {
    void* address = const_cast<char*>(bytes.data());
    return Outcome::Of(Api().Event_Supply(get(), &address, 1, nullptr, 0));
  }
  JaxXhost_Event* get() const { return event_.get(); }

 private:
  std::shared_ptr<JaxXhost_Event> event_;
  Outcome rejection_;
};

struct CallOptions {
  std::string tag;
  double timeout = 2 * kPatience;
  std::string description;
  JaxXhost_Pages pages{};
  std::vector<JaxXhost_Channel> channels;
  std::vector<JaxXhost_Tie> src_ties, dst_ties;
  const char* refusal = nullptr;
  bool connect_only = false;
  uint64_t user_id = 0;
  std::vector<Event>* event_of_spec = nullptr;
  bool bind_later = false;
  std::string side;
  bool side_later = false;
  JaxXhost_Origin origin{};
  size_t struct_size = sizeof(JaxXhost_Transfer_Args);
};

JaxXhost_Memory Whole(const Bytes& bytes, JaxXhost_Mode mode = JaxXhost_Copy);
JaxXhost_Spec Spec(int from, int to, JaxXhost_Memory src, JaxXhost_Memory dst, uint32_t leaf = 0);

class MemoryStore {
 public:
  JaxXhost_Store Callbacks();
  void Put(const std::string& key, const std::string& value);
  // Waits for the key.
  std::string Get(const std::string& key);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

struct Network {
  const char* name;
  const char* transport;
  int stripes;
  bool encrypt = false;
  const char* advertise = nullptr;
};
inline constexpr Network kShm{"shm", "shm", -1}, kTcp{"tcp", "tcp", -1},
    kStriped{"striped", "tcp", 2}, kEncrypted{"encrypted", "tcp", 2, true};
inline void PrintTo(const Network& network, std::ostream* out) { *out << network.name; }

class Session {
 public:
  Session(MemoryStore& store, int rank, int size, const Network& network);
  ~Session();

  Event Start(const std::vector<JaxXhost_Spec>& specs, const CallOptions& options = {});
  Event Send(int to, const Bytes& from, const CallOptions& options = {});
  Event Receive(int from, Bytes& into, const CallOptions& options = {});
  Event Refuse(JaxXhost_Channel channel, const char* reason, const std::string& tag = "");
  Outcome Check(JaxXhost_Channel channel, const std::string& tag = "");
  void Close() { Api().Session_Close(session_); }
  std::string Stats();
  // The first `count` notices of this kind that contain `text`; fewer if they do not come.
  std::vector<std::string> Notices(JaxXhost_NoticeKind kind, const std::string& text = "",
                                   size_t count = 1);
  JaxXhost_Session* get() const { return session_; }

 private:
  const int rank_;
  JaxXhost_Session* session_ = nullptr;
  std::mutex mutex_;
  std::condition_variable noticed_;
  std::vector<std::pair<int, std::string>> notices_;
  std::thread listener_;
};

// Processes a, b and c of one job. With stripes, the stripes from a to b are up from the start.
class Cluster : public testing::TestWithParam<Network> {
 protected:
  void SetUp() override;
  // Passes a byte on a tag of its own, after which `to` has seen all that `from` said before.
  void RoundTrip(int from, int to);

  MemoryStore store;
  Session a{store, 0, 3, GetParam()}, b{store, 1, 3, GetParam()}, c{store, 2, 3, GetParam()};
  Session* const all[3] = {&a, &b, &c};
};

// The encrypted one has stripes too.
#define ON_EVERY_NETWORK(Suite) \
  using Suite = Cluster;        \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(kShm, kTcp, kEncrypted))

}  // namespace xhost::test
