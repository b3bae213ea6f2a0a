"""`rapt run`: run an unmodified program with its attention rerouted to Rapt."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import rapt
from rapt._cli.arguments import Subparsers, UsageError
from rapt.compat import _count
from rapt.compat._reroute import launch
from rapt.compat._reroute.install import DEFAULT_VERSION, Request

_REROUTINGS = ("flash-attn", "sdpa", "flex", "xformers")
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_RELAYED_SIGNALS = (
    *_KEYBOARD_SIGNALS,
    *(signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
)
# A shell adds this to the number of the signal that ended a process.
_EXIT_SIGNALLED = 128


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a flash-attn, xFormers, SDPA or FlexAttention program on Rapt, unchanged",
        description="Run a Python program, and those that it starts, with flash-attn, xFormers "
        "and PyTorch's attention functions rerouted to Rapt; then say how many calls were served, "
        "and how many were left to PyTorch and why. The exit status is the program's.",
    )
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    parser.add_argument(
        "--only",
        action="append",
        choices=_REROUTINGS,
        help="reroute this alone; may be repeated (default: all)",
    )
    parser.add_argument(
        "--flash-attn-version",
        metavar="VERSION",
        help=f"the flash-attn version to present (default: {DEFAULT_VERSION})",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, a module, or a command on PATH such as torchrun; then its own arguments",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    wanted = arguments.only or _REROUTINGS
    flash_attn, sdpa, flex, xformers = (name in wanted for name in _REROUTINGS)
    try:
        request = Request(flash_attn, sdpa, flex, xformers, arguments.flash_attn_version)
    except rapt.ArgumentError as error:
        raise UsageError(f"{error} (see 'rapt run --help')") from error
    command = _command(arguments.program, arguments.is_module)
    with tempfile.TemporaryDirectory(prefix="rapt-run-", ignore_cleanup_errors=True) as name:
        directory = Path(name).resolve()
        status = _supervise(command, launch.environment(request, directory))
        served, left = _count.totals(directory, "served"), _count.totals(directory, "left")
        print(_summary(served, left), file=sys.stderr)
        presented = _count.totals(directory, "presented")
        if presented and 0 < status < _EXIT_SIGNALLED:
            print(_advice(presented, _count.totals(directory, "lacked")), file=sys.stderr)
    return status


def _command(words: list[str], is_module: bool) -> list[str]:
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise UsageError("expected a script, -m MODULE or a command (see 'rapt run --help')")
    if is_module:
        return [sys.executable, "-m", *words]
    name = words[0]
    if not name.endswith(".py") and shutil.which(name) is not None:
        return words
    if os.path.exists(name):
        return [sys.executable, "--", *words]
    raise UsageError(f"{name!r} is neither a file nor a command on PATH")


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    """Run the command to its end, passing on the signals meant for it, and return its status."""
    program: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def relay(number: int, _frame: object) -> None:
        if program is None:
            early.append(number)
        # A terminal sends Ctrl-C to the program as well, which must not hear it twice.
        elif number not in _KEYBOARD_SIGNALS or not _in_the_foreground():
            program.send_signal(number)

    with _handling(relay):
        try:
            program = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
        for number in early:
            program.send_signal(number)
        status = program.wait()
    return status if status >= 0 else _EXIT_SIGNALLED - status


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    # What is ignored, as SIGHUP is under nohup, must stay so for the program to inherit that.
    heard = [number for number in _RELAYED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in heard}
    try:
        yield
    finally:
        for number, action in previous.items():
            signal.signal(number, action)


def _in_the_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _calls(counts: Counter[str]) -> str:
    return f"{counts.total()} attention call{'' if counts.total() == 1 else 's'}"


def _summary(served: Counter[str], left: Counter[str]) -> str:
    summary = f"rapt: served {_calls(served)}"
    if served:
        summary += f" ({', '.join(f'{name}: {count}' for name, count in sorted(served.items()))})"
    if left:
        reasons = "; ".join(f"{reason} ({count})" for reason, count in sorted(left.items()))
        summary += f"\nrapt: left {_calls(left)} to PyTorch. {reasons}"
    return summary


def _advice(presented: Counter[str], lacked: Counter[str]) -> str:
    """For a program that failed. It may have hidden an ImportError, or taken a path for GPUs."""
    advice = (
        f"rapt: the program imported Rapt's {', '.join(sorted(presented))}. "
        "To present no package, pass --only sdpa --only flex."
    )
    if lacked:
        advice += f"\nrapt: it asked for what Rapt lacks: {', '.join(sorted(lacked))}"
    return advice
