// The threads of a block, and the places where they meet.
//
// The lanes of a warp run one after another, each until it reaches an operation of the whole warp
// or block. A warp runs on alone until it reaches `sync_block`, which is as far ahead as it could
// get.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "emulator/banks.hpp"
#include "emulator/launch.hpp"
#include "emulator/matrices.hpp"
#include "emulator/shared_memory.hpp"
#include "emulator/sites.hpp"

namespace rapt::emulator {

enum class Operation : std::uint8_t {
  exit,
  sync_block,
  sync_warp,
  ballot,
  from_lane,
  load_matrices,
  load_matrices_transposed,
  multiply_float16,
  multiply_bfloat16,
};

/// What the lanes of the running warp bring to an operation, and take from it.
struct Operands {
  std::array<std::uint64_t, warp_size> offered;
  std::array<int, warp_size> places;  ///< A lane to read from, or a row in shared memory.
  std::array<Fragments, warp_size> fragments;
  std::array<std::uint32_t*, warp_size> destinations;
  std::array<std::uint64_t, warp_size> received;
};

/// Runs the blocks of one launch.
class Block {
 public:
  explicit Block(const Launch& launch);

  /// Returns the fault, if there is one.
  std::optional<std::string> run(std::uint32_t index);
  std::vector<LineUse> bank_use() const { return banks_.use(); }

  // The rest is called by the running thread. What finds a fault does not return.

  static Block& running() { return *running_; }

  std::uint32_t index() const { return index_; }
  int thread() const { return warp_ * warp_size + lane_; }
  int lane() const { return lane_; }
  Operands& operands() { return operands_; }

  /// Returns when every lane has arrived, and the operation is done.
  void meet(Operation operation, const Line& line);

  void load(void* to, int from, int bytes, const Line& line);
  void store(int to, const void* from, int bytes, const Line& line);
  void start_copy(int to, const void* contents, int bytes, const Line& line);
  void commit_copies() { ++threads_[thread()].groups; }
  void await_copies(int pending);

  void require(bool condition, const Line& line, const char* complaint) {
    if (!condition) fail(line, complaint);
  }
  void require_ampere(const Line& line) {
    require(launch_.architecture >= 80, line, "uses an instruction that came with sm_80");
  }
  void require_ada(const Line& line) {
    require(launch_.architecture >= 89, line, "uses an instruction that came with sm_89");
  }

 private:
  /// It lands as late as it may: when its thread waits for it.
  struct Copy {
    std::array<std::byte, 16> contents;
    int to;
    int group;
    Site site;
  };

  struct Thread {
    void* fiber = nullptr;
    Operation operation = Operation::exit;
    Line line{};
    int groups = 0;  ///< Those committed.
    std::vector<Copy> copies;
  };

  static void run_thread();

  Party party() const { return {static_cast<std::int8_t>(warp_), static_cast<std::int8_t>(lane_)}; }
  Thread& first_of(int warp) { return threads_[static_cast<std::size_t>(warp) * warp_size]; }
  void fail(const Line& line, const char* complaint);
  void report(const Line& line, int thread, const std::string& complaint);

  void run_warp(int warp);
  void require_together(int a, int b);
  void perform(Operation operation, const Line& line);
  void load_matrices(bool transposed, const Line& line);

  static inline Block* running_ = nullptr;

  const Launch& launch_;
  std::minstd_rand random_;
  Sites sites_;
  SharedMemory shared_;
  Banks banks_{sites_};
  std::vector<Thread> threads_;
  Operands operands_{};
  std::optional<std::string> fault_;

  void* scheduler_ = nullptr;
  std::uint32_t index_ = 0;
  int warp_ = 0;
  int lane_ = 0;
  int lane_order_ = 0;  ///< The nth lane to run is n ^ lane_order_.
};

}  // namespace rapt::emulator
