// The entry points of the simulated libnccl.so.2, and its per-thread groups.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>
#include <set>
#include <utility>

#include "communicator.h"
#include "ledger.h"

namespace xhost::cuda {
namespace {

using namespace sim;
using Shared = std::shared_ptr<Communicator>;

constexpr int kVersion = 23007;
constexpr int kMostCtas = 64;
constexpr char kIdPrefix[] = "xhost-sim-";

struct Group {
  int depth = 0;
  NcclResult error = kNcclSuccess;
  std::vector<std::pair<Shared, Kernel>> kernels;

  ~Group() {
    if (depth == 0) return;
    Lock lock = Acquire();
    Violation("a thread ended inside an NCCL group");
  }
};

thread_local Group group;

Registry<NcclComm, Shared>& Communicators() {
  static auto& communicators = *new Registry<NcclComm, Shared>("communicator");
  return communicators;
}

NcclResult Refuse(NcclResult result, const std::string& message) {
  Violation(message);
  return result;
}

Shared Find(const std::string& function, NcclComm handle) {
  Shared* found = Communicators().Find(handle, function);
  if (!found) return nullptr;
  if ((*found)->user && (*found)->user != std::this_thread::get_id()) {
    Violation(function + ": another thread is using the communicator");
  }
  return *found;
}

void OpenGroup() {
  if (group.depth++ == 0) Count("live.open_groups");
}

NcclResult CloseGroup(Lock& lock) {
  if (--group.depth > 0) return kNcclSuccess;
  Count("live.open_groups", -1);
  auto kernels = std::exchange(group.kernels, {});
  const NcclResult error = std::exchange(group.error, kNcclSuccess);
  for (auto& [communicator, kernel] : kernels) {
    if (error) {
      communicator->Fail(error);
    } else {
      communicator->Submit(std::move(kernel));
    }
  }
  NcclResult result = error;
  for (auto& [communicator, kernel] : kernels) {
    if (!result) result = communicator->blocking() ? communicator->Finish(lock) : kNcclInProgress;
    communicator->user.reset();
  }
  return result;
}

NcclResult Append(const std::string& function, const Shared& communicator, Message message,
                  int type, int peer, CuStream handle) {
  auto* stream = Streams().Find(handle, function);
  if (!stream) return kNcclInvalidArgument;
  if (communicator->error()) return communicator->error();
  if (communicator->in_progress()) {
    return Refuse(kNcclInvalidArgument, function + ": the communicator is still in progress");
  }
  if (type != kNcclUint8 || peer != 1 - communicator->rank()) {
    return Refuse(kNcclInvalidArgument, function + ": not bytes for the other rank");
  }
  if (message.size == 0) {
    Violation(function + ": zero bytes, which NCCL does not drop");
  } else if (!ledger::CheckBounds(function, message.address, message.size)) {
    return kNcclInvalidArgument;
  } else if (!ledger::IsOn(message.address, communicator->device())) {
    return Refuse(kNcclInvalidArgument, function + ": the buffer is another device's");
  }
  if ((*stream)->device() != communicator->device()) {
    return Refuse(kNcclInvalidArgument, function + ": the stream is another device's");
  }

  auto entry = std::find_if(group.kernels.begin(), group.kernels.end(),
                            [&](const auto& other) { return other.first == communicator; });
  if (entry == group.kernels.end()) {
    entry = group.kernels.insert(entry, {communicator, {*stream, {}}});
  } else if (entry->second.stream != *stream) {
    return Refuse(kNcclInvalidUsage, function + ": two streams for one communicator in a group");
  }
  entry->second.messages.push_back(message);
  communicator->user = std::this_thread::get_id();
  return kNcclSuccess;
}

NcclResult Post(const char* function, Message message, int type, int peer, NcclComm handle,
                CuStream stream) {
  Lock lock = EnterDriver();
  const std::optional<int> planted = Injected(function);
  const Shared communicator = Find(function, handle);
  OpenGroup();
  NcclResult result = kNcclInvalidArgument;
  if (communicator) {
    result = planted ? *planted : Append(function, communicator, message, type, peer, stream);
    if (result) communicator->Fail(result);
  }
  if (result) group.error = result;
  const NcclResult closed = CloseGroup(lock);
  return result ? result : closed;
}

}  // namespace

NcclResult ncclGetVersion(int* version) {
  Lock lock = Acquire();
  if (auto planted = Injected(__func__)) return *planted;
  *version = kVersion;
  return kNcclSuccess;
}

const char* ncclGetErrorString(NcclResult) { return "simulated NCCL error"; }

const char* ncclGetLastError(NcclComm) { return ""; }

NcclResult ncclGetUniqueId(NcclId* id) {
  Lock lock = Acquire();
  if (auto planted = Injected(__func__)) return *planted;
  std::random_device entropy;  // Not seeded: ids must differ between processes.
  std::string name = kIdPrefix;
  for (int word = 0; word < 4; ++word) name += std::to_string(entropy());
  *id = {};
  name.copy(id->bytes, sizeof id->bytes - 1);
  // Like a real id it holds zeros, so one that was passed on as a C string is noticed.
  id->bytes[sizeof id->bytes - 1] = 1;
  return kNcclSuccess;
}

NcclResult ncclCommInitRankConfig(NcclComm* handle, int ranks, NcclId id, int rank,
                                  NcclConfig* config) {
  static auto& used = *new std::set<std::pair<std::string, int>>;
  Lock lock = EnterDriver();
  *handle = nullptr;
  if (auto planted = Injected(__func__)) return *planted;
  auto refuse = [](const char* why) {
    return Refuse(kNcclInvalidUsage, std::string("ncclCommInitRankConfig: ") + why);
  };
  const std::string name(id.bytes, strnlen(id.bytes, sizeof id.bytes));
  if (!CurrentDevice()) return refuse("no context is current");
  if (group.depth > 0) return refuse("inside a group");
  if (ranks != 2 || rank < 0 || rank > 1) return refuse("only two ranks are simulated");
  if (!config || config->magic != NcclConfig().magic) return refuse("bad configuration");
  if (!name.starts_with(kIdPrefix) || id.bytes[sizeof id.bytes - 1] != 1) return refuse("bad id");
  if (!used.emplace(name, rank).second) return refuse("the id was used before");

  const int ctas = config->max_ctas == NcclConfig().max_ctas ? kMostCtas : config->max_ctas;
  if (ctas < 1) return refuse("maxCTAs is not positive");
  Global().counters["max_ctas"] = ctas;

  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  const bool blocking = forced ? std::atoi(forced) != 0 : config->blocking != 0;
  auto communicator = std::make_shared<Communicator>(name, rank, *CurrentDevice(), blocking);
  *handle = Communicators().Add(communicator);
  communicator->Connect();
  return blocking ? communicator->Finish(lock) : kNcclInProgress;
}

NcclResult ncclCommGetAsyncError(NcclComm handle, NcclResult* state) {
  Lock lock = Acquire();
  if (auto planted = Injected(__func__)) return *planted;
  const Shared communicator = Find(__func__, handle);
  if (!communicator) return kNcclInvalidArgument;
  *state = communicator->Poll(lock);
  return kNcclSuccess;
}

NcclResult ncclCommAbort(NcclComm handle) {
  if (!handle) return kNcclSuccess;
  Lock lock = Acquire();
  const Shared communicator = Find(__func__, handle);
  if (!communicator) return kNcclInvalidArgument;
  if (group.depth > 0) Violation("ncclCommAbort: inside a group");
  // NCCL restores the thread's device afterwards, which is device 0 on a thread that chose none.
  if (!CurrentDevice()) Violation("ncclCommAbort: no context is current, so one is made on GPU 0");
  Count("live.aborts");
  Communicators().Remove(handle);
  communicator->Abort(lock);
  Count("live.aborts", -1);
  return Injected(__func__).value_or(kNcclSuccess);
}

NcclResult ncclGroupStart() {
  Lock lock = Acquire();
  if (auto planted = Injected(__func__)) return *planted;
  OpenGroup();
  return kNcclSuccess;
}

NcclResult ncclGroupEnd() {
  Lock lock = Acquire();
  if (group.depth == 0) return Refuse(kNcclInvalidUsage, "ncclGroupEnd: no group is open");
  if (auto planted = Injected(__func__)) group.error = *planted;
  return CloseGroup(lock);
}

NcclResult ncclSend(const void* data, size_t count, int type, int peer, NcclComm communicator,
                    CuStream stream) {
  const Message message{true, reinterpret_cast<uintptr_t>(data), count};
  return Post(__func__, message, type, peer, communicator, stream);
}

NcclResult ncclRecv(void* data, size_t count, int type, int peer, NcclComm communicator,
                    CuStream stream) {
  const Message message{false, reinterpret_cast<uintptr_t>(data), count};
  return Post(__func__, message, type, peer, communicator, stream);
}

}  // namespace xhost::cuda
