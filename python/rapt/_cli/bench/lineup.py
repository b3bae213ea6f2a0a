"""Who takes part, in which types: what was asked for, set against what is installed."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rapt._cli.arguments import UsageError
from rapt._cli.bench.contender import Contender, Differentiable
from rapt._cli.bench.device import CPU, CUDA, Device, Processor
from rapt._cli.bench.dtypes import BF16, DTYPES, FP16, FP32, DType
from rapt._cli.bench.native import Arrays, NumPyArrays, Rapt
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.work import BACKWARD, FORWARD, MASK, MODEL, SWEEP, TRAINING, Work
from rapt._cli.text import one_line


def _load_sdpa(name: str, threads: int, place: str) -> Contender:
    from rapt._cli.bench.pytorch import Sdpa, Tensors

    return Sdpa(name, Tensors(threads, place))


def _load_onnxruntime(name: str, threads: int, place: str) -> Contender:
    from rapt._cli.bench.onnx_runtime import OnnxRuntime

    return OnnxRuntime(threads)


def _load_flex(name: str, threads: int, place: str) -> Contender:
    from rapt._cli.bench.flex import Flex
    from rapt._cli.bench.pytorch import Tensors

    return Flex(Tensors(threads, place))


def load_tensors(threads: int, place: str) -> Arrays:
    from rapt._cli.bench.pytorch import Tensors

    return Tensors(threads, place)


def open_device(name: str) -> Device:
    if name == CPU:
        return Processor()
    if obstacle := import_obstacle("torch"):
        raise UsageError(f"--device {name} reaches the GPU through PyTorch: {obstacle}")
    from rapt._cli.bench import cuda, gpu

    return gpu.Gpu(cuda.Queue())


class Peer(NamedTuple):
    package: str
    load: Callable[[str, int, str], Contender]
    works: tuple[Work, ...]
    is_programmable: bool = False  # Outside a sweep, it runs only the shapes that have functions.
    devices: tuple[str, ...] = (CPU, CUDA)

    def takes(self, shape: Shape) -> bool:
        return self.is_programmable == (shape.variant is not None)


PEERS = {
    "sdpa": Peer("torch", _load_sdpa, (FORWARD, BACKWARD, MODEL, SWEEP)),
    "onnxruntime": Peer("onnxruntime", _load_onnxruntime, (FORWARD, SWEEP), devices=(CPU,)),
    "flex": Peer("torch", _load_flex, (FORWARD, MASK, SWEEP), is_programmable=True),
    "sdpa-flash": Peer("torch", _load_sdpa, (FORWARD, BACKWARD), devices=(CUDA,)),
    "sdpa-cudnn": Peer("torch", _load_sdpa, (FORWARD, BACKWARD), devices=(CUDA,)),
}
# On a GPU, plain SDPA would in most cases only repeat one of its named kernels.
DEFAULT_PEERS = {CPU: ("sdpa", "onnxruntime", "flex"), CUDA: ("sdpa-flash", "sdpa-cudnn", "flex")}
_DEFAULT_DTYPES = {CPU: tuple(DTYPES), CUDA: (BF16.name, FP16.name)}


@dataclass(frozen=True)
class Lineup:
    device: Device
    rapt: Rapt
    peers: list[Contender]
    dtypes: list[DType]
    backward_peers: Sequence[tuple[Differentiable, list[DType]]]  # Each with the types it runs.
    model_dtypes: list[DType]
    notes: list[str]

    @property
    def contenders(self) -> list[Contender]:
        return [self.rapt, *self.peers]

    def on(self, shape: Shape, work: Work) -> "Lineup":
        """Without the peers that sit this shape or this work out."""
        peers = [peer for peer in self.peers if work in PEERS[peer.name].works]
        return replace(
            self,
            peers=[peer for peer in peers if work is SWEEP or PEERS[peer.name].takes(shape)],
            backward_peers=[
                pair for pair in self.backward_peers if PEERS[pair[0].name].takes(shape)
            ],
        )


def assemble(
    peer_names: Sequence[str] | None,
    dtype_names: Sequence[str] | None,
    threads: int,
    backend: str | None,
    works: Sequence[Work] = (FORWARD,),
    shapes: Sequence[Shape] = (),
    device: Device | None = None,
) -> Lineup:
    """None asks for all that can run. What is asked for by name runs, or is an error."""
    device = device or Processor()
    kind = CUDA if device.gpu_name else CPU
    notes = []

    def leave_out(name: str, reason: str, *, asked_for: bool) -> None:
        if asked_for:
            raise UsageError(f"cannot time {name}: {reason}")
        notes.append(f"{name} is left out: {reason}")

    training = [work for work in works if work in TRAINING]
    if training and (obstacle := import_obstacle("torch")):
        raise UsageError(f"--work {training[0].name} takes gradients through PyTorch: {obstacle}")
    if MODEL in works and (obstacle := import_obstacle("torch") or import_obstacle("transformers")):
        raise UsageError(f"--work model runs Transformers on PyTorch: {obstacle}")

    peers = {}
    for name in dict.fromkeys(DEFAULT_PEERS[kind] if peer_names is None else peer_names):
        package, load, own_works, is_programmable, devices = PEERS[name]
        if kind not in devices:
            raise UsageError(f"cannot time {name}: it runs only with --device {devices[0]}")
        if set(works).isdisjoint(own_works):
            if peer_names is not None:
                listed = " or ".join(work.name for work in own_works)
                raise UsageError(f"cannot time {name}: it takes part only in --work {listed}")
        elif shapes and SWEEP not in works and not any(map(PEERS[name].takes, shapes)):
            if peer_names is not None:
                which = "with" if is_programmable else "without"
                raise UsageError(f"cannot time {name}: it runs only shapes {which} functions")
        elif obstacle := import_obstacle(package):
            leave_out(name, obstacle, asked_for=peer_names is not None)
        else:
            peers[name] = load(name, threads, device.place)

    # Beside PyTorch, Rapt takes tensors too, and so runs on the same thread pool.
    needs_torch = bool(training) or MODEL in works or kind == CUDA
    use_tensors = needs_torch or any(PEERS[name].package == "torch" for name in peers)
    default_dtypes = (FP32.name,) if SWEEP in works else _DEFAULT_DTYPES[kind]
    dtypes = [DTYPES[name] for name in dict.fromkeys(dtype_names or default_dtypes)]
    if BF16 in dtypes and not use_tensors and import_obstacle("ml_dtypes"):
        use_tensors = import_obstacle("torch") is None
        if not use_tensors:
            reason = "NumPy has no such type; install ml_dtypes or torch"
            leave_out(BF16.name, reason, asked_for=dtype_names is not None)
            dtypes.remove(BF16)

    if SWEEP in works:
        for name in [name for name, peer in peers.items() if not any(map(peer.takes, dtypes))]:
            reason = f"it takes no {' or '.join(dtype.name for dtype in dtypes)}"
            leave_out(name, reason, asked_for=peer_names is not None)
            del peers[name]

    differentiable = [peer for peer in peers.values() if isinstance(peer, Differentiable)]
    backward_dtypes = dtypes
    if kind == CPU and BACKWARD in works and differentiable and not (peer_names and dtype_names):
        backward_dtypes = [dtype for dtype in dtypes if dtype is FP32]
        if backward_dtypes != dtypes:
            notes.append(
                "sdpa's 16-bit backward pass is left out, as it can take minutes; "
                "name both --peer and --dtype to time it"
            )
    backward_peers = [(peer, backward_dtypes) for peer in differentiable]

    # On most processors, a 16-bit model spends minutes in PyTorch's matrix products.
    model_dtypes = dtypes if dtype_names else [FP32]

    arrays = load_tensors(threads, device.place) if use_tensors else NumPyArrays()
    own = Rapt(arrays, backend)
    return Lineup(device, own, list(peers.values()), dtypes, backward_peers, model_dtypes, notes)


def import_obstacle(package: str) -> str | None:
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"{package} is not installed"
        return f"{package} fails to import: {one_line(error)}"
    return None
