#include "core/validate.hpp"

#include "base/float_mode.hpp"
#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/validate_functions.hpp"
#include "core/validate_options.hpp"

namespace rapt {
namespace {

/// How the axes of q, k and v are read.
struct Reading {
  Layout layout;
  bool packed;

  Axes axes(int rank) const {
    const bool tokens_first = layout == Layout::bshd;
    return {.batch_rank = rank - 3,
            .head = tokens_first ? rank - 2 : rank - 3,
            .row = tokens_first ? rank - 3 : rank - 2,
            .column = rank - 1};
  }

  std::string words() const {
    return text(packed ? "(" : "(batch..., ",
                layout == Layout::bshd ? "tokens, heads" : "heads, tokens", ", channels)");
  }

  /// The second line of an error about two arrays.
  std::string of(const Operand& a, const Operand& b) const {
    return text(".\n  ", a.name, " is ", a.tensor.shape, " and ", b.name, " is ", b.tensor.shape,
                ", both read as ", words(), ".");
  }
};

Operand describe_tokens(std::string_view name, const TensorView& tensor, Device device,
                        const Reading& reading) {
  check_memory(name, tensor, device);
  check_float(name, tensor);
  if (reading.packed ? tensor.rank() != 3 : tensor.rank() < 3) {
    fail(name, " has shape ", tensor.shape, "; expected ", reading.words());
  }
  const Index channels = tensor.shape[tensor.rank() - 1];
  if (channels < 1 || channels > max_head_size) {
    fail(name, " has shape ", tensor.shape, ", so a head size of ", channels, "; expected 1 to ",
         max_head_size);
  }
  return {name, tensor, reading.axes(tensor.rank())};
}

void check_types(DType q, DType k, DType v) {
  if (v != k) fail<ArgumentTypeError>("v is ", v, ", but k is ", k, "; expected one type");
  if (q != k && (q != DType::f32 || size_of(k) != 2)) {
    fail<ArgumentTypeError>("q is ", q, ", but k and v are ", k,
                            "; expected one type, or a float32 q over 16-bit k and v");
  }
}

void check_shapes(const Operand& q, const Operand& k, const Operand& v, const Reading& reading) {
  const Axes& axes = q.axes;
  const Dims batch = leading(q.tensor.shape, axes.batch_rank);
  for (const Operand* other : {&k, &v}) {
    const Dims others = leading(other->tensor.shape, other->axes.batch_rank);
    if (others != batch) {
      fail(other->name, " has the batch shape ", others, "; expected q's, ", batch,
           reading.of(q, *other), "\n  A broadcast view shares keys at no cost.");
    }
  }
  const auto expect_equal = [&](const Operand& a, const Operand& b, int axis, const char* unit) {
    if (a.size(axis) != b.size(axis)) {
      fail(b.name, " has ", b.size(axis), " ", unit, "; expected the ", a.size(axis), " of ",
           a.name, reading.of(a, b));
    }
  };
  expect_equal(q, k, axes.column, "channels");
  expect_equal(k, v, axes.row, "tokens");
  expect_equal(k, v, axes.head, "heads");

  const Heads heads{q.size(axes.head), k.size(axes.head)};
  if (heads.query != 0 && (heads.kv == 0 || heads.query % heads.kv != 0)) {
    fail("q has ", heads.query, " heads, which is not a multiple of the ", heads.kv, " heads of k",
         reading.of(q, k), "\n  If heads and tokens lie the other way round, set layout.");
  }
}

std::vector<Index> read_offsets(std::string_view name, const TensorView& tensor,
                                const Operand& tokens) {
  check_memory(name, tensor, tokens.tensor.device);
  check_integer(name, tensor);
  if (tensor.rank() != 1 || tensor.empty()) {
    fail(name, " has shape ", tensor.shape, "; expected (sequences + 1,)");
  }
  const Index limit = tokens.size(tokens.axes.row);
  std::vector<Index> offsets;
  offsets.reserve(tensor.shape[0]);
  for_each_integer(tensor, [&](Index offset) {
    const std::size_t b = offsets.size();
    if (offset < 0 || offset > limit) {
      fail(name, "[", b, "] is ", offset, "; expected an offset from 0 to the ", limit,
           " tokens of ", tokens.name);
    }
    if (b > 0 && offset < offsets.back()) {
      fail(name, "[", b, "] is ", offset, ", after ", offsets.back(),
           "; expected offsets that never decrease");
    }
    offsets.push_back(offset);
  });
  return offsets;
}

Batch describe_batch(const Operand& q, const Operand& k, const std::optional<Offsets>& offsets) {
  Batch batch;
  batch.shape = leading(q.tensor.shape, q.axes.batch_rank);
  batch.query_tokens = q.size(q.axes.row);
  batch.key_tokens = k.size(k.axes.row);
  if (offsets) {
    batch.query_offsets = read_offsets("cu_seqlens_q", offsets->queries, q);
    batch.key_offsets = read_offsets("cu_seqlens_k", offsets->keys, k);
    if (batch.key_offsets.size() != batch.query_offsets.size()) {
      fail("cu_seqlens_k has ", batch.key_offsets.size(), " offsets; expected the ",
           batch.query_offsets.size(), " of cu_seqlens_q");
    }
    batch.shape = {std::ssize(batch.query_offsets) - 1};
  }
  return batch;
}

}  // namespace

Problem describe(const Inputs& inputs, const Options& options, Purpose purpose) {
  const Device device = inputs.q.device;
  if (device.kind != DeviceKind::cpu) {
    fail<UnsupportedError>("q is on ", device, "; expected cpu, as Rapt has no GPU back end");
  }
  const FloatMode mode(Subnormals::keep);  // The default scale and dropout's are computed here.
  const Reading reading{options.layout, inputs.offsets.has_value()};
  Problem problem;
  const Operand& q = problem.q = describe_tokens("q", inputs.q, device, reading);
  const Operand& k = problem.k = describe_tokens("k", inputs.k, device, reading);
  const Operand& v = problem.v = describe_tokens("v", inputs.v, device, reading);
  check_types(q.tensor.dtype, k.tensor.dtype, v.tensor.dtype);
  check_shapes(q, k, v, reading);

  problem.batch = describe_batch(q, k, inputs.offsets);
  problem.heads = {.query = q.size(q.axes.head), .kv = k.size(k.axes.head)};
  problem.sizes = {.key = static_cast<int>(k.size(k.axes.column)),
                   .value = static_cast<int>(v.size(v.axes.column))};
  problem.masking = describe_masking(problem, options);
  problem.scoring = describe_scoring(problem, options);
  if (options.dropout != 0) problem.dropout = describe_dropout(options.dropout, options.seed);
  if (const auto* blocks = std::get_if<BlockMask>(&options.mask)) {
    problem.masking.blocks = describe_blocks(*blocks, problem);
  } else if (const auto* function = std::get_if<Function>(&options.mask)) {
    if (purpose == Purpose::run) problem.masking.blocks = build_blocks(*function, problem);
  }
  return problem;
}

}  // namespace rapt
