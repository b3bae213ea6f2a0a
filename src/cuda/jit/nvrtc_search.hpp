// Finds a copy of NVRTC whose code the driver can load.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/jit/nvrtc.hpp"

namespace rapt::cuda {

/// Adds folders to the search for NVRTC, before any toolkit's. They need not exist. It opens
/// nothing, and has no effect once the search has been made.
void set_nvrtc_folders(std::vector<std::string> folders);

/// The folders that were set, and then the toolkits'. An empty name stands for wherever the loader
/// looks.
std::vector<std::string> nvrtc_folders();

struct FoundNvrtc {
  std::optional<Nvrtc> nvrtc{};           ///< With an obstacle, it is one that is too new.
  std::optional<std::string> obstacle{};  ///< What is wrong, and how to mend it.
};

/// Takes what RAPT_NVRTC names. Without that, it takes the first copy that the driver serves: one
/// that the process has loaded, or else one in `folders`. With no driver, any copy will do.
FoundNvrtc search_for_nvrtc(std::optional<Version> driver_version,
                            const std::vector<std::string>& folders);

/// The result of one search, made at the first call, for this machine's driver.
const FoundNvrtc& found_nvrtc();

/// How to get an NVRTC of one major version, as the end of a sentence.
std::string advice_on_installing_nvrtc(int major);

}  // namespace rapt::cuda
