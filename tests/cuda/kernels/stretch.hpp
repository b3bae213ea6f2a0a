// One stretch of a call's keys, as each process of a ring holds it. No public call takes one.
#pragma once

#include <string>

#include "support/call.hpp"

namespace rapt::test {

/// A result that can be merged.
struct PartialResult {
  MutableTensorView out;
  MutableTensorView statistics;
};

/// Poisoned, and in the type of sums.
PartialResult partial_result_for(Factory& make, const Call& call);

struct Stretch {
  Call call;
  Index first_key;

  void attend_into(const PartialResult& result, const std::string& backend) const;
  void differentiate_into(const Gradients& gradients, const PartialResult& merged,
                          const std::string& backend) const;
};

/// `whole` is dense, and may lie on any device.
Stretch stretch_of(Call whole, Range keys);

}  // namespace rapt::test
