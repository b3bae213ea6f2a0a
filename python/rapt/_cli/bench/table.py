"""A report as text."""

from collections.abc import Iterable
from dataclasses import astuple
from itertools import groupby

from rapt._cli.bench.contender import OWN, RAPT
from rapt._cli.bench.first_call import FirstCallResult
from rapt._cli.bench.memory import MemoryResult
from rapt._cli.bench.results import (
    Entry,
    MaskResult,
    ModelResult,
    Report,
    Row,
    ShapeResult,
    Summary,
    SweepPoint,
)
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.work import FORWARD
from rapt._cli.text import columns, section

_SUMMARY_HEADINGS = (
    "work",
    "type",
    "shapes",
    "of limit",
    "speed-up",
    "lowest",
    "time / fp32",
    "time / plain",
)
_MEMORY_HEADINGS = ("type", "forward MB", "backward MB", "on")
_MASK_HEADINGS = ("mask", "tokens", "library", "ms", "spread", "speed-up", "peak MB", "as")
_MODEL_HEADINGS = ("type", "phase", "library", "ms", "spread", "speed-up")
_FIRST_CALL_HEADINGS = ("type", "kernels", "opening ms", "new variant ms", "repeated ms", "on")
_SWEEP_HEADINGS = (
    "tokens",
    "library",
    "ms",
    "spread",
    "GFLOP/s",
    "of peak",
    "speed-up",
    "peak MB",
    "as",
)


def machine(report: Report) -> str:
    host = f"{report.processor}, {report.threads} thread{'s' if report.threads > 1 else ''}"
    return f"{report.gpu}, driven by {host}" if report.gpu else host


def render(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    sections = [
        f"{machine(report)}\n{versions}; Rapt is given {report.arrays} arrays",
        *(_shape_section(result, on_gpu=bool(report.gpu)) for result in report.results),
    ]
    if report.summary:
        sections.append(_summary_section(report.summary))
    sections += [
        _memory_section(shape, results)
        for shape, results in groupby(report.memory, key=lambda result: result.shape)
    ]
    if report.masks:
        sections.append(_mask_section(report.masks))
    sections += [
        _model_section(shape, results)
        for shape, results in groupby(report.models, key=lambda result: result.shape)
    ]
    sections += [
        _first_call_section(shape, results)
        for shape, results in groupby(report.first_calls, key=lambda result: result.shape)
    ]
    sections += [
        _sweep_section(list(points))
        for _, points in groupby(report.sweep, key=lambda point: point.dtype)
    ]
    if report.notes:
        sections.append(section("Notes", report.notes))
    return "\n\n".join(sections)


def _shape_section(result: ShapeResult, *, on_gpu: bool) -> str:
    unit, flops_per_unit = ("TFLOP/s", 1e12) if on_gpu else ("GFLOP/s", 1e9)
    headings = ("type", "library", "ms", "spread", unit, "GB/s", "of limit", "speed-up", "as")
    peak, bandwidth = result.peak_flops_per_second, result.bandwidth_bytes_per_second
    rates = (
        f"peak {peak.median / flops_per_unit:.0f} {unit} (spread {peak.spread:.0%}), "
        f"bandwidth {bandwidth.median / 1e9:.1f} GB/s, {len(peak.values)} rounds"
    )
    cells = [
        line
        for row in result.rows
        for line in _row_cells(row, result.shape, flops_per_unit, on_gpu=on_gpu)
    ]
    work = "" if result.work == FORWARD.kind(result.shape) else f"; {result.work}"
    return section(
        f"{result.shape}{work}", [rates, *columns([headings, *cells], right=range(2, 8))]
    )


def _row_cells(
    row: Row, shape: Shape, flops_per_unit: float, *, on_gpu: bool
) -> list[tuple[str, ...]]:
    def figures(seconds: float, spread: str) -> tuple[str, ...]:
        rates = (f"{x / seconds:.1f}" for x in (row.flops / flops_per_unit, row.bytes / 1e9))
        return _milliseconds(seconds), spread, *rates

    limit = row.limit
    lines = [(row.dtype, "limit", *figures(limit.seconds, ""), "", "", f"set by {limit.set_by}")]
    for name, entry in row.contenders.items():
        if entry.seconds is None:
            lines.append(("", name, "-", "", "", "", "", "", "no correct spelling"))
            continue
        seconds, spelling = entry.seconds.median, _spelling(entry, shape)
        # A GPU's peers use different generations of its instructions, so each is a yardstick.
        if on_gpu and name in row.speedups:
            spelling += f"; rapt has {_times(row.speedups[name])} its speed"
        lines.append(
            (
                "",
                name,
                *figures(seconds, f"{entry.seconds.spread:.0%}"),
                _percent(limit.seconds / seconds),
                _times(row.speedup) if name == RAPT else "",
                f"{row.backend}, {spelling}" if name in OWN else spelling,
            )
        )
    return lines


def _summary_section(summaries: list[Summary]) -> str:
    cells = [
        (
            summary.work,
            summary.dtype,
            str(summary.shapes),
            _percent(summary.share_of_limit),
            _times(summary.speedup),
            _times(summary.lowest_speedup),
            _times(summary.time_over_fp32),
            _times(summary.time_over_plain),
        )
        for summary in summaries
    ]
    title = "Rapt's geometric means (the speed-up is over each shape's fastest peer)"
    return section(title, columns([_SUMMARY_HEADINGS, *cells], right=range(2, 8)))


def _memory_section(shape: Shape, results: Iterable[MemoryResult]) -> str:
    cells = [
        (
            result.dtype,
            f"{result.forward_bytes / 1e6:.1f}",
            f"{result.backward_bytes / 1e6:.1f}",
            result.backend,
        )
        for result in results
    ]
    meaning = "peak resident memory beyond the inputs, the output and the gradients"
    lines = columns([_MEMORY_HEADINGS, *cells], right=(1, 2))
    return section(f"{shape}; memory", [meaning, *lines])


def _mask_section(results: list[MaskResult]) -> str:
    cells: list[tuple[str, ...]] = []
    for result in results:
        peak = "-" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:.1f}"
        for name, entry in result.contenders.items():
            is_own = name == RAPT
            mask = (str(result.shape.variant), str(result.shape.q_len)) if is_own else ("", "")
            if entry.seconds is None:
                cells.append((*mask, name, "-", "", "", "", "see the notes"))
                continue
            time = _milliseconds(entry.seconds.median), f"{entry.seconds.spread:.0%}"
            own = (_times(result.speedup), peak) if is_own else ("", "")
            cells.append((*mask, name, *time, *own, _spelling(entry, result.shape)))
    lines = columns([_MASK_HEADINGS, *cells], right=(1, 3, 4, 5, 6))
    return section("Building a block mask from its function", lines)


def _model_section(shape: Shape, results: Iterable[ModelResult]) -> str:
    cells: list[tuple[str, ...]] = []
    for result in results:
        for name, entry in result.contenders.items():
            case = (result.dtype, result.phase) if name == RAPT else ("", "")
            if entry.seconds is None:
                cells.append((*case, name, "-", "", "see the notes"))
                continue
            time = _milliseconds(entry.seconds.median), f"{entry.seconds.spread:.0%}"
            cells.append((*case, name, *time, _times(result.speedup) if name == RAPT else ""))
    meaning = f"a Llama in Transformers reads {shape.q_len} tokens, and then one more"
    lines = columns([_MODEL_HEADINGS, *cells], right=(3, 4, 5))
    return section(f"{shape}; model", [meaning, *lines])


def _first_call_section(shape: Shape, results: Iterable[FirstCallResult]) -> str:
    cells = [
        (dtype, kernels, *map(_milliseconds, astuple(calls)), result.backend)
        for result in results
        for dtype, kernels, calls in (
            (result.dtype, "cold", result.cold),
            ("", "from disk", result.from_disk),
        )
    ]
    meaning = "a new process opens with another variant, and then calls this one twice"
    lines = columns([_FIRST_CALL_HEADINGS, *cells], right=(2, 3, 4))
    return section(f"{shape}; first-call", [meaning, *lines])


def _sweep_section(points: list[SweepPoint]) -> str:
    cells = [line for point in points for line in _sweep_cells(point)]
    meaning = "peak MB is resident memory beyond the inputs and the output, in a new process"
    lines = columns([_SWEEP_HEADINGS, *cells], right=(0, *range(2, 8)))
    title = f"sweep: {points[0].shape.without_lengths()}; {points[0].dtype}"
    return section(title, [meaning, *lines])


def _sweep_cells(point: SweepPoint) -> list[tuple[str, ...]]:
    peak = point.peak_flops_per_second
    rate = f"{peak.spread:.0%}", f"{peak.median / 1e9:.1f}"
    lines: list[tuple[str, ...]] = [(str(point.shape.q_len), "peak", "", *rate)]
    for name, entry in point.contenders.items():
        if entry.seconds is None:
            lines.append(("", name, "-", "", "", "", "", "", "see the notes"))
            continue
        seconds, spelling = entry.seconds.median, str(entry.spellings.winner)
        lines.append(
            (
                "",
                name,
                _milliseconds(seconds),
                f"{entry.seconds.spread:.0%}",
                f"{point.flops / 1e9 / seconds:.1f}",
                _percent(entry.share_of_peak),
                _times(point.speedup) if name == RAPT else "",
                "-" if entry.peak_bytes is None else f"{entry.peak_bytes / 1e6:.1f}",
                f"{point.backend}, {spelling}" if name == RAPT else spelling,
            )
        )
    return lines


def _spelling(entry: Entry, shape: Shape) -> str:
    """Functions are what a library may compile, so with them the first call is shown too."""
    winner = str(entry.spellings.winner)
    if shape.variant is None:
        return winner
    return f"{winner}; first call {entry.spellings.first_seconds[winner]:.2f} s"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-3 else 4}f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
