# A job pool for Make, which has none: runs a command while holding one of SLOTS lock files.
#
#   cmake -DSLOTS=2 -DFOLDER=locks -P RunInSlot.cmake -- COMMAND...

cmake_minimum_required(VERSION 3.21)

function(take_slot)
  # Only the first in the queue polls; the others sleep on this lock.
  file(LOCK ${FOLDER}/queue GUARD FUNCTION)
  while(TRUE)
    foreach(slot RANGE 1 ${SLOTS})
      file(LOCK ${FOLDER}/${slot} GUARD PROCESS TIMEOUT 0 RESULT_VARIABLE busy)
      if(NOT busy)
        return()
      endif()
    endforeach()
    execute_process(COMMAND ${CMAKE_COMMAND} -E sleep 0.1)
  endwhile()
endfunction()

set(command "")
set(in_command FALSE)
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE ${last})
  if(in_command)
    string(REPLACE ";" "\;" argument "${CMAKE_ARGV${index}}")
    list(APPEND command "${argument}")
  elseif(CMAKE_ARGV${index} STREQUAL "--")
    set(in_command TRUE)
  endif()
endforeach()

take_slot()
execute_process(COMMAND ${command} COMMAND_ERROR_IS_FATAL ANY)
