// The threads of a block, and the places where they meet.
//
// The lanes of a warp run one after another, each until it has to wait: for an mbarrier or a
// counter, or for the other threads of an operation. A warp runs on alone until it needs another
// warp, which is as far ahead as it could get.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "emulator/banks.hpp"
#include "emulator/bulk_stores.hpp"
#include "emulator/clocks.hpp"
#include "emulator/complaint.hpp"
#include "emulator/copies.hpp"
#include "emulator/fiber.hpp"
#include "emulator/launch.hpp"
#include "emulator/memory_barriers.hpp"
#include "emulator/named_barriers.hpp"
#include "emulator/operations.hpp"
#include "emulator/products.hpp"
#include "emulator/registers.hpp"
#include "emulator/shared_memory.hpp"
#include "emulator/sites.hpp"

namespace rapt::emulator {

/// Runs blocks of one launch, one after another.
class Block {
 public:
  /// Blocks that are resident together have different slots.
  Block(const Launch& launch, int slot, Sites& sites, Banks& banks);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() = default;

  void begin(std::uint32_t index);

  /// Gives the warps a turn each. Returns whether any could go on.
  bool advance();

  bool has_ended() const { return live_warps_.empty(); }
  const std::optional<std::string>& fault() const { return fault_; }

  /// One text for each place at which threads wait.
  std::vector<std::string> waiters() const;

  // The rest is called by the running thread. What finds a fault does not return.

  static Block& running() { return *running_; }

  const Launch& launch() const { return launch_; }
  std::uint32_t index() const { return index_; }
  int thread() const { return warp_ * warp_size + lane_; }
  int lane() const { return lane_; }
  Operands& operands() { return warps_[warp_].operands; }
  Request& request() { return requests_[thread()]; }
  Site site_of(const Line& line, int bytes) { return sites_.find(line, bytes); }

  Complaint& complaint() { return complaint_; }
  Clocks& clocks() { return clocks_; }
  Copies& copies() { return copies_; }
  MemoryBarriers& barriers() { return barriers_; }
  BulkStores& bulk_stores() { return bulk_stores_; }

  /// Returns when all the threads of the operation have arrived, and it is done.
  void meet(Operation operation, const Line& line);

  void load(void* to, int from, int bytes, const Line& line);
  void store(int to, const void* from, int bytes, const Line& line);
  void start_copy(int to, const void* contents, int bytes, const Line& line);

  void require(bool condition, const Line& line, const char* complaint) {
    if (!condition) fail(line, complaint);
  }
  /// For the result of a part that leaves a complaint.
  void check(bool is_allowed, const Line& line) { require(is_allowed, line, complaint_.text()); }
  void require_ampere(const Line& line) {
    require(launch_.architecture >= 80, line, "uses an instruction that came with sm_80");
  }
  void require_ada(const Line& line) {
    require(launch_.architecture >= 89, line, "uses an instruction that came with sm_89");
  }

 private:
  struct Thread {
    void* fiber = nullptr;
    Operation operation = Operation::exit;
    Line line{};
  };

  /// If no lane is ready or waiting, all are at one operation that needs other warps.
  struct Warp {
    Lanes ready = 0;
    Lanes waiting = 0;  ///< Each for an mbarrier or a counter.
    Operands operands{};
  };

  static void run_thread();

  Stack& stack_of(int thread) const;
  const Thread& first_of(int warp) const { return threads_[std::size_t{warp_size} * warp]; }
  std::optional<Operation> held_at(int warp) const;
  void* take_next_lane();

  void wake_lanes(int warp);
  void run_warp(int warp);
  bool pass_block_barrier();
  void require_nothing_in_flight();

  void perform(Operation operation, const Line& line);
  void load_matrices(bool transposed, const Line& line);
  void store_matrices(const Line& line);
  void meet_at_named_barrier(bool waits, const Line& line);
  void meet_in_warpgroup(int group);
  bool perform_in_warpgroup(int group, Operation operation, const Line& line);

  void require_together(int a, int b);
  void require_same_request(int first, int count);
  void fail(const Line& line, const char* complaint);
  void report(const Line& line, int thread, const std::string& complaint);
  std::string sentence(const Line& line, int thread, const std::string& predicate) const;
  std::string awaited_by(int thread) const;

  static inline Block* running_ = nullptr;

  const Launch& launch_;
  int slot_;
  std::minstd_rand random_;
  Sites& sites_;
  Banks& banks_;

  Complaint complaint_;
  Clocks clocks_{launch_.threads};
  SharedMemory shared_{launch_.shared_bytes, sites_, clocks_, complaint_};
  Copies copies_{launch_.threads, clocks_, shared_};
  MemoryBarriers barriers_{sites_, clocks_, shared_, copies_, complaint_};
  NamedBarriers named_barriers_{clocks_, complaint_};
  BulkStores bulk_stores_{launch_.threads, sites_, clocks_, shared_, complaint_};
  Registers registers_{launch_, complaint_};
  std::deque<Products> products_;  ///< Of each warpgroup.

  std::vector<Thread> threads_;
  std::vector<Request> requests_;
  std::vector<Warp> warps_;
  std::vector<int> live_warps_;
  std::optional<std::string> fault_;

  void* scheduler_ = nullptr;
  std::uint32_t index_ = 0;
  int warp_ = 0;
  int lane_ = 0;
  int first_lane_ = 0;  ///< The others run in order from it, round the warp.
  Lanes to_run_ = 0;    ///< Bit 0 is the first lane.
};

}  // namespace rapt::emulator
