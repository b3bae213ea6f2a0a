#include "mask/saved_form.hpp"

#include <bit>
#include <cstddef>
#include <cstring>

#include "base/text.hpp"
#include "expr/text_form.hpp"
#include "mask/hash.hpp"
#include "mask/snapshot.hpp"

namespace rapt::mask {
namespace {

static_assert(std::endian::native == std::endian::little, "the saved form is used in place");

constexpr std::array<char, 8> magic{'R', 'A', 'P', 'T', 'M', 'A', 'S', 'K'};
constexpr std::uint64_t version = 1;

constexpr std::uint64_t varies_with_batch = 1;
constexpr std::uint64_t varies_with_head = 2;
constexpr std::uint64_t some_unstored = 4;

/// The description is the header, the table entries and the text. The body is the rest.
struct Header {
  std::array<char, 8> magic;
  std::uint64_t version;
  std::uint64_t description_hash;  ///< Of the description's bytes after this field.
  std::uint64_t body_hash;
  std::uint64_t bytes;
  std::uint64_t flags;
  std::int64_t q_len;
  std::int64_t kv_len;
  std::int64_t batch;
  std::int64_t heads;
  std::uint64_t tables;
  std::uint64_t text_bytes;
  std::uint64_t runs;
  std::uint64_t patterns;
};

struct TableEntry {
  std::array<char, 16> dtype;
  std::uint64_t rank;
  std::uint64_t broadcast;
  std::array<std::int64_t, 12> shape;
};

static_assert(sizeof(Header) == 112 && sizeof(TableEntry) == 128 && sizeof(Run) == 8);
static_assert(Dims::capacity == 12, "more axes need a new version");

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail("the saved block mask is damaged: ", parts..., ". Load another copy, or build it again.");
}

/// Hands out the sections in turn. Each starts at a multiple of 8 bytes.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : bytes_(bytes) {}

  template <class T>
  std::span<const T> take(std::uint64_t count) {
    if (count > (bytes_.size() - used_) / sizeof(T)) refuse("its parts are longer than the whole");
    const auto* first = reinterpret_cast<const T*>(bytes_.data() + used_);
    used_ += padded(static_cast<Index>(count * sizeof(T)));
    return {first, count};
  }

  std::size_t used() const { return used_; }

 private:
  std::span<const std::byte> bytes_;  ///< A multiple of 8.
  std::size_t used_ = 0;
};

std::uint64_t hash_description(std::span<const std::byte> description) {
  return hash(description.subspan(offsetof(Header, body_hash)));
}

Header header_of(std::span<const std::byte> bytes) {
  Header header{};
  const std::size_t present = std::min(bytes.size(), sizeof header);
  if (present > 0) std::memcpy(&header, bytes.data(), present);
  if (header.magic != magic) {
    fail("these ", bytes.size(), " bytes are not a saved block mask, which starts with RAPTMASK.");
  }
  if (header.version > version) {
    fail("the saved block mask has format version ", header.version,
         ", but this release of Rapt reads versions up to ", version,
         ". Upgrade Rapt, or build the mask again.");
  }
  if (present < sizeof header) refuse("it ends after ", present, " bytes, inside its header");
  if (header.version == 0) refuse("its format version is 0");
  if (header.bytes != bytes.size() || header.bytes % 8 != 0) {
    refuse("it has ", bytes.size(), " bytes, and its header says ", header.bytes);
  }
  return header;
}

struct Description {
  Header header;
  std::span<const TableEntry> tables;
  std::span<const char> text;
};

Description read_description(std::span<const std::byte> bytes, Reader& reader) {
  Description description{header_of(bytes), {}, {}};
  if (reinterpret_cast<std::uintptr_t>(bytes.data()) % 8 != 0) {
    fail("a saved block mask that is used in place must be aligned to 8 bytes. Load a copy.");
  }
  reader.take<Header>(1);
  description.tables = reader.take<TableEntry>(description.header.tables);
  description.text = reader.take<char>(description.header.text_bytes);
  if (hash_description(bytes.first(reader.used())) != description.header.description_hash) {
    refuse("its description does not match its checksum");
  }
  return description;
}

TableEntry entry_for(const TensorView& table) {
  TableEntry entry{};
  name_of(table.dtype).copy(entry.dtype.data(), entry.dtype.size());
  entry.rank = table.rank();
  entry.broadcast = Snapshot(table).broadcast();
  std::copy(table.shape.begin(), table.shape.end(), entry.shape.begin());
  return entry;
}

Snapshot snapshot_for(const TableEntry& entry) {
  if (entry.rank > entry.shape.size()) refuse("a table has ", entry.rank, " axes");
  const std::string_view name(entry.dtype.data(), strnlen(entry.dtype.data(), entry.dtype.size()));
  const std::optional<DType> dtype = expr::dtype_named(name);
  if (!dtype) refuse("a table has an unknown type");
  return {*dtype, Dims(std::span(entry.shape).first(entry.rank)), entry.broadcast};
}

template <class T>
void append_section(std::vector<std::byte>& to, std::span<T> section) {
  const std::span<const std::byte> bytes = std::as_bytes(section);
  to.insert(to.end(), bytes.begin(), bytes.end());
  to.resize(padded(static_cast<Index>(to.size())));
}

}  // namespace

std::vector<std::byte> save(const Function& function, const Layout& layout, const Lines& lines) {
  const std::string words = function.text();
  std::vector<TableEntry> entries;
  Index body_bytes = padded(static_cast<Index>(lines.starts.size_bytes() + lines.runs.size_bytes() +
                                               lines.patterns.size_bytes()));
  for (const TensorView& table : function.tables()) {
    entries.push_back(entry_for(table));
    body_bytes += Snapshot(table).bytes();
  }
  const std::size_t description_bytes =
      sizeof(Header) + std::span(entries).size_bytes() + padded(std::ssize(words));
  const Extent extent = layout.plane(0, 0).extent;
  Header header{.magic = magic,
                .version = version,
                .description_hash = 0,
                .body_hash = 0,
                .bytes = description_bytes + body_bytes,
                .flags = (layout.varies_with_batch() ? varies_with_batch : 0) |
                         (layout.varies_with_head() ? varies_with_head : 0) |
                         (lines.some_unstored ? some_unstored : 0),
                .q_len = extent.positions.end,
                .kv_len = extent.keys,
                .batch = layout.batch(),
                .heads = layout.heads(),
                .tables = entries.size(),
                .text_bytes = words.size(),
                .runs = lines.runs.size(),
                .patterns = lines.patterns.size()};

  std::vector<std::byte> bytes(sizeof header);
  bytes.reserve(header.bytes);
  append_section(bytes, std::span(entries));
  append_section(bytes, std::span(words));
  append_section(bytes, lines.starts);
  append_section(bytes, lines.runs);
  append_section(bytes, lines.patterns);
  for (const TensorView& table : function.tables()) {
    const Snapshot snapshot(table);
    const std::size_t first = bytes.size();
    bytes.resize(first + snapshot.bytes());
    snapshot.copy(table, bytes.data() + first);
  }

  header.body_hash = hash(std::span(bytes).subspan(description_bytes));
  std::memcpy(bytes.data(), &header, sizeof header);
  header.description_hash = hash_description(std::span(bytes).first(description_bytes));
  std::memcpy(bytes.data(), &header, sizeof header);
  return bytes;
}

void check_intact(std::span<const std::byte> bytes) {
  Reader reader(bytes);
  const Header header = read_description(bytes, reader).header;
  if (hash(bytes.subspan(reader.used())) != header.body_hash) {
    refuse("its blocks or tables do not match their checksum");
  }
}

struct SavedForm::Contents {
  Function function;
  Layout layout;
  Lines lines;

  static Contents of(std::span<const std::byte> bytes) {
    Reader reader(bytes);
    const auto [header, entries, words] = read_description(bytes, reader);
    const auto has = [flags = header.flags](std::uint64_t flag) { return (flags & flag) != 0; };
    if (has(~(varies_with_batch | varies_with_head | some_unstored))) refuse("a flag is unknown");

    const Extent extent{{0, header.q_len}, header.kv_len};
    Layout layout((has(varies_with_batch) ? expr::uses_batch : 0) |
                      (has(varies_with_head) ? expr::uses_head : 0),
                  header.batch, header.heads, {&extent, 1});
    const Lines lines{reader.take<std::uint32_t>(layout.lines() + 1), reader.take<Run>(header.runs),
                      reader.take<Pattern>(header.patterns), has(some_unstored)};
    std::vector<TensorView> tables;
    for (const TableEntry& entry : entries) {
      const Snapshot snapshot = snapshot_for(entry);
      tables.push_back(snapshot.view(reader.take<std::byte>(snapshot.bytes()).data()));
    }
    if (reader.used() != bytes.size()) refuse("its parts are shorter than the whole");

    Function function({words.data(), words.size()}, tables);
    check_is_mask(function.graph());
    return {std::move(function), std::move(layout), lines};
  }
};

SavedForm::SavedForm(std::span<const std::byte> bytes) : SavedForm(bytes, Contents::of(bytes)) {}

SavedForm::SavedForm(std::vector<std::byte>&& bytes) : SavedForm(std::span(bytes)) {
  owned_ = std::move(bytes);
}

SavedForm::SavedForm(std::span<const std::byte> bytes, Contents contents)
    : bytes_(bytes),
      function_(std::move(contents.function)),
      grid_(std::move(contents.layout), contents.lines, function_.graph()) {}

}  // namespace rapt::mask
