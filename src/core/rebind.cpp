#include "core/rebind.hpp"

#include <array>

#include "base/memory.hpp"
#include "base/text.hpp"
#include "core/validate_cache.hpp"

namespace rapt {
namespace {

/// Moves operands to other addresses, and back again unless told to keep them.
class Rebinding {
 public:
  Rebinding() = default;
  Rebinding(const Rebinding&) = delete;
  Rebinding& operator=(const Rebinding&) = delete;

  ~Rebinding() {
    for (const Move& move : std::span(moves_.data(), count_)) *move.address = move.before;
  }

  template <class Void>
  void move(std::string_view name, BasicTensorView<Void>& planned,
            const BasicTensorView<Void>& to) {
    check_memory(name, to, planned.device);
    if (to.dtype != planned.dtype) {
      fail<ArgumentTypeError>(name, " is ", to.dtype, "; expected ", planned.dtype, " as planned");
    }
    if (to.shape != planned.shape || to.strides != planned.strides) {
      fail(name, " has shape ", to.shape, " and strides ", to.strides, "; expected ", planned.shape,
           " and ", planned.strides, " as planned");
    }
    moves_[count_++] = {const_cast<const void**>(&planned.data), planned.data};
    planned.data = to.data;
  }

  template <class Void>
  void move(std::string_view name, BasicOperand<Void>& operand,
            const std::optional<BasicTensorView<Void>>& to) {
    if (!to) return;
    if (!operand) fail(name, " cannot be bound, as the plan was made without such an array");
    move(name, operand.tensor, *to);
  }

  void keep() { count_ = 0; }

 private:
  struct Move {
    const void** address;
    const void* before;
  };

  /// Arrays has room for no more views than this, whatever options it gains.
  // NOLINTNEXTLINE(bugprone-sizeof-expression)
  std::array<Move, sizeof(Arrays) / sizeof(TensorView) + max_biases + expr::max_tables> moves_{};
  std::size_t count_ = 0;
};

void check_new_scales(std::string_view name, const CacheScale& scale,
                      const std::vector<double>& planned, const Problem& problem) {
  if (scales_heads(scale) && std::ssize(planned) != problem.heads.kv) {
    fail(name, " cannot be bound, as the plan was made without such a scale");
  }
  check_scales(name, scale, problem.heads.kv, problem.device());
}

/// Ends with check_apart. If that throws, nothing has changed.
void rebind_device_metadata(const Problem& problem, const Outputs& outputs, const Arrays& arrays) {
  DeviceMetadata& device_metadata = *problem.device_metadata;
  const DeviceMetadata before = device_metadata;
  if (arrays.k_scale.index() != 0)
    device_metadata.k_scale = device_scales("k_scale", arrays.k_scale);
  if (arrays.v_scale.index() != 0)
    device_metadata.v_scale = device_scales("v_scale", arrays.v_scale);
  if (arrays.seed) device_metadata.seed = {};
  try {
    check_apart(problem, outputs);
  } catch (...) {
    device_metadata = before;
    throw;
  }
}

}  // namespace

void rebind(Problem& problem, Outputs& outputs, const Arrays& arrays) {
  std::vector<Operand>& biases = problem.scoring.biases;
  if (!arrays.bias.empty() && arrays.bias.size() != biases.size()) {
    fail("bias has ", arrays.bias.size(), " arrays; expected ", biases.size(), " as planned");
  }
  const std::size_t tables = problem.scoring.tables().size();
  if (!arrays.tables.empty() && arrays.tables.size() != tables) {
    fail("tables has ", arrays.tables.size(), " arrays; expected the ", tables,
         " that score_mod reads. A mask function's tables cannot be replaced.");
  }
  check_new_scales("k_scale", arrays.k_scale, problem.k_scales, problem);
  check_new_scales("v_scale", arrays.v_scale, problem.v_scales, problem);
  Rebinding rebinding;
  rebinding.move("q", problem.q, arrays.q);
  rebinding.move("k", problem.k, arrays.k);
  rebinding.move("v", problem.v, arrays.v);
  rebinding.move("k_scale", problem.k_token_scales, token_scales_in(arrays.k_scale));
  rebinding.move("v_scale", problem.v_token_scales, token_scales_in(arrays.v_scale));
  rebinding.move("out", outputs.out, arrays.out);
  for_each_array_option(problem, [&](const ArrayOption& option, Operand& array) {
    rebinding.move(option.name, array, arrays.*option.rebound);
  });
  for (std::size_t i = 0; i < arrays.bias.size(); ++i) {
    rebinding.move(biases[i].name, biases[i].tensor, arrays.bias[i]);
  }
  for (std::size_t i = 0; i < arrays.tables.size(); ++i) {
    rebinding.move(table_name, problem.scoring.score_mod->graph.tables()[i], arrays.tables[i]);
  }
  rebinding.move("lse", outputs.lse, arrays.lse);
  rebinding.move("statistics", outputs.statistics, arrays.statistics);
  if (problem.device_metadata) {
    rebind_device_metadata(problem, outputs, arrays);
  } else {
    check_apart(problem, outputs);
  }
  rebinding.keep();
  copy_scales(arrays.k_scale, problem.k_scales);
  copy_scales(arrays.v_scale, problem.v_scales);
  problem.forget_fault();
  if (arrays.seed) problem.dropout.seed = *arrays.seed;
  if (arrays.stream) problem.stream = *arrays.stream;
}

}  // namespace rapt
