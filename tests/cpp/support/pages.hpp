// Memory in which a stray access is a fault, with or without a sanitizer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace rapt::test {

std::size_t page_bytes();

/// Which end of a buffer touches an inaccessible page.
enum class Edge : std::uint8_t { front, back };

/// Zeroed bytes between two inaccessible pages. Only those that are written take up memory.
class Pages {
 public:
  explicit Pages(std::size_t bytes, Edge edge = Edge::back);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;
};

/// Makes whole pages inaccessible.
void forbid(void* first, std::size_t bytes);

}  // namespace rapt::test
