# Provides GTest::gtest_main and GTest::gmock. They are built from source, since that also serves a
# cross-compiler and a machine on which nothing can be installed.

set(RAPT_GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's sources, 1.11 or newer")

function(rapt_build_googletest)
  if(NOT EXISTS "${RAPT_GOOGLETEST_SOURCE}/CMakeLists.txt")
    # The leading space keeps CMake from wrapping the line.
    message(FATAL_ERROR " The C++ tests need GoogleTest's sources, which are not in "
                        "${RAPT_GOOGLETEST_SOURCE}, so set RAPT_GOOGLETEST_SOURCE to their folder "
                        "or install them: sudo apt-get install googletest")
  endif()
  set(INSTALL_GTEST OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # This lets the line above override GoogleTest's option().
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10) # CMake 4 objects to what old releases ask for.
  set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)
  add_subdirectory("${RAPT_GOOGLETEST_SOURCE}" "${PROJECT_BINARY_DIR}/googletest" EXCLUDE_FROM_ALL)
  foreach(target gtest gtest_main gmock)
    target_compile_features(${target} PUBLIC cxx_std_20)
    # Optimising the framework doubles its compile time and speeds up no test.
    target_compile_options(${target} PRIVATE -O0)
    if(NOT TARGET GTest::${target})
      add_library(GTest::${target} ALIAS ${target})
    endif()
  endforeach()
endfunction()

# A host project may have its own GoogleTest, whose targets would clash with a second one's.
if(NOT TARGET GTest::gtest_main)
  rapt_build_googletest()
endif()
