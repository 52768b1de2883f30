// Hands received CUDA memory back to XLA, by making its compute stream wait for the transfer.
#pragma once

#include <span>

#include "transport/nccl/ffi_abi.h"
#include "transport/transport.h"

namespace xhost::cuda {

// The next hand-back of each of these buffers is to wait for `marks`.
void ExpectHandBack(std::span<void* const> addresses, std::vector<Mark> marks);

// The XLA FFI handler. Its results alias its arguments. It must not run from a command buffer,
// which would replay one wait for ever, so it declares no such trait.
ffi::Error* HandBack(ffi::CallFrame* frame);

}  // namespace xhost::cuda
