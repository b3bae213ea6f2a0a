#include "base/text.hpp"

#include <array>
#include <cstdio>

namespace rapt {

void append(std::string& to, std::string_view words) { to += words; }

void append(std::string& to, double number) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", number);
  to += digits.data();
}

void append(std::string& to, DType dtype) { to += name_of(dtype); }

void append(std::string& to, const Dims& dims) {
  to += '(';
  for (int axis = 0; axis < dims.size(); ++axis) to += text(axis > 0 ? ", " : "", dims[axis]);
  to += dims.size() == 1 ? ",)" : ")";
}

void append(std::string& to, Device device) {
  to += device.kind == DeviceKind::cpu ? "cpu" : text("cuda:", device.index);
}

}  // namespace rapt
