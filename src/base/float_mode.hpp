#pragma once

#include <cstdint>

namespace rapt {

enum class Subnormals : std::uint8_t { keep, flush };

/// While it lives, this thread rounds to nearest and traps nothing, whatever the host has set.
/// Afterwards the host has its mode and its exception flags back.
class FloatMode {
 public:
  explicit FloatMode(Subnormals subnormals) noexcept;
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode();

 private:
  std::uint64_t saved_;
};

}  // namespace rapt
