"""Who takes part, in which types: what was asked for, set against what is installed."""

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import rapt
from rapt._cli.arguments import UsageError
from rapt._cli.bench import problems
from rapt._cli.bench.contenders import Arrays, Contender, Rapt
from rapt._cli.bench.problems import BACKWARD, FORWARD, LLAMAS, MASK, SWEEP, DType, Shape, Work
from rapt._cli.bench.timing import CPU, CUDA, Device, Processor
from rapt._cli.text import one_line


class Peer(NamedTuple):
    packages: tuple[str, ...]
    works: tuple[Work, ...]
    devices: tuple[str, ...] = (CPU, CUDA)
    is_programmable: bool = False  # Outside a sweep, it runs only the shapes that have functions.

    def takes(self, work: Work, shape: Shape) -> bool:
        return work is SWEEP or self.is_programmable == bool(shape.variant)


PEERS = {
    "sdpa": Peer(("torch",), (FORWARD, BACKWARD, *LLAMAS, SWEEP)),
    "onnxruntime": Peer(("onnxruntime", "onnx"), (FORWARD, SWEEP), (CPU,)),
    "openvino": Peer(("openvino",), (FORWARD, SWEEP), (CPU,)),
    "flex": Peer(("torch",), (FORWARD, MASK, SWEEP), is_programmable=True),
    # SDPA's fused kernels have neither of these derivatives.
    "sdpa-math": Peer(("torch",), (problems.JVP, problems.PENALTY)),
    "sdpa-flash": Peer(("torch",), (FORWARD, BACKWARD), (CUDA,)),
    "sdpa-cudnn": Peer(("torch",), (FORWARD, BACKWARD), (CUDA,)),
}
# On a GPU, plain SDPA would in most cases only repeat one of its named kernels.
_DEFAULT_PEERS = {
    CPU: ("sdpa", "onnxruntime", "openvino", "flex", "sdpa-math"),
    CUDA: ("sdpa-flash", "sdpa-cudnn", "flex", "sdpa-math"),
}
_DEFAULT_DTYPES = {CPU: ("fp32", "bf16", "fp16"), CUDA: ("bf16", "fp16")}


@dataclass(frozen=True)
class Lineup:
    device: Device
    rapt: Rapt
    peers: list[Contender]
    dtypes: list[DType]
    peer_backward_dtypes: list[DType]
    model_dtypes: list[DType]
    notes: list[str]

    def contenders(self, work: Work, shape: Shape) -> list[Contender]:
        """Rapt, and the peers that sit out neither this work nor this shape."""
        in_work = [each for each in self.peers if work in PEERS[each.name].works]
        return [self.rapt, *(each for each in in_work if PEERS[each.name].takes(work, shape))]


def assemble(
    device: Device,
    jobs: Sequence[tuple[Work, Shape]],
    peer_names: Sequence[str] | None,
    dtype_names: Sequence[str] | None,
    backend: str | None = None,
) -> Lineup:
    """None asks for all that can run. What is asked for by name runs, or is an error."""
    threads = rapt.get_num_threads()  # Importing PyTorch can change the default.
    kind = CUDA if device.gpu_name else CPU
    works = [work for work, _ in jobs]
    notes = []

    def leave_out(name: str, reason: str, *, was_named: bool) -> None:
        if was_named:
            raise UsageError(f"cannot time {name}: {reason}")
        notes.append(f"{name} is left out: {reason}")

    training = [work for work in works if work in problems.DIFFERENTIATING]
    if training and (obstacle := import_obstacle("torch")):
        raise UsageError(f"--work {training[0].name} takes gradients through PyTorch: {obstacle}")
    modelling = [work for work in works if work in LLAMAS]
    if modelling and (obstacle := import_obstacle("torch", "transformers")):
        raise UsageError(f"--work {modelling[0].name} runs Transformers on PyTorch: {obstacle}")

    peers = []
    for name in dict.fromkeys(_DEFAULT_PEERS[kind] if peer_names is None else peer_names):
        if misfit := _misfit(PEERS[name], kind, jobs):
            if peer_names:
                raise UsageError(f"cannot time {name}: {misfit}")
        elif obstacle := import_obstacle(*PEERS[name].packages):
            leave_out(name, obstacle, was_named=bool(peer_names))
        else:
            peers.append(load_peer(name, threads, device.place))

    # Beside PyTorch, Rapt takes tensors too, and so runs on the same thread pool.
    use_tensors = bool(training or modelling) or kind == CUDA
    use_tensors |= any("torch" in PEERS[peer.name].packages for peer in peers)
    default_dtypes = ["fp32"] if SWEEP in works else _DEFAULT_DTYPES[kind]
    dtypes = [DType[name] for name in dict.fromkeys(dtype_names or default_dtypes)]
    if DType.bf16 in dtypes and not use_tensors and import_obstacle("ml_dtypes"):
        use_tensors = import_obstacle("torch") is None
        if not use_tensors:
            reason = "NumPy has no such type; install ml_dtypes or torch"
            leave_out("bf16", reason, was_named=bool(dtype_names))
            dtypes.remove(DType.bf16)
    arrays = Arrays()
    if use_tensors:
        from rapt._cli.bench.pytorch import Tensors

        arrays = Tensors(threads, device.place)

    for peer in [peer for peer in peers if SWEEP in works and not {*peer.dtypes} & {*dtypes}]:
        reason = f"it takes no {' or '.join(dtype.name for dtype in dtypes)}"
        leave_out(peer.name, reason, was_named=bool(peer_names))
        peers.remove(peer)

    backward_dtypes = dtypes
    trains_sdpa = kind == CPU and BACKWARD in works and any(peer.name == "sdpa" for peer in peers)
    if trains_sdpa and dtypes != [DType.fp32] and not (peer_names and dtype_names):
        backward_dtypes = [DType.fp32]
        notes.append(
            "sdpa's 16-bit backward pass is left out, as it can take minutes; "
            "name both --peer and --dtype to time it"
        )
    # On most processors, a 16-bit model spends minutes in PyTorch's matrix products.
    model_dtypes = dtypes if dtype_names else [DType.fp32]
    own = Rapt(arrays, backend)
    return Lineup(device, own, peers, dtypes, backward_dtypes, model_dtypes, notes)


def _misfit(peer: Peer, device: str, jobs: Sequence[tuple[Work, Shape]]) -> str | None:
    if device not in peer.devices:
        return f"it runs only with --device {peer.devices[0]}"
    if not any(work in peer.works for work, _ in jobs):
        return f"it takes part only in --work {' or '.join(work.name for work in peer.works)}"
    if not any(peer.takes(*job) for job in jobs):
        return f"it runs only shapes {'with' if peer.is_programmable else 'without'} functions"
    return None


def load_peer(name: str, threads: int, place: str, *, with_arena: bool = True) -> Contender:
    _stop_telemetry()  # A child process comes here first.
    if name == "openvino":
        from rapt._cli.bench.open_vino import OpenVino

        return OpenVino(threads)
    if name == "onnxruntime":
        from rapt._cli.bench.onnx_runtime import OnnxRuntime

        return OnnxRuntime(threads, with_arena=with_arena)
    from rapt._cli.bench.pytorch import MathSdpa, Sdpa, Tensors

    if name == "flex":
        from rapt._cli.bench.flex import Flex

        return Flex(Tensors(threads, place))
    return (MathSdpa if name == "sdpa-math" else Sdpa)(name, Tensors(threads, place))


def open_device(name: str) -> Device:
    if name == CPU:
        return Processor()
    if obstacle := import_obstacle("torch"):
        raise UsageError(f"--device {name} reaches the GPU through PyTorch: {obstacle}")
    from rapt._cli.bench import gpu

    return gpu.Gpu(gpu.Queue())


def import_obstacle(*packages: str) -> str | None:
    _stop_telemetry()
    for package in packages:
        try:
            importlib.import_module(package)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == package:
                return f"{package} is not installed"
            return f"{package} fails to import: {one_line(error)}"
    return None


def _stop_telemetry() -> None:
    """Two of the peers would otherwise report to their makers as they are imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO's model converter sends the report, and OpenVINO does without it if it is missing.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino.tools.ovc", None)
