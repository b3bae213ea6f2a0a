// A block mask as one run of bytes, which is used in place. docs/mask-format.md defines it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "mask/grid.hpp"
#include "rapt/function.hpp"

namespace rapt::mask {

/// For a layout with one extent, whose positions start at 0.
std::vector<std::byte> save(const Function& function, const Layout& layout, const Lines& lines);

/// Throws ArgumentError unless every byte is as `save` left it.
void check_intact(std::span<const std::byte> bytes);

class SavedForm {
 public:
  /// Throws ArgumentError unless the description is intact, and accounts for every byte.
  explicit SavedForm(std::span<const std::byte> bytes);
  /// This form keeps the bytes.
  explicit SavedForm(std::vector<std::byte>&& bytes);
  SavedForm(const SavedForm&) = delete;
  SavedForm& operator=(const SavedForm&) = delete;
  ~SavedForm() = default;

  std::span<const std::byte> bytes() const noexcept { return bytes_; }
  const Function& function() const noexcept { return function_; }
  const Grid& grid() const noexcept { return grid_; }

 private:
  struct Contents;

  SavedForm(std::span<const std::byte> bytes, Contents contents);

  std::vector<std::byte> owned_;
  std::span<const std::byte> bytes_;
  Function function_;
  Grid grid_;
};

}  // namespace rapt::mask
