# rapt_export_only(TARGET PATTERN...): the shared object TARGET exports only the symbols whose mangled
# names match. Hidden visibility alone leaves the standard library's templates exported.
function(rapt_export_only target)
  if(NOT CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
    return()
  endif()
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.exports)
  list(JOIN ARGN "; " patterns)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${patterns}; local: *; };\n")
  # LINKER: would split a path at its commas.
  target_link_options(${target} PRIVATE "SHELL:-Xlinker \"--version-script=${script}\"")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()
