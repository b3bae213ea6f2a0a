#include "cuda/jit/nvrtc.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace rapt::cuda {

Nvrtc::Nvrtc(Library library) : api{std::move(library)} {
  api.library.require_symbols();
  check(api.get_version(&version.major, &version.minor));
  int count = 0;
  check(api.count_architectures(&count));
  architectures.resize(count);
  check(api.get_architectures(architectures.data()));

  // NVRTC does not tell its patch level, but the size of its file does.
  const std::string& path = api.library.path();
  struct stat file{};
  stat(path.c_str(), &file);
  const std::size_t name_at = path.rfind('/') + 1;
  identity = text(path.substr(name_at), " ", version.name(), " ", file.st_size);

  // At its first compilation NVRTC asks the loader for this companion by name, and the wheels of
  // CUDA 13 do not tell the loader where it is. A library that is already open is found by name.
  const std::string builtins =
      text(path.substr(0, name_at), "libnvrtc-builtins.so.", version.name());
  if (stat(builtins.c_str(), &file) == 0) const Library kept_open(builtins);
}

void Nvrtc::check(NvrtcStatus status) const {
  if (status != NvrtcStatus::success)
    fail<BackendError>("NVRTC failed with ", api.get_error_string(status));
}

std::optional<int> Nvrtc::target_for(int architecture) const {
  // Machine code also runs on the later GPUs of its major version. The first of that version is
  // the safe choice: those between may be embedded chips, whose code runs nowhere else.
  for (const int target : {architecture, architecture / 10 * 10})
    if (std::find(architectures.begin(), architectures.end(), target) != architectures.end())
      return target;
  return {};
}

}  // namespace rapt::cuda
