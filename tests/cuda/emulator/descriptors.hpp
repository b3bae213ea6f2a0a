// Where a descriptor of wgmma finds the numbers of an operand in shared memory.
//
// An operand has 16 *steps* along the summed axis, for each of its *lines*: the rows of a, or the
// columns of b. A chunk holds eight steps of one line, or if it is transposed, eight lines of one
// step. PTX calls these K-major and MN-major.
#pragma once

#include <cstdint>

#include "emulator/complaint.hpp"
#include "emulator/services.hpp"
#include "emulator/swizzle.hpp"

namespace rapt::emulator {

class Descriptor {
 public:
  Descriptor(std::uint64_t bits, bool is_transposed) : bits_(bits), is_transposed_(is_transposed) {}

  [[nodiscard]] bool check(Complaint& complain) const {
    constexpr std::uint64_t offsets = 0x3fff'3fff'3fff;
    if ((bits_ & ~offsets) != std::uint64_t{1} << 62) {
      return complain("gives a descriptor whose mode is not the 128-byte swizzle with no offset");
    }
    const int most_in_row = is_transposed_ ? 0 : swizzle_row_bytes - 32;
    if (start() % swizzle_period > most_in_row || stride() % swizzle_period != 0 ||
        (is_transposed_ && leading() % swizzle_period != 0)) {
      return complain("gives a descriptor that is not aligned to the swizzle's 1,024 bytes");
    }
    return true;
  }

  bool is_transposed() const { return is_transposed_; }

  /// As a number of a byte in the block's allocation.
  int place_of(int line, int step) const {
    const int offset = is_transposed_
                           ? line / 64 * leading() + step / 8 * stride() +
                                 step % 8 * swizzle_row_bytes + line % 64 * 2
                           : line / 8 * stride() + line % 8 * swizzle_row_bytes + step * 2;
    return swizzled(start() + offset) - first_shared_address;
  }

 private:
  int field(int bit) const { return static_cast<int>(bits_ >> bit & 0x3fff) << 4; }
  int start() const { return field(0); }
  int leading() const { return field(16); }
  int stride() const { return field(32); }

  std::uint64_t bits_;
  bool is_transposed_;
};

}  // namespace rapt::emulator
