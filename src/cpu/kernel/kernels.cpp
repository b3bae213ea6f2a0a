// The one translation unit of an instruction set: the table through which its kernels are reached.
#include "cpu/kernels.hpp"

#include "cpu/kernel/forward.hpp"
#include "cpu/kernel/probes.hpp"

namespace rapt::cpu::RAPT_ISA {
namespace {

/// A sequence that is good only for sizing scratch memory.
Sequence of_sizes(HeadSizes sizes) {
  Sequence s{};
  s.sizes = sizes;
  return s;
}

std::size_t forward_scratch_bytes(HeadSizes sizes, Index most_rows) {
  const Sequence s = of_sizes(sizes);
  const SequenceOutputs outputs{};
  Arena arena(nullptr);
  const ForwardBlock block(arena, s, {0, most_rows}, outputs);
  return arena.used();
}

void forward(const Sequence& s, Range kv_heads, Range rows, const SequenceOutputs& outputs,
             std::byte* scratch) {
  Arena arena(scratch);
  ForwardBlock(arena, s, rows, outputs).attend(kv_heads);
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
