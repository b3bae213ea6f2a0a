# A project of its own, which uses an installed Rapt:
#
#   cmake -S examples/cpp -B build/examples -DCMAKE_PREFIX_PATH=WHERE_RAPT_IS_INSTALLED
#   cmake --build build/examples
#   ctest --test-dir build/examples --verbose

cmake_minimum_required(VERSION 3.21)
project(rapt_examples LANGUAGES CXX)

# A project that has included Rapt by add_subdirectory has the target already.
if(NOT TARGET rapt::rapt)
  find_package(rapt 0.1 REQUIRED)
endif()

enable_testing()
foreach(example custom_mask forward_backward paged_decoding)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE rapt::rapt)
  add_test(NAME ${example} COMMAND ${example})
endforeach()
