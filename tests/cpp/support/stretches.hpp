// A dense call cut into stretches of keys, as a ring runs it. See Problem::first_key.
#pragma once

#include <string>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

class Stretches {
 public:
  /// Cuts at random. The first stretch has no keys, and brings in the sinks.
  Stretches(Factory& make, Call whole);

  /// By rapt::merge, all at once.
  Result merged_by_lse(const std::string& backend) const;

  /// One at a time and in place, as states. It writes `statistics`.
  Result merged_as_states(const std::string& backend, const MutableTensorView& statistics) const;

  /// The sums of each stretch's gradients. `asked` is from all_gradients.
  Gradients differentiate(const Gradients& asked, const Saved& saved,
                          const std::string& backend) const;

 private:
  struct Stretch {
    Call call;
    Range keys;

    Problem problem() const;
  };

  /// Its result, in the type of sums, with `statistics` if that is given.
  Result run(const Stretch& stretch, const std::string& backend,
             const std::optional<MutableTensorView>& statistics) const;

  Factory& make_;
  Call whole_;
  std::vector<Stretch> stretches_;
};

}  // namespace rapt::test
