// How a part of the emulator refuses what a thread asks of it. Nothing on a fiber may throw.
#pragma once

#include <string>
#include <utility>

namespace rapt::emulator {

/// Its text is a predicate, of which the thread is the subject.
class Complaint {
 public:
  /// Returns false, for the caller to return in turn.
  bool operator()(std::string text) {
    text_ = std::move(text);
    return false;
  }

  const char* text() const { return text_.c_str(); }

 private:
  std::string text_;
};

}  // namespace rapt::emulator
