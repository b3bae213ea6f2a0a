# Tests of the code between Rapt and NVIDIA's libraries. No kernel runs here.

# A driver and two releases of NVRTC that do as a test tells them. They are written against the real
# headers, and the copies of NVRTC are named and placed as in a wheel.
function(rapt_add_scripted target source file)
  add_library(${target} SHARED ${source})
  rapt_configure(${target})
  target_include_directories(${target} SYSTEM PRIVATE ${RAPT_CUDA_INCLUDE_DIR})
  target_compile_definitions(${target} PRIVATE ${ARGN})
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(GET file FILENAME name)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${name} SUFFIX ""
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder}
                        CXX_VISIBILITY_PRESET default)
  add_dependencies(rapt_cuda_runtime_tests ${target})
endfunction()

add_executable(rapt_cuda_runtime_tests
  cache_test.cpp
  declarations_test.cpp
  gpu_test.cpp
  hopper_test.cpp
  machine_test.cpp
  process.cpp
  search_test.cpp
  ${PROJECT_SOURCE_DIR}/tests/cpp/support/allocations.cpp)
if(RAPT_NVRTC_LIBRARY AND RAPT_CUTLASS_INCLUDE_DIR)
  target_sources(rapt_cuda_runtime_tests PRIVATE compiler_test.cpp primitives_test.cpp)
else()
  message(STATUS "Leaving out the tests of compiling, which need NVRTC and CUTLASS's headers")
endif()
rapt_configure(rapt_cuda_runtime_tests)
rapt_join_all(rapt_cuda_runtime_tests
  APART primitives_test.cpp ${PROJECT_SOURCE_DIR}/tests/cpp/support/allocations.cpp)
target_compile_options(rapt_cuda_runtime_tests PRIVATE -O0)
target_include_directories(rapt_cuda_runtime_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
target_include_directories(rapt_cuda_runtime_tests SYSTEM PRIVATE ${RAPT_CUDA_INCLUDE_DIR})
target_compile_definitions(rapt_cuda_runtime_tests PRIVATE
  RAPT_SCRIPTED_DIR="${CMAKE_CURRENT_BINARY_DIR}"
  RAPT_NVRTC_LIBRARY="${RAPT_NVRTC_LIBRARY}"
  RAPT_CUDA_INCLUDE_DIR="${RAPT_CUDA_INCLUDE_DIR}"
  RAPT_CUTLASS_INCLUDE_DIR="${RAPT_CUTLASS_INCLUDE_DIR}")
target_link_libraries(rapt_cuda_runtime_tests PRIVATE rapt GTest::gtest_main
                                                      Threads::Threads ${CMAKE_DL_LIBS})

rapt_add_scripted(rapt_scripted_driver scripted_driver.cpp driver/libscripted.so)
rapt_add_scripted(rapt_scripted_nvrtc_12 scripted_nvrtc.cpp cu12/libnvrtc.so.12 RAPT_MAJOR=12)
rapt_add_scripted(rapt_scripted_nvrtc_13 scripted_nvrtc.cpp cu13/libnvrtc.so.13 RAPT_MAJOR=13)
# Only its name matters.
rapt_add_scripted(rapt_scripted_builtins scripted_nvrtc.cpp cu13/libnvrtc-builtins.so.13.1
                  RAPT_MAJOR=13)

add_test(NAME cuda_runtime COMMAND rapt_cuda_runtime_tests --gtest_shuffle --gtest_brief=1)
