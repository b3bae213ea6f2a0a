// What the scripted driver is to do, and what it has seen.
#pragma once

#include <cuda.h>

#include <deque>
#include <map>
#include <string>
#include <vector>

namespace rapt::test {

struct Script {
  int version = 13000;
  std::vector<int> architectures{80};  ///< One for each GPU.
  bool has_pools = true;
  bool is_capturing = false;  ///< Some thread is, in the mode that forbids unsafe calls to all.
  std::map<std::string, CUresult, std::less<>> failures;  ///< By the function's versioned name.
  std::string refused_image;

  std::vector<int> contexts;  ///< The stack of current ones, by GPU.
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  int retains = 0;
  int pushes = 0;
  std::vector<std::string> images;                    ///< Each that was offered.
  std::vector<std::string> kernels;                   ///< Each that was looked up.
  std::vector<std::vector<cuuint64_t>> mapped_sizes;  ///< Of each tensor map.
  int modules = 0;
  std::deque<int> allowed_shared_bytes;  ///< For each function, whose handle is its address here.
  int allocations = 0;

  struct Work {
    int gpu = -1;
    void* stream = nullptr;
    unsigned blocks = 0;
    unsigned threads = 0;
    unsigned shared_bytes = 0;
    int argument = 0;
  } last;
  Work last_launch;
};

}  // namespace rapt::test

extern "C" rapt::test::Script* rapt_script();
