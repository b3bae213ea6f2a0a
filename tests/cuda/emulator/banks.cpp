#include "emulator/banks.hpp"

#include <algorithm>
#include <cstddef>
#include <span>

namespace rapt::emulator {
namespace {

constexpr int phase_bytes = 128;

/// Accesses are aligned to their width, so two of them share either all their banks or none.
int passes_for(std::span<const int> places) {
  std::array<int, phase_bytes / 4> wanted{};
  int passes = 0;
  for (auto place = places.begin(); place != places.end(); ++place) {
    if (*place < 0) continue;
    int& words = wanted[*place % phase_bytes / 4];
    if (words == 0 || std::find(places.begin(), place, *place) == place) ++words;
    passes = std::max(passes, words);
  }
  return passes;
}

}  // namespace

void Banks::note(Site site, int lane, int place) {
  if (site >= records_.size()) records_.resize(site + 1);
  Record& record = records_[site];
  if (record.instructions.empty()) unsettled_.push_back(site);
  const std::uint32_t nth = record.accesses[lane]++;
  if (nth == record.instructions.size()) record.instructions.emplace_back().fill(-1);
  record.instructions[nth][lane] = place;
}

void Banks::settle() {
  for (const Site site : unsettled_) {
    Record& record = records_[site];
    const std::size_t lanes = phase_bytes / sites_.bytes(site);
    for (const Places& places : record.instructions) {
      for (std::size_t first = 0; first < warp_size; first += lanes) {
        const int passes = passes_for(std::span(places).subspan(first, lanes));
        if (passes == 0) continue;
        ++record.phases;
        record.conflicts += passes - 1;
      }
    }
    record.instructions.clear();
    record.accesses.fill(0);
  }
  unsettled_.clear();
}

std::vector<LineUse> Banks::use() const {
  std::vector<LineUse> lines;
  for (std::size_t site = 0; site < records_.size(); ++site) {
    const Record& record = records_[site];
    if (record.phases == 0) continue;
    lines.push_back({sites_.line(static_cast<Site>(site)), record.phases, record.conflicts});
  }
  return lines;
}

}  // namespace rapt::emulator
