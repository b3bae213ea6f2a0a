#include "emulator/shared_memory.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace rapt::emulator {
namespace {

constexpr int word_bytes = 4;

/// With a constant size this is one instruction, where a call would go through ASan.
void copy_word(void* to, const void* from, int offset) {
  __builtin_memcpy(static_cast<std::byte*>(to) + offset,
                   static_cast<const std::byte*>(from) + offset, word_bytes);
}

}  // namespace

SharedMemory::SharedMemory(int bytes, const Sites& sites, const Clocks& clocks, Complaint& complain)
    : sites_(sites),
      clocks_(clocks),
      complain_(complain),
      bytes_(bytes),
      words_(bytes / word_bytes),
      async_readers_(bytes / chunk_bytes + 1),
      async_reads_(warp_size) {}

void SharedMemory::begin_block() {
  std::memset(static_cast<void*>(words_.data()), 0, words_.size() * sizeof(Word));
  std::fill(async_readers_.begin(), async_readers_.end(), 0);
  pass_block_barrier();
}

/// A word's list is never followed again once its last read precedes all threads.
void SharedMemory::pass_block_barrier() {
  earlier_reads_.resize(1);
  spare_reads_ = 0;
}

// Reads

bool SharedMemory::read(void* to, int from, const Party& reader, Site site) {
  const int bytes = sites_.bytes(site);
  if (!fits("reads", from, bytes)) return false;
  for (int offset = 0; offset < bytes; offset += word_bytes) {
    Word& word = words_[(from + offset) / word_bytes];
    if (!word.write.is_readable() || !clocks_.precedes(word.write.stamp(), reader)) {
      return object_to_write("reads", from + offset, word.write, reader);
    }
    note_read(word.reads, reader, site);
    copy_word(to, &bytes_[from], offset);
  }
  return true;
}

inline void SharedMemory::note_read(Reads& reads, const Party& reader, Site site) {
  const Stamp last = reads.last.stamp();
  if (last.group == reader.group && last.time == reader.time) {
    reads.last.lanes |= reader.lanes;
    reads.last.site = site;
    return;
  }
  if (clocks_.precedes_all(last)) {
    reads.earlier = 0;
  } else if (!clocks_.precedes(last, reader)) {
    std::uint32_t slot = spare_reads_;
    if (slot == 0) {
      slot = earlier_reads_.size();
      earlier_reads_.push_back(reads);
    } else {
      spare_reads_ = std::exchange(earlier_reads_[slot], reads).earlier;
    }
    reads.earlier = slot;
  }
  reads.last = {reader, site};
}

bool SharedMemory::start_async_reads(std::span<const int> chunks, const Party& reader, Site site) {
  std::vector<AsyncReads>& of_warp = async_reads_[reader.group];
  if (of_warp.empty()) of_warp.resize(async_readers_.size());
  const Access* allowed = nullptr;  // Most words were written by the same access as the last.
  for (const int from : chunks) {
    if (!fits("reads", from, chunk_bytes)) return false;
    for (int at = from; at < from + chunk_bytes; at += word_bytes) {
      const Access& write = words_[at / word_bytes].write;
      if (allowed != nullptr && std::memcmp(&write, allowed, sizeof(write)) == 0) continue;
      if (!may_read_async(at, write, reader)) return false;
      allowed = &write;
    }
    AsyncReads& reads = of_warp[from / chunk_bytes];
    reads.last = {reader, site};
    ++reads.in_flight;
    async_readers_[from / chunk_bytes] |= 1U << reader.group;
  }
  return true;
}

bool SharedMemory::may_read_async(int place, const Access& write, const Party& reader) {
  if (!write.is_readable() || !clocks_.precedes(write.stamp(), reader)) {
    return object_to_write("reads", place, write, reader);
  }
  return write.state == State::written_async || clocks_.is_fenced(write.stamp(), reader) ||
         object_to_proxy("reads", place, write);
}

void SharedMemory::end_async_reads(std::span<const int> chunks, const Stamp& reader) {
  for (const int from : chunks) {
    AsyncReads& reads = async_reads_[reader.group][from / chunk_bytes];
    reads.last = {reader, reads.last.site};
    --reads.in_flight;
  }
}

// Writes

bool SharedMemory::write(int to, const void* from, const Party& writer, Site site) {
  if (!claim("writes", to, writer, site, State::written)) return false;
  for (int offset = 0; offset < sites_.bytes(site); offset += word_bytes) {
    copy_word(&bytes_[to], from, offset);
  }
  return true;
}

bool SharedMemory::start_copy(int to, const Party& writer, Site site) {
  return claim("copies to", to, writer, site, State::in_flight);
}

bool SharedMemory::start_async_write(int to, const Party& writer, Site site) {
  return claim("loads to", to, writer, site, State::in_flight_async);
}

void SharedMemory::land(int to, const void* from, const Stamp& writer, Site site) {
  for (int offset = 0; offset < sites_.bytes(site); offset += word_bytes) {
    Access& write = words_[(to + offset) / word_bytes].write;
    write = {writer, site, write.state == State::in_flight ? State::written : State::written_async};
    copy_word(&bytes_[to], from, offset);
  }
}

bool SharedMemory::claim(const char* verb, int place, const Party& writer, Site site, State state) {
  const int bytes = sites_.bytes(site);
  if (!fits(verb, place, bytes)) return false;
  if (std::uint32_t& readers = async_readers_[place / chunk_bytes]; readers != 0) {
    if (!follows_async_reads(verb, place, writer)) return false;
    if (bytes == chunk_bytes) readers = 0;
  }
  for (int at = place; at < place + bytes; at += word_bytes) {
    Word& word = words_[at / word_bytes];
    if (word.write.state >= State::in_flight || !clocks_.precedes(word.write.stamp(), writer)) {
      return object_to_write(verb, at, word.write, writer);
    }
    if (state == State::in_flight_async && word.write.state == State::written &&
        !clocks_.is_fenced(word.write.stamp(), writer)) {
      return object_to_proxy(verb, at, word.write);
    }
    if (!clocks_.precedes_all(word.reads.last.stamp()) &&
        !retire_reads(verb, at, word.reads, writer)) {
      return false;
    }
    word = {{writer, site, state}, {}};
  }
  return true;
}

bool SharedMemory::retire_reads(const char* verb, int place, const Reads& reads,
                                const Party& writer) {
  for (Reads rest = reads;;) {
    if (!clocks_.precedes(rest.last.stamp(), writer)) {
      return object(verb, place, race_with("read", rest.last, writer));
    }
    const std::uint32_t slot = rest.earlier;
    if (slot == 0) return true;
    rest = earlier_reads_[slot];
    earlier_reads_[slot].earlier = std::exchange(spare_reads_, slot);
  }
}

bool SharedMemory::follows_async_reads(const char* verb, int place, const Party& writer) {
  for (std::uint32_t rest = async_readers_[place / chunk_bytes]; rest != 0; rest &= rest - 1) {
    const AsyncReads& reads = async_reads_[std::countr_zero(rest)][place / chunk_bytes];
    if (reads.in_flight > 0) {
      return object(verb, place,
                    "while the read that " + account_of("started", reads.last) + " is in flight");
    }
    if (!clocks_.any_precedes(reads.last.stamp(), writer)) {
      return object(verb, place, race_with("read", reads.last, writer));
    }
  }
  return true;
}

// The words of mbarriers

bool SharedMemory::make_barrier(int place, const Party& writer, Site site) {
  return claim("makes an mbarrier of", place, writer, site, State::barrier);
}

bool SharedMemory::use_barrier(int place, const Party& user) {
  const char* verb = "uses as an mbarrier";
  if (!fits(verb, place, 2 * word_bytes)) return false;
  const Access& write = words_[place / word_bytes].write;
  if (write.state != State::barrier) return object(verb, place, "which is not one");
  return clocks_.precedes(write.stamp(), user) ||
         object(verb, place, race_with("initialised", write, user));
}

// Complaints

inline bool SharedMemory::fits(const char* verb, int place, int bytes) {
  const auto size = static_cast<int>(bytes_.size());
  const bool is_inside = place >= 0 && place <= size - bytes;
  if (is_inside && (place & (bytes - 1)) == 0) [[likely]]
    return true;
  return object_to_place(verb, place, bytes, is_inside);
}

bool SharedMemory::object_to_place(const char* verb, int place, int bytes, bool is_inside) {
  return object(verb, place,
                is_inside
                    ? "which is not aligned to " + std::to_string(bytes) + " bytes"
                    : "out of bounds: the block has " + std::to_string(bytes_.size()) + " bytes");
}

bool SharedMemory::object(const char* verb, int place, const std::string& reason) {
  return complain_(verb + (" shared byte " + std::to_string(place)) + ", " + reason);
}

bool SharedMemory::object_to_write(const char* verb, int place, const Access& write,
                                   const Party& party) {
  if (write.state == State::unwritten) return object(verb, place, "which nothing has written");
  if (write.is_readable()) return object(verb, place, race_with("wrote", write, party));
  if (write.state == State::barrier) {
    return object(verb, place, "which " + account_of("made an mbarrier", write));
  }
  return object(verb, place,
                "while the copy that " + account_of("started", write) + " is in flight");
}

bool SharedMemory::object_to_proxy(const char* verb, int place, const Access& write) {
  return object(verb, place,
                "which " + account_of("wrote", write) + " with no fence_shared_proxy since");
}

std::string SharedMemory::account_of(const char* deed, const Access& access) const {
  return clocks_.name_of(access.stamp()) + ' ' + deed + " at " + text_of(sites_.line(access.site));
}

std::string SharedMemory::race_with(const char* deed, const Access& access,
                                    const Party& party) const {
  return "which " + account_of(deed, access) + " with no " +
         (access.group == party.group ? "sync_warp" : "sync_block or other barrier") + " since";
}

}  // namespace rapt::emulator
