// The words for a bad index, whether the host found it or a kernel did.
#pragma once

#include <string>

#include "base/text.hpp"
#include "portable/checks.hpp"

namespace rapt {

[[gnu::cold]] std::string words_for(Finding finding);

/// Throws ArgumentError unless the check holds. `more` is added to the message.
template <class... Parts>
void require(const checks::Check& check, const Parts&... more) {
  if (!check.holds) fail(words_for(check.otherwise), more...);
}

}  // namespace rapt
