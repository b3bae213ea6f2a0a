#include "emulator/hopper_services.hpp"

#include <cstring>
#include <utility>

#include "emulator/block.hpp"
#include "emulator/global_memory.hpp"

namespace rapt::emulator {
namespace {

constexpr int barrier_bytes = 8;

Block& hopper_block(const Line& line) {
  Block& block = Block::running();
  block.require(block.launch().is_sm_90a, line, "uses an instruction that needs sm_90a");
  return block;
}

void meet_with(Operation operation, const Request& request, const Line& line) {
  Block& block = hopper_block(line);
  block.request() = request;
  block.meet(operation, line);
}

/// A fault abandons its fiber, so the load must be gone before the fault is raised.
void start_load(int barrier, const Line& line, const auto& plan) {
  Block& block = hopper_block(line);
  const auto start = [&] {
    Load load;
    return plan(load, block.complaint()) &&
           block.barriers().start_load(block.thread(), barrier, std::move(load),
                                       block.site_of(line, chunk_bytes));
  };
  block.check(start(), line);
}

void require_counter(Block& block, const std::uint32_t* counter, const Line& line) {
  block.require(reinterpret_cast<std::uintptr_t>(counter) % sizeof(*counter) == 0 &&
                    is_allocated(counter, sizeof(*counter)),
                line, "uses a counter that is misaligned, or beyond any allocation");
}

}  // namespace

void change_registers(int count, bool grows, Line line) noexcept {
  meet_with(grows ? Operation::grow_registers : Operation::shrink_registers, {.count = count},
            line);
}

void arrive_named(int barrier, int threads, bool waits, Line line) noexcept {
  meet_with(waits ? Operation::sync_named : Operation::arrive_named,
            {.barrier = barrier, .count = threads}, line);
}

void init_barrier(int barrier, int arrivals, Line line) noexcept {
  Block& block = hopper_block(line);
  const Site site = block.site_of(line, barrier_bytes);
  block.check(block.barriers().init(block.thread(), barrier, arrivals, site), line);
}

void arrive(int barrier, Line line) noexcept {
  Block& block = hopper_block(line);
  block.check(block.barriers().arrive(block.thread(), barrier), line);
}

void expect_bytes(int barrier, int bytes, Line line) noexcept {
  Block& block = hopper_block(line);
  block.check(block.barriers().expect(block.thread(), barrier, bytes), line);
}

void arrive_after_copies(int barrier, Line line) noexcept {
  Block& block = hopper_block(line);
  const Site site = block.site_of(line, barrier_bytes);
  block.check(block.barriers().arrive_after_copies(block.thread(), barrier, site), line);
}

void await_phase(int barrier, int parity, Line line) noexcept {
  Block& block = hopper_block(line);
  block.check(block.barriers().begin_wait(block.thread(), barrier, parity), line);
  while (!block.barriers().has_ended(barrier, parity)) {
    meet_with(Operation::await_phase, {.barrier = barrier, .count = parity}, line);
  }
  const Site site = block.site_of(line, barrier_bytes);
  block.check(block.barriers().end_wait(block.thread(), barrier, site), line);
}

void await_counter(const std::uint32_t* counter, std::uint32_t value, Line line) noexcept {
  Block& block = hopper_block(line);
  require_counter(block, counter, line);
  while (*counter != value) {
    meet_with(Operation::await_counter, {.count = value, .counter = counter}, line);
  }
  block.bulk_stores().pass_counter(block.thread(), line);
}

void set_counter(std::uint32_t* counter, std::uint32_t value, Line line) noexcept {
  Block& block = hopper_block(line);
  require_counter(block, counter, line);
  block.check(block.bulk_stores().may_set_counter(block.thread()), line);
  *counter = value;
}

void fence_shared_proxy(Line line) noexcept {
  hopper_block(line).clocks().pass_proxy_fence(thread_index());
}

void fence_global_proxy(Line line) noexcept {
  hopper_block(line).bulk_stores().pass_proxy_fence(thread_index());
}

void load_box(int to, const void* map, const int (&corner)[4], int barrier, Line line) noexcept {
  const Launch& launch = Block::running().launch();
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(map) - reinterpret_cast<std::uintptr_t>(launch.parameter);
  start_load(barrier, line, [&](Load& load, Complaint& complain) {
    if (std::cmp_greater_equal(offset, launch.entry.parameter_bytes) || offset % 64 != 0) {
      return complain("loads by a map that is not at a multiple of 64 bytes in the parameter");
    }
    TiledMap tiled;
    std::memcpy(&tiled, map, sizeof(tiled));
    return plan_box(load, to, tiled, std::to_array(corner), complain);
  });
}

void load_bulk(int to, const void* from, int bytes, int barrier, Line line) noexcept {
  start_load(barrier, line, [&](Load& load, Complaint& complain) {
    return plan_bulk(load, to, from, bytes, complain);
  });
}

void store_bulk(float* to, int from, int bytes, bool adds, Line line) noexcept {
  Block& block = hopper_block(line);
  const Site site = block.site_of(line, chunk_bytes);
  block.check(block.bulk_stores().start(block.thread(), to, from, bytes, adds, site), line);
}

void commit_bulk(Line line) noexcept { hopper_block(line).bulk_stores().commit(thread_index()); }

void await_bulk_reads(Line line) noexcept {
  hopper_block(line).bulk_stores().await_reads(thread_index());
}

void await_bulk_writes(Line line) noexcept {
  hopper_block(line).bulk_stores().await_writes(thread_index());
}

void store_matrices(int row, const std::uint32_t* from, Line line) noexcept {
  Block& block = hopper_block(line);
  block.operands().fragments[block.lane()].a = from;
  block.operands().places[block.lane()] = row;
  block.meet(Operation::store_matrices, line);
}

void fence_products(Line line) noexcept { meet_with(Operation::fence_products, {}, line); }

void start_product(const Product& product, Line line) noexcept {
  meet_with(Operation::start_product, {.product = &product}, line);
}

void commit_products(Line line) noexcept { meet_with(Operation::commit_products, {}, line); }

void await_products(int pending, Line line) noexcept {
  meet_with(Operation::await_products, {.count = pending}, line);
}

}  // namespace rapt::emulator
