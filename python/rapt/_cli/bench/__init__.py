"""`rapt bench`: Rapt's speed beside its installed peers and the machine's limits."""

import argparse
import errno
import json
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import rapt
from rapt._cli import system
from rapt._cli.arguments import Subparsers, UsageError
from rapt._cli.bench import children, measure, options, problems, table
from rapt._cli.bench.contenders import PLAIN, RAPT
from rapt._cli.bench.lineup import Lineup, assemble, import_obstacle, open_device
from rapt._cli.bench.problems import Shape, Work
from rapt._cli.bench.report import Report, summarise
from rapt._files import write_atomically


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time Rapt beside its installed peers",
        description="Time attention in Rapt and in each installed peer, and compare it with the "
        "machine's measured limits. The exit status is 1 if Rapt gives a wrong result.",
    )
    options.add_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    works = options.requested_works(arguments)
    device = open_device(arguments.device)
    jobs = [(work, shape) for work in works for shape in options.requested_shapes(arguments, work)]
    plot_format = None if arguments.plot is None else _check_plot_file(arguments.plot)
    if arguments.backend is not None and arguments.backend not in rapt.backends():
        raise UsageError(
            f"--backend: expected one that can run here ({', '.join(rapt.backends())}), "
            f"got {arguments.backend!r}; 'rapt doctor' says why others cannot"
        )
    if arguments.threads is not None:
        try:
            rapt.set_num_threads(arguments.threads)
        except rapt.ArgumentError as error:
            raise UsageError(f"--threads: {error}") from error
    lineup = assemble(device, jobs, arguments.peer, arguments.dtype, arguments.backend)

    report = _measure(jobs, lineup, options.requested_seconds(arguments))
    print(json.dumps(asdict(report), indent=2) if arguments.json else table.render(report))
    if plot_format:  # The plot comes last, so that a full disk does not cost the figures.
        from rapt._cli.bench import plot

        content = plot.render(report, plot_format)
        with _writing_plot(arguments.plot):
            write_atomically(Path(arguments.plot), content)
    return 1 if any(name in (RAPT, PLAIN) for name, _ in report.failures()) else 0


def _measure(jobs: list[tuple[Work, Shape]], lineup: Lineup, seconds: float) -> Report:
    device, own = lineup.device, lineup.rapt
    versions = {each.name: each.version for each in (own, *lineup.peers)}
    threads = rapt.get_num_threads()
    report = Report(system.processor_name(), device.gpu_name, threads, own.arrays.name, versions)
    report.notes += lineup.notes
    if jobs[0][0] is problems.SWEEP:  # A sweep runs alone, and takes its lengths together.
        lengths, jobs = [shape for _, shape in jobs], []
        progress = partial(print, "sweep:", file=sys.stderr)
        report.sweep, notes = measure.measure_sweep(lengths, lineup, seconds, progress)
        report.notes += notes
    for number, (work, shape) in enumerate(jobs, 1):
        label = shape.name if work is problems.FORWARD else f"{shape.name}, {work.name}"
        progress = partial(print, f"[{number}/{len(jobs)}] {label}:", file=sys.stderr)
        if work is problems.MEMORY:
            for dtype in lineup.dtypes:
                progress(f"measuring {dtype.name} in a new process")
                report.memory.append(children.training_memory(own, shape, dtype))
        elif work is problems.FIRST_CALL:
            for dtype in lineup.dtypes:
                progress(f"measuring {dtype.name} in two new processes")
                report.first_calls += [
                    children.first_calls(shape, dtype, own.backend, device.place)
                ]
        elif work is problems.MASK:
            report.masks.append(measure.measure_mask(shape, lineup, seconds, progress))
        elif work in problems.LLAMAS:
            from rapt._cli.bench.model import measure_model

            report.models += measure_model(shape, work, lineup, seconds, progress)
        else:
            report.results.append(measure.measure_shape(shape, work, lineup, seconds, progress))
    report.summary = summarise(report.results)
    report.notes += [note for _, note in report.failures()]
    report.notes += [device.doubt] if device.doubt else []
    return report


def _check_plot_file(name: str) -> str:
    """Refuses, before any timing, a plot that could not be written. Returns its format."""
    suffix = os.path.splitext(name)[1].lower()
    if suffix not in (".svg", ".png"):
        raise UsageError(f"--plot: expected a name that ends in .svg or .png, got {name!r}")
    if obstacle := import_obstacle("matplotlib"):
        raise UsageError(f"--plot cannot draw: {obstacle}; Rapt's 'bench' extra installs it")
    with _writing_plot(name):
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(name).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            os.close(os.open(name, os.O_WRONLY))
        tempfile.TemporaryFile(dir=Path(name).resolve().parent).close()
    return suffix.removeprefix(".")


@contextmanager
def _writing_plot(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"--plot: cannot write {name!r}: {error.strerror}") from error
