// The products (wgmma) that one warpgroup has in flight.
//
// A product is computed at its start, but its sums reach their registers only at the wait that
// covers it. Until then those hold a signalling NaN, which any arithmetic or store changes.
//
// A kernel's registers are variables on its threads' stacks. A fence takes a copy of the stacks, so
// a product can tell whether one of its registers has changed since.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "emulator/clocks.hpp"
#include "emulator/complaint.hpp"
#include "emulator/descriptors.hpp"
#include "emulator/hopper_services.hpp"
#include "emulator/matrices.hpp"
#include "emulator/shared_memory.hpp"

namespace rapt::emulator {

class Products {
 public:
  template <class T>
  using PerThread = std::array<T, warpgroup_size>;

  Products(int group, const Sites& sites, Clocks& clocks, SharedMemory& shared, Complaint& complain)
      : first_warp_(group * warpgroup_size / warp_size),
        sites_(sites),
        clocks_(clocks),
        shared_(shared),
        complain_(complain) {}

  void begin_block() { has_fenced_ = false; }

  void fence(const PerThread<std::span<const std::byte>>& stacks);
  [[nodiscard]] bool start(const PerThread<const Product*>& products, Site site);
  void commit() { ++groups_; }
  [[nodiscard]] bool await(int pending);

  std::optional<Site> in_flight() const;

 private:
  using Words = std::array<std::uint32_t, 4>;

  struct Snapshot {
    const std::byte* first = nullptr;
    std::vector<std::byte> bytes;
  };

  /// 64 columns of sums, on which several products may chain.
  struct Sums {
    PerThread<float*> registers;
    Square values;
    bool is_of_wide_product;
    std::int64_t group;  ///< That of the last product, as is the site.
    Site site;
  };

  struct Started {
    std::int64_t group;
    Site site;
    std::vector<int> chunks_of_a{};  ///< A quarter for each warp.
    std::vector<int> chunks_of_b{};
    std::vector<std::pair<const std::uint32_t*, Words>> registers_of_a{};
  };

  const std::byte* at_fence(int thread, const void* variable, std::size_t bytes) const;
  bool is_as_at_fence(int thread, const void* variable, std::size_t bytes) const;

  bool take_registers(const PerThread<const Product*>& products, Started& started, Bits& bits);
  bool take_shared(const Descriptor& descriptor, int first_line, bool is_a, Started& started,
                   Bits& bits);
  Sums* take_sums(const PerThread<const Product*>& products, int half, Site site);
  bool is_untouched(const Sums& sums);
  bool finish(const Started& started);

  int first_warp_;
  const Sites& sites_;
  Clocks& clocks_;
  SharedMemory& shared_;
  Complaint& complain_;

  bool has_fenced_ = false;
  PerThread<Snapshot> snapshots_;
  std::int64_t groups_ = 0;  ///< Those committed.
  std::deque<Started> started_;
  std::list<Sums> sums_;
};

}  // namespace rapt::emulator
