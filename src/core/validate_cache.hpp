// Checks what a cache brings to a call: lengths, page numbers and scales.
#pragma once

#include <span>
#include <vector>

#include "core/tokens.hpp"
#include "core/validate.hpp"

namespace rapt {

/// Tells `batch` where its sequences' keys lie in `cache`. `device_metadata` is null on the CPU.
void describe_cached_keys(const Cached& cached, const Tokens& cache, Batch& batch,
                          DeviceMetadata* device_metadata);

/// One for each KV head of `cache`, or none if there is no scale. They are 1 if it lies on the
/// device.
std::vector<double> describe_scales(std::string_view name, const CacheScale& scale,
                                    const Tokens& cache);

/// These are the two steps of describe_scales. Neither allocates, or minds an absent scale.
void check_scales(std::string_view name, const CacheScale& scale, Index heads, Device device);
void copy_scales(const CacheScale& scale, std::span<double> of_heads) noexcept;

/// A scale that has been checked, if it is an array on a GPU.
Operand device_scales(std::string_view name, const CacheScale& scale) noexcept;

}  // namespace rapt
