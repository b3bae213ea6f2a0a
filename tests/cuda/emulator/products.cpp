#include "emulator/products.hpp"

#include <algorithm>
#include <cstring>

namespace rapt::emulator {
namespace {

constexpr int chunks_in_operand = square_size * product_depth * 2 / chunk_bytes;
constexpr int sums_per_thread = square_size * square_size / warpgroup_size;
constexpr std::size_t bytes_of_sums = sums_per_thread * sizeof(float);

constexpr auto poison = [] {
  std::array<std::uint32_t, sums_per_thread> words{};
  words.fill(0x7fa5a5a5);
  return words;
}();

bool is_poison(const void* sums) { return std::memcmp(sums, poison.data(), bytes_of_sums) == 0; }

/// A thread holds pairs of neighbours in a row. Its sums and its part of `a` follow one rule.
int row_of_pair(int thread, int pair) {
  return thread / warp_size * 16 + thread % warp_size / 4 + pair % 2 * 8;
}

int column_of_pair(int thread, int pair) { return pair / 2 * 8 + thread % 4 * 2; }

std::span<const int> share_of(int warp, std::span<const int> chunks) {
  const std::size_t count = chunks.size() / warps_in_group;
  return chunks.subspan(warp * count, count);
}

bool is_same_instruction(const Product& x, const Product& y) {
  return x.a == y.a && x.b == y.b && x.is_bfloat16 == y.is_bfloat16 && x.adds == y.adds &&
         x.is_transposed == y.is_transposed && (x.sums[1] == nullptr) == (y.sums[1] == nullptr) &&
         (x.registers_of_a == nullptr) == (y.registers_of_a == nullptr);
}

}  // namespace

void Products::fence(const PerThread<std::span<const std::byte>>& stacks) {
  has_fenced_ = true;
  for (int thread = 0; thread < warpgroup_size; ++thread) {
    snapshots_[thread].first = stacks[thread].data();
    snapshots_[thread].bytes.assign(stacks[thread].begin(), stacks[thread].end());
  }
}

/// Null for a variable that did not exist then.
const std::byte* Products::at_fence(int thread, const void* variable, std::size_t bytes) const {
  const Snapshot& snapshot = snapshots_[thread];
  const std::ptrdiff_t offset = static_cast<const std::byte*>(variable) - snapshot.first;
  return offset >= 0 && offset + bytes <= snapshot.bytes.size() ? &snapshot.bytes[offset] : nullptr;
}

bool Products::is_as_at_fence(int thread, const void* variable, std::size_t bytes) const {
  const std::byte* then = at_fence(thread, variable, bytes);
  return then != nullptr && std::memcmp(then, variable, bytes) == 0;
}

bool Products::start(const PerThread<const Product*>& products, Site site) {
  const Product& product = *products[0];
  if (!has_fenced_) return complain_("starts its first product with no fence_products");
  if (!std::all_of(products.begin(), products.end(),
                   [&](const Product* other) { return is_same_instruction(product, *other); })) {
    return complain_("starts a product whose descriptors or shape differ within the warpgroup");
  }
  Started& started = started_.emplace_back(Started{groups_, site});
  Bits bits;
  if (product.registers_of_a != nullptr
          ? !take_registers(products, started, bits)
          : !take_shared({product.a, product.is_transposed}, 0, true, started, bits)) {
    return false;
  }
  const Factor a(bits, product.is_bfloat16);
  for (int half = 0; half < 2 && product.sums[half] != nullptr; ++half) {
    if (!take_shared({product.b, product.is_transposed}, half * square_size, false, started,
                     bits)) {
      return false;
    }
    Sums* sums = take_sums(products, half, site);
    if (sums == nullptr) return false;
    if (!product.adds) sums->values = {};
    multiply_add(sums->values, a, Factor(bits, product.is_bfloat16));
  }
  return true;
}

bool Products::take_registers(const PerThread<const Product*>& products, Started& started,
                              Bits& bits) {
  started.registers_of_a.reserve(warpgroup_size);
  for (int thread = 0; thread < warpgroup_size; ++thread) {
    const std::uint32_t* own = products[thread]->registers_of_a;
    if (!is_as_at_fence(thread, own, sizeof(Words))) {
      return complain_("has written the registers of `a` with no fence_products since");
    }
    started.registers_of_a.emplace_back(own, Words{own[0], own[1], own[2], own[3]});
    for (int pair = 0; pair < 4; ++pair) {
      bits[column_of_pair(thread, pair)][row_of_pair(thread, pair)] = own[pair] & 0xffff;
      bits[column_of_pair(thread, pair) + 1][row_of_pair(thread, pair)] = own[pair] >> 16;
    }
  }
  return true;
}

/// Every warp reads all of b, and its own 16 rows of a.
bool Products::take_shared(const Descriptor& descriptor, int first_line, bool is_a,
                           Started& started, Bits& bits) {
  if (!descriptor.check(complain_)) return false;
  const bool is_transposed = descriptor.is_transposed();
  const auto line_of = [&](int chunk) { return is_transposed ? chunk / 16 * 8 : chunk / 2; };
  const auto step_of = [&](int chunk) { return is_transposed ? chunk % 16 : chunk % 2 * 8; };
  std::array<int, chunks_in_operand> places;
  for (int chunk = 0; chunk < chunks_in_operand; ++chunk) {
    places[chunk] = descriptor.place_of(first_line + line_of(chunk), step_of(chunk));
  }
  for (int warp = 0; warp < warps_in_group; ++warp) {
    const Party reader = clocks_.party_of_warp(first_warp_ + warp);
    if (!shared_.start_async_reads(is_a ? share_of(warp, places) : places, reader, started.site)) {
      return false;
    }
  }
  std::vector<int>& chunks = is_a ? started.chunks_of_a : started.chunks_of_b;
  chunks.insert(chunks.end(), places.begin(), places.end());

  for (int chunk = 0; chunk < chunks_in_operand; ++chunk) {
    std::array<std::uint16_t, 8> numbers;
    std::memcpy(numbers.data(), shared_.contents(places[chunk]), chunk_bytes);
    for (int n = 0; n < 8; ++n) {
      (is_transposed ? bits[step_of(chunk)][line_of(chunk) + n]
                     : bits[step_of(chunk) + n][line_of(chunk)]) = numbers[n];
    }
  }
  return true;
}

Products::Sums* Products::take_sums(const PerThread<const Product*>& products, int half,
                                    Site site) {
  const bool is_wide = products[0]->sums[1] != nullptr;
  for (Sums& sums : sums_) {
    if (sums.registers[0] != products[0]->sums[half]) continue;
    if (sums.is_of_wide_product != is_wide) {
      complain_("takes the sums of a product of another shape, which is in flight from " +
                text_of(sites_.line(sums.site)));
      return nullptr;
    }
    if (!is_untouched(sums)) return nullptr;
    sums.group = groups_;
    sums.site = site;
    return &sums;
  }

  Sums& sums = sums_.emplace_back();
  sums.is_of_wide_product = is_wide;
  sums.group = groups_;
  sums.site = site;
  for (int thread = 0; thread < warpgroup_size; ++thread) {
    float* own = sums.registers[thread] = products[thread]->sums[half];
    // Sums that are overwritten may be a new variable. Those that were delivered since are not.
    const std::byte* then = at_fence(thread, own, bytes_of_sums);
    if (products[0]->adds ? !is_as_at_fence(thread, own, bytes_of_sums)
                          : then != nullptr && is_poison(then)) {
      complain_("has used the registers of the sums with no fence_products since");
      return nullptr;
    }
    for (int pair = 0; pair < sums_per_thread / 2; ++pair) {
      std::memcpy(&sums.values[row_of_pair(thread, pair)][column_of_pair(thread, pair)],
                  own + (pair + pair), 2 * sizeof(float));
    }
    std::memcpy(own, poison.data(), bytes_of_sums);
  }
  return &sums;
}

bool Products::is_untouched(const Sums& sums) {
  return std::all_of(sums.registers.begin(), sums.registers.end(), is_poison) ||
         complain_("has changed the sums of the product at " + text_of(sites_.line(sums.site)) +
                   " while it was in flight");
}

bool Products::await(int pending) {
  for (; !started_.empty() && started_[0].group < groups_ - pending; started_.pop_front()) {
    if (!finish(started_[0])) return false;
  }
  const auto is_due = [&](const Sums& sums) { return sums.group < groups_ - pending; };
  for (const Sums& sums : sums_) {
    if (!is_due(sums)) continue;
    if (!is_untouched(sums)) return false;
    for (int thread = 0; thread < warpgroup_size; ++thread) {
      for (int pair = 0; pair < sums_per_thread / 2; ++pair) {
        std::memcpy(sums.registers[thread] + (pair + pair),
                    &sums.values[row_of_pair(thread, pair)][column_of_pair(thread, pair)],
                    2 * sizeof(float));
      }
    }
  }
  sums_.remove_if(is_due);
  return true;
}

bool Products::finish(const Started& started) {
  for (const auto& [own, words] : started.registers_of_a) {
    if (std::memcmp(own, words.data(), sizeof(words)) == 0) continue;
    return complain_("has changed the registers of `a` of the product at " +
                     text_of(sites_.line(started.site)) + " while it was in flight");
  }
  for (int warp = 0; warp < warps_in_group; ++warp) {
    const Party reader = clocks_.party_of_warp(first_warp_ + warp);
    shared_.end_async_reads(share_of(warp, started.chunks_of_a), reader);
    shared_.end_async_reads(started.chunks_of_b, reader);
  }
  return true;
}

std::optional<Site> Products::in_flight() const {
  if (started_.empty()) return std::nullopt;
  return started_[0].site;
}

}  // namespace rapt::emulator
