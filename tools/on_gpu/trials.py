"""What the children of the sweep, the stress and the ladder do. Each task is a generator."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from kernel_counts import resources_in

import rapt
from on_gpu.cases import SCALES, Case, Shape
from on_gpu.ladder import Rung
from on_gpu.machine import open_machine
from on_gpu.workload import Results, Workload
from rapt import _cuda, _native
from rapt._cli.text import one_line

_ROUNDS = 5


def describe_machine(backend: str, stand_in: Path | None) -> Iterator[dict[str, Any]]:
    """All that a result depends on, beside its case and its shape."""
    machine = open_machine(stand_in)
    report = _cuda.report()
    if report.obstacle or not (report.driver and report.nvrtc):
        raise RuntimeError(report.obstacle)
    _native.check_scoped_backend(backend)
    machine.lend(torch.zeros(1, device=machine.place))  # PyTorch must reach the GPU too.
    yield {
        "gpu": report.gpus[0].name,
        "architecture": report.gpus[0].architecture,
        "driver": report.driver.version,
        "nvrtc": report.nvrtc.version,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        "module": hashlib.sha256(Path(_native.__file__).read_bytes()).hexdigest()[:16],
    }


@dataclass(frozen=True)
class Trials:
    architecture: int
    stand_in: Path | None

    def compile(self, case: Case, shape: Shape) -> Iterator[dict[str, int]]:
        """On a GPU, the later trials load this very cubin."""
        if self.stand_in:
            os.environ.pop("RAPT_NVRTC", None)  # Only the real NVRTC counts registers.
        case.force(self.architecture, shape)
        yield resources_in(case.native(self.architecture).precompile())

    def check(self, case: Case, shape: Shape) -> Iterator[None]:
        workload = self._workload(case, is_large=False)
        case.force(self.architecture, shape)
        workload.check(_results_of(workload))
        yield None

    def time(self, case: Case, contenders: Sequence[Shape | str]) -> Iterator[Any]:
        """Times shapes and peers in turns, and lastly yields each one's samples or its refusal.

        Each contender is yielded before it runs, so the parent knows which one to blame.
        """
        workload = self._workload(case, is_large=True)
        stopwatch = open_machine(self.stand_in).stopwatch()
        run, _ = workload.bind()
        found: dict[Shape | str, dict[str, Any]] = {}
        turns: dict[Shape | str, Callable[[], float]] = {}

        def take_turn(shape: Shape) -> float:
            case.force(self.architecture, shape)
            return stopwatch.turn(run)

        for contender in contenders:
            yield contender
            if isinstance(contender, str):
                peer = _first_call(workload, contender)
                if isinstance(peer, str):
                    found[contender] = {"refusal": peer}
                    continue
                turns[contender] = partial(stopwatch.turn, peer)
            else:
                turns[contender] = partial(take_turn, contender)
            turns[contender]()  # This turn loads the kernel, and does not count.
            found[contender] = {"seconds": []}
        order = list(turns)
        for _ in range(1 if self.stand_in else _ROUNDS):
            for contender in order:
                yield contender
                found[contender]["seconds"].append(turns[contender]())
            order.reverse()  # The GPU's clock drifts as it warms.
        yield found

    def repeat(self, case: Case, count: int) -> Iterator[int]:
        """Checks the case's own shape, then repeats a large call and compares the bits."""
        small = self._workload(case, is_large=False)
        small.check(_results_of(small))
        workload = self._workload(case, is_large=True)
        first = _results_of(workload)
        for number in range(1, count + 1):
            for name, result in _results_of(workload).items():
                if not result.isfinite().all():
                    raise AssertionError(f"{name} is not finite in repeat {number}")
                if not torch.equal(result.view(torch.int16), first[name].view(torch.int16)):
                    raise AssertionError(f"the bits of {name} changed in repeat {number}")
            yield number

    def climb(self, rung: Rung) -> Iterator[Shape]:
        """Yields the rung's shape, and then checks its call."""
        workload = Workload(rung.case, rung.sizes, open_machine(self.stand_in), rung.form)
        shape = rung.shape(self.architecture)
        yield shape
        if rung.wanted is not None:
            rung.case.force(self.architecture, shape)
            _native.waive_self_checks(rung.case.backend)
        workload.check(_results_of(workload))

    def _workload(self, case: Case, is_large: bool) -> Workload:
        scale = SCALES[case.kernel]
        sizes = scale.rehearsed if self.stand_in else scale.timed if is_large else scale.checked
        return Workload(case, sizes, open_machine(self.stand_in))


def _results_of(workload: Workload) -> Results:
    with warnings.catch_warnings():
        # Rapt warns when it runs another kernel than the one that was asked for.
        warnings.simplefilter("error", RuntimeWarning)
        run, read = workload.bind()
        run()
    return read()


def _first_call(workload: Workload, name: str) -> Callable[[], Results] | str:
    """The peer's call, or why it refuses. PyTorch gives its reasons as warnings."""
    with warnings.catch_warnings(record=True) as reasons:
        warnings.simplefilter("always")
        try:
            peer = workload.peer(name)
            peer()
        except RuntimeError as error:
            rapt.check()  # This raises if the peer has broken the context, which is no refusal.
            return " ".join([one_line(error), *(str(reason.message) for reason in reasons)])
    return peer
