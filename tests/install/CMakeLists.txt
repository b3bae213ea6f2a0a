# A user's project, built by tools/check-library.sh and tools/install_matrix.py. It takes Rapt from
# the folder RAPT_SOURCE, or else from an installation. BUILD_SHARED_LIBS says which form to expect.

cmake_minimum_required(VERSION 3.21)
project(user LANGUAGES CXX)

enable_testing()

if(RAPT_SOURCE)
  add_subdirectory(${RAPT_SOURCE} rapt)
  add_subdirectory(${RAPT_SOURCE}/examples/cpp examples)
  set(headers_folder ${RAPT_SOURCE}/include)
else()
  find_package(rapt 0.0 QUIET)
  if(rapt_FOUND)
    message(FATAL_ERROR "Rapt ${rapt_VERSION} claims to serve code written for 0.0")
  endif()
  find_package(rapt REQUIRED)
  get_target_property(headers_folder rapt::rapt INTERFACE_INCLUDE_DIRECTORIES)
endif()

get_target_property(type rapt::rapt TYPE)
if((BUILD_SHARED_LIBS AND NOT type STREQUAL SHARED_LIBRARY)
   OR (NOT BUILD_SHARED_LIBS AND NOT type STREQUAL STATIC_LIBRARY))
  message(FATAL_ERROR "rapt::rapt is a ${type}, with BUILD_SHARED_LIBS=${BUILD_SHARED_LIBS}")
endif()

# A user's warnings apply to the public headers too.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Werror)

# Each public header compiles alone.
add_library(headers OBJECT)
target_link_libraries(headers PRIVATE rapt::rapt)
file(GLOB names RELATIVE ${headers_folder} ${headers_folder}/rapt/*)
foreach(name IN LISTS names)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "#include <${name}>\n")
  target_sources(headers PRIVATE ${PROJECT_BINARY_DIR}/${name}.cpp)
endforeach()

# Hidden visibility in the host must not give it exception types of its own.
add_executable(boundary boundary.cpp)
set_target_properties(boundary PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(boundary PRIVATE rapt::rapt)
add_test(NAME boundary COMMAND boundary)

if(BUILD_SHARED_LIBS AND CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
  find_package(Python 3.10 REQUIRED)
  add_test(NAME exports COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/../../tools/check_exports.py
                                $<TARGET_FILE:rapt::rapt> ${headers_folder}/rapt)
endif()
