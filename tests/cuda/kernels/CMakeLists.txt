# The kernels and their launch code, through the public API.

add_library(rapt_cuda_cases OBJECT cases.cpp on_gpu.cpp stretch.cpp)
rapt_configure(rapt_cuda_cases)
target_link_libraries(rapt_cuda_cases PUBLIC rapt_cuda_test_support)

function(rapt_add_kernel_tests target)
  add_executable(${target} ${ARGN})
  rapt_configure(${target})
  # The time goes to the kernels and to the reference.
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE rapt_cuda_cases)
endfunction()

rapt_add_kernel_tests(rapt_cuda_kernel_tests
  caches_test.cpp
  decoding_test.cpp
  exact_sums_test.cpp
  faults_test.cpp
  function_source_test.cpp
  functions_test.cpp
  hopper_test.cpp
  launch_test.cpp
  long_sums_test.cpp
  property_test.cpp
  rules_test.cpp
  stretches_test.cpp
  tangents_test.cpp
  weights_test.cpp)
rapt_add_stand_in_test(cuda_kernels rapt_cuda_kernel_tests SHARDS 4)

rapt_add_kernel_tests(rapt_cuda_cost_tests costs_test.cpp)
rapt_add_stand_in_test(cuda_costs rapt_cuda_cost_tests)

if(RAPT_NVRTC_LIBRARY)
  rapt_add_kernel_tests(rapt_cuda_compile_tests compile_test.cpp)
  foreach(shard RANGE 1)
    add_test(NAME cuda_compile_${shard} COMMAND rapt_cuda_compile_tests --gtest_brief=1)
    set_tests_properties(cuda_compile_${shard} PROPERTIES ENVIRONMENT
      "RAPT_NVRTC=${RAPT_NVRTC_LIBRARY};GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endif()
