"""Calls on cuda-sm90 that each need one thing more than those before them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from on_gpu.cases import SHAPE_FIELDS, Case, Shape, Sizes
from on_gpu.workload import Form


@dataclass(frozen=True)
class Rung:
    name: str
    kernel: str
    sizes: Sizes
    # It takes the smallest legal shape that has these values, and skips the self-check, which is
    # itself a large call. With None it runs as a user's call does.
    wanted: Mapping[str, int] | None
    form: Form = field(default_factory=Form)
    head_size: int = 64

    @property
    def case(self) -> Case:
        return Case(self.kernel, self.head_size, "plain", "sm90")

    def shape(self, architecture: int) -> Shape:
        kernel = self.case.native(architecture)
        if self.wanted is None:
            return kernel.shape
        for shape in sorted(kernel.legal_shapes):
            if self.wanted.items() <= dict(zip(SHAPE_FIELDS, shape, strict=True)).items():
                return shape
        raise ValueError(f"no legal shape of {self.case} has {self.wanted}")


_PLAIN = {"takes_turns": 0, "waits_late": 0}
_OVERLAP = {"takes_turns": 0, "waits_late": 1}
_PING_PONG = {"takes_turns": 1, "waits_late": 1}
_CAUSAL = Form(causal=True)

# With 64 rows or fewer, a call would take a decoding kernel.
_ONE_TILE = Sizes(1, 1, 1, 128, 64)
_MANY_TILES = Sizes(1, 1, 1, 128, 640)  # More than any ring has stages.
_RAGGED = Sizes(1, 1, 1, 150, 330)
_MANY_ITEMS = Sizes(3, 50, 50, 65, 20)  # More than a GPU has multiprocessors.
_GROUPED = Sizes(1, 4, 1, 70, 330)
_DRAFTS = Sizes(2, 8, 1, 5, 700)

RUNGS = {
    "forward": (
        Rung("one tile", "forward", _ONE_TILE, _PLAIN),
        Rung("two slabs", "forward", _ONE_TILE, _PLAIN, head_size=128),
        Rung("many tiles", "forward", _MANY_TILES, _PLAIN),
        Rung("partial tiles", "forward", _RAGGED, _PLAIN, _CAUSAL),
        Rung("overlap", "forward", _MANY_TILES, _OVERLAP),
        Rung("two consumers", "forward", _MANY_TILES, _OVERLAP | {"warps": 8}),
        Rung("ping-pong", "forward", _MANY_TILES, _PING_PONG),
        Rung("two tiles a step", "forward", _RAGGED, _PING_PONG | {"tile": 128}, _CAUSAL),
        Rung("three consumers", "forward", _RAGGED, _PING_PONG | {"warps": 12}, _CAUSAL),
        Rung("persistence", "forward", _MANY_ITEMS, _PING_PONG),
        Rung("packed heads", "forward", _GROUPED, _PING_PONG, _CAUSAL),
        Rung("an odd group", "forward", Sizes(1, 3, 1, 70, 330), _PING_PONG, _CAUSAL),
        Rung("pages of 64", "forward", _GROUPED, _PLAIN, Form(page_size=64)),
        Rung("pages of 16", "forward", _GROUPED, _PLAIN, Form(page_size=16)),
        Rung("8-bit pages", "forward", _GROUPED, _PLAIN, Form(False, 16, has_int8_pages=True)),
        Rung("split keys", "decode_wide", _DRAFTS, {}, Form(causal=True, page_size=16)),
        *(Rung(f"as it ships, {n}", "forward", _GROUPED, None, _CAUSAL, n) for n in (128, 256)),
    ),
    "backward": (
        Rung("one tile", "all_gradients", Sizes(1, 1, 1, 64, 64), {}),
        Rung("many tiles", "all_gradients", Sizes(1, 1, 1, 640, 64), {}),
        Rung("overlap", "all_gradients", Sizes(1, 1, 1, 640, 64), _OVERLAP),
        Rung("dQ in order between blocks", "all_gradients", Sizes(1, 1, 1, 192, 640), {}),
        Rung("partial tiles", "all_gradients", _GROUPED, {}, _CAUSAL),
        Rung("persistence", "all_gradients", _MANY_ITEMS, {}),
        Rung("seven products, dQ", "query_gradients", _GROUPED, {}, _CAUSAL, 192),
        Rung("seven products, dK and dV", "key_gradients", _GROUPED, {}, _CAUSAL),
        Rung("as it ships, 128", "all_gradients", _GROUPED, None, _CAUSAL, 128),
        *(
            Rung(f"as it ships, 256, {kernel}", kernel, _GROUPED, None, _CAUSAL, 256)
            for kernel in ("query_gradients", "key_gradients")
        ),
    ),
}
