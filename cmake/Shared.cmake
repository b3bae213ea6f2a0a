# The shared library, linked from the objects of the static one, so that nothing is compiled twice.

add_library(rapt_shared SHARED $<TARGET_OBJECTS:rapt>)
foreach(isa IN LISTS RAPT_ISAS)
  target_sources(rapt_shared PRIVATE $<TARGET_OBJECTS:rapt_${isa}>)
endforeach()
add_dependencies(rapt_shared rapt)
rapt_configure(rapt_shared)
target_include_directories(rapt_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(rapt_shared PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Options gains members from one minor release to the next, and so the binary interface changes.
string(REGEX MATCH "^[0-9]+\\.[0-9]+" rapt_interface_version ${rapt_version})
set_target_properties(rapt_shared PROPERTIES OUTPUT_NAME rapt LINKER_LANGUAGE CXX
                                             VERSION ${rapt_version}
                                             SOVERSION ${rapt_interface_version})

# What is visible in the namespace rapt: functions, const members, and the type information and
# virtual tables by which a host catches exceptions.
rapt_export_only(rapt_shared _ZN4rapt* _ZNK4rapt* _ZT[ISV]N4rapt*)
if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
  # The pool's threads never end, so dlclose must leave their code in place.
  target_link_options(rapt_shared PRIVATE LINKER:-z,nodelete)
endif()
