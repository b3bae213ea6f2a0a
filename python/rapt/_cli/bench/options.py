"""The options of `rapt bench`, and the work and shapes that they ask for."""

import argparse
import sys

from rapt._cli import system
from rapt._cli.arguments import UsageError, duration, positive_int
from rapt._cli.bench.device import CPU, CUDA, Processor
from rapt._cli.bench.dtypes import DTYPES, FP32
from rapt._cli.bench.lineup import PEERS
from rapt._cli.bench.measure import MIN_ROUNDS
from rapt._cli.bench.shapes import (
    LARGE_DECODE,
    LONG_MASKS,
    MODEL_LAYERS,
    NAMED_SHAPES,
    NEW_VARIANTS,
    ONE_HEAD,
    SHAPE_SETS,
    Shape,
)
from rapt._cli.bench.variants import VARIANTS
from rapt._cli.bench.work import (
    BACKWARD,
    DROPOUT,
    FIRST_CALL,
    FORWARD,
    KEY_WEIGHTS,
    MASK,
    MEMORY,
    MODEL,
    PAGED,
    SWEEP,
    WORKS,
    Work,
)

_SHAPES_BY_NAME = SHAPE_SETS | {name: [shape] for name, shape in NAMED_SHAPES.items()}
_GPU_TRAINING_SHAPES = SHAPE_SETS["large"] + SHAPE_SETS["forward"]
# The work that each device takes, with its default shapes.
_DEFAULT_SHAPES = {
    CPU: {
        FORWARD: SHAPE_SETS["forward"],
        BACKWARD: SHAPE_SETS["forward"],
        DROPOUT: SHAPE_SETS["forward"],
        MEMORY: [ONE_HEAD],
        MASK: LONG_MASKS,
        PAGED: SHAPE_SETS["decode"],
        KEY_WEIGHTS: SHAPE_SETS["forward"],
        MODEL: SHAPE_SETS["models"],
        FIRST_CALL: NEW_VARIANTS,
    },
    CUDA: {
        FORWARD: _GPU_TRAINING_SHAPES + SHAPE_SETS["decode"] + SHAPE_SETS["large-programmable"],
        BACKWARD: _GPU_TRAINING_SHAPES,
        DROPOUT: _GPU_TRAINING_SHAPES,
        PAGED: [LARGE_DECODE, *SHAPE_SETS["decode"]],
        KEY_WEIGHTS: _GPU_TRAINING_SHAPES,
        FIRST_CALL: NEW_VARIANTS,
    },
}
# What a GPU runs when neither work nor a shape is named.
_GPU_SURVEY = [FORWARD, BACKWARD, PAGED, FIRST_CALL]
# A GPU's times are steadier, and its calls shorter.
_DEFAULT_SECONDS = {CPU: 8.0, CUDA: 1.0}

# With these, a sweep in fp32 beside every peer takes about three minutes on two cores.
_SWEEP_SECONDS = 1.0
_SWEEP_HEADS = 2
_SWEEP_MIN_LEN, _SWEEP_MAX_LEN = 128, 32768
_SWEEP_OPTIONS = ("--min-len", "--max-len", "--no-causal", "--plot")

_SIZE_OPTIONS = {
    "--q-len": "queries in each sequence (required)",
    "--kv-len": "keys in each sequence (default: --q-len)",
    "--batch": "sequences (default: 1)",
    "--heads": f"query heads (default: 8; for sweep, {_SWEEP_HEADS})",
    "--kv-heads": "key and value heads (default: --heads)",
    "--head-size": "channels in each head (default: 64)",
}

# The originals, and a copy for each contender or spelling that is held at the same time.
_COPIES_OF_INPUTS = 8
# The originals, and those on their way to a GPU or back.
_COPIES_BESIDE_A_GPU = 3


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=_named_shapes,
        metavar="SHAPE",
        help=f"any of {', '.join(NAMED_SHAPES)}; or the sets {', '.join(SHAPE_SETS)} "
        f"(default: forward; for memory, {ONE_HEAD.name}; for mask, four long masks; "
        "for paged, decode; for model, models; on a GPU, the large ones too)",
    )
    parser.add_argument(
        "--device",
        choices=(CPU, CUDA),
        default=CPU,
        help="where to run; cuda is PyTorch's current GPU (default: %(default)s)",
    )
    parser.add_argument(
        "--work",
        action="append",
        choices=WORKS,
        help="what to measure: the forward pass, the backward pass, both with dropout, the "
        "memory of both, the building of a block mask, the forward pass over shuffled pages, "
        "the keys' total weights, a whole model in Transformers, the first call in a new "
        "process, or speed and memory at doubling lengths; may be repeated, except that sweep "
        "runs alone "
        "(default: forward; on a GPU with no shape named, also backward, paged and first-call)",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        choices=DTYPES,
        help="a type to time; may be repeated "
        "(default: all; for model and sweep, fp32; on a GPU, bf16 and fp16)",
    )
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument(
        "--peer",
        action="append",
        choices=PEERS,
        help="a peer to time; may be repeated (default: all that are installed; on a GPU, "
        "sdpa-flash, sdpa-cudnn and flex)",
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
        metavar="S",
        help=f"time each shape for this long, and at least {MIN_ROUNDS} rounds "
        f"(default: {_DEFAULT_SECONDS[CPU]:g}; for sweep, {_SWEEP_SECONDS:g}; "
        f"on a GPU, {_DEFAULT_SECONDS[CUDA]:g})",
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

    sweep = parser.add_argument_group(
        "--work sweep", "It takes --batch, --heads, --kv-heads and --head-size too."
    )
    for option, meaning in (
        ("--min-len", f"the first length (default: {_SWEEP_MIN_LEN})"),
        ("--max-len", f"the last length (default: {_SWEEP_MAX_LEN})"),
    ):
        sweep.add_argument(option, type=positive_int, metavar="N", help=meaning)
    sweep.add_argument("--no-causal", action="store_true", help="no mask (default: causal)")
    sweep.add_argument(
        "--plot",
        metavar="FILE",
        help="draw speed and memory in this .svg or .png file; implies --work sweep",
    )


def requested_seconds(arguments: argparse.Namespace) -> float:
    seconds: float | None = arguments.seconds
    default = _SWEEP_SECONDS if _is_sweep(arguments) else _DEFAULT_SECONDS[arguments.device]
    return default if seconds is None else seconds


def requested_works(arguments: argparse.Namespace) -> list[Work]:
    if _is_sweep(arguments):
        if others := [name for name in arguments.work or () if name != SWEEP.name]:
            raise UsageError(f"--work sweep runs alone; got --work {others[0]} too")
        if arguments.device != CPU:
            raise UsageError(f"--work sweep runs only with --device {CPU}")
        return [SWEEP]
    for option in _SWEEP_OPTIONS:
        if _is_given(arguments, option):
            raise UsageError(f"{option} applies only to --work sweep")
    if arguments.device == CUDA and not (arguments.work or arguments.shapes or arguments.q_len):
        return _GPU_SURVEY
    works = [WORKS[name] for name in dict.fromkeys(arguments.work or [FORWARD.name])]
    for work in works:
        if work not in _DEFAULT_SHAPES[arguments.device]:
            raise UsageError(f"--work {work.name} runs only with --device {CPU}")
    if MEMORY in works and sys.platform != "linux":
        raise UsageError("--work memory reads the peak from /proc, and so needs Linux")
    return works


def requested_shapes(arguments: argparse.Namespace, work: Work) -> list[Shape]:
    if work is SWEEP:
        return _sweep_shapes(arguments)
    shapes = [shape for named in arguments.shapes for shape in named]
    if own := _own_shape(arguments):
        shapes.append(own)
    shapes = list(dict.fromkeys(shapes)) or _DEFAULT_SHAPES[arguments.device][work]
    for shape in shapes:
        if misfit := _misfit(shape, work):
            raise UsageError(f"--work {work.name}: the shape '{shape.name}' {misfit}")
        _require_room(shape, work, arguments.device)
    return shapes


def _is_sweep(arguments: argparse.Namespace) -> bool:
    return SWEEP.name in arguments.work if arguments.work else arguments.plot is not None


def _is_given(arguments: argparse.Namespace, option: str) -> bool:
    return getattr(arguments, option.removeprefix("--").replace("-", "_")) not in (None, False)


def _misfit(shape: Shape, work: Work) -> str | None:
    if work is MASK and shape.variant is None:
        return (
            "has no mask function; expected a programmable shape, or one of your own with --variant"
        )
    if work in (PAGED, KEY_WEIGHTS) and shape.variant is not None:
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
            if _is_given(arguments, option):
                raise UsageError(f"{option} describes a shape of your own, which needs --q-len too")
        return None
    heads, kv_heads = _head_counts(arguments, default=8)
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


def _sweep_shapes(arguments: argparse.Namespace) -> list[Shape]:
    if arguments.shapes or arguments.q_len or arguments.kv_len:
        raise UsageError(
            "--work sweep takes no named shape, --q-len or --kv-len; "
            "its lengths run from --min-len to --max-len"
        )
    if arguments.variant:
        raise UsageError("--work sweep takes no --variant, since its peers take no functions")
    if arguments.causal and arguments.no_causal:
        raise UsageError("--no-causal is not allowed with --causal")
    lengths, last = [arguments.min_len or _SWEEP_MIN_LEN], arguments.max_len or _SWEEP_MAX_LEN
    if lengths[0] > last:
        raise UsageError(f"--min-len ({lengths[0]}) must not exceed --max-len ({last})")
    while lengths[-1] < last:
        lengths.append(min(2 * lengths[-1], last))
    heads, kv_heads = _head_counts(arguments, default=_SWEEP_HEADS)
    batch, head_size = arguments.batch or 1, arguments.head_size or 64
    shapes = [
        Shape(f"sweep-{n}", batch, heads, kv_heads, n, n, head_size, causal=not arguments.no_causal)
        for n in lengths
    ]
    _require_room(shapes[-1], SWEEP, CPU)
    return shapes


def _head_counts(arguments: argparse.Namespace, default: int) -> tuple[int, int]:
    heads = arguments.heads or default
    kv_heads = arguments.kv_heads or heads
    if heads % kv_heads:
        raise UsageError(f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})")
    return heads, kv_heads


def _require_room(shape: Shape, work: Work, device: str) -> None:
    """Refuse in words what the system would otherwise end with a kill."""
    copies = _COPIES_BESIDE_A_GPU
    if device == CPU:
        copies = _COPIES_OF_INPUTS * Processor().input_sets(shape, FP32)
    needed = work.traffic_bytes(shape, FP32) * copies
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
