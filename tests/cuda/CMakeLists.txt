# Tests of the CUDA back end. CTest runs them on a stand-in for the driver, which needs no GPU. A test
# program that is run by hand uses the machine's own driver.

include(${PROJECT_SOURCE_DIR}/cmake/CudaPackages.cmake)
set_directory_properties(PROPERTIES LABELS cuda)

# The emulator switches fibers in x86-64's assembly language.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_subdirectory(stand_in)
endif()

add_library(rapt_cuda_test_support STATIC support/driver.cpp support/mirror.cpp support/stream.cpp)
rapt_configure(rapt_cuda_test_support)
rapt_join_all(rapt_cuda_test_support)
target_include_directories(rapt_cuda_test_support PUBLIC .)
target_include_directories(rapt_cuda_test_support SYSTEM PUBLIC ${RAPT_CUDA_INCLUDE_DIR})
target_link_libraries(rapt_cuda_test_support PUBLIC rapt_test_support)

# Never built. These put kernels in compile_commands.json, over the emulator's primitives.
function(rapt_add_kernel_sample target source)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${source})
  rapt_configure(${target})
  target_include_directories(${target} BEFORE PRIVATE emulator .)
  target_compile_definitions(${target} PRIVATE ${ARGN})
endfunction()

rapt_add_kernel_sample(rapt_sample_sm90_keys samples/variant.cpp RAPT_FAMILY=90 RAPT_OWNS_KEYS=1)
rapt_add_kernel_sample(rapt_sample_sm90_rows samples/variant.cpp RAPT_FAMILY=90 RAPT_OWNS_KEYS=0)
rapt_add_kernel_sample(rapt_sample_sm80 samples/variant.cpp RAPT_FAMILY=80 RAPT_OWNS_KEYS=0)
rapt_add_kernel_sample(rapt_sample_generic samples/variant.cpp RAPT_FAMILY=0 RAPT_OWNS_KEYS=0)
rapt_add_kernel_sample(rapt_sample_subjects samples/subjects.cpp)
rapt_add_kernel_sample(rapt_sample_probes samples/probes.cpp)

# rapt_add_stand_in_test(name program [SHARDS count] [ARGUMENTS argument...])
function(rapt_add_stand_in_test name program)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" SHARDS ARGUMENTS)
  if(NOT TARGET rapt_stand_in)
    return()
  endif()
  if(NOT arg_SHARDS)
    set(arg_SHARDS 1)
  endif()
  add_dependencies(${program} rapt_stand_in)
  set(environment RAPT_CUDA_DRIVER=$<TARGET_FILE:rapt_stand_in>
                  RAPT_NVRTC=$<TARGET_FILE:rapt_stand_in>
                  RAPT_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache
                  GTEST_TOTAL_SHARDS=${arg_SHARDS})
  math(EXPR last "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}_${shard}
             COMMAND ${program} --gtest_shuffle --gtest_brief=1 ${arg_ARGUMENTS})
    set_tests_properties(${name}_${shard} PROPERTIES
                         ENVIRONMENT "${environment};GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

add_custom_target(rapt_cuda_tests)
foreach(folder harness kernels probes runtime)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
    get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    add_dependencies(rapt_cuda_tests ${targets})
  endif()
endforeach()
