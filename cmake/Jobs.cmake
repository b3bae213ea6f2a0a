# Limits how many compilers run at once, by MAX_JOBS and by free memory. Build tools count only
# cores, and so exhaust a machine that has many cores and little memory.

# A project that includes Rapt schedules its own build.
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(RAPT_JOB_MEGABYTES 1024) # Above the largest compiler process; see docs/building.md.
set(RAPT_SYSTEM_ROOT "" CACHE PATH "For tests: a folder whose proc and sys stand in for the system's")
mark_as_advanced(RAPT_SYSTEM_ROOT)

# The number after `label` at the start of a line of `file`; empty if there is none.
function(rapt_read_number result file label)
  set(lines "")
  if(EXISTS "${file}")
    file(STRINGS "${file}" lines REGEX "^${label} *[0-9]" LIMIT_COUNT 1)
  endif()
  string(REGEX MATCH "[0-9]+" number "${lines}")
  set(${result} "${number}" PARENT_SCOPE)
endfunction()

# Lowers `megabytes` to the room left in this process's control group and in each one above it.
function(rapt_fit_control_groups megabytes)
  cmake_parse_arguments(PARSE_ARGV 1 cgroup "" "CONTROLLER;MOUNT;LIMIT;USAGE;STAT_PREFIX" "")
  file(STRINGS "${RAPT_SYSTEM_ROOT}/proc/self/cgroup" line REGEX "^[0-9]+:${cgroup_CONTROLLER}:/")
  string(REGEX MATCH "/.*" group "${line}")
  set(least ${${megabytes}})
  set(visited "")
  while(NOT group STREQUAL visited)
    set(folder "${RAPT_SYSTEM_ROOT}${cgroup_MOUNT}${group}")
    rapt_read_number(limit "${folder}/${cgroup_LIMIT}" "")
    if(NOT limit STREQUAL "")
      rapt_read_number(used "${folder}/${cgroup_USAGE}" "")
      # Cached files count as used, but the kernel gives them up on demand.
      rapt_read_number(active "${folder}/memory.stat" ${cgroup_STAT_PREFIX}active_file)
      rapt_read_number(inactive "${folder}/memory.stat" ${cgroup_STAT_PREFIX}inactive_file)
      # The zeros stand in for missing numbers. Dividing first keeps "no limit" from overflowing.
      math(EXPR room "${limit} / 1048576 - (0${used} - 0${active} - 0${inactive}) / 1048576")
      if(room LESS least)
        set(least ${room})
      endif()
    endif()
    set(visited "${group}")
    cmake_path(GET group PARENT_PATH group)
  endwhile()
  set(${megabytes} ${least} PARENT_SCOPE)
endfunction()

function(rapt_free_megabytes result)
  rapt_read_number(kilobytes "${RAPT_SYSTEM_ROOT}/proc/meminfo" MemAvailable:)
  if(kilobytes STREQUAL "")
    cmake_host_system_information(RESULT free QUERY AVAILABLE_PHYSICAL_MEMORY)
  else()
    math(EXPR free "${kilobytes} / 1024")
  endif()
  if(EXISTS "${RAPT_SYSTEM_ROOT}/proc/self/cgroup")
    rapt_fit_control_groups(free MOUNT /sys/fs/cgroup LIMIT memory.max USAGE memory.current)
    rapt_fit_control_groups(free MOUNT /sys/fs/cgroup/memory CONTROLLER memory STAT_PREFIX total_
                            LIMIT memory.limit_in_bytes USAGE memory.usage_in_bytes)
  endif()
  set(${result} ${free} PARENT_SCOPE)
endfunction()

function(rapt_count_jobs result)
  rapt_free_megabytes(free)
  math(EXPR jobs "${free} / ${RAPT_JOB_MEGABYTES}")
  if(jobs LESS 1)
    set(jobs 1)
  endif()
  set(reason "${free} MB of free memory")

  string(STRIP "$ENV{MAX_JOBS}" requested)
  if(NOT requested MATCHES "^(0*[1-9][0-9]*)?$")
    # The leading space keeps CMake from wrapping the line.
    message(FATAL_ERROR " The environment variable MAX_JOBS must be a whole number of at least 1, "
                        "but it is '${requested}'.")
  elseif(requested LESS_EQUAL jobs)
    math(EXPR jobs "${requested}")
    set(reason MAX_JOBS)
  endif()
  message(STATUS "Compile jobs: at most ${jobs} (${reason})")
  set(${result} ${jobs} PARENT_SCOPE)
endfunction()

rapt_count_jobs(RAPT_JOBS)
if(CMAKE_GENERATOR MATCHES Ninja)
  # Setting the property hides the pools that the user gave in the variable.
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS ${CMAKE_JOB_POOLS} rapt=${RAPT_JOBS})
  set(CMAKE_JOB_POOL_COMPILE rapt)
  set(CMAKE_JOB_POOL_LINK rapt)
else()
  list(PREPEND CMAKE_CXX_COMPILER_LAUNCHER
       ${CMAKE_COMMAND} -DSLOTS=${RAPT_JOBS} -DFOLDER=${PROJECT_BINARY_DIR}/job-slots
       -P ${CMAKE_CURRENT_LIST_DIR}/RunInSlot.cmake --)
endif()
