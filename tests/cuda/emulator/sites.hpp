// The places in a kernel's source that touch shared memory, numbered as they are first reached.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "emulator/services.hpp"

namespace rapt::emulator {

inline bool operator==(const Line& a, const Line& b) {
  return a.number == b.number && a.file == b.file;
}

inline std::string text_of(const Line& line) {
  return line.file + (':' + std::to_string(line.number));
}

using Site = std::uint16_t;

class Sites {
 public:
  /// A line in a template has a site for each width of access.
  Site find(const Line& line, int bytes) {
    std::vector<Site>& bucket = buckets_[line.number % buckets_.size()];
    for (const Site site : bucket) {
      if (places_[site].line == line && places_[site].bytes == bytes) return site;
    }
    bucket.push_back(static_cast<Site>(places_.size()));
    places_.push_back({line, bytes});
    return bucket.back();
  }

  const Line& line(Site site) const { return places_[site].line; }
  int bytes(Site site) const { return places_[site].bytes; }

 private:
  struct Place {
    Line line;
    int bytes;
  };

  std::vector<Place> places_;
  std::array<std::vector<Site>, 256> buckets_;
};

}  // namespace rapt::emulator
