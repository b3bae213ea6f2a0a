# Adds the CUDA back end to the library. It needs nothing of CUDA to build: the kernels go in as
# text, and the driver and NVRTC are opened at run time.

target_sources(rapt PRIVATE
  src/cuda/backends.cpp
  src/cuda/jit/compiler.cpp
  src/cuda/jit/function_plan.cpp
  src/cuda/jit/function_text.cpp
  src/cuda/jit/kernel_cache.cpp
  src/cuda/jit/nvrtc.cpp
  src/cuda/jit/nvrtc_search.cpp
  src/cuda/jit/variant.cpp
  src/cuda/plan/arguments.cpp
  src/cuda/plan/attention_call.cpp
  src/cuda/plan/backward.cpp
  src/cuda/plan/forward.cpp
  src/cuda/plan/forward_kernels.cpp
  src/cuda/plan/generic_family.cpp
  src/cuda/plan/merge.cpp
  src/cuda/plan/named_variant.cpp
  src/cuda/plan/persistent.cpp
  src/cuda/plan/placing.cpp
  src/cuda/plan/proofs.cpp
  src/cuda/plan/queue.cpp
  src/cuda/plan/sm80_family.cpp
  src/cuda/plan/sm90_family.cpp
  src/cuda/plan/tiling_table.cpp
  src/cuda/plan/workspace.cpp
  src/cuda/plan/write.cpp
  src/cuda/runtime/driver.cpp
  src/cuda/runtime/faults.cpp
  src/cuda/runtime/gpu.cpp
  src/cuda/runtime/library.cpp
  src/cuda/runtime/report.cpp
)

function(rapt_embed_device_code)
  set(root ${PROJECT_SOURCE_DIR})
  # Hidden files belong to editors and linters.
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${root} ${root}/src/cuda/device/[!.]*
       ${root}/src/portable/[!.]*)
  list(APPEND headers include/rapt/dtype_enum.hpp)
  list(TRANSFORM headers PREPEND ${root}/ OUTPUT_VARIABLE files)
  set(script ${PROJECT_SOURCE_DIR}/cmake/EmbedHeaders.cmake)
  set(output ${PROJECT_BINARY_DIR}/embedded_headers.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DROOT=${root} "-DHEADERS=${headers}" -DOUTPUT=${output} -P ${script}
    DEPENDS ${script} ${files}
    COMMENT "Embedding the device code"
    VERBATIM)
  target_sources(rapt PRIVATE ${output})
endfunction()

# Defines embedded_NAME(), which cuda/plan/NAME.hpp declares, as the text of a file beside it.
function(rapt_embed_rows name file)
  set(path ${PROJECT_SOURCE_DIR}/src/cuda/plan/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} rows)
  set(output ${PROJECT_BINARY_DIR}/embedded_${name}.cpp)
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include "cuda/plan/@name@.hpp"

std::string_view rapt::cuda::embedded_@name@() { return R"rows(@rows@)rows"; }
]])
  target_sources(rapt PRIVATE ${output})
endfunction()

rapt_embed_device_code()
rapt_embed_rows(proofs proved.txt)
rapt_embed_rows(tiling_table tiling_table.txt)
