// Two sequences decode a token at a time from one paged cache, and take pages as they grow. Their
// outputs are checked against one causal call over all the tokens.

#include <rapt/rapt.hpp>

#include "support.hpp"

namespace {

constexpr std::int64_t batch = 2;
constexpr std::int64_t prompt_tokens = 37;
constexpr std::int64_t tokens = 80;
constexpr std::int64_t heads = 4;
constexpr std::int64_t kv_heads = 2;
constexpr std::int64_t channels = 32;
constexpr std::int64_t page_tokens = 16;
constexpr std::int64_t sequence_pages = tokens / page_tokens;

/// Which pages each sequence has. That is the caller's to decide: Rapt only reads the table.
class Pages {
 public:
  /// Lengthens each sequence by `count` tokens, and returns their slots, (batch, count).
  std::vector<std::int64_t> append(std::int64_t count) {
    std::vector<std::int64_t> slots;
    for (std::int64_t b = 0; b < batch; ++b) {
      for (std::int64_t j = lengths_[b]; j < lengths_[b] + count; ++j) {
        std::int64_t& page = table_[b * sequence_pages + j / page_tokens];
        if (page == none) page = next_free_++;
        slots.push_back(page * page_tokens + j % page_tokens);
      }
      lengths_[b] += count;
    }
    return slots;
  }

  rapt::TensorView table() const { return {table_.data(), {batch, sequence_pages}}; }
  rapt::TensorView lengths() const { return {lengths_.data(), {batch}}; }

 private:
  static constexpr std::int64_t none = -1;

  std::vector<std::int64_t> table_ = std::vector(batch * sequence_pages, none);
  std::vector<std::int64_t> lengths_ = std::vector<std::int64_t>(batch);
  std::int64_t next_free_ = 0;
};

/// Some tokens of each sequence. A view may have any strides, so nothing is copied.
rapt::MutableTensorView some_tokens(Array& array, std::int64_t first, std::int64_t count) {
  const rapt::Dims strides = rapt::contiguous_strides(array.shape);
  return {&array.values[first * strides[1]], {batch, count, array.shape[2], channels}, strides};
}

void paged_decoding() {
  // A model would compute each token's part of these from the token before.
  Array q = random_array({batch, tokens, heads, channels}, 1);
  Array k = random_array({batch, tokens, kv_heads, channels}, 2);
  Array v = random_array(k.shape, 3);
  Array out(q.shape);

  Array k_cache({batch * sequence_pages, page_tokens, kv_heads, channels});
  Array v_cache(k_cache.shape);
  Pages pages;

  // The new tokens go into the cache first, since the lengths include them.
  const auto step = [&](std::int64_t first, std::int64_t count) {
    const std::vector<std::int64_t> slots = pages.append(count);
    rapt::write_cache(k_cache.mutable_view(), v_cache.mutable_view(), some_tokens(k, first, count),
                      some_tokens(v, first, count), {slots.data(), {batch, count}});
    rapt::attention_cached(some_tokens(q, first, count), k_cache.view(), v_cache.view(),
                           pages.lengths(), some_tokens(out, first, count),
                           {.page_table = pages.table()}, {.causal = true});
  };
  step(0, prompt_tokens);
  for (std::int64_t token = prompt_tokens; token < tokens; ++token) step(token, 1);

  Array expected(q.shape);
  rapt::attention(q.view(), k.view(), v.view(), expected.mutable_view(), {.causal = true});
  expect_small("Paged decoding", largest_difference(out.values, expected.values), 1e-5);
}

}  // namespace

int main() { return run(paged_decoding); }
