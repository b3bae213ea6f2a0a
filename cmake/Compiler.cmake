# Refuses a toolchain that cannot build Rapt, before it fails with pages of template errors.

include(CheckCXXSourceCompiles)

function(rapt_check_compiler)
  set(oldest_GNU 11)
  set(oldest_Clang 14)
  set(oldest_AppleClang 14)
  set(oldest ${oldest_${CMAKE_CXX_COMPILER_ID}})
  string(REPLACE GNU GCC found "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  if(MSVC)
    string(APPEND found " with Microsoft's options")
  endif()

  # A leading space keeps CMake from wrapping a message.
  if(MSVC OR NOT oldest OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
    message(FATAL_ERROR " Rapt needs GCC ${oldest_GNU} or Clang ${oldest_Clang} or newer, but "
                        "${CMAKE_CXX_COMPILER} is ${found}, so set CXX to another compiler.")
  endif()
  if(NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
    math(EXPR bits "8 * ${CMAKE_SIZEOF_VOID_P}")
    message(FATAL_ERROR " Rapt needs a 64-bit target, but ${CMAKE_CXX_COMPILER} builds for a "
                        "${bits}-bit one.")
  endif()

  # Clang borrows the system's standard library, which may be older than itself.
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_REQUIRED_QUIET ON)
  # libc++ has had std::bit_cast since 14, but the algorithms of std::ranges only since 16.
  check_cxx_source_compiles([[
    #include <bit>
    #if defined(_LIBCPP_VERSION) && _LIBCPP_VERSION < 160000
    #error
    #endif
    int main() { return std::bit_cast<int>(0.0F); }]] RAPT_HAS_CXX20_LIBRARY)
  if(NOT RAPT_HAS_CXX20_LIBRARY)
    unset(RAPT_HAS_CXX20_LIBRARY CACHE) # Ask again once it is installed.
    message(FATAL_ERROR " Rapt needs a C++20 standard library (libstdc++ ${oldest_GNU} or libc++ "
                        "16 or newer), but ${CMAKE_CXX_COMPILER} uses an older one.")
  endif()
endfunction()

rapt_check_compiler()
