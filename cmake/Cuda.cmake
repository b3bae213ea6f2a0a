# Adds the CUDA back end to the library. It needs nothing of CUDA to build: the kernels go in as
# text, and the driver and NVRTC are opened at run time.

target_sources(rapt PRIVATE
  src/cuda/attention_call.cpp
  src/cuda/backends.cpp
  src/cuda/backward_script.cpp
  src/cuda/compiler.cpp
  src/cuda/driver.cpp
  src/cuda/faults.cpp
  src/cuda/forward_script.cpp
  src/cuda/function_plan.cpp
  src/cuda/function_text.cpp
  src/cuda/gpu.cpp
  src/cuda/kernel_cache.cpp
  src/cuda/library.cpp
  src/cuda/merge_script.cpp
  src/cuda/nvrtc.cpp
  src/cuda/nvrtc_search.cpp
  src/cuda/parameter.cpp
  src/cuda/placing.cpp
  src/cuda/queue.cpp
  src/cuda/report.cpp
  src/cuda/tiling.cpp
  src/cuda/variant.cpp
  src/cuda/write_script.cpp
)

function(rapt_embed_device_code)
  set(root ${PROJECT_SOURCE_DIR}/src)
  # Hidden files belong to editors and linters.
  file(GLOB headers CONFIGURE_DEPENDS LIST_DIRECTORIES false RELATIVE ${root}
       ${root}/cuda/kernels/[!.]*)
  list(APPEND headers core/dropout.hpp)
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

rapt_embed_device_code()
