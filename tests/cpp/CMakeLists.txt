# The kernels are most of a sanitizer's build, and every instruction set runs the same loops.
set(RAPT_UNSANITIZED_ISAS "" CACHE STRING
    "Instruction sets whose kernels get neither RAPT_SANITIZE nor optimisation")
foreach(isa IN LISTS RAPT_UNSANITIZED_ISAS)
  if(TARGET rapt_${isa})
    target_compile_options(rapt_${isa} PRIVATE -O0 -fno-sanitize=all)
  endif()
endforeach()

set(tests
  accuracy_test.cpp
  backward_schedule_test.cpp
  backward_validation_test.cpp
  bounds_test.cpp
  block_mask_test.cpp
  cache_write_test.cpp
  cached_test.cpp
  choice_test.cpp
  dropout_test.cpp
  expr_test.cpp
  function_calls_test.cpp
  function_errors_test.cpp
  gradients_same_bits_test.cpp
  gradients_test.cpp
  hidden_work_test.cpp
  linearisation_test.cpp
  lru_cache_test.cpp
  mask_build_test.cpp
  mask_growth_test.cpp
  memory_test.cpp
  merge_test.cpp
  micro_kernel_test.cpp
  plan_test.cpp
  reference_test.cpp
  rules_test.cpp
  same_bits_test.cpp
  schedule_test.cpp
  score_operations_test.cpp
  tangent_validation_test.cpp
  tangents_test.cpp
  threads_test.cpp
  validation_test.cpp
  weights_test.cpp)

# The tests of the CUDA back end use it too.
add_library(rapt_test_support STATIC
  support/accuracy.cpp
  support/allocations.cpp
  support/cache_writes.cpp
  support/cached_call.cpp
  support/call.cpp
  support/entry_points.cpp
  support/factory.cpp
  support/formats.cpp
  support/formula.cpp
  support/gradients.cpp
  support/pages.cpp
  support/random_call.cpp
  support/random_function.cpp
  support/schedules.cpp
  support/stretches.cpp
  support/tangent_formula.cpp
  support/tangents.cpp
  support/twins.cpp
  support/views.cpp
  support/weights.cpp)
rapt_configure(rapt_test_support)
target_include_directories(rapt_test_support PUBLIC .)
target_link_libraries(rapt_test_support PUBLIC rapt GTest::gtest_main Threads::Threads)
# The linker must be free to leave out allocations.cpp, which replaces the allocator.
rapt_join_folders(rapt_test_support FOLDERS support APART support/allocations.cpp support/twins.cpp)

add_library(rapt_test_cases OBJECT ${tests})
rapt_configure(rapt_test_cases)
target_link_libraries(rapt_test_cases PUBLIC rapt_test_support)
# The time goes to the library and to support/, so optimising these would only slow the build.
target_compile_options(rapt_test_cases PRIVATE -O0)
# A file that is in no group is compiled alone.
rapt_join(rapt_test_cases results
  accuracy_test.cpp backward_schedule_test.cpp cache_write_test.cpp cached_test.cpp
  function_calls_test.cpp gradients_same_bits_test.cpp merge_test.cpp reference_test.cpp
  rules_test.cpp same_bits_test.cpp)
rapt_join(rapt_test_cases masks
  block_mask_test.cpp bounds_test.cpp gradients_test.cpp hidden_work_test.cpp mask_build_test.cpp
  micro_kernel_test.cpp schedule_test.cpp score_operations_test.cpp threads_test.cpp)
rapt_join(rapt_test_cases tangents
  linearisation_test.cpp tangent_validation_test.cpp tangents_test.cpp)
rapt_join(rapt_test_cases errors
  backward_validation_test.cpp choice_test.cpp expr_test.cpp function_errors_test.cpp
  lru_cache_test.cpp memory_test.cpp plan_test.cpp validation_test.cpp)

add_executable(rapt_tests)
rapt_configure(rapt_tests)
target_link_libraries(rapt_tests PRIVATE rapt_test_cases)
add_subdirectory(../docs docs)

# In shards, so that CTest can run them side by side: under an emulator the suite takes minutes.
# rapt_add_shards(PROGRAM COUNT FILTER [VARIABLE=VALUE...])
function(rapt_add_shards program count filter)
  math(EXPR last "${count} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${program}_${shard} COMMAND ${program} --gtest_shuffle --gtest_brief=1 ${filter})
    set_tests_properties(${program}_${shard} PROPERTIES
                         ENVIRONMENT "GTEST_TOTAL_SHARDS=${count};GTEST_SHARD_INDEX=${shard};${ARGN}")
  endforeach()
endfunction()

if(CMAKE_CROSSCOMPILING_EMULATOR)
  # QEMU 7.2 itself aborts when the forked child of a threaded program starts a thread.
  set(filter --gtest_filter=-*Forked*)
endif()
rapt_add_shards(rapt_tests 4 "${filter}")

# These are programs of their own, so that a long run or another sanitizer builds no more than it
# needs. Their first-use tests need a process in which Rapt has not yet been called.
# rapt_add_program(PROGRAM SOURCE...)
function(rapt_add_program program)
  add_executable(${program} ${ARGN})
  rapt_configure(${program})
  target_link_libraries(${program} PRIVATE rapt_test_support)
  target_compile_options(${program} PRIVATE -O0)
  add_dependencies(rapt_tests ${program})
endfunction()

rapt_add_program(rapt_properties property_test.cpp)
rapt_add_shards(rapt_properties 4 "")

rapt_add_program(rapt_stress concurrency_test.cpp interrupt_test.cpp out_of_memory_test.cpp
                 paged_cache_test.cpp)
rapt_join_all(rapt_stress)
foreach(suite FirstUseByManyThreads ManyThreads Interruption FirstUseOutOfMemory OutOfMemory
              PagedCaches PageManagers)
  add_test(NAME rapt_stress_${suite}
           COMMAND rapt_stress --gtest_shuffle --gtest_brief=1 --gtest_filter=${suite}.*)
endforeach()

function(rapt_add_symbol_test name isa)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  add_test(NAME ${name}
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa} "-DOBJECTS=${objects}"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/symbols_test.cmake)
endfunction()

foreach(isa IN LISTS RAPT_ISAS)
  rapt_add_isa_objects(rapt_micro_kernels_${isa} ${isa} support/micro_kernels.cpp)
  target_include_directories(rapt_micro_kernels_${isa} PRIVATE .)
  target_sources(rapt_tests PRIVATE $<TARGET_OBJECTS:rapt_micro_kernels_${isa}>)
  if(RAPT_SANITIZE)
    continue() # The plain build checks the symbols.
  endif()
  if(isa IN_LIST RAPT_WIDE_FLOAT64_ISAS)
    # The linter and the unoptimised objects see these loops in generic64.
    set_target_properties(rapt_${isa} rapt_micro_kernels_${isa}
                          PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    rapt_add_symbol_test(symbols_of_${isa} ${isa} rapt_${isa})
    continue()
  endif()

  # An optimiser inlines most calls to shared code, and so hides them until another compiler does
  # not. These objects, which are never linked, keep every call.
  get_target_property(sources rapt_${isa} SOURCES)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
  rapt_add_isa_objects(rapt_unoptimised_${isa} ${isa} ${sources})
  target_compile_options(rapt_unoptimised_${isa} PRIVATE -O0)
  set_target_properties(rapt_unoptimised_${isa} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(rapt_tests rapt_unoptimised_${isa})
  rapt_add_symbol_test(symbols_of_${isa} ${isa} rapt_${isa} rapt_unoptimised_${isa})
endforeach()

rapt_add_symbol_test(foreign_symbols_are_noticed generic rapt_generic rapt_generic64)
set_tests_properties(foreign_symbols_are_noticed PROPERTIES PASS_REGULAR_EXPRESSION
                                                            "outside rapt::cpu::generic")

if(RAPT_TARGETS_X86_64 AND NOT RAPT_SANITIZE)
  add_subdirectory(lowered)
  # QEMU traps on any instruction that the processor it plays would lack.
  find_program(RAPT_QEMU qemu-x86_64)
  if(RAPT_QEMU)
    add_test(NAME runs_without_avx
             COMMAND ${RAPT_QEMU} -cpu qemu64 $<TARGET_FILE:rapt_tests> --gtest_brief=1
                     --gtest_filter=BuiltIn*:PublicChoice*:Sweep*InEveryType)
  endif()
endif()

add_subdirectory(fuzz)
