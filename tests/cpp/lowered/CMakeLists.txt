# The suite again, with cpu-avx512 and cpu-amx lowered to what any processor has. These objects
# define all that the library's own two would, so the linker leaves those out.

rapt_add_kernel_objects(rapt_lowered avx512 lowered/isa.hpp
  ${PROJECT_SOURCE_DIR}/src/cpu/kernel/kernels.cpp ../support/micro_kernels.cpp)
target_include_directories(rapt_lowered PRIVATE ..)
target_compile_options(rapt_lowered PRIVATE -O1)
# The linter sees those sources with the real header.
set_target_properties(rapt_lowered PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

set(others ${RAPT_ISAS})
list(REMOVE_ITEM others avx512 avx512_64)
list(TRANSFORM others PREPEND rapt_micro_kernels_)
add_executable(rapt_lowered_tests features.cpp)
rapt_configure(rapt_lowered_tests)
target_link_libraries(rapt_lowered_tests PRIVATE rapt_test_cases rapt_lowered ${others})

# One test asks the real processor, and the first run has tested the other back ends.
rapt_add_shards(rapt_lowered_tests 2 "--gtest_filter=-*ThatTheProcessorCanRun:*generic*:*reference*")
add_test(NAME amx_is_refused COMMAND rapt_lowered_tests --gtest_filter=Amx.*)
set_tests_properties(amx_is_refused PROPERTIES ENVIRONMENT RAPT_TEST_AMX_REFUSAL=no)
