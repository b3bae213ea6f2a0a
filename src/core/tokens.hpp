// Arrays of tokens, such as q, k, v and caches: how their axes are read, and checks on their
// shapes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/operand.hpp"
#include "rapt/options.hpp"

namespace rapt {

/// What comes before the last three axes.
enum class Front : std::uint8_t { any_batch, nothing, one_batch, cache_rows };

struct Reading {
  Layout layout;
  Front front;

  bool fits(int rank) const;
  Axes axes(int rank) const;
  std::string words() const;
};

struct Tokens : Operand {
  Reading reading;

  Dims front() const;
  Index count() const { return size(axes.row); }
  Index heads() const { return size(axes.head); }
  Index channels() const { return size(axes.column); }
};

/// The types that only a cache may have.
inline bool is_quantised(DType dtype) { return dtype == DType::i8 || dtype == DType::f8_e4m3; }

/// The array must have a float type, unless it is a cache or `stored` is its type.
Tokens describe_tokens(std::string_view name, const TensorView& tensor, Device device,
                       const Reading& reading, DType stored = DType::f32);

/// The second line of an error about two arrays.
std::string how_both_are_read(const Tokens& a, const Tokens& b);

void check_same_type(const Tokens& a, const Tokens& b);
void check_same_channels(const Tokens& a, const Tokens& b);
void check_same_heads(const Tokens& a, const Tokens& b);

/// Keys and values differ in nothing but their channels.
void check_same_tokens(const Tokens& k, const Tokens& v);

}  // namespace rapt
