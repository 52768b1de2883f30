#include "memory/accumulate.h"

#include <bit>
#include <cstring>

#include "jax_xhost/extension.h"

namespace xhost {
namespace {

// Both 16-bit formats add in float and round to nearest even, which equals adding natively.
struct BFloat16 {
  uint16_t bits;

  float Widen() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  BFloat16 operator+(BFloat16 other) const {
    float sum = Widen() + other.Widen();
    auto wide = std::bit_cast<uint32_t>(sum);
    if (sum != sum) return {static_cast<uint16_t>(wide >> 16 | 0x40)};
    return {static_cast<uint16_t>((wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }
};

struct Float16 {
  uint16_t bits;

  float Widen() const {
    uint32_t magnitude = bits & 0x7fff;
    float value = magnitude >= 0x7c00 ? std::bit_cast<float>(magnitude << 13 | 0x7f800000)
                  : magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f
                                      : std::bit_cast<float>((magnitude << 13) + (112u << 23));
    return bits & 0x8000 ? -value : value;
  }
  Float16 operator+(Float16 other) const {
    auto wide = std::bit_cast<uint32_t>(Widen() + other.Widen());
    uint32_t magnitude = wide & 0x7fffffff;
    uint32_t narrow;
    if (magnitude > 0x7f800000) {
      narrow = 0x7e00;
    } else if (magnitude >= 143u << 23) {  // 65,536 and up.
      narrow = 0x7c00;
    } else if (magnitude < 113u << 23) {  // A subnormal sum is exact.
      narrow = static_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p24f);
    } else {
      narrow = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    return {static_cast<uint16_t>(narrow | (wide >> 16 & 0x8000))};
  }
};

template <class T>
void Add(char* out, const char* in, size_t bytes, const uint8_t*) {
  for (size_t i = 0; i < bytes; i += sizeof(T)) {
    T old, added;
    std::memcpy(&old, out + i, sizeof(T));
    std::memcpy(&added, in + i, sizeof(T));
    auto sum = static_cast<T>(old + added);
    std::memcpy(out + i, &sum, sizeof(T));
  }
}

void AddByTable(char* out, const char* in, size_t bytes, const uint8_t* table) {
  for (size_t i = 0; i < bytes; ++i) {
    out[i] =
        static_cast<char>(table[static_cast<uint8_t>(out[i]) << 8 | static_cast<uint8_t>(in[i])]);
  }
}

}  // namespace

Adder FindAdder(int mode, int bits) {
  if (mode == JaxXhost_AddInteger) {
    if (bits == 8) return Add<uint8_t>;
    if (bits == 16) return Add<uint16_t>;
    if (bits == 32) return Add<uint32_t>;
    if (bits == 64) return Add<uint64_t>;
  } else if (mode == JaxXhost_AddFloat) {
    if (bits == 16) return Add<Float16>;
    if (bits == 32) return Add<float>;
    if (bits == 64) return Add<double>;
  } else if (mode == JaxXhost_AddComplex) {
    if (bits == 64) return Add<float>;
    if (bits == 128) return Add<double>;
  } else if (mode == JaxXhost_AddBFloat16 && bits == 16) {
    return Add<BFloat16>;
  } else if (mode == JaxXhost_AddByTable && bits <= 8) {
    return AddByTable;
  }
  return nullptr;
}

}  // namespace xhost
