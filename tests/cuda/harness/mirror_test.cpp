#include <stdexcept>

#include "harness/subjects.hpp"
#include "support/fixtures.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

std::uintptr_t address_of(const TensorView& array) {
  return reinterpret_cast<std::uintptr_t>(array.data);
}

class Mirrors : public testing::Test {
 protected:
  /// Has a kernel append a digit to a word, counted from the array's first.
  void append(const TensorView& array, int word, int digit) {
    auto* first = static_cast<std::uint32_t*>(const_cast<void*>(array.data));
    require_success(launch(function, {}, subject::Small{first + word, digit}), "append");
  }

  MutableTensorView ones(Index count) { return make.filled(DType::u32, {count}, 1); }

  InContext context{ampere};
  CUfunction function = subject_named("append", ampere);
  Factory make;
  Mirror mirror{ampere};
};

using MirrorsDeathTest = Mirrors;

TEST_F(Mirrors, CopyAnyStridesThereAndBack) {
  for (int draw = 0; draw < 40; ++draw) {
    // Some are larger than the chunks in which they are copied.
    const Dims shape{draw % 8 == 0 ? 150 : 2, 3, 1, 70};
    const auto host =
        make.normal(draw % 2 == 0 ? DType::f16 : DType::f64, shape, Strides::broadcast);
    const std::vector<double> values = values_of(host);
    Mirror own(ampere);
    const MutableTensorView copy = own(host);
    EXPECT_EQ(copy.device, (Device{DeviceKind::cuda, ampere}));
    EXPECT_EQ(copy.strides, host.strides);
    EXPECT_EQ(address_of(copy) % 256, address_of(host) % 256);

    const Dims last{shape[0] - 1, 2, 0, 69};
    std::byte element[8];
    RAPT_CALL_DRIVER(cuMemcpyDtoH, element, address_of(copy) + offset_of(copy, last),
                     size_of(host.dtype));
    EXPECT_EQ(get({element, host.dtype, {}, {}}, {}), values.back());

    fill(host, 0);
    own.fetch();
    EXPECT_EQ(values_of(host), values);
    EXPECT_TRUE(make.gaps_are_untouched(host));
  }
}

TEST_F(Mirrors, ShareWhatTheHostShares) {
  const MutableTensorView whole = ones(4);
  const MutableTensorView copy = mirror(whole);
  append(copy, 2, 2);
  set(whole, {3}, 5);
  const MutableTensorView part = mirror(narrow(whole, 0, {2, 4}));
  EXPECT_EQ(address_of(part), address_of(copy) + 8);
  append(part, 0, 3);
  append(part, 1, 4);
  mirror.fetch();
  EXPECT_EQ(values_of(whole), (std::vector<double>{1, 1, 123, 54}));
}

TEST_F(Mirrors, NeedArraysThatOverlapInPartToBeJoined) {
  const MutableTensorView whole = ones(4);
  const MutableTensorView front = narrow(whole, 0, {0, 3});
  const MutableTensorView back = narrow(whole, 0, {1, 4});
  mirror(front);
  EXPECT_TRUE(throws<std::logic_error>("join", [&] { mirror(back); }));

  Mirror joined(ampere);
  joined.join({front, back});
  const std::uintptr_t first = address_of(joined(front));
  EXPECT_EQ(address_of(joined(back)), first + 4);
}

TEST_F(Mirrors, KeepInterleavedArraysApart) {
  const MutableTensorView pairs = make.filled(DType::u32, {3, 2}, 1);
  append(mirror(narrow(pairs, 1, {0, 1})), 2, 2);
  append(mirror(narrow(pairs, 1, {1, 2})), 0, 3);
  mirror.fetch();
  EXPECT_EQ(values_of(pairs), (std::vector<double>{1, 13, 12, 1, 1, 1}));
}

TEST_F(Mirrors, SendAgain) {
  const MutableTensorView host = ones(1);
  const MutableTensorView copy = mirror(host);
  append(copy, 0, 2);
  mirror.send();
  append(copy, 0, 3);
  mirror.fetch();
  EXPECT_EQ(get(host, {0}), 13);
}

TEST_F(Mirrors, NoticeAWriteToAConstantArray) {
  append(mirror(TensorView(ones(1))), 0, 2);
  EXPECT_TRUE(faults("wrote a constant array", [&] { mirror.fetch(); }));
}

TEST_F(Mirrors, NoticeAWriteBetweenElements) {
  // This gap is too small for ASan.
  append(mirror(MutableTensorView(make.filled(DType::u32, {1024}, 1).data, DType::u32, {2}, {3})),
         2, 2);
  EXPECT_TRUE(faults("wrote between elements", [&] { mirror.fetch(); }));
}

TEST_F(MirrorsDeathTest, PoisonTheGaps) {
  if (!is_sanitized) GTEST_SKIP() << "this build has no sanitizers";
  const MutableTensorView copy = mirror(narrow(make.filled(DType::u32, {2, 8}, 1), 1, {2, 4}));
  for (const int word : {-1, 2, 10}) {
    EXPECT_DEATH((append(copy, word, 0), mirror.fetch()), "AddressSanitizer") << word;
  }
}

}  // namespace
}  // namespace rapt::test
