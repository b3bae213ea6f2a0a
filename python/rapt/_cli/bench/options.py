"""The options of `rapt bench`, and the work and shapes that they ask for."""

import argparse
import math

from rapt._cli import system
from rapt._cli.arguments import UsageError, duration, positive_int
from rapt._cli.bench import problems
from rapt._cli.bench.lineup import PEERS
from rapt._cli.bench.measure import HAS_PROCFS, MIN_ROUNDS
from rapt._cli.bench.problems import NAMED_SHAPES, SHAPE_SETS, SWEEP, DType, Shape, Work
from rapt._cli.bench.timing import CPU, CUDA, Processor

_WORKS = {work.name: work for work in problems.WORKS}
_SHAPES_BY_NAME = SHAPE_SETS | {name: [shape] for name, shape in NAMED_SHAPES.items()}
# A GPU runs these when neither work nor a shape is named.
_GPU_SURVEY = ["forward", "backward", "paged", "first-call"]
# A GPU's times are steadier, and its calls shorter.
_DEFAULT_SECONDS = {CPU: 8.0, CUDA: 1.0}

# With these, a sweep in fp32 beside every peer takes a few minutes on two cores.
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

# Memory holds the originals, and a copy for each contender or spelling that is alive at once.
_COPIES_OF_INPUTS = 8
# Beside a GPU, memory holds the originals and the copies on their way there or back.
_COPIES_BESIDE_A_GPU = 3


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=_named_shapes,
        metavar="SHAPE",
        help=f"any of {', '.join(NAMED_SHAPES)}; or the sets {', '.join(SHAPE_SETS)} "
        "(default: forward; for memory, one-head; for mask, four long masks; "
        "for paged, decode; for model, models; for generate, contexts; "
        "on a GPU, the large ones too)",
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
        choices=_WORKS,
        help="what to measure: the forward pass, the backward pass, both with dropout, a JVP, a "
        "gradient penalty's two backward passes, the memory of those, "
        "the building of a block mask, the forward pass over shuffled pages, "
        "the keys' total weights, a whole model in Transformers, a token of SmolLM2-135M, the "
        "first call in a new process, or speed and memory at doubling lengths; may be repeated, "
        "except that sweep runs alone "
        "(default: forward; on a GPU with no shape named, also backward, paged and first-call)",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        choices=DType.__members__,
        help="a type to time; may be repeated "
        "(default: all; for model, generate and sweep, fp32; on a GPU, bf16 and fp16)",
    )
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument(
        "--peer",
        action="append",
        choices=PEERS,
        help="a peer to time; may be repeated (default: all that are installed; on a GPU, "
        "all but sdpa)",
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
        "--variant", choices=problems.VARIANTS, help="the functions of this programmable shape"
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
    names = arguments.work or ["forward"]
    if _is_sweep(arguments):
        if others := [name for name in arguments.work or () if name != SWEEP.name]:
            raise UsageError(f"--work sweep runs alone; got --work {others[0]} too")
        names = [SWEEP.name]
    elif option := _first_given(arguments, *_SWEEP_OPTIONS):
        raise UsageError(f"{option} applies only to --work sweep")
    elif arguments.device == CUDA and not (arguments.work or arguments.shapes or arguments.q_len):
        names = _GPU_SURVEY
    works = [_WORKS[name] for name in dict.fromkeys(names)]
    for work in works:
        if arguments.device == CUDA and not work.gpu_shapes:
            raise UsageError(f"--work {work.name} runs only with --device {CPU}")
    if problems.MEMORY in works and not HAS_PROCFS:
        raise UsageError("--work memory reads the peak from /proc, and so needs Linux")
    return works


def requested_shapes(arguments: argparse.Namespace, work: Work) -> list[Shape]:
    if work is SWEEP:
        return _sweep_shapes(arguments)
    given = [shape for named in arguments.shapes for shape in named] + _own_shapes(arguments)
    defaults = work.cpu_shapes if arguments.device == CPU else work.gpu_shapes
    shapes = list(dict.fromkeys(given or defaults))
    for shape in shapes:
        if misfit := _misfit(shape, work):
            raise UsageError(f"--work {work.name}: the shape '{shape.name}' {misfit}")
        _require_room(shape, work, arguments.device)
    return shapes


def _is_sweep(arguments: argparse.Namespace) -> bool:
    return SWEEP.name in arguments.work if arguments.work else arguments.plot is not None


def _first_given(arguments: argparse.Namespace, *options: str) -> str | None:
    values = {option: getattr(arguments, option[2:].replace("-", "_")) for option in options}
    return next((option for option in options if values[option] not in (None, False)), None)


def _misfit(shape: Shape, work: Work) -> str | None:
    if work is problems.MASK and shape.variant is None:
        return (
            "has no mask function; expected a programmable shape, or one of your own with --variant"
        )
    if work in (problems.PAGED, problems.KEY_WEIGHTS) and shape.variant is not None:
        return "has functions; expected a shape without them"
    is_decoder = shape.causal and shape.q_len == shape.kv_len and shape.head_size % 2 == 0
    if work in problems.LLAMAS and not is_decoder:
        return "fits no Llama; expected --causal, equal lengths and an even head size"
    return None


def _named_shapes(name: str) -> list[Shape]:
    if name not in _SHAPES_BY_NAME:
        raise argparse.ArgumentTypeError(
            f"expected one of {', '.join(_SHAPES_BY_NAME)}, got {name!r}"
        )
    return _SHAPES_BY_NAME[name]


def _own_shapes(arguments: argparse.Namespace) -> list[Shape]:
    if arguments.q_len is None:
        if option := _first_given(arguments, *_SIZE_OPTIONS, "--causal", "--variant"):
            raise UsageError(f"{option} describes a shape of your own, which needs --q-len too")
        return []
    q_len, kv_len = arguments.q_len, arguments.kv_len or arguments.q_len
    shape = _sized(arguments, "custom", 8, q_len, kv_len, causal=arguments.causal)
    if arguments.variant and kv_len != q_len:
        raise UsageError(f"--variant needs a --kv-len equal to --q-len ({q_len})")
    return [shape]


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
    causal = not arguments.no_causal
    shapes = [_sized(arguments, f"sweep-{n}", _SWEEP_HEADS, n, n, causal=causal) for n in lengths]
    _require_room(shapes[-1], SWEEP, CPU)
    return shapes


def _sized(
    arguments: argparse.Namespace, name: str, heads: int, q_len: int, kv_len: int, *, causal: bool
) -> Shape:
    """`heads` is the default."""
    heads = arguments.heads or heads
    kv_heads = arguments.kv_heads or heads
    if heads % kv_heads:
        raise UsageError(f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})")
    batch, head_size = arguments.batch or 1, arguments.head_size or 64
    return Shape(name, batch, heads, kv_heads, q_len, kv_len, head_size, causal, arguments.variant)


def _require_room(shape: Shape, work: Work, device: str) -> None:
    """Refuse in words what the system would otherwise end with a kill."""
    copies = _COPIES_BESIDE_A_GPU
    if device == CPU:
        copies = _COPIES_OF_INPUTS * Processor().input_sets(shape, DType.fp32)
    needed = work.traffic_bytes(shape, DType.fp32) * copies
    if llama := problems.LLAMAS.get(work):
        weights = 12 * (shape.heads * shape.head_size) ** 2
        caches = _COPIES_OF_INPUTS * 2 * math.prod(shape.kv_shape)
        needed += llama.layers * (weights + caches) * DType.fp32.size_bytes
    if work is problems.MODEL:  # The eager attention that judges holds three arrays of scores.
        needed += 3 * shape.score_bytes
    present = system.memory_bytes()
    if needed > present:
        raise UsageError(
            f"the shape '{shape.name}' needs about {needed // 2**20:,} MiB of memory, "
            f"and this machine has {present // 2**20:,} MiB"
        )
