#include "emulator/launch.hpp"

#include <cfenv>
#include <list>
#include <numeric>
#include <random>

#include "emulator/block.hpp"

namespace rapt::emulator {
namespace {

constexpr int most_resident = 3;
constexpr unsigned longest_turn = 64;  // In rounds of a block's warps.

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

std::string deadlock_of(const std::list<Block>& blocks) {
  std::string text = "no thread can go on";
  for (const Block& block : blocks) {
    for (const std::string& waiter : block.waiters()) text += "\n" + waiter;
  }
  return text;
}

}  // namespace

Outcome run(const Launch& launch) {
  // A step that shares no factor with the count visits every block, and needs no list of them.
  std::mt19937 random(launch.seed);
  const std::uint64_t first = random() % launch.blocks;
  std::uint64_t step = random() % launch.blocks;
  while (std::gcd(step, std::uint64_t{launch.blocks}) != 1) ++step;

  const DefaultArithmetic arithmetic;
  Sites sites;
  Banks banks(sites);
  std::list<Block> resident;
  std::uint64_t begun = 0;
  const auto begin = [&](Block& block) { block.begin((first + begun++ * step) % launch.blocks); };
  for (int slot = 0; slot < (launch.is_sm_90a ? most_resident : 1) && begun < launch.blocks;
       ++slot) {
    begin(resident.emplace_back(launch, slot, sites, banks));
  }

  while (!resident.empty()) {
    bool has_moved = false;
    for (auto block = resident.begin(); block != resident.end();) {
      for (auto rounds = 1 + random() % longest_turn; rounds > 0 && block->advance(); --rounds) {
        has_moved = true;
      }
      if (block->fault()) return {block->fault(), {}};
      if (block->has_ended() && begun < launch.blocks) begin(*block);
      block = block->has_ended() ? resident.erase(block) : std::next(block);
    }
    if (!has_moved) return {deadlock_of(resident), {}};
  }
  return {std::nullopt, banks.use()};
}

}  // namespace rapt::emulator
