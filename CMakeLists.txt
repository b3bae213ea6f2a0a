cmake_minimum_required(VERSION 3.21)

file(STRINGS include/rapt/version.hpp rapt_version REGEX " version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" rapt_version "${rapt_version}")
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(rapt VERSION ${rapt_version} LANGUAGES CXX)
else()
  # A host that has no version would take this one for its own.
  project(rapt LANGUAGES CXX)
endif()

option(RAPT_INSTALL "Install the C++ library and its headers" ${PROJECT_IS_TOP_LEVEL})
option(RAPT_PYTHON "Build the Python module" OFF)
option(RAPT_TESTS "Build the C++ tests" OFF)
option(RAPT_CUDA_TESTS "With RAPT_TESTS, also build the tests of the CUDA back end" OFF)
option(RAPT_BENCHMARKS "Build the benchmark of the micro-kernels" OFF)
option(RAPT_WERROR "Treat warnings as errors" OFF)
set(RAPT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  if(PROJECT_IS_TOP_LEVEL)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
  elseif(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
    # The kernels rely on inlining. This variable reaches only Rapt's own folders.
    string(APPEND CMAKE_CXX_FLAGS " ${CMAKE_CXX_FLAGS_RELEASE}")
  endif()
endif()
# Only the groups of cmake/Join.cmake are free of clashing names.
set(CMAKE_UNITY_BUILD OFF)

include(cmake/Compiler.cmake)
include(cmake/Exports.cmake)
include(cmake/Jobs.cmake)
include(cmake/Join.cmake)

# The settings of every target in this project.
function(rapt_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src)
  # A host's -ffast-math would erase the handling of infinities and NaN.
  target_compile_options(${target} PRIVATE -fno-fast-math -Wall -Wextra -Wshadow
                                           $<$<BOOL:${RAPT_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_EXTENSIONS OFF
                                             CXX_SCAN_FOR_MODULES OFF)
  # The public headers make what they declare visible.
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden
                                             VISIBILITY_INLINES_HIDDEN ON)
  if(RAPT_SANITIZE)
    target_compile_options(${target} PRIVATE -fsanitize=${RAPT_SANITIZE} -fno-sanitize-recover=all
                                             -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${RAPT_SANITIZE})
  endif()
endfunction()

include(cmake/Kernels.cmake)
find_package(Threads REQUIRED)

# The tests, benchmarks and Python module reach into this form. Users link rapt::rapt.
add_library(rapt STATIC
  src/base/allocation.cpp
  src/base/element.cpp
  src/base/faults.cpp
  src/base/float_mode.cpp
  src/base/interrupt.cpp
  src/base/memory.cpp
  src/base/tensor.cpp
  src/base/text.cpp
  src/base/warning.cpp
  src/core/append.cpp
  src/core/argument.cpp
  src/core/backward.cpp
  src/core/cache_write.cpp
  src/core/merge.cpp
  src/core/page_manager.cpp
  src/core/problem.cpp
  src/core/rebind.cpp
  src/core/score_mod.cpp
  src/core/tangent.cpp
  src/core/tokens.cpp
  src/core/validate.cpp
  src/core/validate_cache.cpp
  src/core/validate_options.cpp
  src/core/validate_outputs.cpp
  src/core/weights.cpp
  src/cpu/backends.cpp
  src/cpu/jobs/append.cpp
  src/cpu/jobs/backward.cpp
  src/cpu/jobs/backward_schedule.cpp
  src/cpu/jobs/shared_gradients.cpp
  src/cpu/features.cpp
  src/cpu/jobs/forward.cpp
  src/cpu/function/assembler.cpp
  src/cpu/function/lower.cpp
  src/cpu/function/programs.cpp
  src/cpu/function/tables.cpp
  src/cpu/limits.cpp
  src/cpu/jobs/merge.cpp
  src/cpu/jobs/forward_schedule.cpp
  src/cpu/threads/count.cpp
  src/cpu/threads/openmp.cpp
  src/cpu/threads/pool.cpp
  src/cpu/jobs/tangent.cpp
  src/cpu/jobs/weights.cpp
  src/cpu/jobs/write.cpp
  src/dispatch/backends.cpp
  src/dispatch/choose.cpp
  src/dispatch/gpu_self_check.cpp
  src/dispatch/operations.cpp
  src/dispatch/paged_cache.cpp
  src/dispatch/plan.cpp
  src/dispatch/registry.cpp
  src/dispatch/run.cpp
  src/dispatch/sample.cpp
  src/dispatch/self_check.cpp
  src/expr/bounds.cpp
  src/expr/derivative.cpp
  src/expr/evaluate.cpp
  src/expr/expr.cpp
  src/expr/function.cpp
  src/expr/graph.cpp
  src/expr/integer_interval.cpp
  src/expr/normal_form.cpp
  src/expr/real_interval.cpp
  src/expr/rewrite.cpp
  src/expr/table_extremes.cpp
  src/expr/term.cpp
  src/expr/text_form.cpp
  src/mask/block_mask.cpp
  src/mask/build.cpp
  src/mask/equalities.cpp
  src/mask/evaluator.cpp
  src/mask/kinds.cpp
  src/mask/layout.cpp
  src/mask/line_writer.cpp
  src/mask/lookup.cpp
  src/mask/pass.cpp
  src/mask/saved_form.cpp
  src/mask/snapshot.cpp
  src/mask/survey.cpp
  src/mask/table_read.cpp
  src/reference/backward_job.cpp
  src/reference/definition.cpp
  src/reference/derivative.cpp
  src/reference/forward_job.cpp
  src/reference/functions.cpp
  src/reference/merge_job.cpp
  src/reference/reference.cpp
  src/reference/weights_job.cpp)
rapt_configure(rapt)
target_include_directories(rapt INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(rapt PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/Cuda.cmake)
rapt_join_folders(rapt
  FOLDERS src/base src/core src/cpu src/cuda src/dispatch src/expr src/mask src/reference
  APART src/cpu/jobs/backward_schedule.cpp src/cpu/features.cpp src/cpu/threads/pool.cpp
        src/expr/evaluate.cpp src/expr/rewrite.cpp src/mask/saved_form.cpp)

foreach(isa IN LISTS RAPT_ISAS)
  rapt_add_isa_objects(rapt_${isa} ${isa} src/cpu/kernel/kernels.cpp)
  target_sources(rapt PRIVATE $<TARGET_OBJECTS:rapt_${isa}>)
endforeach()

if(BUILD_SHARED_LIBS)
  include(cmake/Shared.cmake)
  set(rapt_library rapt_shared)
else()
  set(rapt_library rapt)
endif()
add_library(rapt::rapt ALIAS ${rapt_library})
if(RAPT_INSTALL)
  include(cmake/Install.cmake)
endif()

if(RAPT_PYTHON)
  add_subdirectory(src/python)
endif()
if(RAPT_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(RAPT_TESTS)
  enable_testing()
  # Nothing checks that a test's file compiles alone, so the tests are joined in every build.
  set(RAPT_JOIN_SOURCES ON)
  include(cmake/GoogleTest.cmake)
  add_subdirectory(tests/cpp)
  # These belong to projects of their own. Here they only get compile commands, for clang-tidy.
  file(GLOB rapt_user_sources examples/cpp/*.cpp tests/install/*.cpp)
  add_library(rapt_users OBJECT EXCLUDE_FROM_ALL ${rapt_user_sources})
  rapt_configure(rapt_users)
  if(RAPT_CUDA_TESTS)
    add_subdirectory(tests/cuda)
  endif()
endif()
