# Finds what the tests of the CUDA back end need of NVIDIA's. The Makefile gives all three paths.
# Otherwise they are looked for among the packages of the Python at hand, and then in a toolkit.

function(rapt_find_cuda_packages)
  set(site "")
  if(NOT RAPT_CUDA_INCLUDE_DIR OR NOT RAPT_NVRTC_LIBRARY)
    execute_process(COMMAND python3 -c "import sysconfig; print(sysconfig.get_path('platlib'))"
                    OUTPUT_VARIABLE site OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(roots ${site}/nvidia/cu13 $ENV{CUDA_HOME} /usr/local/cuda ${site}/nvidia/cuda_runtime
            ${site}/nvidia/cuda_nvrtc)

  find_path(RAPT_CUDA_INCLUDE_DIR cuda.h HINTS ${roots} PATH_SUFFIXES include
            DOC "The folder of cuda.h and nvrtc.h")
  find_file(RAPT_NVRTC_LIBRARY NAMES libnvrtc.so.13 libnvrtc.so.12 HINTS ${roots}
            PATH_SUFFIXES lib lib64 DOC "NVRTC's shared library")
  find_path(RAPT_CUTLASS_INCLUDE_DIR cute/layout.hpp HINTS ${site}/cutlass_library/source/include
            DOC "The folder that holds CUTLASS's cute/")

  # The kernels' own tests need only these headers, and may be all that is wanted on a real GPU.
  if(NOT RAPT_CUDA_INCLUDE_DIR)
    message(FATAL_ERROR " The CUDA tests need cuda.h, so run `make test-cuda`, which installs it, "
                        "or set RAPT_CUDA_INCLUDE_DIR.")
  endif()
endfunction()

rapt_find_cuda_packages()
