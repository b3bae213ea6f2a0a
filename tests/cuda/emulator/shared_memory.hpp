// A block's shared memory, with a record for each word of who last wrote and read it.
//
// Two accesses race if one writes, unless one thread makes both or a barrier that both threads
// passed lies between them. Only `sync_block` and `sync_warp` count: no other meeting of a warp's
// lanes is promised to order memory. So a race is found in whatever order the threads happen to
// run.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "emulator/launch.hpp"
#include "emulator/sites.hpp"

namespace rapt::emulator {

/// Who makes an access: one thread, several of one warp, or several warps.
struct Party {
  static constexpr std::int8_t several = -1;

  std::int8_t warp;
  std::int8_t lane;
};

/// Each access has its site's width. One that is wrong returns false, and leaves a `complaint`.
class SharedMemory {
 public:
  SharedMemory(int bytes, const Sites& sites);

  void begin_block();
  void pass_block_barrier() { block_barrier_ = ++clock_; }
  void pass_warp_barrier(int warp) { warp_barriers_[warp] = ++clock_; }

  [[nodiscard]] bool read(void* to, int from, Party reader, Site site);
  [[nodiscard]] bool write(int to, const void* from, Party writer, Site site);

  /// From its start until it lands, nobody may touch the words of a copy.
  [[nodiscard]] bool start_copy(int to, Party writer, Site site);
  void land_copy(int to, const void* from, Site site);

  const std::string& complaint() const { return complaint_; }

 private:
  enum class State : std::uint8_t { unwritten, in_flight, written };

  struct Access {
    std::uint32_t time = 0;
    Party party{};
    Site site = 0;
  };

  struct Word {
    Access write;
    Access reads;  ///< All that no barrier has yet put behind the latest, and that one's site.
    State state = State::unwritten;
  };

  bool precedes(const Access& access, Party party) const;
  bool fits(const char* verb, int place, int bytes);
  bool claim(const char* verb, int place, Party writer, Site site, State state);
  bool object(const char* verb, int place, const std::string& reason);
  bool object_to_write(const char* verb, int place, const Word& word, Party party);
  std::string race_with(const char* deed, const Access& access, Party party) const;

  const Sites& sites_;
  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  std::uint32_t clock_ = 0;
  std::uint32_t block_barrier_ = 0;
  std::array<std::uint32_t, 1024 / warp_size> warp_barriers_{};
  std::string complaint_;
};

}  // namespace rapt::emulator
