#include "cuda/jit/kernel_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/text.hpp"
#include "cuda/jit/digest.hpp"
#include "cuda/runtime/library.hpp"

namespace rapt::cuda {
namespace {

std::string key_of(const Recipe& recipe) {
  Digest digest;
  digest.add(recipe.compiler);
  digest.add(text(recipe.architecture, recipe.source.is_specific ? "a" : ""));
  digest.add(recipe.source.kernel);
  digest.add(recipe.source.text);
  for (const std::string& option : recipe.options) digest.add(option);
  for (const Header& header : recipe.headers) {
    digest.add(header.name);
    digest.add(header.text);
  }
  return digest.hexadecimal();
}

/// As much of a regular file as could be read. Opening anything else, such as a pipe, could block.
std::string contents_of(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  std::string bytes(error ? 0 : size, '\0');
  if (bytes.empty()) return bytes;
  std::ifstream file(path, std::ios::binary);
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

/// `create_directories` takes no mode, and a loose umask must not let others plant kernels.
void make_folders(const std::filesystem::path& folder) {
  if (folder.has_relative_path()) make_folders(folder.parent_path());
  mkdir(folder.c_str(), 0755);
}

}  // namespace

std::optional<std::string> cache_folder() {
  if (auto chosen = setting("RAPT_CACHE_DIR")) return chosen;
  // The specification of XDG_CACHE_HOME says to ignore a relative path.
  if (const auto caches = setting("XDG_CACHE_HOME"); caches && caches->starts_with('/'))
    return *caches + "/rapt";
  if (const auto home = setting("HOME")) return *home + "/.cache/rapt";
  return {};
}

CacheEntry::CacheEntry(const Recipe& recipe) : key_(key_of(recipe)) {
  if (const auto folder = cache_folder())
    path_ = text(*folder, "/", recipe.source.kernel, "-", key_, ".cubin");
}

std::optional<Compiled> CacheEntry::read() const {
  const std::string bytes = contents_of(path_);
  if (bytes.size() < Digest::digits) return {};
  const std::string_view body(bytes.data(), bytes.size() - Digest::digits);
  if (!bytes.ends_with(checksum(body))) return {};
  const std::size_t null = body.rfind('\0');
  return Compiled{std::string(body.substr(0, null)), std::string(body.substr(null + 1))};
}

void CacheEntry::write(const Compiled& compiled) const {
  if (path_.empty()) return;
  std::string bytes = compiled.cubin + '\0' + compiled.log;
  bytes += checksum(bytes);
  make_folders(std::filesystem::path(path_).parent_path());
  // The name is random, since processes in containers, or on hosts that share a home, share ids.
  std::string draft = path_ + ".XXXXXX";
  const int descriptor = mkostemp(draft.data(), O_CLOEXEC);
  if (descriptor < 0) return;
  // One user may fill the cache of an image that another runs.
  fchmod(descriptor, 0644);
  close(descriptor);
  // There is no fsync: the checksum finds what a crash leaves.
  std::ofstream file(draft, std::ios::binary);
  file.write(bytes.data(), std::ssize(bytes));
  file.close();
  std::error_code error;
  if (file) std::filesystem::rename(draft, path_, error);
  if (!file || error) std::filesystem::remove(draft, error);
}

/// The checksum covers the key, so a sound file under another kernel's name counts as damaged.
std::string CacheEntry::checksum(std::string_view body) const {
  Digest digest;
  digest.add(key_);
  digest.add(body);
  return digest.hexadecimal();
}

}  // namespace rapt::cuda
