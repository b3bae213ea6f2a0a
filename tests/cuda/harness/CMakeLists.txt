# Tests of the emulator, the stand-in driver and support/ themselves.

add_executable(rapt_cuda_harness_tests
  emulator_test.cpp
  hopper_subjects.cpp
  hopper_test.cpp
  mirror_test.cpp
  planted_bugs_test.cpp
  planted_hopper_bugs_test.cpp
  stand_in_test.cpp
  subjects.cpp)
rapt_configure(rapt_cuda_harness_tests)
rapt_join_all(rapt_cuda_harness_tests APART planted_bugs_test.cpp)
target_compile_options(rapt_cuda_harness_tests PRIVATE -O0)
string(FIND "${RAPT_SANITIZE}" address at)
target_compile_definitions(rapt_cuda_harness_tests PRIVATE
  RAPT_HARNESS_DIR="${CMAKE_CURRENT_SOURCE_DIR}"
  RAPT_IS_SANITIZED=$<NOT:$<EQUAL:${at},-1>>)
target_link_libraries(rapt_cuda_harness_tests PRIVATE rapt_cuda_test_support GTest::gmock)
rapt_add_stand_in_test(cuda_harness rapt_cuda_harness_tests)

if(RAPT_CUTLASS_INCLUDE_DIR)
  target_sources(rapt_cuda_harness_tests PRIVATE cute_layouts.cpp hopper_layouts_test.cpp
                                                 layouts_test.cpp)
  set_source_files_properties(cute_layouts.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
  target_include_directories(rapt_cuda_harness_tests SYSTEM PRIVATE ${RAPT_CUTLASS_INCLUDE_DIR}
                                                                    ${RAPT_CUDA_INCLUDE_DIR}/cccl)
else()
  message(STATUS "CUTLASS was not found, so the emulator's layouts will not be checked")
endif()
