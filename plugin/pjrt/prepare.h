// Checks the arguments of CrossHostTransferBuffers, and sorts its specs into one message for each
// channel and one for the local copies.
#pragma once

#include "pjrt/session.h"

namespace xhost {

struct Prepared {
  std::shared_ptr<Call> call;
  std::vector<const Message*> message_of_spec;  // Only if the caller wants an event for each.
  // Each of these is one of the call's unmet dependencies.
  std::vector<PJRT_Buffer*> buffers;
  std::vector<pjrt::Event*> events;
};

Result<Prepared> Prepare(const JaxXhost_Session& session, const JaxXhost_Transfer_Args& args);

// The point that a stream of one of this process's devices has reached.
Result<Mark> MarkOf(const JaxXhost_Session& session, const JaxXhost_Dependency& stream);

}  // namespace xhost
