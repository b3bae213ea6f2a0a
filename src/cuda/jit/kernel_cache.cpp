#include "cuda/jit/kernel_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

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

/// As much as could be read.
std::string contents_of(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  std::string bytes(status.st_size, '\0');
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return {};
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
  std::fclose(file);
  return bytes;
}

/// Any of them may exist, or be made by another process meanwhile.
void make_folders_of(const std::string& path) {
  for (auto end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1))
    mkdir(path.substr(0, end).c_str(), 0755);
}

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written <= 0) return false;
    bytes.remove_prefix(written);
  }
  return true;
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
  make_folders_of(path_);
  // A random name, since processes in containers, or on hosts that share a home, share numbers.
  std::string draft = path_ + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return;
  // One user may fill the cache of an image that another runs.
  fchmod(file, 0644);
  // There is no fsync: the checksum finds what a crash leaves.
  const bool is_whole = write_all(file, bytes);
  if (close(file) != 0 || !is_whole || std::rename(draft.c_str(), path_.c_str()) != 0)
    unlink(draft.c_str());
}

/// It covers the key, so a sound file under another kernel's name counts as damaged.
std::string CacheEntry::checksum(std::string_view body) const {
  Digest digest;
  digest.add(key_);
  digest.add(body);
  return digest.hexadecimal();
}

}  // namespace rapt::cuda
