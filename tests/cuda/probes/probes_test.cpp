// Each feature of Hopper alone, against the host's arithmetic. A probe that differs prints the rows
// that it got. One that faults spoils a real GPU's context, so there each suite needs a process.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <fstream>
#include <numeric>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "base/text.hpp"
#include "cuda/jit/compiler.hpp"
#include "cuda/runtime/gpu.hpp"
#include "probes/calls.hpp"
#include "support/device.hpp"
#include "support/driver.hpp"
#include "support/random.hpp"

namespace rapt::test {
namespace {

using gpu::box_rows;
using gpu::slab_channels;
using probe::Copier;
using probe::Operands;
using Halves = std::vector<std::uint16_t>;
using Words = std::vector<std::uint32_t>;

constexpr int box_halves = box_rows * slab_channels;

std::string text_of(const std::string& file) {
  std::ostringstream contents;
  contents << std::ifstream(RAPT_PROBES_DIR "/" + file).rdbuf();
  return contents.str();
}

const cuda::Compiled& compiled_probes() {
  static const cuda::Compiled compiled = [] {
    const std::string calls = text_of("calls.hpp");
    const std::string kernels = text_of("kernels.hpp");
    cuda::Recipe recipe =
        cuda::recipe_for({"probes", "#include \"probes/kernels.hpp\"\n", true}, 90);
    std::vector<cuda::Header> headers(recipe.headers.begin(), recipe.headers.end());
    headers.push_back({"probes/calls.hpp", calls.c_str()});
    headers.push_back({"probes/kernels.hpp", kernels.c_str()});
    recipe.headers = headers;
    return cuda::compile(recipe);
  }();
  return compiled;
}

/// One launch on the first GPU, over copies of the host's arrays.
class Launch {
 public:
  template <class As, class T>
  As* lend(std::vector<T>& array) {
    const auto bytes = static_cast<Index>(array.size() * sizeof(T));
    return static_cast<As*>(mirror_(MutableTensorView(array.data(), DType::u8, {bytes}, {1})).data);
  }

  template <class Call>
  void operator()(const char* name, int threads, const Call& call, int blocks = 1) {
    CUmodule loaded = nullptr;
    CUfunction function = nullptr;
    RAPT_CALL_DRIVER(cuModuleLoadData, &loaded, compiled_probes().cubin.data());
    RAPT_CALL_DRIVER(cuModuleGetFunction, &function, loaded, name);
    cuda::Gpu::at(0).launch({function, threads, probe::shared_bytes}, blocks,
                            std::as_bytes(std::span(&call, 1)), nullptr);
    mirror_.fetch();
  }

 private:
  InContext context_{0};
  Mirror mirror_;
};

template <class T>
testing::AssertionResult same_rows(const std::vector<T>& got, const std::vector<T>& expected,
                                   int width) {
  if (got == expected) return testing::AssertionSuccess();
  std::ostringstream rows;
  rows.precision(9);
  for (Index first = 0; first < std::ssize(expected); first += width) {
    const auto row_of = [&](const std::vector<T>& all) {
      return std::span(all).subspan(first, width);
    };
    if (std::ranges::equal(row_of(got), row_of(expected))) continue;
    for (const std::vector<T>* all : {&got, &expected}) {
      rows << "\nrow " << first / width << (all == &got ? " is  " : " not ") << std::hex;
      for (const T number : row_of(*all)) rows << ' ' << number;
      rows << std::dec;
    }
  }
  return testing::AssertionFailure() << rows.str();
}

/// The place of a 16-bit number in rows of 128 bytes, whose pieces of 16 bytes are swizzled.
int swizzled(int row, int column) { return row * slab_channels + (column ^ row % 8 * 8); }

// TMA.

using Axes = std::array<int, 4>;  ///< Channel, head, token and entry.

/// A contiguous array whose elements count up from 1.
Halves counting(const Axes& sizes) {
  Halves array(std::reduce(sizes.begin(), sizes.end(), 1, std::multiplies()));
  std::iota(array.begin(), array.end(), 1);
  return array;
}

gpu::TensorMap map_of(const void* array, const Axes& sizes, int packed_heads) {
  const auto heads = static_cast<std::uint32_t>(packed_heads);
  cuda::TensorLayout layout{array, true, {}, {}, {slab_channels, heads, box_rows / heads, 1}};
  std::ranges::copy(sizes, layout.sizes.begin());
  std::inclusive_scan(layout.sizes.begin(), layout.sizes.end() - 1, layout.strides.begin(),
                      std::multiplies(), std::uint64_t{2});
  return cuda::Gpu::at(0).map(layout);
}

struct BoxCase {
  const char* name;
  Axes sizes;
  Axes at;
  int packed_heads = 1;
};

constexpr std::array<BoxCase, 6> box_cases{{
    {"inside", {128, 2, 100, 2}, {64, 1, 30, 1}},
    {"past_the_tokens", {64, 2, 100, 2}, {0, 1, 77, 0}},
    {"past_the_channels", {72, 2, 100, 2}, {64, 0, 3, 1}},
    {"before_the_tokens", {64, 2, 100, 2}, {0, 1, -21, 1}},
    {"larger_than_the_array", {40, 1, 5, 1}, {0, 0, 0, 0}},
    {"packed_heads", {64, 8, 30, 2}, {0, 4, 19, 0}, 4},
}};

class OneBox : public testing::TestWithParam<BoxCase> {};

INSTANTIATE_TEST_SUITE_P(, OneBox, testing::ValuesIn(box_cases),
                         [](const auto& each) { return each.param.name; });

TEST_P(OneBox, ArrivesSwizzledWithZerosOutsideTheArray) {
  const auto& [name, sizes, at, packed_heads] = GetParam();
  Halves array = counting(sizes);
  Halves expected(box_halves);
  for (int row = 0; row < box_rows; ++row) {
    const int head = at[1] + row % packed_heads;
    const int token = at[2] + row / packed_heads;
    if (token < 0 || token >= sizes[2]) continue;
    const int first = ((at[3] * sizes[2] + token) * sizes[1] + head) * sizes[0] + at[0];
    for (int column = 0; column < std::min(slab_channels, sizes[0] - at[0]); ++column) {
      expected[swizzled(row, column)] = array[first + column];
    }
  }
  Halves image(box_halves);
  Launch launch;
  launch("load_one_box", gpu::warpgroup_size,
         probe::Box{map_of(launch.lend<void>(array), sizes, packed_heads),
                    launch.lend<std::uint32_t>(image), at[0], at[1], at[2], at[3]});
  EXPECT_TRUE(same_rows(image, expected, slab_channels));
}

// wgmma.

/// Products and sums of these are exact, however the hardware rounds.
std::vector<float> small_integers(int count, Random& random) {
  std::vector<float> numbers(count);
  for (float& number : numbers) number = static_cast<float>(random.between(-8, 8));
  return numbers;
}

std::uint16_t half_of(float integer, bool is_bfloat16) {
  const auto bits = std::bit_cast<std::uint32_t>(integer);
  if (is_bfloat16 || integer == 0) return bits >> 16;
  return (bits >> 31 << 15) | (((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10));
}

using Form = std::tuple<Operands, int, bool>;

std::string name_of_form(const testing::TestParamInfo<Form>& form) {
  constexpr std::array names{"shared", "transposed", "registers"};
  const auto [operands, columns, is_bfloat16] = form.param;
  return text(names.at(static_cast<int>(operands)), "_", columns, is_bfloat16 ? "_bf16" : "_f16");
}

class Products : public testing::TestWithParam<Form> {};

INSTANTIATE_TEST_SUITE_P(, Products,
                         testing::Combine(testing::Values(Operands::shared, Operands::transposed,
                                                          Operands::registers),
                                          testing::Values(64, 128), testing::Bool()),
                         name_of_form);

TEST_P(Products, AreThoseOfTheHost) {
  const auto [operands, columns, is_bfloat16] = GetParam();
  Random random(1);
  // Each row of a and each column of b has 64 terms, and they follow each other.
  const std::vector<float> terms = small_integers((box_rows + columns) * slab_channels, random);
  const auto term = [&](int line, int k) { return terms[line * slab_channels + k]; };
  Halves image(std::size_t{3} * box_halves);
  Halves a;
  for (int line = 0; line < box_rows + columns; ++line) {
    for (int k = 0; k < slab_channels; ++k) {
      const std::uint16_t half = half_of(term(line, k), is_bfloat16);
      const int across = swizzled(line / box_rows * box_rows + k, line % box_rows);
      image[operands == Operands::shared ? swizzled(line, k) : across] = half;
      if (line < box_rows) a.push_back(half);
    }
  }
  std::vector<float> sums = small_integers(box_rows * columns, random);
  std::vector<float> expected =
      operands == Operands::registers ? sums : std::vector(sums.size(), 0.F);
  for (int place = 0; place < box_rows * columns; ++place) {
    for (int k = 0; k < slab_channels; ++k) {
      expected[place] += term(place / columns, k) * term(box_rows + place % columns, k);
    }
  }
  Launch launch;
  launch("multiply", gpu::warpgroup_size,
         probe::Product{launch.lend<std::uint32_t>(image), launch.lend<std::uint32_t>(a),
                        launch.lend<float>(sums), operands, columns, is_bfloat16});
  EXPECT_TRUE(same_rows(sums, expected, columns));
}

TEST(StoredMatrices, TakeEachRowFromFourLanes) {
  Words image(128);
  Words expected(128);
  for (int lane = 0; lane < gpu::warp_size; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      expected[(31 - (8 * matrix + lane / 4)) * 4 + lane % 4] = lane << 8 | matrix;
    }
  }
  Launch launch;
  launch("store_four", gpu::warp_size, probe::Image{launch.lend<std::uint32_t>(image)});
  EXPECT_TRUE(same_rows(image, expected, 4));
}

TEST(Election, ChoosesOneLaneAndAlwaysTheSame) {
  Words lanes(8);
  Launch launch;
  launch("elect_twice", gpu::warpgroup_size, probe::Image{launch.lend<std::uint32_t>(lanes)});
  for (int warp = 0; warp < 4; ++warp) {
    EXPECT_TRUE(std::has_single_bit(lanes[warp])) << lanes[warp];
    EXPECT_EQ(lanes[4 + warp], lanes[warp]);
  }
}

// Barriers.

constexpr std::array copier_names{"boxes", "bulk", "threads"};

class Ring : public testing::TestWithParam<Copier> {};

INSTANTIATE_TEST_SUITE_P(, Ring, testing::Values(Copier::boxes, Copier::bulk, Copier::threads),
                         [](const auto& each) { return copier_names.at(each.index); });

TEST_P(Ring, HandsOverMoreTilesThanItHasStages) {
  const Axes sizes{slab_channels, 1, probe::ring_tiles * box_rows, 1};
  Halves tiles = counting(sizes);
  Halves expected = tiles;
  for (int n = 0; GetParam() == Copier::boxes && n < std::ssize(tiles); ++n) {
    expected[swizzled(n / slab_channels, n % slab_channels)] = tiles[n];
  }
  Halves images(tiles.size());
  Launch launch;
  const auto* const lent = launch.lend<std::uint32_t>(tiles);
  launch("go_round", probe::ring_threads,
         probe::Ring{map_of(lent, sizes, 1), lent, launch.lend<std::uint32_t>(images), GetParam()});
  EXPECT_TRUE(same_rows(images, expected, slab_channels));
}

TEST(Turns, AlternateBetweenConsumersThatHoldTheProducersRegisters) {
  constexpr int consumers = 2 * gpu::warpgroup_size;
  Words order(std::size_t{2} * probe::turn_rounds, probe::unwritten);
  Words held(std::size_t{consumers} * probe::held_words);
  Words expected = held;
  std::iota(held.begin(), held.end(), 0);
  std::iota(expected.begin(), expected.end(), probe::turn_rounds);
  Launch launch;
  launch("take_turns", probe::turn_threads,
         probe::Turns{launch.lend<std::uint32_t>(order), launch.lend<std::uint32_t>(held)});
  EXPECT_EQ(order, (Words{1, 0, 1, 0, 1, 0, 1, 0, 1, 0}));
  EXPECT_TRUE(same_rows(held, expected, consumers));
}

TEST(Additions, FollowTheCounterFromBlockToBlock) {
  constexpr int blocks = 200;
  Random random(2);
  // Terms of many sizes make the rounding of a sum depend on their order.
  std::vector<float> terms(std::size_t{blocks} * probe::added_numbers);
  std::vector<float> expected(probe::added_numbers);
  for (std::size_t n = 0; n < terms.size(); ++n) {
    terms[n] = static_cast<float>(random.normal() * std::exp(3 * random.normal()));
    expected[n % probe::added_numbers] += terms[n];
  }
  std::vector<float> sums(probe::added_numbers, NAN);
  std::vector<std::uint64_t> claims{0};
  Words turn{0};
  Launch launch;
  launch("add_in_turn", probe::added_numbers,
         probe::Additions{launch.lend<float>(terms), launch.lend<float>(sums),
                          launch.lend<std::uint64_t>(claims), launch.lend<std::uint32_t>(turn)},
         blocks);
  EXPECT_TRUE(same_rows(sums, expected, 16));
  EXPECT_EQ(turn, Words{blocks});
}

/// It needs the real NVRTC, and no driver.
TEST(Assembler, NeitherSpillsNorSerialises) {
  const std::string& log = compiled_probes().log;
  for (const char* word : {"(C75", "warning"}) EXPECT_EQ(log.find(word), std::string::npos) << log;
  // With fewer, the consumers would wait for ever for registers that the block does not have.
  const std::string turns = log.substr(log.find("properties for take_turns"));
  EXPECT_EQ(turns.find(" 0 bytes spill stores"), turns.find(" bytes spill stores") - 2) << log;
  EXPECT_EQ(turns.find("Used 168 registers"), turns.find("Used ")) << log;
}

}  // namespace
}  // namespace rapt::test
