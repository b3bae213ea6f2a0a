// Three documents in one sequence, under a mask that keeps each causal and apart from the others.
// The result is checked against a call for each document alone.

#include <rapt/rapt.hpp>

#include "support.hpp"

namespace {

constexpr std::int64_t heads = 2;
constexpr std::int64_t channels = 32;

void custom_mask() {
  const std::vector<std::int64_t> lengths{200, 57, 255};
  std::vector<int> document_of_token;
  for (int number = 0; const std::int64_t length : lengths) {
    document_of_token.insert(document_of_token.end(), length, number++);
  }
  const std::int64_t tokens = std::ssize(document_of_token);

  // The lambda is called once, to record an expression of the sequence, the head, the query's
  // position and the key. Nothing is compiled.
  const rapt::Table document(document_of_token);
  const rapt::Function same_document = [&](const auto&, const auto&, const auto& p, const auto& j) {
    return j <= p && document[p] == document[j];
  };

  // A call may take the function itself. A block mask does the analysis once, for every layer.
  const rapt::BlockMask mask(same_document, tokens, tokens);
  std::cout << mask.picture() << '\n';

  const Array q = random_array({1, tokens, heads, channels}, 1);
  const Array k = random_array(q.shape, 2);
  const Array v = random_array(q.shape, 3);
  Array out(q.shape);
  rapt::attention(q.view(), k.view(), v.view(), out.mutable_view(), {.mask = mask});

  Array expected(q.shape);
  for (std::int64_t first = 0; const std::int64_t length : lengths) {
    const rapt::Dims shape{1, length, heads, channels};
    rapt::attention({&q.values[first], shape}, {&k.values[first], shape}, {&v.values[first], shape},
                    {&expected.values[first], shape}, {.causal = true});
    first += length * heads * channels;
  }
  expect_small("The masked call", largest_difference(out.values, expected.values), 1e-5);
}

}  // namespace

int main() { return run(custom_mask); }
