// The steps of a program that touch a table or its gradient.
//
// An index may be out of range, which other steps report. Offsets are held to the table here, so
// that its safety rests on these lines alone, and not on range analysis.
#pragma once

#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/score/registers.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Whether the offsets of pack `n` follow one another, and none is past `last`. Neighbouring rows
/// often read neighbouring entries, which then move as one vector.
template <class Offset>
[[gnu::always_inline]] inline bool are_consecutive(const Packs& offsets, int n, Offset last) {
  if constexpr (sizeof(Offset) != sizeof(Bit)) {
    return false;
  } else {
    const auto first = offsets.number<Offset>(n, 0);
    Bits steps{};
    unrolled<lanes>([&](int lane) { steps[lane] = lane; });
    return first <= last && last - first >= lanes - 1 &&
           !any(offsets.load<Offset>(n) != first + steps);
  }
}

/// With `lanes_agree`, one lane is read for all.
template <class Offset, class Element>
[[gnu::noinline]] void gather_as(const TablePlace& table, const Operands& operands,
                                 bool lanes_agree) {
  using Result = std::conditional_t<sizeof(Element) == 8, std::uint64_t, std::uint32_t>;
  const Element* const lowest = static_cast<const Element*>(*table.data) + table.lowest;
  const auto last = static_cast<Offset>(table.last_offset);
  const Operands x = operands;
  for (int n = 0; n < x.count; ++n) {
    const auto read = [&](int lane) -> Result {
      Element element;
      __builtin_memcpy(&element, lowest + min(x.a.number<Offset>(n, lane), last), sizeof element);
      return element;
    };
    if (lanes_agree) {
      x.result.store(n, 0, Vector<Result, lanes>{} + read(0));
      continue;
    }
    Vector<Result, lanes> pack;
    if (are_consecutive(x.a, n, last)) {
      Vector<Element, lanes> entries;
      __builtin_memcpy(&entries, lowest + x.a.number<Offset>(n, 0), sizeof entries);
      pack = __builtin_convertvector(entries, Vector<Result, lanes>);
    } else {
#pragma GCC unroll 16
      for (int lane = 0; lane < lanes; ++lane) pack[lane] = read(lane);
    }
    x.result.store(n, 0, pack);
  }
}

template <class Offset>
void gather(const TablePlace& table, const Operands& x, bool lanes_agree) {
  switch (table.element_bytes) {
    case 1: return gather_as<Offset, std::uint8_t>(table, x, lanes_agree);
    case 2: return gather_as<Offset, std::uint16_t>(table, x, lanes_agree);
    case 4: return gather_as<Offset, std::uint32_t>(table, x, lanes_agree);
    default: return gather_as<Offset, std::uint64_t>(table, x, lanes_agree);
  }
}

/// Adds `count` packs of terms to `sums` at their offsets. A term of 0 touches nothing, since the
/// offset of a hidden pair may name another thread's entry.
template <class Offset>
[[gnu::noinline]] void add_terms(const Packs offsets, const Packs terms, int count, Offset last,
                                 double* sums) {
  for (int n = 0; n < count; ++n) {
    if (are_consecutive(offsets, n, last) && !any(terms.load<Real>(n) == 0)) {
      const Packs entries{reinterpret_cast<std::byte*>(sums + offsets.number<Offset>(n, 0)), 0};
      const auto wide = __builtin_convertvector(terms.load<Real>(n), Vector<double, lanes>);
      entries.store(0, 0, entries.load<double>(0) + wide);
      continue;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      const Real term = terms.number<Real>(n, lane);
      if (term != 0) sums[min(offsets.number<Offset>(n, lane), last)] += term;
    }
  }
}

/// Adds the terms `x.b` to `sums` at the offsets `x.a`, whose level is `level`. Terms that are
/// known to share an offset are first summed in vectors.
template <class Offset>
[[gnu::noinline]] void scatter(const TablePlace& table, const Operands& x, Level level,
                               double* sums) {
  const auto last = static_cast<Offset>(table.sums.size() - 1);
  double* const own = sums + table.sums.begin;
  if (x.a.stride > 0 && level != Level::key) return add_terms(x.a, x.b, x.count, last, own);
  if (x.a.stride > 0) {
    for (int n = 0; n < x.count; ++n) {
      Real total = 0;
      for (int lane = 0; lane < lanes; ++lane) total += x.b.number<Real>(n, lane);
      if (total != 0) own[min(x.a.number<Offset>(n, 0), last)] += total;
    }
    return;
  }

  if (x.a.stride == 0) {
    Vec total{};
    for (int n = 0; n < x.count; ++n) total += x.b.load<Real>(n);
    return add_terms(x.a, {reinterpret_cast<std::byte*>(&total), 0}, 1, last, own);
  }

  // The keys' packs overlap, and the last key's comes first in memory.
  const auto step = static_cast<int>(-x.a.stride / static_cast<Index>(sizeof(Offset)));
  const int span = (x.count - 1) * step + lanes;
  Real folded[tile_keys * strip_rows / 2 + lanes];
  __builtin_memset(folded, 0, round_up(span, lanes) * sizeof(Real));
  const Packs onto{reinterpret_cast<std::byte*>(folded + span - lanes),
                   -step * static_cast<Index>(sizeof(Real))};
  // A load that straddles a recent store has to wait for it, so neighbours are taken far apart.
  for (int phase = 0; phase < lanes; ++phase) {
    for (int n = phase; n < x.count; n += lanes) {
      onto.store(n, 0, onto.load<Real>(n) + x.b.load<Real>(n));
    }
  }
  const Packs offsets{x.a.first + (x.count - 1) * x.a.stride, lanes * Index{sizeof(Offset)}};
  add_terms(offsets, {reinterpret_cast<std::byte*>(folded), sizeof(Vec)}, ceil_div(span, lanes),
            last, own);
}

}  // namespace rapt::cpu::RAPT_ISA
