// A block's shared memory, with a record for each word of who last wrote it and who has read it
// since.
//
// Two accesses race if one writes and neither happens before the other. So a race is found in
// whatever order the threads happen to run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "emulator/clocks.hpp"
#include "emulator/complaint.hpp"
#include "emulator/sites.hpp"

namespace rapt::emulator {

/// The async proxy reads and writes whole, aligned chunks.
inline constexpr int chunk_bytes = 16;

/// Each access has its site's width. One that is wrong returns false, and leaves a complaint.
class SharedMemory {
 public:
  SharedMemory(int bytes, const Sites& sites, const Clocks& clocks, Complaint& complain);

  void begin_block();
  void pass_block_barrier();

  [[nodiscard]] bool read(void* to, int from, const Party& reader, Site site);
  [[nodiscard]] bool write(int to, const void* from, const Party& writer, Site site);

  /// From its start until it lands, nobody may touch the words of a copy.
  [[nodiscard]] bool start_copy(int to, const Party& writer, Site site);
  [[nodiscard]] bool start_async_write(int to, const Party& writer, Site site);
  void land(int to, const void* from, const Stamp& writer, Site site);

  /// From the start of a read through the async proxy until its end, nobody may write its chunk.
  [[nodiscard]] bool start_async_reads(std::span<const int> chunks, const Party& reader, Site site);
  void end_async_reads(std::span<const int> chunks, const Stamp& reader);
  const std::byte* contents(int place) const { return &bytes_[place]; }

  /// From then on, the words serve for nothing else.
  [[nodiscard]] bool make_barrier(int place, const Party& writer, Site site);
  [[nodiscard]] bool use_barrier(int place, const Party& user);

 private:
  enum class State : std::uint8_t {
    unwritten,
    written,
    written_async,
    in_flight,
    in_flight_async,
    barrier,
  };

  struct Access {
    std::uint32_t time = 0;
    Lanes lanes = 0;
    Site site = 0;
    std::uint8_t group = 0;
    State state = State::unwritten;  ///< That in which a write leaves its word.

    Access() = default;
    Access(const Stamp& by, Site at, State leaving = State::unwritten)
        : time(by.time), lanes(by.lanes), site(at), group(by.group), state(leaving) {}

    Stamp stamp() const { return {time, lanes, group}; }
    bool is_readable() const { return state == State::written || state == State::written_async; }
  };

  /// A list of the reads that no later one is known to follow.
  struct Reads {
    Access last;
    std::uint32_t earlier = 0;  ///< An index in `earlier_reads_`, or 0 at the end.
  };

  struct Word {
    Access write;
    Reads reads;
  };

  /// Of one chunk by one warp.
  struct AsyncReads {
    Access last;
    int in_flight = 0;
  };

  bool fits(const char* verb, int place, int bytes);
  bool may_read_async(int place, const Access& write, const Party& reader);
  void note_read(Reads& reads, const Party& reader, Site site);
  bool claim(const char* verb, int place, const Party& writer, Site site, State state);
  bool retire_reads(const char* verb, int place, const Reads& reads, const Party& writer);
  bool follows_async_reads(const char* verb, int place, const Party& writer);

  bool object(const char* verb, int place, const std::string& reason);
  bool object_to_place(const char* verb, int place, int bytes, bool is_inside);
  bool object_to_write(const char* verb, int place, const Access& write, const Party& party);
  bool object_to_proxy(const char* verb, int place, const Access& write);
  std::string account_of(const char* deed, const Access& access) const;
  std::string race_with(const char* deed, const Access& access, const Party& party) const;

  const Sites& sites_;
  const Clocks& clocks_;
  Complaint& complain_;
  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  std::vector<Reads> earlier_reads_;
  std::uint32_t spare_reads_ = 0;  ///< The list of those that are free.

  std::vector<std::uint32_t> async_readers_;          ///< For each chunk, a bit for each warp.
  std::vector<std::vector<AsyncReads>> async_reads_;  ///< By warp and chunk, made at first use.
};

}  // namespace rapt::emulator
