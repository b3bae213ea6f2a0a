// A forward and a backward pass of causal, grouped-query attention with dropout. Each gradient is
// checked against the slope of the loss.

#include <rapt/rapt.hpp>

#include "support.hpp"

namespace {

constexpr int batch = 2;
constexpr int tokens = 100;
constexpr int heads = 4;
constexpr int kv_heads = 2;
constexpr int channels = 32;

double dot(const Array& a, const Array& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

/// Along a gradient, the loss rises by the gradient's squared length for each unit of the step.
void check_gradient(const std::string& name, Array& input, const Array& gradient,
                    const std::function<double()>& loss) {
  const Array original = input;
  const auto loss_after = [&](float step) {
    for (std::size_t at = 0; at < input.values.size(); ++at) {
      input.values[at] = original.values[at] + step * gradient.values[at];
    }
    return loss();
  };
  constexpr float step = 1e-2F;
  const double slope = (loss_after(step) - loss_after(-step)) / (2 * step);
  input = original;
  expect_small("The gradient of " + name, std::abs(slope / dot(gradient, gradient) - 1), 1e-3);
}

void forward_backward() {
  Array q = random_array({batch, tokens, heads, channels}, 1);
  Array k = random_array({batch, tokens, kv_heads, channels}, 2);
  Array v = random_array({batch, tokens, kv_heads, channels}, 3);

  // Of the 100 x 100 scores nothing is kept: the forward pass saves two numbers for each row.
  Array out(q.shape);
  Array statistics({batch, heads, tokens, 2});
  const rapt::Options options{
      .causal = true, .dropout = 0.1, .seed = 7, .statistics = statistics.mutable_view()};
  rapt::attention(q.view(), k.view(), v.view(), out.mutable_view(), options);

  // The backward pass takes the same options, and by their seed drops the same pairs.
  const Array grad_out = random_array(out.shape, 4);
  Array grad_q(q.shape);
  Array grad_k(k.shape);
  Array grad_v(v.shape);
  rapt::attention_backward(q.view(), k.view(), v.view(),
                           {.out = out.view(), .statistics = statistics.view()},
                           {.out = grad_out.view(),
                            .q = grad_q.mutable_view(),
                            .k = grad_k.mutable_view(),
                            .v = grad_v.mutable_view()},
                           options);
  std::cout << "Ran on " << rapt::explain(q.view(), k.view(), v.view(), options).backend << '\n';

  // The loss whose gradient with respect to `out` is grad_out.
  const auto loss = [&] {
    rapt::attention(q.view(), k.view(), v.view(), out.mutable_view(), options);
    return dot(out, grad_out);
  };
  check_gradient("q", q, grad_q, loss);
  check_gradient("k", k, grad_k, loss);
  check_gradient("v", v, grad_v, loss);
}

}  // namespace

int main() { return run(forward_backward); }
