// The registers that a block's warpgroups hand to each other.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "emulator/complaint.hpp"
#include "emulator/launch.hpp"

namespace rapt::emulator {

/// All counts are for one thread. A block has only the registers that it started with, which are as
/// many as its launch bounds allow.
class Registers {
 public:
  Registers(const Launch& launch, Complaint& complain)
      : complain_(complain),
        at_entry_(std::min(65536 / (launch.entry.max_threads * launch.entry.blocks) / 8 * 8, 256)),
        counts_(launch.threads / warpgroup_size) {}

  void begin_block() {
    std::fill(counts_.begin(), counts_.end(), at_entry_);
    spare_ = 0;
  }

  [[nodiscard]] bool may_change(int group, int count, bool grows) {
    if (grows ? count >= counts_[group] : count <= counts_[group]) return true;
    return complain_((grows ? "grows from " : "shrinks from ") + std::to_string(counts_[group]) +
                     " registers to " + std::to_string(count));
  }

  /// False while too few are spare.
  bool try_change(int group, int count) {
    if (count - counts_[group] > spare_) return false;
    spare_ -= count - counts_[group];
    counts_[group] = count;
    return true;
  }

  std::string state_of(int group) const {
    return "more than its " + std::to_string(counts_[group]) + " registers and the " +
           std::to_string(spare_) + " that are spare";
  }

 private:
  Complaint& complain_;
  int at_entry_;
  std::vector<int> counts_;
  int spare_ = 0;
};

}  // namespace rapt::emulator
