#include "core/tokens.hpp"

#include "base/memory.hpp"
#include "core/argument.hpp"

namespace rapt {
namespace {

void check_same(const Tokens& a, Index expected, const Tokens& b, Index found, const char* unit) {
  if (found != expected) {
    fail(b.name, " has ", found, " ", unit, "; expected the ", expected, " of ", a.name,
         how_both_are_read(a, b));
  }
}

}  // namespace

bool Reading::fits(int rank) const {
  return front == Front::any_batch ? rank >= 3 : rank == (front == Front::nothing ? 3 : 4);
}

Axes Reading::axes(int rank) const {
  const bool tokens_first = layout == Layout::bshd;
  return {.batch_rank = rank - 3,
          .head = tokens_first ? rank - 2 : rank - 3,
          .row = tokens_first ? rank - 3 : rank - 2,
          .column = rank - 1};
}

std::string Reading::words() const {
  constexpr std::array fronts = {"batch..., ", "", "batch, ", "rows or pages, "};
  const char* const rows = front == Front::cache_rows ? "slots" : "tokens";
  return text("(", fronts[static_cast<std::size_t>(front)],
              layout == Layout::bshd ? text(rows, ", heads") : text("heads, ", rows),
              ", channels)");
}

Dims Tokens::front() const { return leading(tensor.shape, axes.batch_rank); }

Tokens describe_tokens(std::string_view name, const TensorView& tensor, Device device,
                       const Reading& reading, DType stored) {
  check_memory(name, tensor, device);
  if (reading.front != Front::cache_rows) {
    if (tensor.dtype != stored) check_float(name, tensor);
  } else if (!is_float(tensor.dtype) && !is_quantised(tensor.dtype)) {
    fail<ArgumentTypeError>(
        name, " is ", tensor.dtype,
        "; expected float32, bfloat16, float16, float64, int8 or float8_e4m3fn");
  }
  if (!reading.fits(tensor.rank())) {
    fail(name, " has shape ", tensor.shape, "; expected ", reading.words());
  }
  const Index channels = tensor.shape[tensor.rank() - 1];
  if (channels < 1 || channels > max_head_size) {
    fail(name, " has shape ", tensor.shape, ", so a head size of ", channels, "; expected 1 to ",
         max_head_size);
  }
  return {{name, tensor, reading.axes(tensor.rank())}, reading};
}

std::string how_both_are_read(const Tokens& a, const Tokens& b) {
  return text(".\n  ", a.name, " is ", a.tensor.shape, " and ", b.name, " is ", b.tensor.shape,
              a.reading.front == b.reading.front ? ", both read as "
                                                 : text(", read as ", a.reading.words(), " and "),
              b.reading.words(), ".");
}

void check_same_type(const Tokens& a, const Tokens& b) {
  if (b.tensor.dtype != a.tensor.dtype) {
    fail<ArgumentTypeError>(b.name, " is ", b.tensor.dtype, ", but ", a.name, " is ",
                            a.tensor.dtype, "; expected one type");
  }
}

void check_same_channels(const Tokens& a, const Tokens& b) {
  check_same(a, a.channels(), b, b.channels(), "channels");
}

void check_same_heads(const Tokens& a, const Tokens& b) {
  check_same(a, a.heads(), b, b.heads(), "heads");
}

void check_same_tokens(const Tokens& k, const Tokens& v) {
  const bool is_cache = k.reading.front == Front::cache_rows;
  if (is_cache) check_same(k, k.size(0), v, v.size(0), "rows or pages");
  if (v.front() != k.front()) {
    fail(v.name, " has the batch shape ", v.front(), "; expected ", k.name, "'s, ", k.front(),
         how_both_are_read(k, v));
  }
  check_same(k, k.count(), v, v.count(), is_cache ? "slots" : "tokens");
  check_same_heads(k, v);
}

}  // namespace rapt
