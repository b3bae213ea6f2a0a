// Compiled kernels on disk. The cache only saves time, so none of its failures is an error.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cuda/jit/compiler.hpp"

namespace rapt::cuda {

/// RAPT_CACHE_DIR, or else rapt in XDG_CACHE_HOME, or else in ~/.cache. None without a home.
std::optional<std::string> cache_folder();

/// The place of one kernel. Its file holds the cubin, a null, the compiler's log and a checksum,
/// and appears whole, by renaming. So any number of threads and processes may use it at once, with
/// no lock.
class CacheEntry {
 public:
  explicit CacheEntry(const Recipe& recipe);

  /// Empty if there is no cache.
  const std::string& path() const { return path_; }

  /// None if the file is absent or damaged.
  std::optional<Compiled> read() const;

  /// Replaces whatever was there.
  void write(const Compiled& compiled) const;

 private:
  std::string checksum(std::string_view body) const;

  std::string key_;
  std::string path_;
};

}  // namespace rapt::cuda
