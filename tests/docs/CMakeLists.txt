# One program that runs every C++ block of the manual.

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(
  OUTPUT pages.cpp
  COMMAND ${CMAKE_COMMAND} "-DPAGES=${pages}" -DOUTPUT=pages.cpp
          -P ${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake
  DEPENDS extract.cmake ${pages}
  VERBATIM)

add_executable(rapt_docs pages.cpp)
rapt_configure(rapt_docs)
target_link_libraries(rapt_docs PRIVATE rapt::rapt Threads::Threads)
# The blocks check their results with assert.
target_compile_options(rapt_docs PRIVATE -O0 -UNDEBUG)
add_test(NAME rapt_docs COMMAND rapt_docs)
# Some runs build rapt_tests alone, and then run every test.
add_dependencies(rapt_tests rapt_docs)
