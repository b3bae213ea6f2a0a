# Builds code that includes src/cpu/kernel once for each instruction set of the target processor.

set(RAPT_ISAS generic generic64)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" RAPT_TARGETS_X86_64)
check_cxx_symbol_exists(__aarch64__ "" RAPT_TARGETS_AARCH64)
if(RAPT_TARGETS_X86_64)
  set(RAPT_WIDE_FLOAT64_ISAS avx2_64 avx512_64)
  list(APPEND RAPT_ISAS avx2 avx512 ${RAPT_WIDE_FLOAT64_ISAS})
elseif(RAPT_TARGETS_AARCH64)
  list(APPEND RAPT_ISAS neon)
endif()

# src/cpu/backends.cpp checks for the same features at run time.
set(RAPT_FLAGS_avx2 -mavx2 -mfma -mf16c)
set(RAPT_FLAGS_avx512 ${RAPT_FLAGS_avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
set(RAPT_FLAGS_avx2_64 ${RAPT_FLAGS_avx2})
set(RAPT_FLAGS_avx512_64 ${RAPT_FLAGS_avx512})
# GCC's early scheduler hoists the loads of several steps, and then spills the register tile.
set(RAPT_FLAGS_neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
if(RAPT_TARGETS_AARCH64)
  set(RAPT_FLAGS_generic64 ${RAPT_FLAGS_neon})
endif()

# The kernels go in the namespace `isa`, over the primitives in `header`.
function(rapt_add_kernel_objects target isa header)
  add_library(${target} OBJECT ${ARGN})
  rapt_configure(${target})
  target_compile_definitions(${target} PRIVATE RAPT_ISA=${isa} RAPT_ISA_HEADER="${header}")
  # No contraction, so that the source alone decides which operations are fused. No exceptions,
  # whose support code would be shared between instruction sets. Vectors wider than the baseline's
  # never cross the object's boundary, so GCC's note on their ABI does not apply. Link-time
  # optimisation could move instructions across that boundary. Without errno, square roots are vectors.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-exceptions -fno-math-errno
                                           -Wno-psabi)
  set_target_properties(${target} PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
endfunction()

function(rapt_add_isa_objects target isa)
  rapt_add_kernel_objects(${target} ${isa} cpu/isa/${isa}.hpp ${ARGN})
  target_compile_options(${target} PRIVATE ${RAPT_FLAGS_${isa}})
endfunction()
