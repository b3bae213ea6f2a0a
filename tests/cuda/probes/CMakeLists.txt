# Hopper's features one by one. They are for a real GPU, where the first that fails names the cause.

add_executable(rapt_cuda_probes probes_test.cpp)
rapt_configure(rapt_cuda_probes)
target_compile_options(rapt_cuda_probes PRIVATE -O0)
target_compile_definitions(rapt_cuda_probes PRIVATE RAPT_PROBES_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(rapt_cuda_probes PRIVATE rapt_cuda_test_support)
rapt_add_stand_in_test(cuda_probes rapt_cuda_probes ARGUMENTS --gtest_filter=-Assembler.*)

if(RAPT_NVRTC_LIBRARY)
  add_test(NAME cuda_probes_compile COMMAND rapt_cuda_probes --gtest_filter=Assembler.*)
  set_tests_properties(cuda_probes_compile PROPERTIES ENVIRONMENT RAPT_NVRTC=${RAPT_NVRTC_LIBRARY})
endif()
