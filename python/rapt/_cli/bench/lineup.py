"""Who takes part, in which types: what was asked for, set against what is installed."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rapt._cli.arguments import UsageError
from rapt._cli.bench.contender import Contender, Differentiable
from rapt._cli.bench.dtypes import BF16, DTYPES, FP32, DType
from rapt._cli.bench.native import Arrays, NumPyArrays, Rapt
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.work import BACKWARD, FORWARD, MASK, MODEL, TRAINING, Work
from rapt._cli.text import one_line


def _load_sdpa(threads: int) -> Contender:
    from rapt._cli.bench.pytorch import Sdpa

    return Sdpa(threads)


def _load_onnxruntime(threads: int) -> Contender:
    from rapt._cli.bench.onnx_runtime import OnnxRuntime

    return OnnxRuntime(threads)


def _load_flex(threads: int) -> Contender:
    from rapt._cli.bench.flex import Flex

    return Flex(threads)


def _load_tensors(threads: int) -> Arrays:
    from rapt._cli.bench.pytorch import Tensors

    return Tensors(threads)


class Peer(NamedTuple):
    package: str
    load: Callable[[int], Contender]
    works: tuple[Work, ...]
    is_programmable: bool = False  # It runs the shapes that have functions, and no others.

    def takes(self, shape: Shape) -> bool:
        return self.is_programmable == (shape.variant is not None)


PEERS = {
    "sdpa": Peer("torch", _load_sdpa, (FORWARD, BACKWARD, MODEL)),
    "onnxruntime": Peer("onnxruntime", _load_onnxruntime, (FORWARD,)),
    "flex": Peer("torch", _load_flex, (FORWARD, MASK), is_programmable=True),
}


@dataclass(frozen=True)
class Lineup:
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
            peers=[peer for peer in peers if PEERS[peer.name].takes(shape)],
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
) -> Lineup:
    """None asks for all that can run. What is asked for by name runs, or is an error."""
    notes = []

    def leave_out(name: str, reason: str, *, asked_for: bool) -> None:
        if asked_for:
            raise UsageError(f"cannot time {name}: {reason}")
        notes.append(f"{name} is left out: {reason}")

    training = [work for work in works if work in TRAINING]
    if training and (obstacle := _import_obstacle("torch")):
        raise UsageError(f"--work {training[0].name} takes gradients through PyTorch: {obstacle}")
    if MODEL in works and (
        obstacle := _import_obstacle("torch") or _import_obstacle("transformers")
    ):
        raise UsageError(f"--work model runs Transformers on PyTorch: {obstacle}")

    peers = {}
    for name in dict.fromkeys(PEERS if peer_names is None else peer_names):
        package, load, own_works, is_programmable = PEERS[name]
        if set(works).isdisjoint(own_works):
            if peer_names is not None:
                listed = " or ".join(work.name for work in own_works)
                raise UsageError(f"cannot time {name}: it takes part only in --work {listed}")
        elif shapes and not any(map(PEERS[name].takes, shapes)):
            if peer_names is not None:
                which = "with" if is_programmable else "without"
                raise UsageError(f"cannot time {name}: it runs only shapes {which} functions")
        elif obstacle := _import_obstacle(package):
            leave_out(name, obstacle, asked_for=peer_names is not None)
        else:
            peers[name] = load(threads)

    # Beside PyTorch, Rapt takes tensors too, and so runs on the same thread pool.
    needs_torch = bool(training) or MODEL in works
    use_tensors = needs_torch or any(PEERS[name].package == "torch" for name in peers)
    dtypes = [DTYPES[name] for name in dict.fromkeys(dtype_names or DTYPES)]
    if BF16 in dtypes and not use_tensors and _import_obstacle("ml_dtypes"):
        use_tensors = _import_obstacle("torch") is None
        if not use_tensors:
            reason = "NumPy has no such type; install ml_dtypes or torch"
            leave_out(BF16.name, reason, asked_for=dtype_names is not None)
            dtypes.remove(BF16)

    differentiable = [peer for peer in peers.values() if isinstance(peer, Differentiable)]
    backward_dtypes = dtypes
    if BACKWARD in works and differentiable and not (peer_names and dtype_names):
        backward_dtypes = [dtype for dtype in dtypes if dtype is FP32]
        if backward_dtypes != dtypes:
            notes.append(
                "sdpa's 16-bit backward pass is left out, as it can take minutes; "
                "name both --peer and --dtype to time it"
            )
    backward_peers = [(peer, backward_dtypes) for peer in differentiable]

    # On most processors, a 16-bit model spends minutes in PyTorch's matrix products.
    model_dtypes = dtypes if dtype_names else [FP32]

    arrays = _load_tensors(threads) if use_tensors else NumPyArrays()
    own = Rapt(arrays, backend)
    return Lineup(own, list(peers.values()), dtypes, backward_peers, model_dtypes, notes)


def _import_obstacle(package: str) -> str | None:
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"{package} is not installed"
        return f"{package} fails to import: {one_line(error)}"
    return None
