// The one translation unit of an instruction set: the table through which its kernels are reached.
#include "cpu/kernels.hpp"

#include "cpu/kernel/forward.hpp"
#include "cpu/kernel/probes.hpp"

namespace rapt::cpu::RAPT_ISA {
namespace {

std::size_t forward_scratch_bytes(HeadSizes sizes, Index most_rows) {
  Arena arena(nullptr);
  const ForwardBlock block(arena, sizes, most_rows);
  return arena.used();
}

void forward(const Sequence& s, Range kv_heads, Range rows, const SequenceOutputs& outputs,
             std::byte* scratch) {
  Arena arena(scratch);
  ForwardBlock block(arena, s.sizes, rows.size());
  for (Index head = kv_heads.begin; head < kv_heads.end; ++head) {
    block.attend(s, head, rows, outputs, head + 1 < kv_heads.end);
  }
}

}  // namespace

constinit const Kernels kernels{
    .shape = {.lanes = lanes, .strip_rows = strip_rows, .real_bytes = sizeof(Real)},
    .forward_scratch_bytes = forward_scratch_bytes,
    .forward = forward,
    .burn_flops = burn_flops,
    .read_memory = read_memory,
};

}  // namespace rapt::cpu::RAPT_ISA
