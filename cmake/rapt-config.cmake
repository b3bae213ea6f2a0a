# Read by find_package(rapt), from an installation. Defines rapt::rapt.

include(CMakeFindDependencyMacro)
find_dependency(Threads)

include("${CMAKE_CURRENT_LIST_DIR}/rapt-targets.cmake")
