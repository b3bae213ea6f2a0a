# Fails if OBJECTS define a weak or global symbol outside the namespace rapt::cpu::${ISA}. The
# linker keeps one copy of such a symbol, perhaps with instructions that the processor lacks.
cmake_minimum_required(VERSION 3.21)

execute_process(COMMAND ${NM} -g -P ${OBJECTS} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" symbols "${listing}")
# Each line is a name and a kind. The kinds U, v and w are uses, not definitions.
list(FILTER symbols INCLUDE REGEX "^[^ ]+ [^Uvw] ")
list(TRANSFORM symbols REPLACE " .*" "")

# The mangled names of a namespace's members, and of what is local to them.
string(LENGTH ${ISA} length)
set(own "^_?_Z[A-Z]*N[KORV]*4rapt3cpu${length}${ISA}")
set(foreign ${symbols})
list(FILTER symbols INCLUDE REGEX ${own})
if(NOT symbols)
  message(FATAL_ERROR "${NM} lists no kernels in ${OBJECTS}")
endif()

# Sanitizers add markers and type information, which hold no code.
list(FILTER foreign EXCLUDE REGEX "${own}|^_+(odr_)?asan|^_?_ZT[IS]")
if(foreign)
  list(JOIN foreign "\n  " lines)
  message(FATAL_ERROR "Defined outside rapt::cpu::${ISA}:\n  ${lines}")
endif()
