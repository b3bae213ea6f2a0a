find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT SKBUILD)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN rapt
  arguments.cpp
  array.cpp
  block_mask.cpp
  cuda.cpp
  function.cpp
  gpu_memory.cpp
  interrupt.cpp
  lender.cpp
  machine.cpp
  module.cpp
  operations.cpp
  page_manager.cpp
  queue.cpp
  staging.cpp
  threads.cpp)
rapt_configure(_native)
rapt_join_all(_native)
target_link_libraries(_native PRIVATE rapt)
# Keeps the library's symbols from meeting those of another copy in the same process.
rapt_export_only(_native PyInit__native)
install(TARGETS _native LIBRARY DESTINATION rapt)
