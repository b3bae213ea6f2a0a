#include "base/faults.hpp"

#include <array>

namespace rapt {
namespace {

std::string name_of_argument(Index argument) {
  constexpr std::array names = {"key_mask", "mask", "new_token_mask", "bias"};
  const Index bias = argument - static_cast<Index>(gpu::Argument::first_of_biases);
  return bias < 0 ? names.at(argument) : text("bias[", bias, "]");
}

}  // namespace

std::string words_for(Finding finding) {
  const auto [a, b, c, d, e] = finding.values;
  switch (finding.kind) {
    case FaultKind::query_offset:
    case FaultKind::key_offset: {
      const std::string_view of = finding.kind == FaultKind::query_offset ? "q" : "k";
      return text("cu_seqlens_", of, "[", a, "] is ", b,
                  b < 0 || b > d ? text("; expected an offset from 0 to the ", d, " tokens of ", of)
                                 : text(", after ", c, "; expected offsets that never decrease"));
    }
    case FaultKind::length:
      return text("kv_lengths[", a, "] is ", b, "; expected a length from 0 to the capacity, ", c);
    case FaultKind::page:
      return text("page_table[", a, ", ", b, "] is ", c, ", and a length of ", d,
                  " reaches it; expected the number of one of the ", e, " pages of k_cache");
    case FaultKind::page_count:
      return text("page_table has shape ", Dims{a}, ", and kv_lengths reach ", b,
                  " pages; expected just those, end to end, or (sequences, pages for each)");
    case FaultKind::start:
      return text("q_start is ", a, "; expected a position within 2^56 of zero");
    case FaultKind::key_mask: return text("key_mask holds ", a, "; expected only 0 and 1");
    case FaultKind::scale:
      return text(a == 0 ? "k_scale" : "v_scale", " is ", finding.number, " for KV head ", b,
                  "; expected a positive number in float32's normal range");
    case FaultKind::too_few_rows:
    case FaultKind::too_few_columns:
      return text(name_of_argument(a), " has an axis of ", b, ", but sequence ", c, " has ", d,
                  finding.kind == FaultKind::too_few_rows ? " queries" : " keys",
                  "; expected an axis of 1, or one as long as the longest sequence");
    case FaultKind::uncovered:
      return text("mask does not cover sequence ", a, ", which has positions [", b, ", ", b + c,
                  ") and keys [0, ", d,
                  "). Build a larger mask, or pass the mask function itself, which takes any "
                  "position");
    case FaultKind::mask_function:
    case FaultKind::score_function:
      return text(finding.kind == FaultKind::mask_function ? "mask " : "score_mod ",
                  e != 0 ? "read a table out of range, or divided" : "divided",
                  " an integer by zero at (batch, head, query, key) = ", Dims{a, b, c, d});
    case FaultKind::slot:
      return text("slots holds ", b, " for token ", a, "; expected -1 or one of the ", c,
                  " slots of k_cache");
    case FaultKind::slot_twice:
      return text("slots holds ", b, " twice, ",
                  c < 0 ? text("once for token ", a) : text("for tokens ", a, " and ", c),
                  "; expected a slot of its own for each, or -1 to skip one");
    case FaultKind::v_differs:
      return text("v_cache is some channels of k_cache, but token ", a,
                  " of v differs from k there; expected v to be k[..., ", b, ":", b + c, "]");
    case FaultKind::scales_differ:
      return "v_cache is some channels of k_cache, but v_scale differs from k_scale; expected the "
             "same scale";
    case FaultKind::filled:
      return text("cache_seqlens[", a, "] is ", b, "; expected 0 to ", c - d,
                  ", since the capacity is ", c, " and ", d, " tokens are appended");
    case FaultKind::cache_row:
      return text("cache_batch_idx[", a, "] is ", b, "; expected 0 to ", c - 1, ", the last row");
    case FaultKind::padding:
      return text("cache_leftpad[", a, "] is ", b, "; expected 0 to ", c, ", the length");
    case FaultKind::angles:
      return text("rotary_cos has ", a, " rows; expected one for each position up to ", b);
    case FaultKind::not_finite:
    case FaultKind::too_large: {
      const std::string_view of = a == 0 ? "k" : "v";
      return text(of, " holds ", finding.number, " at (token, head, channel) = ", Dims{b, c, d},
                  finding.kind == FaultKind::not_finite
                      ? "; expected a finite number, since an int8 cache has no other"
                      : text(", and a float8_e4m3fn cache ends at 448; expected a smaller number, "
                             "a wider type of cache, or ",
                             of, "_scale"));
    }
  }
  return "the record of a fault is damaged";
}

}  // namespace rapt
