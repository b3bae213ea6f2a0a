// The inline PTX of primitives.hpp, which the emulator never sees. A small kernel is written twice,
// with our wrapper and with NVIDIA's, and the two must come out as the same machine code.
#include <elf.h>

#include <array>
#include <cstring>

#include "base/text.hpp"
#include "cuda/jit/compiler.hpp"
#include "process.hpp"

namespace rapt::test {
namespace {

/// Two bodies for a kernel. It has arrays `w` of words, `x` of floats and `h` of 16-bit numbers,
/// and a `place` in shared memory.
struct Pair {
  const char* name;
  int oldest_architecture;
  const char* ours;
  const char* theirs;
};

// Each element that is loaded or stored has an address of its own, so the order of operands shows.
constexpr std::array<Pair, 16> pairs{{
    {"copy_16", 80, "copy_async<16>(place, w, h[0] != 0);",
     "cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*(uint4*)w, at<uint4>(place), h[0] != "
     "0);"},
    {"copy_8", 80, "copy_async<8>(place, w, h[0] != 0);",
     "cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint2>::copy(*(uint2*)w, at<uint2>(place), h[0] != "
     "0);"},
    {"commit", 80, "commit_copies();", "cute::cp_async_fence();"},
    {"await", 80, "await_copies<2>();", "cute::cp_async_wait<2>();"},
    {"load", 75, "std::uint32_t r[4]; load_matrices(r, place); put(w, r);",
     "std::uint32_t r[4];"
     "cute::SM75_U32x4_LDSM_N::copy(at<uint4>(place), r[0], r[1], r[2], r[3]); put(w, r);"},
    {"load_transposed", 75, "std::uint32_t r[4]; load_matrices_transposed(r, place); put(w, r);",
     "std::uint32_t r[4];"
     "cute::SM75_U16x8_LDSM_T::copy(at<uint4>(place), r[0], r[1], r[2], r[3]); put(w, r);"},
    {"multiply_bf16", 80, "OPERANDS; multiply_add_matrices<true>(c, a, b0, b1); put(x, c);",
     "OPERANDS; cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(ALL(c), ALL(a), b0, b1, ALL(c));"
     "put(x, c);"},
    {"multiply_f16", 80, "OPERANDS; multiply_add_matrices<false>(c, a, b0, b1); put(x, c);",
     "OPERANDS; cute::SM80_16x8x16_F32F16F16F32_TN::fma(ALL(c), ALL(a), b0, b1, ALL(c));"
     "put(x, c);"},
    {"pack_bf16", 80, "OPERANDS; w[0] = pack_halves<true>(c[0], c[1]);",
     "OPERANDS; w[0] = word_of(__floats2bfloat162_rn(c[0], c[1]));"},
    {"pack_f16", 80, "OPERANDS; w[0] = pack_halves<false>(c[0], c[1]);",
     "OPERANDS; w[0] = word_of(__floats2half2_rn(c[0], c[1]));"},
    {"widen", 75, "x[0] = float16_value(h[0]);", "x[0] = __half2float(__ushort_as_half(h[0]));"},
    {"narrow", 75, "h[0] = float16_bits(x[0]);", "h[0] = __half_as_ushort(__float2half_rn(x[0]));"},
    {"widen_float8", 89, "w[1] = widen_float8_pair(w[0], 1);",
     "w[1] = word_of(__nv_cvt_fp8x2_to_halfraw2(w[0] >> 16, __NV_E4M3));"},
    {"multiply_add_pairs", 75, "OPERANDS; w[0] = multiply_add_float16_pairs(a[0], a[1], a[2]);",
     "OPERANDS; w[0] = word_of(__hfma2(*(__half2*)&a[0], *(__half2*)&a[1], *(__half2*)&a[2]));"},
    // NVIDIA's way to these instructions is --use_fast_math.
    {"power", 75, "x[1] = fast_exp2(x[0]);", "x[1] = exp2f(x[0]);"},
    {"reciprocal", 75, "x[1] = fast_reciprocal(x[0]);", "x[1] = 1 / x[0];"},
}};

constexpr const char* common_preamble = R"(
  #include "cuda/device/utility/primitives.hpp"
  using namespace rapt::gpu;
  #define ALL(r) r[0], r[1], r[2], r[3]
  // Volatile, so that the order of the loads is not the compiler's to choose.
  #define OPERANDS const volatile auto* vx = x; const volatile auto* vw = w; \
    float c[4] = {ALL(vx)}; \
    [[maybe_unused]] const std::uint32_t a[4] = {ALL(vw)}, b0 = vw[4], b1 = vw[5]
  template <class T> void put(T* to, const T (&r)[4]) { for (int n = 0; n < 4; ++n) to[n] = r[n]; }
)";

/// CuTe's wrappers are read from its own files. All that those include is replaced by these few
/// lines, since the rest of CuTe needs a standard library and seconds to compile.
constexpr const char* their_preamble = R"(
  #include <cuda_bf16.h>
  #include <cuda_fp16.h>
  #include <cuda_fp8.h>
  #define CUTE_HOST_DEVICE __forceinline__
  #define CUTE_INVALID_CONTROL_PATH(why) __trap()
  #define CUTE_ARCH_LDSM_SM75_ENABLED 1
  #define CUTE_ARCH_LDSM_SM75_ACTIVATED 1
  namespace cute {
    using namespace std;
    using uint128_t = uint4;
    template <int> struct Int {};
    template <class T> struct complex {
      complex(T, T);
      T real() const, imag() const;
      complex operator+(complex) const, operator*(complex) const;
    };
    uint32_t cast_smem_ptr_to_uint(const void* p) { return __cvta_generic_to_shared(p); }
  }
  #include <cute/arch/copy_sm75.hpp>
  #include <cute/arch/copy_sm80.hpp>
  #include <cute/arch/mma_sm80.hpp>
  template <class T> T& at(Shared place) { return *(T*)(shared_memory + place); }
  template <class T> std::uint32_t word_of(T pair) { return *(std::uint32_t*)&pair; }
)";

constexpr std::array<cuda::Header, 4> left_out_of_cute{{{"cute/config.hpp", ""},
                                                        {"cute/arch/copy.hpp", ""},
                                                        {"cute/arch/mma.hpp", ""},
                                                        {"cute/numeric/complex.hpp", ""}}};

std::string kernel(const char* name, const char* body) {
  return text("extern \"C\" __global__ void ", name,
              "(std::uint32_t* w, float* x, std::uint16_t* h) { [[maybe_unused]] const Shared "
              "place = 32; ",
              body, "}\n");
}

std::string kernels(const char* Pair::* body, int architecture) {
  std::string all;
  for (const Pair& pair : pairs)
    if (architecture >= pair.oldest_architecture) all += kernel(pair.name, pair.*body);
  return all;
}

cuda::Compiled compile_ours(const std::string& text, int architecture) {
  return cuda::compile({"ours", common_preamble + text}, architecture);
}

cuda::Compiled compile_theirs(int architecture) {
  cuda::Recipe recipe = cuda::recipe_for(
      {"theirs", text(common_preamble, their_preamble, kernels(&Pair::theirs, architecture))},
      architecture);
  std::vector<cuda::Header> headers(recipe.headers.begin(), recipe.headers.end());
  headers.insert(headers.end(), left_out_of_cute.begin(), left_out_of_cute.end());
  recipe.headers = headers;
  recipe.options.insert(recipe.options.end(), {"--use_fast_math", "-I" RAPT_CUTLASS_INCLUDE_DIR,
                                               "-I" RAPT_CUDA_INCLUDE_DIR});
  return cuda::compile(recipe);
}

/// The instructions of one kernel.
std::string code_of(const std::string& cubin, std::string_view name) {
  Elf64_Ehdr file;
  std::memcpy(&file, cubin.data(), sizeof file);
  std::vector<Elf64_Shdr> sections(file.e_shnum);
  std::memcpy(sections.data(), &cubin.at(file.e_shoff), sections.size() * sizeof(Elf64_Shdr));
  const char* names = &cubin.at(sections.at(file.e_shstrndx).sh_offset);
  for (const Elf64_Shdr& section : sections)
    if (names + section.sh_name == text(".text.", name))
      return cubin.substr(section.sh_offset, section.sh_size);
  throw std::runtime_error(text("There is no kernel ", name));
}

class Primitives : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(, Primitives, testing::Values(75, 80, 90, 120),
                         testing::PrintToStringParamName());

TEST_P(Primitives, CompileToTheSameCodeAsNvidias) {
  const int architecture = GetParam();
  with_real_nvrtc([&] {
    const cuda::Compiled ours =
        compile_ours(kernels(&Pair::ours, architecture) + kernel("nothing", ""), architecture);
    const cuda::Compiled theirs = compile_theirs(architecture);
    EXPECT_FALSE(says(ours.log, {"warning"}));
    for (const Pair& pair : pairs) {
      if (architecture < pair.oldest_architecture) continue;
      const std::string code = code_of(ours.cubin, pair.name);
      EXPECT_TRUE(code == code_of(theirs.cubin, pair.name)) << pair.name;
      EXPECT_TRUE(code != code_of(ours.cubin, "nothing")) << pair.name;
    }
  });
}

/// The rest are NVIDIA's own intrinsics under other names, so it is enough that they compile.
TEST_P(Primitives, WithoutPtxCompile) {
  with_real_nvrtc([] {
    const cuda::Compiled compiled = compile_ours(R"(
      struct Call { std::uint64_t* word; float* single; double* wide; };
      RAPT_KERNEL(rest, 128, 2, Call) {
        store_shared(4 * thread_index(), from_lane(*call.single, lowest_bit(rapt::gpu::ballot(block_index() > 1))));
        sync_warp();
        sync_block();
        add_atomically(call.single, float_of_bits(bits_of(load_shared<float>(0)) + 1));
        add_atomically(call.wide, from_lane_xor(double_of_bits(store_if_zero(call.word, 1)), 1));
        raise_atomically(call.word, add_atomically(call.word, bits_of_double(*call.wide)));
        fence_for_host();
      })",
                                                 GetParam());
    EXPECT_TRUE(says(compiled.log, {"'rest'", "0 bytes stack frame"}));
    EXPECT_FALSE(says(compiled.log, {"warning"}));
  });
}

TEST(PrimitivesComparison, NoticesSwappedOperands) {
  const std::array<Pair, 5> planted{{
      {"copy_16", 80, "copy_async<16>(place, w, h[0] == 0);", ""},
      {"await", 80, "await_copies<1>();", ""},
      {"load", 80, "std::uint32_t r[4]; load_matrices(r, place); put(w, {r[0], r[2], r[1], r[3]});",
       ""},
      {"multiply_bf16", 80, "OPERANDS; multiply_add_matrices<true>(c, a, b1, b0); put(x, c);", ""},
      {"pack_bf16", 80, "OPERANDS; w[0] = pack_halves<true>(c[1], c[0]);", ""},
  }};
  with_real_nvrtc([&] {
    std::string wrong;
    for (const Pair& pair : planted) wrong += kernel(pair.name, pair.ours);
    const cuda::Compiled ours = compile_ours(wrong, 80);
    const cuda::Compiled theirs = compile_theirs(80);
    for (const Pair& pair : planted)
      EXPECT_TRUE(code_of(ours.cubin, pair.name) != code_of(theirs.cubin, pair.name)) << pair.name;
  });
}

}  // namespace
}  // namespace rapt::test
