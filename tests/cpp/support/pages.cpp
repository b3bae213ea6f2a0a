#include "support/pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace rapt::test {
namespace {

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace

std::size_t page_bytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

Pages::Pages(std::size_t bytes, Edge edge) {
  const std::size_t page = page_bytes();
  const std::size_t inner = (bytes + page - 1) / page * page;
  const std::size_t total = inner + 2 * page;
  void* first = mmap(nullptr, total, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(first != MAP_FAILED, "mmap");
  mapping_ = {static_cast<std::byte*>(first), total};
  bytes_ = mapping_.subspan(edge == Edge::front ? page : page + inner - bytes, bytes);
  forbid(mapping_.data(), page);
  forbid(mapping_.last(page).data(), page);
}

Pages::~Pages() { munmap(mapping_.data(), mapping_.size()); }

void forbid(void* first, std::size_t bytes) {
  require(mprotect(first, bytes, PROT_NONE) == 0, "mprotect");
}

}  // namespace rapt::test
