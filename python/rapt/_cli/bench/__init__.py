"""`rapt bench`: Rapt's speed beside its installed peers and the machine's limits."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial

import rapt
from rapt._cli import system
from rapt._cli.arguments import Subparsers, UsageError
from rapt._cli.bench import options, table
from rapt._cli.bench.contender import OWN
from rapt._cli.bench.first_call import FirstCallResult, measure_first_call
from rapt._cli.bench.lineup import Lineup, assemble, open_device
from rapt._cli.bench.masks import measure_mask
from rapt._cli.bench.measure import measure_shape
from rapt._cli.bench.memory import MemoryResult, measure_memory
from rapt._cli.bench.plot_file import PlotFile
from rapt._cli.bench.results import (
    Entry,
    MaskResult,
    ModelResult,
    Report,
    ShapeResult,
    SweepPoint,
    summarise,
)
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.sweep import measure_sweep
from rapt._cli.bench.work import FIRST_CALL, FORWARD, MASK, MEMORY, MODEL, SWEEP, Work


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
    plot = None if arguments.plot is None else PlotFile(arguments.plot)
    if arguments.backend is not None:
        _require_backend(arguments.backend)
    if arguments.threads is not None:
        _set_threads(arguments.threads)
    threads = rapt.get_num_threads()
    shapes = [shape for _, shape in jobs]
    lineup = assemble(
        arguments.peer, arguments.dtype, threads, arguments.backend, works, shapes, device
    )

    report = _measure(jobs, lineup, options.requested_seconds(arguments))
    print(json.dumps(asdict(report), indent=2) if arguments.json else table.render(report))
    if plot is not None:  # After the figures, which a full disk should not cost.
        plot.draw(report)
    return 1 if _has_wrong_result(report) else 0


def _has_wrong_result(report: Report) -> bool:
    cases = _cases(report.results, report.masks, report.models, report.sweep)
    entries = (entry for _, name, entry in cases if name in OWN)
    return any(entry.spellings.rejected for entry in entries) or any(
        result.fault for results in (report.memory, report.first_calls) for result in results
    )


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


def _measure(jobs: list[tuple[Work, Shape]], lineup: Lineup, seconds: float) -> Report:
    device = lineup.device
    results = []
    memory: list[MemoryResult] = []
    masks = []
    models: list[ModelResult] = []
    first_calls: list[FirstCallResult] = []
    sweep: list[SweepPoint] = []
    notes = list(lineup.notes)
    if lengths := [shape for work, shape in jobs if work is SWEEP]:
        progress = partial(print, f"{SWEEP.name}:", file=sys.stderr)
        sweep, sweep_notes = measure_sweep(lengths, lineup.on(lengths[0], SWEEP), seconds, progress)
        notes += sweep_notes
    jobs = [(work, shape) for work, shape in jobs if work is not SWEEP]
    for number, (work, shape) in enumerate(jobs, 1):
        label = shape.name if work is FORWARD else f"{shape.name}, {work.name}"
        progress = partial(print, f"[{number}/{len(jobs)}] {label}:", file=sys.stderr)
        entrants = lineup.on(shape, work)
        if work is MEMORY:
            for dtype in lineup.dtypes:
                progress(f"measuring {dtype.name} in a new process")
                memory.append(measure_memory(shape, dtype, lineup.rapt.backend))
        elif work is FIRST_CALL:
            for dtype in lineup.dtypes:
                progress(f"measuring {dtype.name} in two new processes")
                first_calls.append(
                    measure_first_call(shape, dtype, lineup.rapt.backend, device.place)
                )
        elif work is MASK:
            masks.append(measure_mask(shape, entrants, device.timer, seconds, progress))
        elif work is MODEL:
            from rapt._cli.bench.model import measure_model

            models += measure_model(shape, entrants, device.timer, seconds, progress)
        else:
            results.append(measure_shape(shape, work, entrants, seconds, progress))

    notes += _rejections(_cases(results, masks, models, sweep))
    notes += _faults(MEMORY, memory)
    notes += _faults(FIRST_CALL, first_calls)
    notes += device.notes()
    return Report(
        processor=system.processor_name(),
        gpu=device.gpu_name,
        threads=rapt.get_num_threads(),
        arrays=lineup.rapt.arrays.name,
        versions={contender.name: contender.version for contender in lineup.contenders},
        results=results,
        summary=summarise(results),
        memory=memory,
        masks=masks,
        models=models,
        first_calls=first_calls,
        sweep=sweep,
        notes=notes,
    )


def _faults(work: Work, results: Iterable[MemoryResult | FirstCallResult]) -> Iterator[str]:
    for result in results:
        if result.fault:
            yield f"{result.shape.name}, {work.name}, {result.dtype}: rapt is wrong: {result.fault}"


def _cases(
    results: list[ShapeResult],
    masks: list[MaskResult],
    models: list[ModelResult],
    sweep: list[SweepPoint],
) -> Iterator[tuple[str, str, Entry]]:
    """Every timed entry, after the words for its case and the name of its contender."""
    for result in results:
        for row in result.rows:
            for name, entry in row.contenders.items():
                yield f"{result.shape.name}, {result.work}, {row.dtype}", name, entry
    for mask in masks:
        for name, entry in mask.contenders.items():
            yield f"{mask.shape.name}, {MASK.name}", name, entry
    for model in models:
        for name, entry in model.contenders.items():
            yield f"{model.shape.name}, {model.phase}, {model.dtype}", name, entry
    for point in sweep:
        for name, entry in point.contenders.items():
            yield f"{point.shape.name}, {point.dtype}", name, entry


def _rejections(cases: Iterator[tuple[str, str, Entry]]) -> Iterator[str]:
    """Each wrong result of Rapt's, and the reasons of a peer that is left with no spelling."""
    for case, name, entry in cases:
        if name in OWN or entry.spellings.winner is None:
            for spelling, reason in entry.spellings.rejected.items():
                yield f"{case}: {name} ({spelling}) is out: {reason}"
