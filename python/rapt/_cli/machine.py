"""What this machine has and can do, for the command line."""

from dataclasses import dataclass

from rapt import _cuda, _native
from rapt._api.backends import unfused_obstacle
from rapt._torch import NOT_FUSED, UNFUSED


@dataclass(frozen=True)
class ThreadReport:
    count: int
    source: str
    pool: str


@dataclass(frozen=True)
class BackendReport:
    name: str
    obstacle: str | None
    """Why it cannot run here. None if it can."""
    self_checks: dict[str, str | None]
    """Each kernel family's failure. None if it passed."""
    only_when_named: dict[str, str]
    """Why, for each such pass. That pass is checked only if RAPT_BACKEND names the back end."""


def compiler() -> str:
    return _native.compiler.strip()


def cpu_features() -> list[str]:
    return _native.cpu_features()


def usable_cpus() -> int:
    return _native.Threads().usable_cpus


def thread_report() -> ThreadReport:
    threads = _native.Threads()
    pool = "PyTorch's OpenMP pool" if threads.borrowed else "Rapt's own pool"
    return ThreadReport(threads.count, threads.source, pool)


def backend_reports() -> list[BackendReport]:
    _cuda.prepare()
    where = f"{NOT_FUSED}, so it runs only when named or where Rapt has no kernels"
    unfused = BackendReport(UNFUSED, unfused_obstacle(), {}, {"every pass": where})
    return [*(BackendReport(*report) for report in _native.backend_reports()), unfused]


def measure_peak() -> float:
    """Float32 FLOP/s of multiply-adds on the current threads. It takes about 30 ms."""
    return _native.measure_peak(_native.Threads(), False)


def measure_bfloat16_peak() -> float:
    """The same with bfloat16 instructions, where Rapt uses any."""
    return _native.measure_peak(_native.Threads(), True)


def multiplies_bfloat16() -> bool:
    return _native.multiplies_bfloat16()


def measure_bandwidth() -> float:
    """Bytes per second that the current threads read from memory."""
    return _native.measure_bandwidth(_native.Threads())
