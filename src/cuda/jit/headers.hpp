// The device code, which cmake/EmbedHeaders.cmake copies into the library as text.
#pragma once

#include <span>

namespace rapt::cuda {

struct Header {
  const char* name;  ///< As it is included.
  const char* text;
};

std::span<const Header> embedded_headers();

}  // namespace rapt::cuda
