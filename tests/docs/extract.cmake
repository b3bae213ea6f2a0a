# Writes the C++ blocks of the Markdown files PAGES to OUTPUT, as one program.
#
# A page's blocks make up one function, in order, so each may use what earlier ones declare. A block
# with its own main() stands alone, and must return 0. The compiler reports the page's line numbers.
cmake_minimum_required(VERSION 3.21)

# Cuts `text` at the first `mark`, which is dropped. The code is never handled as a list, since its
# semicolons and brackets would split it.
function(cut text mark before after)
  string(FIND "${text}" "${mark}" position)
  string(SUBSTRING "${text}" 0 ${position} head)
  string(LENGTH "${head}${mark}" position)
  string(SUBSTRING "${text}" ${position} -1 tail)
  set(${before} "${head}" PARENT_SCOPE)
  set(${after} "${tail}" PARENT_SCOPE)
endfunction()

function(count_lines text count)
  string(REGEX REPLACE "[^\n]+" "" breaks "${text}")
  string(LENGTH "${breaks}" length)
  set(${count} ${length} PARENT_SCOPE)
endfunction()

set(include_pattern "#include <[^>]+>")
foreach(page IN LISTS PAGES)
  cmake_path(GET page STEM name)
  string(MAKE_C_IDENTIFIER "page_${name}" name)
  file(READ "${page}" rest)
  count_lines("${rest}" total)
  set(statements "")

  while(rest MATCHES "\n```cpp\n")
    cut("${rest}" "\n```cpp\n" prose rest)
    count_lines("${rest}" left)
    math(EXPR line "${total} - ${left} + 1")
    cut("${rest}" "\n```" code rest)

    string(REGEX MATCHALL "${include_pattern}" found "${code}")
    list(APPEND includes ${found})
    string(REGEX REPLACE "${include_pattern}" "" code "${code}")
    set(code "#line ${line} \"${page}\"\n${code}\n")
    if(code MATCHES "\nint main\\(\\)")
      string(APPEND definitions "namespace ${name}_${line} {\n${code}}\n")
      string(APPEND calls "  assert(${name}_${line}::main() == 0);\n")
    else()
      string(APPEND statements "${code}")
    endif()
  endwhile()

  if(NOT statements STREQUAL "")
    string(APPEND definitions "void ${name}() {\n${statements}}\n")
    string(APPEND calls "  ${name}();\n")
  endif()
endforeach()

if(NOT DEFINED calls)
  message(FATAL_ERROR "No C++ block was found in ${PAGES}")
endif()
list(REMOVE_DUPLICATES includes)
list(JOIN includes "\n" includes)
file(WRITE "${OUTPUT}" "${includes}\n#include <cassert>\n${definitions}int main() {\n${calls}}\n")
