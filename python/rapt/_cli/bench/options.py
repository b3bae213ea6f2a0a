"""The options of `rapt bench`, and the work and shapes that they ask for."""

import argparse
import sys

from rapt._cli import system
from rapt._cli.arguments import UsageError, duration, positive_int
from rapt._cli.bench.dtypes import DTYPES, FP32
from rapt._cli.bench.lineup import PEERS
from rapt._cli.bench.measure import MIN_ROUNDS, input_sets
from rapt._cli.bench.shapes import (
    LONG_MASKS,
    MODEL_LAYERS,
    NAMED_SHAPES,
    ONE_HEAD,
    SHAPE_SETS,
    Shape,
)
from rapt._cli.bench.variants import VARIANTS
from rapt._cli.bench.work import FORWARD, MASK, MEMORY, MODEL, PAGED, WORKS, Work

_SHAPES_BY_NAME = SHAPE_SETS | {name: [shape] for name, shape in NAMED_SHAPES.items()}
_DEFAULT_SHAPES = {
    MEMORY: [ONE_HEAD],
    MASK: LONG_MASKS,
    PAGED: SHAPE_SETS["decode"],
    MODEL: SHAPE_SETS["models"],
}

_SIZE_OPTIONS = {
    "--q-len": "queries in each sequence (required)",
    "--kv-len": "keys in each sequence (default: --q-len)",
    "--batch": "sequences (default: 1)",
    "--heads": "query heads (default: 8)",
    "--kv-heads": "key and value heads (default: --heads)",
    "--head-size": "channels in each head (default: 64)",
}

# The originals, and a copy for each contender or spelling that is held at the same time.
_COPIES_OF_INPUTS = 8


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=_named_shapes,
        metavar="SHAPE",
        help=f"any of {', '.join(NAMED_SHAPES)}; or the sets {', '.join(SHAPE_SETS)} "
        f"(default: forward; for memory, {ONE_HEAD.name}; for mask, four long masks; "
        "for paged, decode; for model, models)",
    )
    parser.add_argument(
        "--work",
        action="append",
        choices=WORKS,
        help="what to measure: the forward pass, the backward pass, both with dropout, the "
        "memory of both, the building of a block mask, the forward pass over shuffled pages, or "
        "a whole model in Transformers; may be repeated (default: forward)",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        choices=DTYPES,
        help="a type to time; may be repeated (default: all; for model, fp32)",
    )
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument(
        "--peer",
        action="append",
        choices=PEERS,
        help="a peer to time; may be repeated (default: all that are installed)",
    )
    peers.add_argument(
        "--no-peers", action="store_const", const=[], dest="peer", help="time Rapt alone"
    )
    parser.add_argument(
        "--threads",
        type=positive_int,
        metavar="N",
        help="threads for every contender (default: Rapt's own count)",
    )
    parser.add_argument("--backend", metavar="NAME", help="Rapt's back end (default: its choice)")
    parser.add_argument(
        "--seconds",
        type=duration,
        default=8.0,
        metavar="S",
        help=f"time each shape for this long, and at least {MIN_ROUNDS} rounds "
        "(default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")

    own = parser.add_argument_group("your own shape")
    for option, meaning in _SIZE_OPTIONS.items():
        own.add_argument(option, type=positive_int, metavar="N", help=meaning)
    masks = own.add_mutually_exclusive_group()
    masks.add_argument("--causal", action="store_true", help="a causal mask, aligned bottom-right")
    masks.add_argument(
        "--variant", choices=VARIANTS, help="the functions of this programmable shape"
    )


def requested_works(arguments: argparse.Namespace) -> list[Work]:
    works = [WORKS[name] for name in dict.fromkeys(arguments.work or [FORWARD.name])]
    if MEMORY in works and sys.platform != "linux":
        raise UsageError("--work memory reads the peak from /proc, and so needs Linux")
    return works


def requested_shapes(arguments: argparse.Namespace, work: Work) -> list[Shape]:
    shapes = [shape for named in arguments.shapes for shape in named]
    if own := _own_shape(arguments):
        shapes.append(own)
    shapes = list(dict.fromkeys(shapes)) or _DEFAULT_SHAPES.get(work, SHAPE_SETS["forward"])
    for shape in shapes:
        if misfit := _misfit(shape, work):
            raise UsageError(f"--work {work.name}: the shape '{shape.name}' {misfit}")
        _require_room(shape, work)
    return shapes


def _misfit(shape: Shape, work: Work) -> str | None:
    if work is MASK and shape.variant is None:
        return (
            "has no mask function; expected a programmable shape, or one of your own with --variant"
        )
    if work is PAGED and shape.variant is not None:
        return "has functions; expected a shape without them"
    is_decoder = shape.causal and shape.q_len == shape.kv_len and shape.head_size % 2 == 0
    if work is MODEL and not is_decoder:
        return "fits no Llama; expected --causal, equal lengths and an even head size"
    return None


def _named_shapes(name: str) -> list[Shape]:
    if name not in _SHAPES_BY_NAME:
        raise argparse.ArgumentTypeError(
            f"expected one of {', '.join(_SHAPES_BY_NAME)}, got {name!r}"
        )
    return _SHAPES_BY_NAME[name]


def _own_shape(arguments: argparse.Namespace) -> Shape | None:
    if arguments.q_len is None:
        for option in (*_SIZE_OPTIONS, "--causal", "--variant"):
            if getattr(arguments, option.removeprefix("--").replace("-", "_")):
                raise UsageError(f"{option} describes a shape of your own, which needs --q-len too")
        return None
    heads = arguments.heads or 8
    kv_heads = arguments.kv_heads or heads
    if heads % kv_heads:
        raise UsageError(f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})")
    if arguments.variant and arguments.kv_len not in (None, arguments.q_len):
        raise UsageError(f"--variant needs a --kv-len equal to --q-len ({arguments.q_len})")
    return Shape(
        name="custom",
        batch=arguments.batch or 1,
        heads=heads,
        kv_heads=kv_heads,
        q_len=arguments.q_len,
        kv_len=arguments.kv_len or arguments.q_len,
        head_size=arguments.head_size or 64,
        causal=arguments.causal,
        variant=arguments.variant,
    )


def _require_room(shape: Shape, work: Work) -> None:
    """Refuse in words what the system would otherwise end with a kill."""
    needed = work.traffic_bytes(shape, FP32) * _COPIES_OF_INPUTS * input_sets(shape, FP32)
    if work is MODEL:
        # The weights; and eager attention, the judge, holds three arrays of scores.
        weights = 12 * MODEL_LAYERS * (shape.heads * shape.head_size) ** 2
        scores = shape.batch * shape.heads * shape.q_len**2
        needed += (weights + 3 * scores) * FP32.size_bytes
    present = system.memory_bytes()
    if needed > present:
        raise UsageError(
            f"the shape '{shape.name}' needs about {needed // 2**20:,} MiB of memory, "
            f"and this machine has {present // 2**20:,} MiB"
        )
