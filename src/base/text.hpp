// Builds the words of errors and explanations.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "rapt/error.hpp"
#include "rapt/tensor.hpp"

namespace rapt {

void append(std::string& to, std::string_view words);
void append(std::string& to, double number);
void append(std::string& to, DType dtype);
void append(std::string& to, const Dims& dims);
void append(std::string& to, Device device);
void append(std::string& to, std::integral auto number) { to += std::to_string(number); }

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string whole;
  (append(whole, parts), ...);
  return whole;
}

template <class Failure = ArgumentError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Failure(text(parts...));
}

}  // namespace rapt
