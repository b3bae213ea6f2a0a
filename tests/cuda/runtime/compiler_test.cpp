// Compiling, with the real NVRTC.
#include "cuda/jit/compiler.hpp"

#include <unistd.h>

#include "process.hpp"

namespace rapt::test {
namespace {

cuda::Source hashing() {
  return {"hash", R"(#include "portable/dropout.hpp"
                     #include "cuda/device/utility/primitives.hpp"
                     struct Call { std::uint32_t* word; };
                     RAPT_KERNEL(hash, 32, 1, Call) { *call.word = rapt::key_hash(1, *call.word); })"};
}

TEST(Compiler, GivesMachineCodeAndCountsItsRegisters) {
  with_real_nvrtc([] {
    const cuda::Compiled compiled = cuda::compile(hashing(), 86);
    EXPECT_TRUE(compiled.cubin.starts_with("\177ELF"));
    EXPECT_TRUE(says(compiled.log, {"'hash' for 'sm_86'", "registers", "0 bytes spill stores"}));
    EXPECT_FALSE(says(compiled.log, {"warning"}));
  });
}

TEST(Compiler, IgnoresFilesInTheWorkingFolder) {
  const ScratchFolder folder;
  write_file(folder.path() + "/cstdint", "#error");
  with_real_nvrtc([&] {
    ASSERT_EQ(chdir(folder.path().c_str()), 0);
    EXPECT_EQ(error_of([] { cuda::compile({"empty", "#include \"cstdint\""}, 80); }), std::nullopt);
  });
}

TEST(Compiler, ErrorsCarryTheLog) {
  with_real_nvrtc([] {
    EXPECT_TRUE(says(error_of([] { cuda::compile({"broken", "\nint x = absent;"}, 80); }),
                     {"could not compile broken for sm_80", "NVRTC_ERROR_COMPILATION",
                      "broken.cu(2)", "\"absent\" is undefined"}));
    EXPECT_TRUE(says(error_of([] { cuda::compile(hashing(), 11); }),
                     {"sm_11", "NVRTC_ERROR_INVALID_OPTION"}));
  });
}

TEST(Compiler, WarningsAreLoggedAndNoError) {
  with_real_nvrtc([] {
    EXPECT_TRUE(says(cuda::compile({"idle", "__global__ void idle() { int unused; }"}, 80).log,
                     {"warning", "unused"}));
  });
}

}  // namespace
}  // namespace rapt::test
