#include "emulator/launch.hpp"

#include <cfenv>
#include <numeric>
#include <random>

#include "emulator/block.hpp"

namespace rapt::emulator {
namespace {

/// A GPU does not inherit the way in which the host's thread rounds, or flushes small numbers.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

}  // namespace

Outcome run(const Launch& launch) {
  // A step that shares no factor with the count visits every block, and needs no list of them.
  std::mt19937 random(launch.seed);
  const std::uint64_t first = random() % launch.blocks;
  std::uint64_t step = random() % launch.blocks;
  while (std::gcd(step, std::uint64_t{launch.blocks}) != 1) ++step;

  const DefaultArithmetic arithmetic;
  Block block(launch);
  Outcome outcome;
  for (std::uint64_t nth = 0; nth < launch.blocks && !outcome.fault; ++nth) {
    outcome.fault = block.run((first + nth * step) % launch.blocks);
  }
  outcome.bank_use = block.bank_use();
  return outcome;
}

}  // namespace rapt::emulator
