#include "cpu/features.hpp"

#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace rapt::cpu {
namespace {

#if defined(__x86_64__)

// CPUID is read directly, since __builtin_cpu_supports knows different names in each compiler.

enum Register : std::uint8_t { eax, ebx, ecx, edx };

/// The registers that the operating system must save, as bits of XCR0.
constexpr std::uint32_t ymm = 0x6;
constexpr std::uint32_t zmm = 0xe6;
constexpr std::uint32_t tiles = 0x60000;

struct Feature {
  std::string_view name;
  unsigned leaf;
  unsigned subleaf;
  Register where;
  int bit;
  std::uint32_t state;

  bool reported() const {
    std::array<unsigned, 4> r{};
    return __get_cpuid_count(leaf, subleaf, &r[eax], &r[ebx], &r[ecx], &r[edx]) != 0 &&
           (r[where] >> bit & 1) != 0;
  }
};

constexpr Feature osxsave{"osxsave", 1, 0, ecx, 27, 0};
constexpr std::array known = {
    Feature{"sse2", 1, 0, edx, 26, 0},          Feature{"avx", 1, 0, ecx, 28, ymm},
    Feature{"fma", 1, 0, ecx, 12, ymm},         Feature{"f16c", 1, 0, ecx, 29, ymm},
    Feature{"avx2", 7, 0, ebx, 5, ymm},         Feature{"avx512f", 7, 0, ebx, 16, zmm},
    Feature{"avx512dq", 7, 0, ebx, 17, zmm},    Feature{"avx512bw", 7, 0, ebx, 30, zmm},
    Feature{"avx512vl", 7, 0, ebx, 31, zmm},    Feature{"avx512_bf16", 7, 1, eax, 5, zmm},
    Feature{"avx512_fp16", 7, 0, edx, 23, zmm}, Feature{"amx_bf16", 7, 0, edx, 22, tiles},
    Feature{"amx_tile", 7, 0, edx, 24, tiles},
};

std::vector<std::string_view> detect() {
  std::uint32_t saved = 0;
  if (osxsave.reported()) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  std::vector<std::string_view> found;
  for (const Feature& feature : known) {
    if ((saved & feature.state) == feature.state && feature.reported()) {
      found.push_back(feature.name);
    }
  }
  return found;
}

#elif defined(__aarch64__)

std::vector<std::string_view> detect() { return {"neon"}; }

#else

std::vector<std::string_view> detect() { return {}; }

#endif

}  // namespace

const std::vector<std::string_view>& features() {
  static const std::vector<std::string_view> found = detect();
  return found;
}

bool multiplies_pairs_faster() {
#if defined(__x86_64__)
  unsigned vendor = 0;
  __get_cpuid_max(0, &vendor);
  return vendor == signature_AMD_ebx && has_feature("avx512_bf16");
#else
  return false;
#endif
}

std::optional<std::string> ask_for_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM, from Linux 5.16 on.
  constexpr int tile_data = 18;
  if (syscall(SYS_arch_prctl, request_permission, tile_data) == 0) return {};
  return "the operating system refuses AMX to this process: " +
         std::generic_category().message(errno);
#else
  return "only Linux is asked for AMX";
#endif
}

}  // namespace rapt::cpu
