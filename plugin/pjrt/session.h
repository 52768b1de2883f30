// The objects behind the extension's handles.
#pragma once

#include <cstddef>
#include <optional>

#include "engine/engine.h"
#include "pjrt/client.h"
#include "transport/nccl/resources.h"

struct JaxXhost_Session {
  std::shared_ptr<xhost::Engine> engine;
  std::shared_ptr<xhost::cuda::Devices> devices;
  std::optional<xhost::pjrt::Client> client;
  bool uses_client_ids = false;
  int generation = xhost::ForkGeneration();

  // How a session from Session_Join numbers its processes.
  struct Joined {
    int process_index;
    int first_guest;
    int num_guests;
    int first_peer;  // The engine's number for the first guest.
  };
  std::optional<Joined> joined;

  // The engine's number for one of this session's processes, or -1 if it has none.
  int ToEngine(int64_t process) const;
  // The reverse, for a peer.
  int FromEngine(int peer) const;
  // Splits a spec's device id into the engine's number for its process and an index.
  xhost::Result<std::pair<int, int>> Locate(int64_t device) const;
};

struct JaxXhost_Event {
  std::shared_ptr<xhost::Engine> engine;
  std::shared_ptr<xhost::Call> call;
  const xhost::Message* only = nullptr;
  // Of a bind_later call: what Event_Bind needs. It is a copy, as events may outlive their session.
  std::shared_ptr<const JaxXhost_Session> session;
  std::vector<JaxXhost_Channel> channels;
  int generation = xhost::ForkGeneration();
};

namespace xhost {

// The size of version 1's arguments. The two functions below take any from that up.
inline constexpr size_t kLeastSessionArgs = offsetof(JaxXhost_Session_Create_Args, ports);

Result<std::unique_ptr<JaxXhost_Session>> CreateSession(const JaxXhost_Session_Create_Args& args);

// Sets the outputs of `args`, and returns this process's card.
Result<std::string> JoinSession(JaxXhost_Join_Args& args);

// What such a session would choose, as JSON.
Result<std::string> Probe(const JaxXhost_Session_Create_Args& args);

}  // namespace xhost
