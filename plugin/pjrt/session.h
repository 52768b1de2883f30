// The objects behind the extension's handles.
#pragma once

#include <optional>

#include "transport/nccl/resources.h"
#include "engine/engine.h"
#include "pjrt/client.h"

struct JaxXhost_Session {
  std::shared_ptr<xhost::Engine> engine;
  std::shared_ptr<xhost::cuda::Devices> devices;
  std::optional<xhost::pjrt::Client> client;
  bool uses_client_ids = false;
  int generation = xhost::ForkGeneration();

  // Splits a spec's device id into a process and an index, and checks both.
  xhost::Result<std::pair<int, int>> Locate(int64_t device) const;
};

struct JaxXhost_Event {
  std::shared_ptr<xhost::Engine> engine;
  std::shared_ptr<xhost::Call> call;
  const xhost::Message* only = nullptr;
  int generation = xhost::ForkGeneration();
};

namespace xhost {

Result<std::unique_ptr<JaxXhost_Session>> CreateSession(const JaxXhost_Session_Create_Args& args);

// What such a session would choose, as JSON.
Result<std::string> Probe(const JaxXhost_Session_Create_Args& args);

}  // namespace xhost
