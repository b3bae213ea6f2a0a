# libFuzzer programs, for Clang with RAPT_SANITIZE=address,undefined,fuzzer-no-link. No other build
# compiles them, but each has their compile commands, for clang-tidy.

# Not rapt_test_support, which replaces the allocator that ASan watches.
add_library(rapt_fuzz_support STATIC EXCLUDE_FROM_ALL
  ../support/pages.cpp ../support/random_function.cpp ../support/views.cpp)
set_target_properties(rapt_fuzz_support PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(rapt_fuzz_support PUBLIC ..)
target_link_libraries(rapt_fuzz_support PUBLIC rapt)
add_library(rapt_fuzz_driver OBJECT EXCLUDE_FROM_ALL driver.cpp hostile_arrays.cpp)
target_link_libraries(rapt_fuzz_driver PUBLIC rapt_fuzz_support)
rapt_configure(rapt_fuzz_support)
rapt_configure(rapt_fuzz_driver)

add_custom_target(rapt_fuzzers)
foreach(name expression saved_mask validation)
  add_executable(rapt_fuzz_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  rapt_configure(rapt_fuzz_${name})
  target_link_libraries(rapt_fuzz_${name} PRIVATE rapt_fuzz_driver)
  target_link_options(rapt_fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(rapt_fuzzers rapt_fuzz_${name})
endforeach()
