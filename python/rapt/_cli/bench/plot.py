"""A sweep as a picture. This module imports matplotlib."""

# matplotlib is optional, also where the types are checked.
# mypy: disable-error-code="import-not-found"

import io
import math
import statistics
from collections.abc import Sequence
from itertools import groupby

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from rapt._cli.bench.report import Report, SweepPoint
from rapt._cli.bench.table import machine, without_lengths

# Okabe and Ito's colours, which colour-blind readers can tell apart, each with a marker.
_LOOKS = {
    "rapt": ("#D55E00", "o"),
    "sdpa": ("#0072B2", "s"),
    "onnxruntime": ("#009E73", "^"),
    "openvino": ("#E69F00", "v"),
    "flex": ("#CC79A7", "D"),
}
_SETTINGS = {
    "svg.fonttype": "none",  # Text stays text.
    "svg.hashsalt": "rapt",  # The elements' ids are otherwise random.
    "font.sans-serif": ["DejaVu Sans"],  # Each piece of text repeats the list.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.9",
    "lines.markersize": 4,
    "text.parse_math": False,
}
_METADATA = {"svg": {"Date": None, "Creator": None}, "png": {"Software": None}}
# A log axis has no 0, and the system counts pages in batches, so smaller figures are noise.
_LEAST_MEGABYTES = 0.1


def render(report: Report, file_format: str) -> bytes:
    """Speed and memory side by side, in a row for each type."""
    rows = [list(points) for _, points in groupby(report.sweep, key=lambda point: point.dtype)]
    # Starting from the defaults keeps a user's matplotlibrc out of the picture.
    with style.context(["default", _SETTINGS]):
        figure = Figure(figsize=(10, 0.8 + 3.6 * len(rows)), layout="constrained")
        figure.suptitle(f"{machine(report)}\n{without_lengths(rows[0][0].shape)}")
        panels = figure.subplots(len(rows), 2, squeeze=False)
        for (speed, memory), points in zip(panels, rows, strict=True):
            _draw_speed(speed, points, report.versions)
            _draw_memory(memory, points)
        legend = {
            label: line
            for axes in panels[:, 0]
            for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
        content = io.BytesIO()
        figure.savefig(content, format=file_format, dpi=150, metadata=_METADATA[file_format])
    return content.getvalue()


def _draw_speed(axes: Axes, points: Sequence[SweepPoint], versions: dict[str, str]) -> None:
    lengths = [point.shape.q_len for point in points]
    _frame(axes, lengths, f"{points[0].dtype} speed: median and interquartile range", "GFLOP/s")
    for name in points[0].contenders:
        colour, marker = _LOOKS[name]
        low, median, high = zip(*(_rate_quartiles(point, name) for point in points), strict=True)
        axes.plot(lengths, median, color=colour, marker=marker, label=f"{name} {versions[name]}")
        axes.fill_between(lengths, low, high, color=colour, alpha=0.2, linewidth=0)
    peaks = [point.peak_flops_per_second.median / 1e9 for point in points]
    axes.plot(lengths, peaks, color="0.3", linestyle="--", marker="_", label="measured peak")
    bottom, top = axes.get_ylim()
    # Speeds often lie within one decade, which needs ticks between the powers of ten.
    steps = (1, 1.5, 2, 3, 4, 5, 7) if top < 20 * bottom else (1, 2, 5)
    axes.yaxis.set_major_locator(LogLocator(subs=steps))


def _rate_quartiles(point: SweepPoint, name: str) -> list[float]:
    """In GFLOP/s. NaN leaves a gap in a line."""
    seconds = point.contenders[name].seconds
    if seconds is None:
        return [math.nan] * 3
    quartiles = statistics.quantiles(seconds.values, n=4, method="inclusive")
    return [point.flops / 1e9 / each for each in reversed(quartiles)]


def _draw_memory(axes: Axes, points: Sequence[SweepPoint]) -> None:
    lengths = [point.shape.q_len for point in points]
    title = f"{points[0].dtype} peak memory beyond inputs and output"
    _frame(axes, lengths, title, f"MB (less than {_LEAST_MEGABYTES:g} is drawn at that)")
    sizes = {
        name: [_megabytes(point.contenders[name].peak_bytes) for point in points]
        for name in points[0].contenders
    }
    largest = max((x for each in sizes.values() for x in each if not math.isnan(x)), default=0)
    axes.set_ylim(0.7 * _LEAST_MEGABYTES, max(2 * largest, 10))
    for name, megabytes in sizes.items():
        colour, marker = _LOOKS[name]
        axes.plot(lengths, megabytes, color=colour, marker=marker)


def _megabytes(size_bytes: int | None) -> float:
    return math.nan if size_bytes is None else max(size_bytes / 1e6, _LEAST_MEGABYTES)


def _frame(axes: Axes, lengths: Sequence[int], title: str, unit: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel=unit)
    axes.set_title(title, fontsize="medium")
    axes.set_xlim(lengths[0] / 1.2, lengths[-1] * 1.2)
    axes.set_xticks(lengths, [_tokens(length) for length in lengths])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())


def _tokens(length: int) -> str:
    return f"{length // 1024}K" if length % 1024 == 0 else str(length)
