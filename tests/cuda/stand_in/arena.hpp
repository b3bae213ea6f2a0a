// The memory of one GPU. The host can reach it only while that GPU works, so host code that reads a
// device array crashes, as does a kernel that reads another GPU's. ASan guards all but live bytes.
#pragma once

#include <cstddef>
#include <map>

namespace rapt::stand_in {

/// Whether ASan's runtime is in this process. The stand-in itself is built without it.
bool has_address_sanitizer();

class Arena {
 public:
  static constexpr std::size_t capacity = std::size_t{16} << 30;

  Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// While one lives, the memory can be reached.
  class Access {
   public:
    explicit Access(const Arena& arena);
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access();

   private:
    const Arena& arena_;
  };

  /// An address is given at once, but the memory is live only between two points in a stream.
  class Allocation {
   public:
    /// Throws a Refusal if there is no room.
    Allocation(Arena& arena, std::size_t bytes);
    Allocation(const Allocation&) = delete;
    Allocation& operator=(const Allocation&) = delete;
    ~Allocation();

    std::byte* data() const;
    std::size_t size() const { return bytes_; }

    /// Fills it with ones, which are NaN in every type. It needs an Access.
    void begin_life() const;
    void end_life() const;

   private:
    Arena& arena_;
    std::size_t bytes_;
    std::size_t slot_;
  };

 private:
  std::size_t take_slot(std::size_t bytes);

  std::byte* base_;
  std::map<std::size_t, std::size_t> slots_;  ///< From where each begins to where it ends.
  std::size_t next_ = 0;
  std::size_t used_ = 0;  ///< No slot has ever reached beyond this.
};

}  // namespace rapt::stand_in
