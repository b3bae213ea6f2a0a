// Block masks, which Python keeps as an array of their bytes.
#include "python/block_mask.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "base/text.hpp"
#include "python/array.hpp"
#include "python/function.hpp"
#include "python/interrupt.hpp"

namespace rapt::python {
namespace {

/// q_len, kv_len, batch and heads.
using Sizes = std::array<std::int64_t, 4>;

HeldBlockMask build(const HeldFunction& held, const Sizes& sizes) {
  for (const Array& table : held.tables) table.on_host("a table of a block mask");
  const WithoutGil unlocked;
  const BlockMaskOptions options{.batch = sizes[2], .heads = sizes[3]};
  return {interruptibly([&] { return BlockMask(held.function, sizes[0], sizes[1], options); })};
}

HeldBlockMask load(const Array& bytes) {
  const WithoutGil unlocked;
  return {BlockMask::load(bytes_of(bytes.view))};
}

HeldBlockMask view(nb::pointer_and_handle<Array> bytes) {
  return {BlockMask::view(bytes_of(bytes.p->view)), nb::borrow(bytes.h)};
}

HeldBlockMask on_device(const HeldBlockMask& self, nb::pointer_and_handle<Array> copy) {
  const TensorView& view = copy.p->view;
  if (view.dtype != DType::u8 || view.shape != Dims{std::ssize(self.mask.bytes())} ||
      view.strides != Dims{1}) {
    fail("the copy of mask has shape ", view.shape, "; expected one contiguous row of its bytes");
  }
  return {self.mask.on_device(view.device, view.data), nb::make_tuple(self.lender, copy.h)};
}

Array lend(nb::handle owner, const TensorView& view) {
  return {.view = view, .source = nb::borrow(owner), .lease = {}};
}

Array lend_bytes(nb::pointer_and_handle<HeldBlockMask> self) {
  const std::span bytes = self.p->mask.bytes();
  return lend(self.h, {bytes.data(), DType::u8, {std::ssize(bytes)}, {1}});
}

std::vector<Array> lend_tables(nb::pointer_and_handle<HeldBlockMask> self) {
  std::vector<Array> tables;
  for (const TensorView& table : self.p->mask.function().tables()) {
    tables.push_back(lend(self.h, table));
  }
  return tables;
}

/// Flat, so that Python gives it its shape.
nb::ndarray<nb::numpy, std::int8_t> blocks(const HeldBlockMask& self, std::int64_t queries,
                                           std::int64_t keys) {
  using Kinds = std::vector<BlockKind>;
  auto kinds = std::make_unique<Kinds>();
  {
    const WithoutGil unlocked;
    *kinds = interruptibly([&] { return self.mask.blocks(queries, keys); });
  }
  const nb::capsule owner(kinds.get(), [](void* held) noexcept {
    const std::unique_ptr<Kinds> freed(static_cast<Kinds*>(held));
  });
  Kinds& owned = *kinds.release();
  return {owned.data(), {owned.size()}, owner};
}

}  // namespace

std::span<const std::byte> bytes_of(const TensorView& view) {
  require_host("mask", view);
  if (view.dtype != DType::u8 || view.rank() != 1 || (view.shape[0] > 1 && view.strides[0] != 1)) {
    fail("mask holds no block mask; expected one contiguous row of bytes");
  }
  return {static_cast<const std::byte*>(view.data), static_cast<std::size_t>(view.shape[0])};
}

void bind_block_mask(const nb::module_& module) {
  nb::class_<HeldBlockMask>(module, "BlockMask")
      .def_static("build", build)
      .def_static("load", load)
      .def_static("view", view)
      .def_prop_ro("sizes",
                   [](const HeldBlockMask& self) {
                     const BlockMask& mask = self.mask;
                     return nb::make_tuple(mask.q_len(), mask.kv_len(), mask.batch(), mask.heads());
                   })
      .def_prop_ro("bytes", lend_bytes)
      .def_prop_ro("text", [](const HeldBlockMask& self) { return self.mask.function().text(); })
      .def_prop_ro("tables", lend_tables)
      .def("on_device", on_device)
      .def("blocks", blocks)
      .def(
          "picture",
          [](const HeldBlockMask& self, std::int64_t sequence, std::int64_t head, int cells) {
            return interruptibly([&] { return self.mask.picture(sequence, head, cells); });
          },
          nb::call_guard<WithoutGil>());
}

}  // namespace rapt::python
