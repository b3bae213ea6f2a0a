// libFuzzer's entry points. With --seed-corpus=FOLDER, a fuzzer first writes its seeds there.
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "base/text.hpp"
#include "fuzz/target.hpp"
#include "rapt/backends.hpp"
#include "rapt/threads.hpp"

namespace rapt::test {
namespace {

constexpr int seed_inputs = 300;

void write_seeds(std::string_view folder) {
  for (int seed = 0; seed < seed_inputs; ++seed) {
    Random random(seed);
    const Bytes bytes = seed_input(random);
    std::ofstream file(text(folder, "/seed-", seed), std::ios::binary);
    file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    require(file.good(), "the folder of seeds can be written");
  }
}

}  // namespace

void require(bool holds, std::string_view promise) {
  if (holds) return;
  std::cerr << "Broken promise: " << promise << '\n';
  std::abort();
}

std::string kernels_from(Choices& choices) {
  static const std::string vectorised = [] {
    for (const std::string& name : backends()) {
      if (name == "cpu-avx2" || name == "cpu-neon") return name;
    }
    return std::string("cpu-generic");
  }();
  return choices.one_in(2) ? "cpu-generic" : vectorised;
}

Bytes random_bytes(Random& random, Index count, double plain) {
  Bytes bytes(count);
  for (std::byte& byte : bytes) {
    if (!random.chance(plain)) byte = static_cast<std::byte>(random.between(0, 255));
  }
  return bytes;
}

}  // namespace rapt::test

// NOLINTBEGIN(misc-const-correctness, readability-non-const-parameter)
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  rapt::set_num_threads(1);  // Coverage must follow from the input alone.
  constexpr std::string_view option = "--seed-corpus=";
  for (const std::string_view argument : std::span(*arguments, *count)) {
    if (argument.starts_with(option)) rapt::test::write_seeds(argument.substr(option.size()));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  rapt::test::try_input(rapt::test::Choices(std::as_bytes(std::span(data, size))));
  return 0;
}
// NOLINTEND(misc-const-correctness, readability-non-const-parameter)
