// Exceptions and callbacks cross between a host and the library, in both directions.

#include <array>
#include <cstddef>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <rapt/rapt.hpp>
#include <string_view>
#include <typeinfo>
#include <vector>

namespace {

class HostError : public std::exception {};

/// Whether `call` throws an `Expected`, which a handler for `Handled` catches.
template <class Expected, class Handled = Expected>
bool throws(std::string_view what, const auto& call) {
  try {
    call();
  } catch (const Handled& error) {
    if (typeid(error) == typeid(Expected)) return true;
  }
  std::cerr << what << " did not throw " << typeid(Expected).name() << '\n';
  return false;
}

bool all_cross() {
  const std::array<float, 8> ones{1, 1, 1, 1, 1, 1, 1, 1};
  const std::array<int, 8> integers{};
  std::array<float, 8> result{};
  const rapt::Dims shape{1, 2, 1, 4};
  const rapt::TensorView x(ones.data(), shape);
  const rapt::MutableTensorView out(result.data(), shape);

  const auto wrong_shape = [&] { rapt::attention(x, {ones.data(), {8}}, x, out); };
  const auto wrong_type = [&] { rapt::attention(x, {integers.data(), shape}, x, out); };
  const auto unknown_backend = [] { const rapt::UseBackend scope("abacus"); };
  const auto read_out_of_range = [&] {
    const rapt::Table table(integers);
    const rapt::Function mask = [&](const auto&, const auto&, const auto&, const auto& j) {
      return table[j + 8] == 0;
    };
    rapt::attention(x, x, x, out, {.mask = mask});
  };
  const auto failing_host = [&] {
    // Work that is too small to share would never reach the host's threads.
    const rapt::Dims large{1, 512, 4, 32};
    const std::vector<float> zeros(std::size_t{512} * 4 * 32);
    std::vector<float> results(zeros.size());
    const rapt::TensorView z(zeros.data(), large);
    const rapt::Plan plan = rapt::plan_attention(z, z, z, {results.data(), large}, {}, 2);
    std::vector<std::byte> workspace(plan.workspace_bytes());
    plan.run(workspace, [](int, rapt::Task) { throw HostError(); });
  };

  return throws<rapt::ArgumentError>("A wrong shape", wrong_shape) &&
         throws<rapt::ArgumentError, rapt::Error>("A wrong shape", wrong_shape) &&
         throws<rapt::ArgumentError, std::runtime_error>("A wrong shape", wrong_shape) &&
         throws<rapt::ArgumentTypeError>("A wrong type", wrong_type) &&
         throws<rapt::BackendError>("An unknown back end", unknown_backend) &&
         throws<rapt::IndexError>("A read out of range", read_out_of_range) &&
         throws<HostError>("The host's parallel-for", failing_host);
}

}  // namespace

int main() {
  try {
    return all_cross() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << "No handler caught " << typeid(error).name() << ": " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
