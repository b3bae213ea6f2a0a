#pragma once

#include <array>
#include <cstdio>
#include <string>

namespace rapt::cpu {

/// The first 4 KiB of a file, such as those in which Linux describes a process; empty if
/// unreadable.
inline std::string contents_of(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return {};
  std::array<char, 4096> bytes{};
  const std::size_t size = std::fread(bytes.data(), 1, bytes.size(), file);
  std::fclose(file);
  return {bytes.data(), size};
}

}  // namespace rapt::cpu
