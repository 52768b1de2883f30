// Building messages, and making a peer's text safe to show.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

#include "base/error.h"

namespace xhost {

template <class... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

// One line of valid UTF-8, cut after about `limit` bytes. Control characters, direction overrides
// and broken encodings become \xNN.
std::string Printable(std::string_view text, size_t limit = 2000);

// Printable(text) as a JSON string.
std::string Json(std::string_view text);

Result<std::string> RandomHex(size_t digits);

// Detects accidental differences. It is no defence against a peer that wants a collision.
struct Digest {
  uint64_t a = 0x243f6a8885a308d3;
  uint64_t b = 0x13198a2e03707344;

  void Mix(uint64_t word) {
    a = (a ^ word) * 0x9e3779b97f4a7c15;
    a ^= a >> 32;
    b = (b + word) * 0xd6e8feb86659fd93;
    b ^= b >> 29;
  }
  void Mix(std::string_view text);
  bool operator==(const Digest&) const = default;
};

}  // namespace xhost
