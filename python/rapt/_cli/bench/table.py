"""A report as text. Each line of a table is a dict of its cells, by their headings."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from rapt._cli.bench import report
from rapt._cli.bench.contenders import PLAIN, RAPT
from rapt._cli.bench.problems import FORWARD, Shape
from rapt._cli.text import columns, section

_Line = dict[str, str]

_FLUSH_LEFT = {"work", "type", "library", "mask", "phase", "kernels", "as", "on"}
_SEE_THE_NOTES = "see the notes"


def render(whole: report.Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in whole.versions.items())
    sections = [f"{machine(whole)}\n{versions}; Rapt is given {whole.arrays} arrays"]
    sections += [_shape(result, on_gpu=bool(whole.gpu)) for result in whole.results]
    sections += [_summary(whole.summary)] if whole.summary else []
    sections += [_memory(*group) for group in groupby(whole.memory, lambda x: x.shape)]
    sections += [_masks(whole.masks)] if whole.masks else []
    sections += [_model(*key, x) for key, x in groupby(whole.models, lambda x: (x.shape, x.work))]
    sections += [_first_calls(*group) for group in groupby(whole.first_calls, lambda x: x.shape)]
    sections += [_sweep(list(points)) for _, points in groupby(whole.sweep, lambda x: x.dtype)]
    sections += [section("Notes", whole.notes)] if whole.notes else []
    return "\n\n".join(sections)


def machine(whole: report.Report) -> str:
    host = f"{whole.processor}, {whole.threads} thread{'s' if whole.threads > 1 else ''}"
    return f"{whole.gpu}, driven by {host}" if whole.gpu else host


def without_lengths(shape: Shape) -> str:
    """What the shapes of a sweep share."""
    return (
        f"batch {shape.batch}, heads {shape.heads}/{shape.kv_heads}, "
        f"head size {shape.head_size}, {'causal' if shape.causal else 'no mask'}"
    )


def _title(shape: Shape, work: str) -> str:
    return (
        f"{shape.name}: batch {shape.batch}, heads {shape.heads}/{shape.kv_heads}, "
        f"{shape.q_len} x {shape.kv_len}, head size {shape.head_size}"
        + (", causal" if shape.causal else "")
        + (f", {shape.variant} as a function" if shape.variant else "")
        + ("" if work == FORWARD.kind(shape) else f"; {work}")
    )


def _table(title: str, meaning: str | None, headings: str, lines: Iterable[_Line]) -> str:
    names = headings.split(", ")
    cells = [names, *([line.get(name, "") for name in names] for line in lines)]
    right = [index for index, name in enumerate(names) if name not in _FLUSH_LEFT]
    return section(title, [*([meaning] if meaning else []), *columns(cells, right=right)])


def _contenders(
    entries: Mapping[str, report.Entry], shape: Shape, speedup: float | None, backend: str = ""
) -> Iterator[tuple[_Line, float | None]]:
    """The cells that all tables of times share, and the median, for each contender."""
    for name, entry in entries.items():
        if entry.seconds is None:
            yield {"library": name, "ms": "-", "as": _SEE_THE_NOTES}, None
            continue
        spelling = str(entry.spellings.winner)
        if shape.variant:  # A library may compile functions, so their first call is shown too.
            spelling += f"; first call {entry.spellings.first_seconds[spelling]:.2f} s"
        line = {
            "library": name,
            "ms": _milliseconds(entry.seconds.median),
            "spread": _percent(entry.seconds.spread),
            "speed-up": _times(speedup) if name == RAPT else "",
            "as": f"{backend}, {spelling}" if backend and name in (RAPT, PLAIN) else spelling,
        }
        yield line, entry.seconds.median


def _shape(result: report.ShapeResult, *, on_gpu: bool) -> str:
    unit, flops_per_unit = ("TFLOP/s", 1e12) if on_gpu else ("GFLOP/s", 1e9)

    def rates(row: report.Row, seconds: float) -> _Line:
        flops, traffic = row.flops / flops_per_unit, row.bytes / 1e9
        return {unit: f"{flops / seconds:.1f}", "GB/s": f"{traffic / seconds:.1f}"}

    lines = []
    for row in result.rows:
        least, reason = row.limit.seconds, f"set by {row.limit.set_by}"
        limit = {"type": row.dtype, "library": "limit", "ms": _milliseconds(least), "as": reason}
        lines.append(limit | rates(row, least))
        for line, seconds in _contenders(row.contenders, result.shape, row.speedup, row.backend):
            if seconds is None:
                line["as"] = "no correct spelling"
            elif line["library"] == PLAIN and row.time_over_plain:
                # It may do far less work than the row counts, so it has no rates.
                line["as"] += f"; Rapt takes {_times(row.time_over_plain)} its time"
            else:
                line |= rates(row, seconds) | {"of limit": _percent(least / seconds)}
            # A GPU's peers use different generations of its instructions, so each is a yardstick.
            if on_gpu and line["library"] in row.speedups:
                line["as"] += _against(row.speedups[line["library"]])
            lines.append(line)
    peak, bandwidth = result.peak_flops_per_second, result.bandwidth_bytes_per_second
    meaning = (
        f"peak {peak.median / flops_per_unit:.0f} {unit} (spread {peak.spread:.0%}), "
        f"bandwidth {bandwidth.median / 1e9:.1f} GB/s, {len(peak.values)} rounds"
    )
    headings = f"type, library, ms, spread, {unit}, GB/s, of limit, speed-up, as"
    return _table(_title(result.shape, result.work), meaning, headings, lines)


def _summary(summaries: list[report.Summary]) -> str:
    lines = [
        {
            "work": each.work,
            "type": each.dtype,
            "shapes": str(each.shapes),
            "of limit": _percent(each.share_of_limit),
            "speed-up": _times(each.speedup),
            "lowest": _times(each.lowest_speedup),
            "time / fp32": _times(each.time_over_fp32),
            "time / plain": _times(each.time_over_plain),
        }
        for each in summaries
    ]
    title = "Rapt's geometric means (the speed-up is over each shape's fastest peer)"
    return _table(title, None, ", ".join(lines[0]), lines)


def _memory(shape: Shape, results: Iterable[report.MemoryResult]) -> str:
    lines = [
        {
            "type": result.dtype,
            "forward MB": _megabytes(result.forward_bytes),
            "backward MB": _megabytes(result.backward_bytes),
            "JVP MB": _megabytes(result.jvp_bytes),
            "penalty MB": _megabytes(result.penalty_bytes),
            "on": result.backend,
        }
        for result in results
    ]
    meaning = "peak resident memory beyond the inputs, the output and the derivatives"
    return _table(_title(shape, "memory"), meaning, ", ".join(lines[0]), lines)


def _masks(results: list[report.MaskResult]) -> str:
    lines = []
    for result in results:
        (own, seconds), *peers = _contenders(result.contenders, result.shape, result.speedup)
        own |= {"mask": str(result.shape.variant), "tokens": str(result.shape.q_len)}
        own["peak MB"] = _megabytes(result.peak_bytes) if seconds else ""
        lines += [own, *(line for line, _ in peers)]
    headings = "mask, tokens, library, ms, spread, speed-up, peak MB, as"
    return _table("Building a block mask from its function", None, headings, lines)


def _model(shape: Shape, work: str, results: Iterable[report.ModelResult]) -> str:
    lines = []
    for result in results:
        for line, seconds in _contenders(result.contenders, shape, result.speedup):
            if line["library"] == RAPT:
                line |= {"type": result.dtype, "phase": result.phase}
            elif seconds and result.speedups:
                line["as"] += _against(result.speedups[line["library"]])
            lines.append(line)
    meaning = f"a Llama in Transformers; generation is each token after the first {shape.q_len}"
    headings = "type, phase, library, ms, spread, speed-up, as"
    return _table(_title(shape, work), meaning, headings, lines)


def _first_calls(shape: Shape, results: Iterable[report.FirstCallResult]) -> str:
    lines = [
        {
            "type": result.dtype if kernels == "cold" else "",
            "kernels": kernels,
            "opening ms": _milliseconds(calls.opening),
            "new variant ms": _milliseconds(calls.new_variant),
            "repeated ms": _milliseconds(calls.repeated),
            "on": result.backend,
        }
        for result in results
        for kernels, calls in (("cold", result.cold), ("from disk", result.from_disk))
    ]
    meaning = "a new process opens with another variant, and then calls this one twice"
    return _table(_title(shape, "first-call"), meaning, ", ".join(lines[0]), lines)


def _sweep(points: list[report.SweepPoint]) -> str:
    lines = []
    for point in points:
        peak, shape = point.peak_flops_per_second, point.shape
        rate = {"spread": _percent(peak.spread), "GFLOP/s": f"{peak.median / 1e9:.1f}"}
        lines.append({"tokens": str(shape.q_len), "library": "peak", **rate})
        for line, seconds in _contenders(point.contenders, shape, point.speedup, point.backend):
            if seconds:
                entry = point.contenders[line["library"]]
                line["GFLOP/s"] = f"{point.flops / 1e9 / seconds:.1f}"
                line["of peak"] = _percent(entry.share_of_peak)
                line["peak MB"] = _megabytes(entry.peak_bytes)
            lines.append(line)
    meaning = "peak MB is resident memory beyond the inputs and the output, in a new process"
    headings = "tokens, library, ms, spread, GFLOP/s, of peak, speed-up, peak MB, as"
    title = f"sweep: {without_lengths(points[0].shape)}; {points[0].dtype}"
    return _table(title, meaning, headings, lines)


def _against(speedup: float) -> str:
    return f"; rapt has {_times(speedup)} its speed"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-3 else 4}f}"


def _megabytes(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else f"{size_bytes / 1e6:.1f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
