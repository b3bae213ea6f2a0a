// A variant with every option on, laid out as src/cuda/jit/variant.cpp would print it. It exists so
// that clang-tidy and editors can read the kernels' headers, and is never run.
#include "portable/types.hpp"

namespace rapt::gpu {

using Real = float;
using Position = int;

namespace variant {

constexpr int batch_axes = 2;
constexpr int argument_words = 8;
constexpr bool has_chunks = true;
constexpr bool has_chosen_rows = RAPT_FAMILY != 90;
constexpr bool owns_keys = RAPT_OWNS_KEYS != 0;

constexpr bool fuses_exponent = RAPT_FAMILY != 0;
constexpr bool packs_halves = RAPT_FAMILY != 0;
constexpr bool splits_columns = RAPT_FAMILY != 90;
constexpr int warps = RAPT_FAMILY == 90 ? 8 : 4;
constexpr int strips = 1;
constexpr int tile = 64;
constexpr int key_width = 64;
constexpr int value_width = 64;
[[maybe_unused]] constexpr int key_chunk = 64;
constexpr int value_chunk = 64;

constexpr auto query_type = Element::f16;
constexpr auto key_type = owns_keys ? Element::f16 : Element::f8_e4m3;
constexpr auto grad_out_type = Element::f16;
constexpr auto result_type = Element::bf16;
constexpr auto second_result_type = Element::bf16;
constexpr bool is_paged = !owns_keys;
constexpr auto page_type = Element::i32;
[[maybe_unused]] constexpr bool converts_float8 = false;
[[maybe_unused]] constexpr bool scales_keys = !owns_keys;
[[maybe_unused]] constexpr bool scales_values = !owns_keys;
constexpr bool has_key_mask = true;
constexpr auto key_mask_type = Element::boolean;
constexpr bool has_mask_array = true;
constexpr bool has_new_token_mask = true;
constexpr bool has_blocks = !owns_keys;
constexpr bool has_mask_function = !owns_keys;
constexpr bool has_masks = true;
constexpr bool mask_may_fault = true;
constexpr bool mask_reads_tables = true;
constexpr bool has_softcap = true;
constexpr bool has_alibi = true;
constexpr int biases = 1;
constexpr auto bias_types = static_cast<unsigned>(Element::f32);
constexpr auto bias_gradient_types = static_cast<unsigned>(Element::f32);
constexpr bool has_exact_sums = true;
constexpr bool has_score_function = true;
constexpr bool score_reads_tables = true;
constexpr bool has_dropout = true;
constexpr bool has_tangents = RAPT_FAMILY != 90;

#if RAPT_FAMILY != 90
constexpr auto saved_type = Element::f16;
constexpr bool moves_queries = true;
constexpr bool moves_keys = true;
constexpr bool moves_values = true;
constexpr unsigned moving_biases = 1;
constexpr bool has_drift = true;
constexpr bool moves_logits = true;
constexpr bool reads_values = true;
#endif

#if RAPT_FAMILY == 90
constexpr bool is_backward = owns_keys;
constexpr bool sums_queries = owns_keys;
constexpr int step_tiles = 1;
constexpr int stages = 2;
constexpr int registers = 232;
constexpr int producer_registers = 40;
constexpr bool takes_turns = true;
constexpr bool waits_late = true;
constexpr bool maps_queries = true;
constexpr bool maps_keys = false;
#endif

}  // namespace variant
}  // namespace rapt::gpu

#include "cuda/device/score/gradient_sums.hpp"
#include "cuda/device/score/interval.hpp"

namespace rapt::gpu {

// NOLINTBEGIN(misc-use-internal-linkage)
Answer<bool> mask_function(const Index* arguments, Point at);
Visibility mask_visibility(const Index* arguments, Box box);
Answer<Real> score_function(const Index* arguments, Point at, Real score);
Real score_derivative(const Index* arguments, Point at, Real score, Real grad_out, bool in_charge,
                      TableSums& sums);

namespace slope {
Answer<Real> score_function(const Index* arguments, Point at, Real score);
Real score_derivative(const Index* arguments, Point at, Real score, Real grad_out, bool in_charge,
                      TableSums& sums);
}  // namespace slope

namespace drift {
Answer<Real> score_function(const Index* arguments, Point at, Real score);
Real score_derivative(const Index* arguments, Point at, Real score, Real grad_out, bool in_charge,
                      TableSums& sums);
}  // namespace drift
// NOLINTEND(misc-use-internal-linkage)

}  // namespace rapt::gpu

#if RAPT_FAMILY == 90
#include "cuda/device/sm90/family.hpp"
#elif RAPT_FAMILY == 80
#include "cuda/device/sm80/family.hpp"
#else
#include "cuda/device/generic/family.hpp"
#endif

#if RAPT_OWNS_KEYS
#include "cuda/device/sm90/backward.hpp"
#elif RAPT_FAMILY == 90
#include "cuda/device/sm90/forward.hpp"
#include "cuda/device/sm90/query_gradients.hpp"
#else
#include "cuda/device/forward.hpp"

#include "cuda/device/append.hpp"
#include "cuda/device/backward.hpp"
#include "cuda/device/decode.hpp"
#include "cuda/device/lists.hpp"
#include "cuda/device/merge.hpp"
#include "cuda/device/place.hpp"
#include "cuda/device/rows.hpp"
#include "cuda/device/tangent/backward.hpp"
#include "cuda/device/tangent/forward.hpp"
#include "cuda/device/weights.hpp"
#include "cuda/device/write.hpp"
#endif
