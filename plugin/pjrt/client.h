// What a session needs of a PJRT client: its devices, buffers, events and key-value callbacks.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "connect/options.h"
#include "pjrt/abi.h"

namespace xhost::pjrt {

struct Client {
  static Result<Client> Inspect(PJRT_Client* client);

  bool cuda = false;
  int process_index = 0;
  int process_count = 1;
  std::map<int64_t, int64_t> devices;  // Global ids to JAX_XHOST_DEVICE ids.
  std::vector<Device*> local_devices;
  std::vector<int> ordinals;
};

// Null if the arguments have no callbacks.
std::shared_ptr<Store> MakeCallbackStore(const void* client_create_args);

// Keeps a buffer's memory from being freed or donated.
class HeldBuffer {
 public:
  static Result<std::unique_ptr<HeldBuffer>> Hold(PJRT_Buffer* buffer);
  ~HeldBuffer();

  PJRT_Buffer* buffer = nullptr;
  Device* device = nullptr;
  void* data = nullptr;
  uint64_t size = 0;
  std::string type;  // As in "s32[2,3]{1,0}".
};

// Each calls `done` exactly once, on any thread.
void WhenReady(Event* event, std::function<void(Failure)> done);
void WhenReady(PJRT_Buffer* buffer, std::function<void(Failure)> done);

}  // namespace xhost::pjrt
