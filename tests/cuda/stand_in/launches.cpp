// From cuLaunchKernel to the emulator.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <limits>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "emulator/launch.hpp"
#include "stand_in/answer.hpp"
#include "stand_in/modules.hpp"
#include "stand_in/streams.hpp"

namespace rapt::stand_in {
namespace {

struct alignas(64) ParameterChunk {
  char bytes[64];
};

struct BankTotals {
  std::int64_t phases = 0;
  std::int64_t conflicts = 0;
};

/// By kernel, file and line.
using BankUse = std::map<std::tuple<std::string, std::string, int>, BankTotals>;

/// Each run takes its own order of blocks and warps, so a result that depends on it will differ.
constinit std::uint32_t runs = 0;

void require_fit(const Function& function, unsigned blocks, unsigned threads,
                 unsigned shared_bytes) {
  require(function.gpu == &current_gpu(), CUDA_ERROR_INVALID_HANDLE,
          "the function belongs to another context");
  require(blocks >= 1 && blocks <= std::numeric_limits<std::int32_t>::max(),
          CUDA_ERROR_INVALID_VALUE, "a grid cannot have " + std::to_string(blocks) + " blocks");
  require(threads >= 1 && threads <= most_threads, CUDA_ERROR_INVALID_VALUE,
          "a block cannot have " + std::to_string(threads) + " threads");
  require(std::cmp_less_equal(threads, function.entry.max_threads), CUDA_ERROR_INVALID_VALUE,
          std::to_string(threads) + " threads exceed the kernel's launch bounds");
  require(std::cmp_less_equal(shared_bytes, function.most_shared_bytes), CUDA_ERROR_INVALID_VALUE,
          "the kernel may have " + std::to_string(function.most_shared_bytes) +
              " bytes of shared memory, not " + std::to_string(shared_bytes));
  require(threads % emulator::warp_size == 0, CUDA_ERROR_NOT_SUPPORTED,
          "the emulator runs only whole warps");
}

/// Unlike a GPU's, a fault is told once and leaves the context usable, so that other tests go on.
void run(const std::string& kernel, const emulator::Launch& launch) {
  const emulator::Outcome outcome = emulator::run(launch);
  if (outcome.fault) {
    const std::string message = kernel + ": " + *outcome.fault;
    std::fprintf(stderr, "%s\n", message.c_str());  // Whoever waits may be a destructor.
    throw Refusal(CUDA_ERROR_LAUNCH_FAILED, message);
  }
  for (const emulator::LineUse& use : outcome.bank_use) {
    BankTotals& totals = lasting<BankUse>()[{kernel, use.line.file, use.line.number}];
    totals.phases += use.phases;
    totals.conflicts += use.conflicts;
  }
}

}  // namespace
}  // namespace rapt::stand_in

using namespace rapt::stand_in;

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  return answer([&] {
    const Function& function = function_of(handle);
    require_fit(function, blocks, threads, shared_bytes);
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1, CUDA_ERROR_NOT_SUPPORTED,
            "the emulator runs only grids and blocks of one dimension");
    require(parameters != nullptr && extra == nullptr, CUDA_ERROR_INVALID_VALUE,
            "the kernel takes one parameter, through `parameters`");

    // As a real driver does, this trusts the kernel for the size. ASan sees if the caller has less.
    const std::size_t bytes = function.entry.parameter_bytes;
    std::vector<ParameterChunk> parameter(bytes / sizeof(ParameterChunk) + 1);
    std::memcpy(parameter.data(), parameters[0], bytes);
    send(stream, [function, parameter, blocks, threads, shared_bytes] {
      run(function.name, {.entry = function.entry,
                          .parameter = parameter.data(),
                          .blocks = blocks,
                          .threads = static_cast<int>(threads),
                          .shared_bytes = static_cast<int>(shared_bytes),
                          .architecture = function.architecture,
                          .is_sm_90a = function.is_sm_90a,
                          .seed = ++runs});
    });
    count(Event::launch);
  });
}

void rapt_stand_in_take_bank_use(BankVisitor visit, void* visitor) {
  BankUse taken;
  answer([&] { taken.swap(lasting<BankUse>()); });
  for (const auto& [place, totals] : taken) {
    const auto& [kernel, file, line] = place;
    visit(visitor, kernel.c_str(), file.c_str(), line, totals.phases, totals.conflicts);
  }
}
