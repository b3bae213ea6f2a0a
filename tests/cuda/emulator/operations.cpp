// What a block does once all the lanes of the running warp have met.
#include "emulator/operations.hpp"

#include <bit>

#include "emulator/block.hpp"

namespace rapt::emulator {

void Block::perform(Operation operation, const Line& line) {
  Operands& own = operands();
  switch (operation) {
    case Operation::sync_warp: clocks_.pass_warp_barrier(warp_); break;
    case Operation::ballot: {
      std::uint64_t votes = 0;
      for (int lane = 0; lane < warp_size; ++lane) votes |= own.offered[lane] << lane;
      own.received.fill(votes);
      break;
    }
    case Operation::from_lane:
      for (int lane = 0; lane < warp_size; ++lane) {
        own.received[lane] = own.offered[own.places[lane] & (warp_size - 1)];
      }
      break;
    case Operation::load_matrices: load_matrices(false, line); break;
    case Operation::load_matrices_transposed: load_matrices(true, line); break;
    case Operation::store_matrices: store_matrices(line); break;
    case Operation::multiply_float16:
    case Operation::multiply_bfloat16:
      multiply_add(own.fragments, operation == Operation::multiply_bfloat16, launch_.architecture);
      break;
    case Operation::arrive_named: meet_at_named_barrier(false, line); break;

    // These may leave the warp held.
    case Operation::sync_named: meet_at_named_barrier(true, line); return;
    case Operation::sync_block:
    case Operation::exit: return;
    default: meet_in_warpgroup(warp_ / warps_in_group); return;
  }
  warps_[warp_].ready = all_lanes;
}

void Block::load_matrices(bool transposed, const Line& line) {
  const Operands& own = operands();
  Rows rows;
  const Site site = sites_.find(line, sizeof(rows[0]));
  const Party reader = clocks_.party_of_warp(warp_);
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!shared_.read(rows[lane].data(), own.places[lane], reader, site)) {
      report(line, warp_ * warp_size + lane, complaint_.text());
      return;
    }
    banks_.note(site, lane, own.places[lane]);
  }
  for (int lane = 0; lane < warp_size; ++lane) {
    deal_rows(rows, transposed, lane, own.destinations[lane]);
  }
}

void Block::store_matrices(const Line& line) {
  const Operands& own = operands();
  Rows rows;
  for (int lane = 0; lane < warp_size; ++lane) collect_rows(rows, lane, own.fragments[lane].a);
  const Site site = sites_.find(line, sizeof(rows[0]));
  const Party writer = clocks_.party_of_warp(warp_);
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!shared_.write(own.places[lane], rows[lane].data(), writer, site)) {
      report(line, warp_ * warp_size + lane, complaint_.text());
      return;
    }
    banks_.note(site, lane, own.places[lane]);
  }
}

void Block::require_same_request(int first, int count) {
  for (int thread = first + 1; thread < first + count && !fault_; ++thread) {
    if (requests_[thread].barrier != requests_[first].barrier ||
        requests_[thread].count != requests_[first].count) {
      report(threads_[thread].line, thread,
             "has other operands than thread " + std::to_string(first));
    }
  }
}

void Block::meet_at_named_barrier(bool waits, const Line& line) {
  const int first = warp_ * warp_size;
  require_same_request(first, warp_size);
  if (fault_) return;
  const Request& asked = requests_[first];
  const std::optional<std::uint32_t> freed =
      named_barriers_.arrive(warp_, asked.barrier, static_cast<int>(asked.count), waits);
  if (!freed) report(line, first, complaint_.text());
  for (std::uint32_t rest = freed.value_or(0); rest != 0; rest &= rest - 1) {
    warps_[std::countr_zero(rest)].ready = all_lanes;
  }
}

/// The four warps wait for each other, as they may on a GPU, but that orders none of their
/// accesses.
void Block::meet_in_warpgroup(int group) {
  const int first_warp = group * warps_in_group;
  const int first = group * warpgroup_size;
  if (group >= std::ssize(products_)) {
    report(threads_[first].line, first, "is not in a whole warpgroup");
    return;
  }
  for (int warp = first_warp; warp < first_warp + warps_in_group; ++warp) {
    if (!is_of_warpgroup(held_at(warp).value_or(Operation::exit))) return;
  }
  for (int warp = first_warp + 1; warp < first_warp + warps_in_group; ++warp) {
    require_together(warp * warp_size, first);
  }
  require_same_request(first, warpgroup_size);
  if (fault_) return;

  const auto [fiber, operation, line] = threads_[first];
  if (!perform_in_warpgroup(group, operation, line)) {
    report(line, first, complaint_.text());
    return;
  }
  const bool changes_registers =
      operation == Operation::shrink_registers || operation == Operation::grow_registers;
  if (changes_registers &&
      !registers_.try_change(group, static_cast<int>(requests_[first].count))) {
    return;
  }
  for (int warp = first_warp; warp < first_warp + warps_in_group; ++warp) {
    warps_[warp].ready = all_lanes;
  }
  if (operation == Operation::shrink_registers) {
    for (int other = 0; other < std::ssize(products_); ++other) meet_in_warpgroup(other);
  }
}

bool Block::perform_in_warpgroup(int group, Operation operation, const Line& line) {
  const int first = group * warpgroup_size;
  const auto count = static_cast<int>(requests_[first].count);
  switch (operation) {
    case Operation::fence_products: {
      Products::PerThread<std::span<const std::byte>> stacks;
      for (int n = 0; n < warpgroup_size; ++n) {
        stacks[n] = stack_of(first + n).frames_of(threads_[first + n].fiber);
      }
      products_[group].fence(stacks);
      return true;
    }
    case Operation::start_product: {
      Products::PerThread<const Product*> products;
      for (int n = 0; n < warpgroup_size; ++n) products[n] = requests_[first + n].product;
      return products_[group].start(products, sites_.find(line, chunk_bytes));
    }
    case Operation::commit_products: products_[group].commit(); return true;
    case Operation::await_products: return products_[group].await(count);
    default: return registers_.may_change(group, count, operation == Operation::grow_registers);
  }
}

}  // namespace rapt::emulator
