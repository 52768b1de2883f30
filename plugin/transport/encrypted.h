// A stream whose bytes travel as TLS records in another.
#pragma once

#include <memory>
#include <string>

#include "transport/stream.h"

namespace xhost {

// Reading advances the handshake, and nothing can be written until that is over. Bytes that are not
// the peer's make Read fail with JaxXhost_Mismatch.
Result<std::unique_ptr<Stream>> Encrypt(std::unique_ptr<Stream> wire, std::string key, bool dialer);

}  // namespace xhost
