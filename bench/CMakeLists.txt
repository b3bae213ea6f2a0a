find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(FATAL_ERROR "RAPT_BENCHMARKS needs Google Benchmark. On Debian or Ubuntu: "
                      "sudo apt-get install libbenchmark-dev")
endif()

add_executable(rapt_bench_kernels main.cpp)
rapt_configure(rapt_bench_kernels)
target_link_libraries(rapt_bench_kernels PRIVATE rapt benchmark::benchmark)

set(isas ${RAPT_ISAS})
list(REMOVE_ITEM isas generic64 ${RAPT_WIDE_FLOAT64_ISAS})
foreach(isa IN LISTS isas)
  rapt_add_isa_objects(rapt_bench_${isa} ${isa} cases.cpp)
  target_link_libraries(rapt_bench_kernels PRIVATE rapt_bench_${isa})
endforeach()
