# One library that serves as both the driver and NVRTC, with the emulator inside it. It must not be
# named libcuda: the real NVRTC would open it, and crash for want of a private table.

set(emulator banks block bulk_stores clocks copies fiber hopper_services launch loads matrices
             memory_barriers named_barriers numbers operations products services shared_memory)
list(TRANSFORM emulator REPLACE ".+" "../emulator/\\0.cpp")

add_library(rapt_stand_in SHARED
  ${emulator}
  answer.cpp
  arena.cpp
  gpus.cpp
  host_compiler.cpp
  launches.cpp
  memory.cpp
  modules.cpp
  nvrtc.cpp
  streams.cpp
  tensor_maps.cpp)

# The sanitizers are for the kernels, and would only slow the emulator. Without them a plain Python
# can load this library too.
set(RAPT_SANITIZE "")
rapt_configure(rapt_stand_in)
rapt_join_all(rapt_stand_in)
target_include_directories(rapt_stand_in PRIVATE ..)
target_include_directories(rapt_stand_in SYSTEM PRIVATE ${RAPT_CUDA_INCLUDE_DIR})
target_link_libraries(rapt_stand_in PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# A shadow stack would take the switch of a fiber for an attack.
target_compile_options(rapt_stand_in PRIVATE -ffp-contract=off -fcf-protection=none
                                             -fno-semantic-interposition)
target_link_options(rapt_stand_in PRIVATE LINKER:-Bsymbolic-functions)
set_target_properties(rapt_stand_in PROPERTIES CXX_VISIBILITY_PRESET hidden)
set_source_files_properties(${emulator} PROPERTIES COMPILE_OPTIONS "-O3;-U_GLIBCXX_ASSERTIONS")

# How the stand-in builds a kernel.
set(flags -std=c++20 -Og -g1 -fPIC -fvisibility=hidden -fno-plt -fno-exceptions -fno-rtti
          -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-ftrivial-auto-var-init=pattern RAPT_FILLS_LOCALS)
if(RAPT_FILLS_LOCALS)
  list(APPEND flags -ftrivial-auto-var-init=pattern) # An unset register must not pass for 0.
endif()

# Kernels may step a pointer out of its array, or from null, so long as they do not follow it. The
# frames of a fiber have no guards (see fiber.hpp), so UBSan checks the indices of local arrays.
set(sanitizer_flags -fsanitize=address,undefined -fno-sanitize=null,pointer-overflow,object-size,vptr
                    -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND sanitizer_flags -fsanitize=bounds-strict --param=asan-stack=0)
else()
  list(APPEND sanitizer_flags -mllvm -asan-stack=0 -Wno-unused-command-line-argument)
endif()

list(JOIN flags " " flags)
list(JOIN sanitizer_flags " " sanitizer_flags)
list(JOIN CMAKE_CXX_COMPILER_LAUNCHER " " launcher)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH cuda_tests)
set(definitions
  RAPT_CUDA_TESTS_DIR="${cuda_tests}"
  RAPT_HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  RAPT_HOST_COMPILER_LAUNCHER="${launcher}"
  RAPT_HOST_COMPILER_VERSION="${CMAKE_CXX_COMPILER_VERSION}"
  RAPT_KERNEL_FLAGS="${flags}"
  RAPT_KERNEL_SANITIZER_FLAGS="${sanitizer_flags}")
set_source_files_properties(host_compiler.cpp PROPERTIES COMPILE_DEFINITIONS "${definitions}")
