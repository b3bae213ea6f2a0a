#include "cuda/plan/proofs.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "base/text.hpp"
#include "cuda/jit/digest.hpp"
#include "cuda/plan/family.hpp"
#include "cuda/plan/named_variant.hpp"

namespace rapt::cuda {
namespace {

/// The score stage, visibility and the walk are left out. They are shared with cuda-sm80, and
/// take no part in the copies and the waits.
void add_headers(Digest& digest, std::span<const Header> headers) {
  constexpr auto others =
      std::to_array<std::string_view>({"portable/hopper.hpp", "cuda/device/utility/primitives.hpp",
                                       "cuda/device/layout/work_item.hpp"});
  for (const Header& header : headers) {
    const std::string_view name = header.name;
    if (!name.starts_with("cuda/device/sm90/") && std::ranges::count(others, name) == 0) continue;
    digest.add(name);
    digest.add(header.text);
  }
}

/// Each thing that a tiling may depend on is varied: the cache, the extras and the head sizes.
void add_tilings(Digest& digest, Loop loop) {
  using Options = std::vector<std::string>;
  constexpr int step = 32;
  VariantNames names{.architecture = sm90_family.oldest_architecture,
                     .kernel = std::string(name_of(static_cast<Routine>(loop))),
                     .query_type = DType::bf16,
                     .cache_type = DType::bf16,
                     .sizes = {},
                     .options = {},
                     .family = std::string(sm90_family.name)};
  for (const DType cache : {DType::bf16, DType::i8}) {
    if (cache == DType::i8 && !is_forward(loop)) continue;
    names.cache_type = cache;
    for (const Options& options :
         {Options{}, Options{"key_mask"}, Options{"alibi"}, Options{"softcap"}}) {
      names.options = options;
      for (int key = step; key <= widest_tensor_core_head; key += step) {
        for (int value = step; value <= widest_tensor_core_head; value += step) {
          names.sizes = {key, value};
          if (loop == Loop::all_gradients && !has_room_for_five_products(names.sizes)) continue;
          const Variant variant = variant_named(names);
          // The source spells out every part of a tiling but this one.
          digest.add(text(variant.shared_bytes()));
          digest.add(source_of(variant).text);
        }
      }
    }
  }
}

bool vouches_for(std::string_view rows, Pass pass) {
  const std::string lines = text("\n", rows);
  const auto has_line = [&](std::string_view start) {
    return lines.find(text("\n", start)) != std::string::npos;
  };
  // A record with no row for the pass is spared the digest.
  return has_line(name_of(pass)) && has_line(proof_row(pass));
}

std::atomic<bool>& verdict_on(Pass pass) {
  static std::atomic<bool> forward = vouches_for(embedded_proofs(), Pass::forward);
  static std::atomic<bool> backward = vouches_for(embedded_proofs(), Pass::backward);
  return pass == Pass::forward ? forward : backward;
}

}  // namespace

std::string proof_row(Pass pass, std::span<const Header> headers) {
  Digest digest;
  add_headers(digest, headers);
  for (const Loop loop :
       pass == Pass::forward
           ? std::vector{Loop::forward, Loop::decode_wide}
           : std::vector{Loop::query_gradients, Loop::key_gradients, Loop::all_gradients}) {
    add_tilings(digest, loop);
  }
  return text(name_of(pass), " ", digest.hexadecimal());
}

bool is_proved(Pass pass) { return verdict_on(pass); }

void use_proofs(std::string_view rows) {
  for (const Pass pass : {Pass::forward, Pass::backward})
    verdict_on(pass) = vouches_for(rows, pass);
}

}  // namespace rapt::cuda
