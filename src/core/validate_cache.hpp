// Checks what a cache brings to a call: lengths, page numbers and scales.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/tokens.hpp"
#include "core/validate.hpp"

namespace rapt {

/// Tells `batch` where its sequences' keys lie in `cache`. `device_metadata` is null on the CPU.
void describe_cached_keys(const Cached& cached, const Tokens& cache, Batch& batch,
                          DeviceMetadata* device_metadata);

/// The array, if the scale is one.
std::optional<TensorView> array_in(const CacheScale& scale) noexcept;

/// The array, if it has the axes of token scales.
std::optional<TensorView> token_scales_in(const CacheScale& scale) noexcept;

/// Absent for any other form of scale.
Operand describe_token_scales(std::string_view name, const CacheScale& scale, const Tokens& cache);

/// Whether it is a number, or an array that is meant to have one for each KV head.
bool scales_heads(const CacheScale& scale) noexcept;

/// One for each KV head of `cache`, or none if there is no such scale. They are 1 if it lies on the
/// device.
std::vector<double> describe_scales(std::string_view name, const CacheScale& scale,
                                    const Tokens& cache);

/// These are the two steps of describe_scales. Neither allocates, or minds any other scale.
void check_scales(std::string_view name, const CacheScale& scale, Index heads, Device device);
void copy_scales(const CacheScale& scale, std::span<double> of_heads) noexcept;

/// The heads' scales that have been checked, if they are an array on a GPU.
Operand device_scales(std::string_view name, const CacheScale& scale) noexcept;

}  // namespace rapt
