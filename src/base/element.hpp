// Single elements of any type. These are never inline, so that kernels may call them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rapt/dtype.hpp"

namespace rapt {

bool is_float(DType dtype) noexcept;
bool is_integer(DType dtype) noexcept;

/// Reading and writing a float also take the 8-bit types of a cache.
double read_float(const std::byte* from, DType dtype) noexcept;
void write_float(std::byte* to, DType dtype, double value) noexcept;

/// Reads an integer or a bool. A uint64 beyond int64's range saturates.
std::int64_t read_integer(const std::byte* from, DType dtype) noexcept;

}  // namespace rapt
