#include "harness/hopper_subjects.hpp"

#include <bit>
#include <map>

#include "cuda/jit/compiler.hpp"

namespace rapt::test {

const std::string& hopper_subjects(bool is_specific) {
  static std::map<bool, std::string> images;
  std::string& image = images[is_specific];
  if (image.empty()) {
    image = build_subjects({"hopper_subjects",
                            "#include \"harness/cube_kernel.hpp\"\n"
                            "#include \"harness/small_hopper_kernels.hpp\"\n",
                            is_specific},
                           90);
  }
  return image;
}

CUfunction OnHopper::prepare(const char* name, const Shape& shape, bool is_specific) {
  CUfunction function = function_in(hopper_subjects(is_specific), name);
  RAPT_CALL_DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                   static_cast<int>(shape.shared_bytes));
  return function;
}

gpu::TensorMap MapRequest::encode() const {
  CUtensorMap map;
  RAPT_CALL_DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, rank, base,
                   sizes.data(), strides.data(), box.data(), steps.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<gpu::TensorMap>(map);
}

}  // namespace rapt::test
