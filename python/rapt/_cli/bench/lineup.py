"""Who takes part, in which types: what was asked for, set against what is installed."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass

from rapt._cli.arguments import UsageError
from rapt._cli.bench.contender import Contender
from rapt._cli.bench.dtypes import BF16, DTYPES, DType
from rapt._cli.bench.native import Arrays, NumPyArrays, Rapt
from rapt._cli.text import one_line


def _load_sdpa(threads: int) -> Contender:
    from rapt._cli.bench.pytorch import Sdpa

    return Sdpa(threads)


def _load_onnxruntime(threads: int) -> Contender:
    from rapt._cli.bench.onnx_runtime import OnnxRuntime

    return OnnxRuntime(threads)


def _load_tensors(threads: int) -> Arrays:
    from rapt._cli.bench.pytorch import Tensors

    return Tensors(threads)


# Each peer with the package that it needs.
PEERS = {"sdpa": ("torch", _load_sdpa), "onnxruntime": ("onnxruntime", _load_onnxruntime)}


@dataclass(frozen=True)
class Lineup:
    rapt: Rapt
    peers: list[Contender]
    dtypes: list[DType]
    notes: list[str]

    @property
    def contenders(self) -> list[Contender]:
        return [self.rapt, *self.peers]


def assemble(
    peer_names: Sequence[str] | None,
    dtype_names: Sequence[str] | None,
    threads: int,
    backend: str | None,
) -> Lineup:
    """None asks for all that can run. What is asked for by name runs, or is an error."""
    notes = []

    def leave_out(name: str, reason: str, *, asked_for: bool) -> None:
        if asked_for:
            raise UsageError(f"cannot time {name}: {reason}")
        notes.append(f"{name} is left out: {reason}")

    peers = {}
    for name in dict.fromkeys(PEERS if peer_names is None else peer_names):
        package, load = PEERS[name]
        if obstacle := _import_obstacle(package):
            leave_out(name, obstacle, asked_for=peer_names is not None)
        else:
            peers[name] = load(threads)

    # Beside SDPA, Rapt takes tensors as SDPA does, and so runs on the same thread pool.
    use_tensors = "sdpa" in peers
    dtypes = [DTYPES[name] for name in dict.fromkeys(dtype_names or DTYPES)]
    if BF16 in dtypes and not use_tensors and _import_obstacle("ml_dtypes"):
        use_tensors = _import_obstacle("torch") is None
        if not use_tensors:
            reason = "NumPy has no such type; install ml_dtypes or torch"
            leave_out(BF16.name, reason, asked_for=dtype_names is not None)
            dtypes.remove(BF16)

    arrays = _load_tensors(threads) if use_tensors else NumPyArrays()
    return Lineup(Rapt(arrays, backend), list(peers.values()), dtypes, notes)


def _import_obstacle(package: str) -> str | None:
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"{package} is not installed"
        return f"{package} fails to import: {one_line(error)}"
    return None
