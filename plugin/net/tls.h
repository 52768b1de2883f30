// One end of a TLS 1.3 connection with a pre-shared key. OpenSSL does the cryptography, and the
// owner moves the ciphertext.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/error.h"

struct ssl_st;

namespace xhost {

// What every TLS connection opens with.
inline constexpr char kTlsFirstByte = 0x16;

// One thread at a time. The first failure sticks.
class Tls {
 public:
  // Copies ciphertext that has arrived, and returns its size: 0 if there is none now.
  using Source = std::function<size_t(std::span<char>)>;

  // Says what to install if OpenSSL is missing.
  static Failure Load();
  // Both ends pass the same random `key`, of up to 48 bytes, and differ in `dialer`.
  static Result<std::unique_ptr<Tls>> Start(std::string key, bool dialer, Source source);
  Tls(const Tls&) = delete;
  ~Tls();

  // Yields only bytes that have been authenticated, and 0 once the source has run dry. It also
  // advances the handshake, which may add to `output`.
  Result<size_t> Read(std::span<char> into);
  // Whether the peer has proved that it has the key, and nothing has failed since.
  bool ready() const { return ready_ && !failure_; }
  // Only when ready. Encrypts all of it into `output`.
  Failure Write(std::span<const char> bytes);

  std::string output;  // Ciphertext for the owner to send and remove.

 private:
  struct Library;

  Tls(std::string key, Source source) : key_(std::move(key)), source_(std::move(source)) {}
  Error Fail();

  const std::string key_;
  const Source source_;
  ssl_st* ssl_ = nullptr;
  size_t records_ = 0;
  bool ready_ = false;
  bool starved_ = false;
  Failure failure_;
};

}  // namespace xhost
