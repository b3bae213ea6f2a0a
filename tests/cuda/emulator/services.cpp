#include "emulator/services.hpp"

#include <bit>

#include "emulator/block.hpp"
#include "emulator/numbers.hpp"

namespace rapt::emulator {

int thread_index() noexcept { return Block::running().thread(); }
std::uint32_t block_index() noexcept { return Block::running().index(); }
void sync_block(Line line) noexcept { Block::running().meet(Operation::sync_block, line); }
void sync_warp(Line line) noexcept { Block::running().meet(Operation::sync_warp, line); }

std::uint32_t ballot(bool vote, Line line) noexcept {
  Block& block = Block::running();
  block.operands().offered[block.lane()] = vote ? 1 : 0;
  block.meet(Operation::ballot, line);
  return block.operands().received[block.lane()];
}

std::uint64_t from_lane(std::uint64_t bits, int lane, Line line) noexcept {
  Block& block = Block::running();
  block.operands().offered[block.lane()] = bits;
  block.operands().places[block.lane()] = lane;
  block.meet(Operation::from_lane, line);
  return block.operands().received[block.lane()];
}

void load_shared(void* to, int from, int bytes, Line line) noexcept {
  Block::running().load(to, from, bytes, line);
}

void store_shared(int to, const void* from, int bytes, Line line) noexcept {
  Block::running().store(to, from, bytes, line);
}

void copy_async(int to, const void* contents, int bytes, const void* source, Line line) noexcept {
  Block& block = Block::running();
  block.require_ampere(line);
  // Even if it is not read: PTX makes no exception for that.
  block.require(reinterpret_cast<std::uintptr_t>(source) % bytes == 0, line,
                "copies from an address that is not aligned to the size of the copy");
  block.start_copy(to, contents, bytes, line);
}

void commit_copies(Line line) noexcept {
  Block::running().require_ampere(line);
  Block::running().copies().commit(thread_index());
}

void await_copies(int pending, Line line) noexcept {
  Block::running().require_ampere(line);
  Block::running().copies().await(thread_index(), pending);
}

void load_matrices(std::uint32_t* to, int row, bool transposed, Line line) noexcept {
  Block& block = Block::running();
  block.require_ampere(line);
  block.operands().destinations[block.lane()] = to;
  block.operands().places[block.lane()] = row;
  block.meet(transposed ? Operation::load_matrices_transposed : Operation::load_matrices, line);
}

void multiply_add_matrices(float* c, const std::uint32_t* a, std::uint64_t b, bool is_bfloat16,
                           Line line) noexcept {
  Block& block = Block::running();
  block.require_ampere(line);
  Fragments& fragments = block.operands().fragments[block.lane()];
  fragments.c = c;
  fragments.a = a;
  fragments.b = b;
  block.meet(is_bfloat16 ? Operation::multiply_bfloat16 : Operation::multiply_float16, line);
}

std::uint32_t pack_halves(float low, float high, bool is_bfloat16, Line line) noexcept {
  Block::running().require_ampere(line);
  const auto round = is_bfloat16 ? round_to_bfloat16 : round_to_float16;
  return std::uint32_t{round(high)} << 16 | round(low);
}

std::uint32_t widen_float8_pair(std::uint16_t bytes, Line line) noexcept {
  Block::running().require_ada(line);
  return std::uint32_t{round_to_float16(value_of_float8(bytes >> 8))} << 16 |
         round_to_float16(value_of_float8(bytes & 0xff));
}

int lowest_bit(std::uint32_t bits, Line line) noexcept {
  Block::running().require(bits != 0, line, "asks for the lowest set bit of 0");
  return std::countr_zero(bits);
}

}  // namespace rapt::emulator
