"""`rapt bench`: Rapt's speed beside its installed peers and the machine's limits."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import rapt
from rapt._cli import system
from rapt._cli.arguments import Subparsers, UsageError
from rapt._cli.bench import options, table
from rapt._cli.bench.contender import RAPT
from rapt._cli.bench.lineup import Lineup, assemble
from rapt._cli.bench.measure import measure_shape
from rapt._cli.bench.results import Report, ShapeResult, summarise
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.timing import Stopwatch


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time Rapt beside its installed peers",
        description="Time attention in Rapt and in each installed peer, and compare it with the "
        "machine's measured limits. The exit status is 1 if Rapt gives a wrong output.",
    )
    options.add_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    shapes = options.requested_shapes(arguments)
    if arguments.backend is not None:
        _require_backend(arguments.backend)
    if arguments.threads is not None:
        _set_threads(arguments.threads)
    lineup = assemble(arguments.peer, arguments.dtype, rapt.get_num_threads(), arguments.backend)

    report = _measure(shapes, lineup, arguments.seconds)
    print(json.dumps(asdict(report), indent=2) if arguments.json else table.render(report))
    rows = (row for result in report.results for row in result.rows)
    return 1 if any(row.contenders[RAPT].spellings.rejected for row in rows) else 0


def _require_backend(name: str) -> None:
    if name not in rapt.backends():
        raise UsageError(
            f"--backend: expected one that can run here ({', '.join(rapt.backends())}), "
            f"got {name!r}; 'rapt doctor' says why others cannot"
        )


def _set_threads(count: int) -> None:
    try:
        rapt.set_num_threads(count)
    except rapt.ArgumentError as error:
        raise UsageError(f"--threads: {error}") from error


def _measure(shapes: list[Shape], lineup: Lineup, seconds: float) -> Report:
    stopwatch = Stopwatch()
    results = []
    for number, shape in enumerate(shapes, 1):
        progress = partial(print, f"[{number}/{len(shapes)}] {shape.name}:", file=sys.stderr)
        results.append(measure_shape(shape, lineup, stopwatch, seconds, progress))

    notes = [*lineup.notes, *(note for result in results for note in _rejections(result))]
    if stopwatch.met_endless_spinning:
        notes.append(
            "Some threads never went idle, and may have slowed the other contenders down. "
            "OMP_WAIT_POLICY=active is one cause."
        )
    return Report(
        processor=system.processor_name(),
        threads=rapt.get_num_threads(),
        arrays=lineup.rapt.arrays.name,
        versions={contender.name: contender.version for contender in lineup.contenders},
        results=results,
        summary=summarise(results),
        notes=notes,
    )


def _rejections(result: ShapeResult) -> Iterator[str]:
    """Each wrong output of Rapt's, and the reasons of a peer that is left with no spelling."""
    for row in result.rows:
        for name, entry in row.contenders.items():
            if name == RAPT or entry.spellings.winner is None:
                for spelling, reason in entry.spellings.rejected.items():
                    yield f"{result.shape.name}, {row.dtype}: {name} ({spelling}) is out: {reason}"
