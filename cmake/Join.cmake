# With RAPT_JOIN_SOURCES, compiles groups of files as one. Most of a small file's time goes to the
# standard headers and templates that its neighbours use too.
#
# The files of a group see each other's private names. Where two clash, rename one, or take its file
# out of the group.

option(RAPT_JOIN_SOURCES "Compile groups of files as one: quicker from nothing, slower after an edit"
       OFF)

# rapt_join(TARGET GROUP SOURCE...)
function(rapt_join target group)
  if(NOT RAPT_JOIN_SOURCES)
    return()
  endif()
  # Relative paths in the joined files let clones in other folders share a compiler cache.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                                             UNITY_BUILD_RELOCATABLE ON)
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
  # GCC takes a joined file for a header, where a member of a private type would be a mistake.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# rapt_join_all(TARGET [APART SOURCE...]): one group. CMake leaves out a file with flags of its own.
function(rapt_join_all target)
  cmake_parse_arguments(PARSE_ARGV 1 join "" "" APART)
  get_target_property(sources ${target} SOURCES)
  list(REMOVE_ITEM sources ${join_APART})
  rapt_join(${target} ${target} ${sources})
endfunction()

# rapt_join_folders(TARGET FOLDERS FOLDER... [APART SOURCE...]): a group for each folder.
function(rapt_join_folders target)
  cmake_parse_arguments(PARSE_ARGV 1 join "" "" "FOLDERS;APART")
  foreach(folder IN LISTS join_FOLDERS)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "^${folder}/.*\\.cpp$")
    list(REMOVE_ITEM sources ${join_APART})
    string(MAKE_C_IDENTIFIER ${folder} group)
    rapt_join(${target} ${group} ${sources})
  endforeach()
endfunction()
