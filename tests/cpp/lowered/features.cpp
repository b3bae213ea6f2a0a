// Stands for src/cpu/features.cpp, and claims what isa.hpp models.
#include "cpu/features.hpp"

#include <gtest/gtest.h>

#include <cstdlib>

#include "cpu/kernels.hpp"
#include "rapt/backends.hpp"
#include "support/call.hpp"
#include "support/micro_kernels.hpp"

// Nothing models AVX-512 in float64, so the generic kernels stand in.
const rapt::cpu::Kernels rapt::cpu::avx512_64::kernels = generic64::kernels;
const rapt::test::MicroKernels rapt::test::avx512_64::micro_kernels = []() noexcept {
  MicroKernels renamed = generic64::micro_kernels;
  renamed.name = "avx512_64";
  return renamed;
}();

namespace rapt::cpu {

const std::vector<std::string_view>& features() {
  static const std::vector<std::string_view> all = {
      "avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512_bf16", "amx_bf16", "amx_tile"};
  return all;
}

bool multiplies_pairs_faster() { return true; }

std::optional<std::string> ask_for_amx() {
  const char* const refusal = std::getenv("RAPT_TEST_AMX_REFUSAL");
  return refusal == nullptr ? std::nullopt : std::optional<std::string>(refusal);
}

}  // namespace rapt::cpu

namespace rapt::test {
namespace {

/// CTest runs it with a refusal too.
TEST(Amx, IsChosenUnlessTheSystemRefusesIt) {
  Factory make;
  const Call call = plain_call(make, {}, DType::bf16);
  const Explanation why = explain(call.q, call.k, call.v);
  const std::optional<std::string> refusal = cpu::ask_for_amx();
  EXPECT_EQ(why.backend, refusal ? "cpu-avx512" : "cpu-amx");
  const auto has_refusal = [&](const auto& other) { return other.reason == refusal; };
  EXPECT_EQ(std::ranges::any_of(why.passed_over, has_refusal), refusal.has_value());
}

}  // namespace
}  // namespace rapt::test
