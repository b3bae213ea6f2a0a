// What `rapt doctor` says of CUDA.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cuda/jit/nvrtc_search.hpp"  // For the Python package, which says where its wheels are.
#include "cuda/runtime/gpu.hpp"

namespace rapt::cuda {

struct LibraryReport {
  std::string path;
  std::string version;  ///< Such as "12.4". A driver's is the newest CUDA that it serves.
};

struct GpuReport {
  int index;
  std::string name;
  std::uint64_t memory_bytes;
  int multiprocessors;
  Limits limits;
  std::optional<std::string> obstacle;
};

struct Report {
  std::optional<LibraryReport> driver;
  std::optional<LibraryReport> nvrtc;  ///< Perhaps one that the driver cannot serve.
  std::vector<GpuReport> gpus;
  std::optional<std::string> cache_folder;
  std::optional<std::string> obstacle;  ///< That of `machine_obstacle`.
};

/// Works whatever is missing. It starts the driver, but makes no context.
Report report();

}  // namespace rapt::cuda
