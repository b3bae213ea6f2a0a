// The words for a bad index, whether the host found it or a kernel did.
#pragma once

#include <string>

#include "base/text.hpp"
#include "portable/checks.hpp"

namespace rapt {

[[gnu::cold]] std::string words_for(Finding finding);

/// Throws ArgumentError unless the check holds. `more` is added to the message.
template <class... Parts>
[[gnu::always_inline]] inline void require(const checks::Check& check, const Parts&... more) {
  if (check.holds) return;
  // Copying the finding whole would make GCC store it before every test, in loops over pages too.
  const auto& [kind, values, number] = check.otherwise;
  fail(words_for({kind, {values[0], values[1], values[2], values[3], values[4]}, number}), more...);
}

}  // namespace rapt
