#include "base/warning.hpp"

#include <atomic>
#include <cstdio>

namespace rapt {
namespace {

void print_warning(const std::string& message) {
  std::fprintf(stderr, "rapt: %s\n", message.c_str());
}

constinit std::atomic<Warn> warning_handler = print_warning;

}  // namespace

void issue_warning(const std::string& message) { warning_handler.load()(message); }

void set_warning_handler(Warn handler) { warning_handler = handler; }

}  // namespace rapt
