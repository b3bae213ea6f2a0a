# Provides GTest::gtest_main and GTest::gmock: from an installed GoogleTest, or else built from
# Debian's copy of the sources, or else from a downloaded release.

set(RAPT_GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH
    "GoogleTest's sources, built if no installed copy fits")
set(RAPT_GOOGLETEST_URL
    https://github.com/google/googletest/releases/download/v1.15.2/googletest-1.15.2.tar.gz
    CACHE STRING "The GoogleTest release to download if there are no sources either")
set(RAPT_GOOGLETEST_SHA256 7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
    CACHE STRING "The checksum of that release")

# Not FetchContent, whose failure is a screenful of errors from a nested build.
function(rapt_download_googletest source_variable)
  set(folder ${PROJECT_BINARY_DIR}/googletest-${RAPT_GOOGLETEST_SHA256})
  if(NOT EXISTS ${folder})
    message(STATUS "Downloading GoogleTest (1 MB) from ${RAPT_GOOGLETEST_URL}")
    set(archive ${folder}.tar.gz)
    file(DOWNLOAD ${RAPT_GOOGLETEST_URL} ${archive} STATUS status TLS_VERIFY ON
         INACTIVITY_TIMEOUT 20)
    list(POP_FRONT status failed reason)
    if(NOT failed)
      file(SHA256 ${archive} checksum)
      string(COMPARE NOTEQUAL ${checksum} ${RAPT_GOOGLETEST_SHA256} failed)
      set(reason "wrong checksum")
    endif()
    if(failed)
      # The leading space keeps CMake from wrapping the line.
      message(FATAL_ERROR " The C++ tests need GoogleTest, which could not be downloaded "
                          "(${reason}), so install it: sudo apt-get install libgmock-dev")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder})
  endif()
  file(GLOB source ${folder}/*)
  set(${source_variable} ${source} PARENT_SCOPE)
endfunction()

function(rapt_build_googletest)
  set(source ${RAPT_GOOGLETEST_SOURCE})
  if(NOT EXISTS ${source}/CMakeLists.txt)
    rapt_download_googletest(source)
  endif()
  set(INSTALL_GTEST OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # Lets the line above override GoogleTest's option().
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10) # CMake 4 objects to what old releases ask for.
  set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)
  add_subdirectory(${source} ${PROJECT_BINARY_DIR}/googletest EXCLUDE_FROM_ALL)
  foreach(target gtest gtest_main gmock)
    target_compile_features(${target} PUBLIC cxx_std_20)
    # Optimising the framework doubles its compile time and speeds up no test.
    target_compile_options(${target} PRIVATE -O0)
    if(NOT TARGET GTest::${target})
      add_library(GTest::${target} ALIAS ${target})
    endif()
  endforeach()
endfunction()

# An installed copy is built for this machine, not for a cross-compiler's target.
if(NOT TARGET GTest::gtest_main AND NOT CMAKE_CROSSCOMPILING)
  find_package(GTest 1.11 CONFIG QUIET)
endif()
if(NOT TARGET GTest::gtest_main)
  rapt_build_googletest()
elseif(NOT TARGET GTest::gmock)
  message(FATAL_ERROR " The C++ tests need GoogleMock, which the installed GoogleTest lacks, so "
                      "install it: sudo apt-get install libgmock-dev")
endif()
