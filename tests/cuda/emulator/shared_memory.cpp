#include "emulator/shared_memory.hpp"

#include <algorithm>

namespace rapt::emulator {
namespace {

constexpr int word_bytes = 4;

Party merged(Party a, Party b) {
  if (a.warp != b.warp) return {Party::several, Party::several};
  return {a.warp, a.lane == b.lane ? a.lane : Party::several};
}

std::string name_of(Party party) {
  if (party.warp == Party::several) return "several warps";
  if (party.lane == Party::several) return "lanes of warp " + std::to_string(party.warp);
  return "thread " + std::to_string(party.warp * warp_size + party.lane);
}

/// With a constant size this is one instruction, where a call would go through ASan.
void copy_word(void* to, const void* from, int offset) {
  __builtin_memcpy(static_cast<std::byte*>(to) + offset,
                   static_cast<const std::byte*>(from) + offset, word_bytes);
}

}  // namespace

SharedMemory::SharedMemory(int bytes, const Sites& sites)
    : sites_(sites), bytes_(bytes), words_(bytes / word_bytes) {}

void SharedMemory::begin_block() {
  std::fill(words_.begin(), words_.end(), Word{});
  warp_barriers_.fill(0);
  clock_ = 0;
  pass_block_barrier();
}

bool SharedMemory::precedes(const Access& access, Party party) const {
  if (access.time < block_barrier_) return true;
  if (access.party.warp != party.warp) return false;
  if (access.time < warp_barriers_[party.warp]) return true;
  return access.party.lane == party.lane && party.lane != Party::several;
}

bool SharedMemory::read(void* to, int from, Party reader, Site site) {
  const int bytes = sites_.bytes(site);
  if (!fits("reads", from, bytes)) return false;
  for (int offset = 0; offset < bytes; offset += word_bytes) {
    Word& word = words_[(from + offset) / word_bytes];
    if (word.state != State::written || !precedes(word.write, reader)) {
      return object_to_write("reads", from + offset, word, reader);
    }
    const Party party = precedes(word.reads, reader) ? reader : merged(word.reads.party, reader);
    word.reads = {clock_, party, site};
    copy_word(to, &bytes_[from], offset);
  }
  return true;
}

bool SharedMemory::write(int to, const void* from, Party writer, Site site) {
  if (!claim("writes", to, writer, site, State::written)) return false;
  for (int offset = 0; offset < sites_.bytes(site); offset += word_bytes) {
    copy_word(&bytes_[to], from, offset);
  }
  return true;
}

bool SharedMemory::start_copy(int to, Party writer, Site site) {
  return claim("copies to", to, writer, site, State::in_flight);
}

void SharedMemory::land_copy(int to, const void* from, Site site) {
  for (int offset = 0; offset < sites_.bytes(site); offset += word_bytes) {
    Word& word = words_[(to + offset) / word_bytes];
    word.state = State::written;
    word.write.time = clock_;
    copy_word(&bytes_[to], from, offset);
  }
}

bool SharedMemory::claim(const char* verb, int place, Party writer, Site site, State state) {
  const int bytes = sites_.bytes(site);
  if (!fits(verb, place, bytes)) return false;
  for (int at = place; at < place + bytes; at += word_bytes) {
    Word& word = words_[at / word_bytes];
    if (word.state == State::in_flight || !precedes(word.write, writer)) {
      return object_to_write(verb, at, word, writer);
    }
    if (!precedes(word.reads, writer)) {
      return object(verb, at, race_with("read", word.reads, writer));
    }
    word = {{clock_, writer, site}, {}, state};
  }
  return true;
}

bool SharedMemory::fits(const char* verb, int place, int bytes) {
  const auto size = static_cast<int>(bytes_.size());
  if (place < 0 || place > size - bytes) {
    return object(verb, place, "out of bounds: the block has " + std::to_string(size) + " bytes");
  }
  if ((place & (bytes - 1)) != 0) {
    return object(verb, place, "which is not aligned to " + std::to_string(bytes) + " bytes");
  }
  return true;
}

bool SharedMemory::object(const char* verb, int place, const std::string& reason) {
  complaint_ = verb + (" shared byte " + std::to_string(place)) + ", " + reason;
  return false;
}

bool SharedMemory::object_to_write(const char* verb, int place, const Word& word, Party party) {
  if (word.state == State::unwritten) return object(verb, place, "which nothing has written");
  if (word.state == State::written) {
    return object(verb, place, race_with("wrote", word.write, party));
  }
  return object(verb, place,
                "while the copy that " + name_of(word.write.party) + " started at " +
                    text_of(sites_.line(word.write.site)) + " is in flight");
}

std::string SharedMemory::race_with(const char* deed, const Access& access, Party party) const {
  return "which " + name_of(access.party) + ' ' + deed + " at " +
         text_of(sites_.line(access.site)) + " with no " +
         (access.party.warp == party.warp ? "sync_warp" : "sync_block") + " since";
}

}  // namespace rapt::emulator
