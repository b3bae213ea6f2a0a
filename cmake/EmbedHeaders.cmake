# Writes OUTPUT, which defines embedded_headers() as the text of HEADERS, a list of paths under ROOT.

set(entries "")
foreach(header IN LISTS HEADERS)
  file(READ ${ROOT}/${header} text)
  string(REGEX REPLACE "^(src|include)/(.*)" "\\2" name ${header})
  # This one stands in for the standard header.
  string(REPLACE cuda/device/utility/cstdint cstdint name ${name})
  string(APPEND entries "      {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()

file(WRITE ${OUTPUT} "// Written by cmake/EmbedHeaders.cmake.
#include \"cuda/jit/headers.hpp\"

std::span<const rapt::cuda::Header> rapt::cuda::embedded_headers() {
  static constexpr Header headers[] = {
${entries}  };
  return headers;
}
")
