// Any bytes as a saved block mask. They are refused, or the mask can be used without a stray
// access. Most inputs get their length and checksums mended first, so that they reach the checks
// behind.
#include <array>
#include <cstring>
#include <optional>

#include "fuzz/target.hpp"
#include "mask/grid.hpp"
#include "mask/hash.hpp"
#include "mask/lookup.hpp"
#include "mask/saved_form.hpp"
#include "mask/survey.hpp"
#include "rapt/rapt.hpp"
#include "support/random_function.hpp"
#include "support/saved_mask.hpp"

namespace rapt::test {
namespace {

/// An input is this many bytes for the uses, and then the mask.
constexpr std::size_t setting_bytes = 8;

/// As docs/mask-format.md has them.
constexpr std::size_t header_bytes = 112;
constexpr std::size_t table_entry_bytes = 128;
enum class Field : std::uint8_t {
  description_hash = 16,
  body_hash = 24,
  bytes = 32,
  tables = 80,
  text_bytes = 88
};

void mend(Bytes& bytes) {
  bytes.resize(std::max(bytes.size() / 8 * 8, header_bytes));
  const auto at = [&](Field field) { return &bytes[static_cast<std::size_t>(field)]; };
  const auto set = [&](Field field, std::uint64_t word) { std::memcpy(at(field), &word, 8); };
  const auto get = [&](Field field) {
    std::uint64_t word = 0;
    std::memcpy(&word, at(field), 8);
    return word;
  };
  const std::size_t description = std::clamp<std::size_t>(
      header_bytes + get(Field::tables) * table_entry_bytes + (get(Field::text_bytes) + 7) / 8 * 8,
      header_bytes, bytes.size());
  set(Field::bytes, bytes.size());
  set(Field::body_hash, mask::hash(std::span(bytes).subspan(description)));
  set(Field::description_hash, mask::hash({at(Field::body_hash), bytes.data() + description}));
}

Index up_to(Random& random, Index most) {
  return std::min(random.pick<Index>({0, most, random.between(0, most)}), most);
}

/// Holds the answers to what kernels rely on.
void look_up(const BlockMask& blocks, Random& random) {
  const mask::Grid& grid = *blocks.grid();
  constexpr std::size_t alignment = 64;
  Bytes memory(mask::scratch_bytes(grid) + alignment);
  std::byte* const scratch =
      memory.data() + alignment - reinterpret_cast<std::uintptr_t>(memory.data()) % alignment;
  for (int trial = 0; trial < 4; ++trial) {
    const Index first = up_to(random, blocks.q_len() - 1);
    const Index key = up_to(random, blocks.kv_len());
    const Index head = up_to(random, blocks.heads() - 1);
    const Range positions =
        Range{first, first + random.pick({1, 64, 2000})}.within({0, blocks.q_len()});
    const mask::Rows rows{up_to(random, blocks.batch() - 1),
                          Range{head, head + 2}.within({0, blocks.heads()}), positions};
    require(mask::stretch_from(grid, rows, key).end > key, "a stretch is never empty");
    const Index count = mask::count_keys(grid, rows, {key, key + 200});
    require(count >= 0 && count <= 200, "no more keys are seen than were asked about");
    const Range around = mask::positions_around(grid, rows, {key, key + 200});
    require(around.begin >= first && around.end <= positions.end, "rows stay inside the band");
    mask::Pattern words{};
    mask::read_rows(grid, rows.batch, head, positions.within({first, first + 64}), key,
                    words.data(), scratch);
  }
}

void attend(const BlockMask& blocks, Choices& choose, Random& random) {
  const Index batch = std::min<Index>(blocks.batch(), 1 + choose.below(2));
  const Index heads = std::min<Index>(blocks.heads(), 1 + choose.below(2));
  const Index queries = std::min(blocks.q_len(), choose.pick<Index>({1, 3, 10, 70}));
  const Index keys = std::min(blocks.kv_len(), choose.pick<Index>({5, 70, 140}));
  const Dims of_q{batch, queries, heads, 1};
  const Dims of_k{batch, keys, 1, 1};
  const float one = 1;
  const TensorView q(&one, of_q, {0, 0, 0, 0});
  const TensorView k(&one, of_k, {0, 0, 0, 0});
  std::vector<float> out(batch * queries * heads);
  std::vector<float> statistics(2 * out.size());
  std::vector<float> grad_k(batch * keys);
  const MutableTensorView out_view(out.data(), of_q);
  const MutableTensorView statistics_view(statistics.data(), {batch, heads, queries, 2});
  const Options options{.q_start = up_to(random, blocks.q_len() - queries),
                        .mask = blocks,
                        .statistics = statistics_view,
                        .backend = kernels_from(choose)};
  attention(q, k, k, out_view, options);
  require(std::ranges::all_of(out, [](float x) { return x == 0 || std::abs(x - 1) < 1e-4; }),
          "whatever a row sees, it is a mean of the values");
  attention_backward(q, k, k, {out_view, statistics_view},
                     {.out = q, .k = MutableTensorView(grad_k.data(), of_k)}, options);
}

void use(const BlockMask& blocks, Choices& choose) {
  if (std::min({blocks.batch(), blocks.heads(), blocks.q_len(), blocks.kv_len()}) == 0) {
    require(blocks.blocks(1, 1).empty(), "an empty mask has no blocks");
    return;
  }
  Random random(choose.byte());
  look_up(blocks, random);
  const int what = choose.below(8);
  if (what == 0) attend(blocks, choose, random);
  // The rest take time in proportion to the sizes.
  if (std::max(blocks.batch(), blocks.heads()) > 4 || blocks.q_len() + blocks.kv_len() > 600)
    return;
  if (what == 1) blocks.blocks(random.between(20, 200), random.between(1, 200));
  if (what == 2) blocks.picture(blocks.batch() - 1, blocks.heads() - 1, 8);
  if (what != 3) return;
  std::optional<BlockMask> rebuilt;
  try {
    rebuilt.emplace(blocks.function(), blocks.q_len(), blocks.kv_len());
  } catch (const Error&) {
    return;  // The function has a fault, which a saved mask cannot show.
  }
  BlockMask::load(rebuilt->bytes());
}

std::optional<BlockMask> opened(BlockMask (*open)(std::span<const std::byte>), const Bytes& bytes) {
  try {
    return open(bytes);
  } catch (const ArgumentError&) {
    return {};
  } catch (const ArgumentTypeError&) {
    return {};
  }
}

}  // namespace

void try_input(Choices choices) {
  if (choices.rest().size() < setting_bytes) return;
  Bytes input(choices.rest().begin() + setting_bytes, choices.rest().end());
  const int flags = choices.byte();
  if (flags % 8 != 7) mend(input);
  const Bytes bytes(input.begin(), input.end());  // It has no spare capacity to hide a read.

  const std::optional<BlockMask> loaded = opened(BlockMask::load, bytes);
  const std::optional<BlockMask> viewed = opened(BlockMask::view, bytes);
  require(viewed || !loaded, "what loads can be viewed");
  if (loaded) require(std::ranges::equal(loaded->bytes(), bytes), "loading changes no byte");
  if (viewed) use(loaded && flags >= 128 ? *loaded : *viewed, choices);
}

Bytes seed_input(Random& random) {
  Bytes input = random_bytes(random, setting_bytes);
  const auto append = [&](std::span<const std::byte> bytes) {
    input.insert(input.end(), bytes.begin(), bytes.end());
    return input;
  };
  if (random.chance(0.03)) return append(std::as_bytes(std::span(saved_mask_version_1)));
  const RandomFunction drawn =
      random_function(random, {.length = 30, .depth = static_cast<int>(random.between(1, 3))});
  const mask::Extent extent{{0, random.pick<Index>({1, 60, 130, 130, 1200})},
                            random.between(1, 200)};
  const mask::Layout layout(drawn.graph().result().uses, random.between(1, 2), random.between(1, 2),
                            {&extent, 1});
  // With room for so few patterns, many blocks are unstored, and are evaluated as they are used.
  const std::size_t room = random.between(0, 2) * sizeof(mask::Pattern);
  return append(
      mask::save(drawn.function, layout, mask::survey(drawn.graph(), layout, room).view()));
}

}  // namespace rapt::test
