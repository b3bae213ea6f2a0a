// What several files of tests set up or assert.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "rapt/rapt.hpp"
#include "support/factory.hpp"

namespace rapt::test {

/// Repeats a test on each back end that this machine can run.
class OnEachBackend : public testing::TestWithParam<std::string> {
 protected:
  static const std::string& backend() { return GetParam(); }

  Factory make;
};

inline std::string name_of_backend(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::replace(name.begin(), name.end(), '-', '_');
  return name;
}

#define RAPT_TEST_ON_EACH_BACKEND(Suite) \
  struct Suite : OnEachBackend {};       \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(cpu_backends()), name_of_backend)

/// Whether `body` throws an `Expected` whose message holds `words`.
template <class Expected>
testing::AssertionResult throws(std::string_view words, FunctionRef<void()> body) {
  try {
    body();
  } catch (const std::exception& error) {
    const bool as_expected = dynamic_cast<const Expected*>(&error) != nullptr &&
                             std::string_view(error.what()).find(words) != std::string_view::npos;
    return testing::AssertionResult(as_expected) << "it threw \"" << error.what() << '"';
  }
  return testing::AssertionFailure() << "it threw nothing";
}

/// Sets an environment variable for as long as the object lives. Null unsets it.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(before_ ? before_->c_str() : nullptr); }

  void set(const char* value) const {
    if (value == nullptr) {
      unsetenv(name_);
    } else {
      setenv(name_, value, 1);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace rapt::test
