// Tensor maps, under the rules that cuda.h gives for them.
#include <cstdint>
#include <cstring>
#include <string>

#include "emulator/loads.hpp"
#include "emulator/swizzle.hpp"
#include "stand_in/answer.hpp"
#include "stand_in/gpus.hpp"

namespace rapt::stand_in {
namespace {

void require_valid(bool condition, const std::string& rule) {
  require(condition, CUDA_ERROR_INVALID_VALUE, "a tensor map's " + rule);
}

void require_emulated(bool condition, const std::string& feature) {
  require(condition, CUDA_ERROR_NOT_SUPPORTED, "the stand-in's tensor maps lack " + feature);
}

int bytes_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return 4;
    default: return 0;
  }
}

}  // namespace
}  // namespace rapt::stand_in

using namespace rapt::stand_in;

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  using rapt::emulator::swizzle_row_bytes;
  using rapt::emulator::TiledMap;
  return answer([&] {
    require(current_gpu().model.architecture >= 90, CUDA_ERROR_NOT_SUPPORTED,
            "tensor maps came with sm_90");
    require_valid(encoded != nullptr && reinterpret_cast<std::uintptr_t>(encoded) % 64 == 0,
                  "own address must be aligned to 64 bytes");
    require_valid(rank >= 1 && rank <= 5, "rank must be from 1 to 5");
    require_valid(base != nullptr && reinterpret_cast<std::uintptr_t>(base) % 16 == 0,
                  "array must be aligned to 16 bytes");
    require_valid(promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, "promotion must be a known one");
    require_emulated(bytes_of(type) != 0, "that type");
    require_emulated(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, "interleaving");
    require_emulated(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, "filling with NaN");

    TiledMap map{};
    map.seal = TiledMap::encoded;
    map.base = static_cast<const std::byte*>(base);
    map.rank = static_cast<std::int16_t>(rank);
    map.is_swizzled = swizzle != CU_TENSOR_MAP_SWIZZLE_NONE;
    for (cuuint32_t axis = 0; axis < rank; ++axis) {
      require_valid(sizes[axis] >= 1 && sizes[axis] <= 1ULL << 32, "sizes must be from 1 to 2^32");
      require_valid(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40),
                    "strides must be multiples of 16 below 2^40");
      require_valid(box[axis] >= 1 && box[axis] <= 256, "box must have sides from 1 to 256");
      require_valid(steps[axis] >= 1 && steps[axis] <= 8, "element strides must be from 1 to 8");
      require_emulated(axis == 0 || steps[axis] == 1, "element strides");
      map.sizes[axis] = static_cast<std::int64_t>(sizes[axis]);
      map.strides[axis] = axis == 0 ? bytes_of(type) : static_cast<std::int64_t>(strides[axis - 1]);
      map.box[axis] = static_cast<std::int16_t>(box[axis]);
    }
    const int row_bytes = map.box[0] * bytes_of(type);
    require_valid(row_bytes % 16 == 0, "box must have rows of a multiple of 16 bytes");
    if (map.is_swizzled) {
      require_valid(row_bytes <= swizzle_row_bytes, "box must have rows within its swizzle");
      require_emulated(swizzle == CU_TENSOR_MAP_SWIZZLE_128B && row_bytes == swizzle_row_bytes,
                       "swizzles other than that of whole rows of 128 bytes");
    }
    static_assert(sizeof(map) <= sizeof(*encoded));
    *encoded = {};
    std::memcpy(encoded, &map, sizeof(map));
  });
}
