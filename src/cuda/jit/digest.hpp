#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/text.hpp"

namespace rapt::cuda {

/// FNV-1a in 128 bits. It guards against accidents, and not against forgery.
class Digest {
 public:
  static constexpr std::size_t digits = 32;

  /// With its length, so that moving a byte from one part to the next makes a difference.
  void add(std::string_view part) {
    mix(text(part.size(), ":"));
    mix(part);
  }

  std::string hexadecimal() const {
    std::string written;
    for (int shift = 124; shift >= 0; shift -= 4)
      written += "0123456789abcdef"[static_cast<int>(state_ >> shift) & 15];
    return written;
  }

 private:
  void mix(std::string_view bytes) {
    constexpr __uint128_t prime = (__uint128_t{1} << 88) + 0x13b;
    for (const char byte : bytes) state_ = (state_ ^ static_cast<unsigned char>(byte)) * prime;
  }

  __uint128_t state_ = (__uint128_t{0x6c62272e07bb0142} << 64) + 0x62b821756295c58d;
};

}  // namespace rapt::cuda
