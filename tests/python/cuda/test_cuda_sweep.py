"""The tiling table, and the tools that fill it and stress the kernels."""

import json
import math
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import gpu_ladder
import gpu_stress
import kernel_counts
import pytest
import sweep_tilings
import torch
from on_gpu import children, command_line, trials
from on_gpu.cases import (
    FAMILIES,
    GRADIENTS,
    HEAD_SIZES,
    OPTIONS,
    SCALES,
    Case,
    Sizes,
    groups_of_cases,
)
from on_gpu.ladder import RUNGS
from on_gpu.machine import open_machine
from on_gpu.sweep import Journal, Sweep
from on_gpu.workload import Workload
from scripted_trials import ScriptedTrials, report_then, tick

import rapt
from rapt import _native
from support.manual import ROOT

STAND_IN = Path(os.environ["RAPT_CUDA_DRIVER"])
TABLE = ROOT / "src/cuda/plan/tiling_table.txt"
H100 = 90
FORWARD = Case("forward", 32, "plain")
# Every kernel, and every kind of extra.
CASES = [
    Case(kernel, 32, list(OPTIONS)[n % 3]) for n, kernel in enumerate(FAMILIES["sm80"].kernels)
]
HOPPER = Case("forward", 64, "plain", "sm90")
CASES += [HOPPER, replace(HOPPER, kernel="all_gradients")]
if "RAPT_TEST_MATRIX" in os.environ:
    for group in groups_of_cases("sm90", FAMILIES["sm90"].kernels, (64, 192), list(OPTIONS)):
        CASES += [case for case in group if case not in CASES]


@pytest.fixture(autouse=True)
def _own_table():
    children.preload(command_line.SLOW_IMPORTS)
    _native.use_tiling_table("")
    yield
    _native.use_tiling_table(TABLE.read_text())


def kernel(
    name="forward", sizes=(64, 64), options=(), architecture=H100, cache="bfloat16", family="sm80"
):
    return _native.CudaKernel(architecture, name, "bfloat16", cache, *sizes, options, family)


def shapes_taken_from(table):
    """Each row's own shape, and the one that its kernel takes under this table."""
    _native.use_tiling_table(table)
    rows = [line.partition("#")[0].split() for line in table.splitlines()]
    for architecture, name, key_size, value_size, extras, *shape in filter(None, rows):
        sizes, family = (int(key_size), int(value_size)), "sm80" if len(shape) == 3 else "sm90"
        named = kernel(name, sizes, OPTIONS[extras], int(architecture), family=family)
        yield tuple(map(int, shape)), named.shape


# The table


def test_each_row_of_the_table_is_taken():
    assert all(own == taken for own, taken in shapes_taken_from(TABLE.read_text()))


@pytest.mark.parametrize(
    ("extras", "served"),
    [
        ("plain", [(), ("paged",)]),
        ("masks", [("key_mask",), ("blocks", "paged")]),
        ("score_terms", [("alibi",), ("bias", "key_mask"), ("dropout",)]),
    ],
)
def test_a_row_serves_its_own_kernel_whatever_the_paging_and_the_cache(extras, served):
    unserved = [kernel(options=options) for name, options in OPTIONS.items() if name != extras]
    options = served[0]
    unserved += [kernel("query_gradients", options=options), kernel("forward", (64, 96), options)]
    unserved += [kernel("forward", (32, 64), options), kernel(options=options, architecture=80)]
    before = [each.shape for each in unserved]
    shape = next(x for x in reversed(kernel().legal_shapes) if x not in before)

    _native.use_tiling_table(f"# A GPU\n\n90\tforward 64 64 {extras} {' '.join(map(str, shape))} #")
    assert {kernel(options=options).shape for options in served} == {shape}
    assert kernel(sizes=(40, 56), options=options, cache="int8").shape == shape
    assert [each.shape for each in unserved] == before


def test_each_family_has_its_own_row_and_takes_any_of_its_legal_shapes():
    older = kernel().legal_shapes[-1]
    for shape in HOPPER.native(H100).legal_shapes:
        table = f"{replace(HOPPER, family='sm80').row(H100, older)}\n{HOPPER.row(H100, shape)}"
        assert list(shapes_taken_from(table)) == [(older, older), (shape, shape)]


def test_a_shape_that_the_kernel_cannot_have_is_never_taken():
    usual = FORWARD.native(H100).shape
    with pytest.raises(ValueError, match=r"\(3, 1, 48\) is not legal"):
        FORWARD.force(H100, (3, 1, 48))
    assert FORWARD.native(H100).shape == usual


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("90 forward 64 64 plain 4 1", "expected an architecture, a kernel"),
        ("90 forward 64 64 plain 4 1 16 2", "expected an architecture, a kernel"),
        ("90 forward 64 64 plain 8 1 128 2 240 1", "expected an architecture, a kernel"),
        ("90 forward 64 64 plain 8 1 128 2 240 1 2", "expected an architecture, a kernel"),
        ("90 forward 64 64 paged 4 1 16", "expected an architecture, a kernel"),
        ("90a forward 64 64 plain 4 1 16", "expected an architecture, a kernel"),
        ("90 forward 64 64 plain 4 1 99999999999", "expected an architecture, a kernel"),
        ("90 merge_splits 64 64 plain 4 1 16", "the kernel is 'merge_splits'"),
        ("90 forward 64 64 plain 4 1 32", "a second row"),
    ],
)
def test_a_bad_row_is_named_and_changes_nothing(row, words):
    usual = kernel().shape
    with pytest.raises(rapt.ArgumentError, match=words):
        _native.use_tiling_table(f"90 forward 64 64 plain 4 1 16\n{row}")
    assert kernel().shape == usual != (4, 1, 16)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"architecture": 75}, "the architecture is 75"),
        ({"sizes": (64, 260)}, "a head size is 260"),
        ({"sizes": (0, 64)}, "a head size is 0"),
        ({"cache": "float16"}, "the cache is float16"),
        ({"options": ["causal"]}, "an option is 'causal'"),
        ({"family": "sm100"}, "the family is 'sm100'"),
        ({"family": "sm90", "architecture": 80}, "the architecture is 80"),
        ({"name": "all_gradients"}, "sm80 has no all_gradients"),
        ({"name": "all_gradients", "family": "sm90", "sizes": (256, 256)}, "sm90 has no all_"),
    ],
)
def test_names_that_describe_no_kernel_are_refused(names, words):
    with pytest.raises(rapt.ArgumentError, match=words):
        kernel(**names)


# The trials


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_check_runs_the_very_kernel_that_was_named_and_forced(case, tmp_path, monkeypatch):
    named = case.native(H100)
    shape = next(x for x in reversed(named.legal_shapes) if x != named.shape)
    list(trials.Trials(H100, STAND_IN).check(case, shape))
    used_by_calls = Path(os.environ["RAPT_CACHE_DIR"])
    monkeypatch.setenv("RAPT_CACHE_DIR", str(tmp_path))
    named.precompile()
    (cubin,) = tmp_path.iterdir()
    assert (used_by_calls / cubin.name).exists()


def workload_of(case, sizes=None):
    return Workload(case, sizes or SCALES[case.kernel].rehearsed, open_machine(STAND_IN))


@pytest.mark.parametrize("name", ["forward", "key_gradients", "decode_wide"])
def test_the_oracle_accepts_a_peer_but_not_one_wrong_row(name):
    """So the peer also computes what Rapt is asked to."""
    case = Case(name, 32, "plain")
    workload = workload_of(case, Sizes(1, 4, 2, 3 if case.is_decoding else 40, 40))
    results = workload.peer("flash")()
    workload.check(results)
    results["v" if name in GRADIENTS else "out"][0, 1, 1] *= -1
    with pytest.raises(AssertionError, match="is off by"):
        workload.check(results)


def test_a_result_that_the_kernel_leaves_unwritten_is_wrong():
    workload = workload_of(FORWARD)
    _, read = workload.bind()
    with pytest.raises(AssertionError, match="differs in isnan"):
        workload.check(read())


def test_the_stress_notices_one_changed_bit(monkeypatch):
    results_of, flips = trials._results_of, iter([0, 0, 0, 1])

    def flipped(workload):
        results = results_of(workload)
        results["out"].view(torch.int16)[0, 3, 1, 5] ^= next(flips)
        return results

    monkeypatch.setattr(trials, "_results_of", flipped)
    with pytest.raises(AssertionError, match="the bits of out changed in repeat 2"):
        list(trials.Trials(H100, STAND_IN).repeat(FORWARD, 2))


def test_spills_and_remarks_are_read_from_the_assemblers_log():
    log = "16 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads\nUsed 255 registers"
    found = {"registers": 255, "spilled_bytes": 12, "c75_messages": 0}
    assert kernel_counts.resources_in(log) == found
    log += "\nptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are"
    assert kernel_counts.resources_in(log) == found | {"c75_messages": 1}
    with pytest.raises(ValueError, match="counts no registers"):
        kernel_counts.resources_in("")


# The children


def test_a_child_that_crashes_or_raises_costs_only_itself():
    fates = {
        "crash": ("begun", "ended by signal 9 (Killed)"),
        "exit": ("begun", "ended early, with exit status 3"),
        "wrong": ("begun", "AssertionError: out is off by 1"),
        "none": ("done", None),
    }
    tasks = ((fate, partial(report_then, fate)) for fate in fates)
    outcomes = dict(children.run_each(tasks, jobs=2, seconds=300))
    assert outcomes == {fate: children.Outcome(*outcome) for fate, outcome in fates.items()}


def test_a_child_that_hangs_is_stopped():
    assert children.run_alone(partial(report_then, "hang"), 1).failure.startswith("stopped at")


def test_a_child_that_reports_progress_may_outlast_its_limit():
    assert children.run_alone(partial(tick, 40, 0.1), 3) == children.Outcome(39, None)


# The sweep


def scripted_sweep(folder, script, setup=None, deadline=math.inf, most_shapes=None):
    journal = Journal(folder / "sweep.jsonl", setup or {})
    return Sweep(script, journal, 2, 300, deadline, most_shapes)


def test_a_shape_that_spills_or_is_wrong_or_crashes_cannot_win(tmp_path):
    shapes = scripted_sweep(tmp_path, ScriptedTrials()).shapes(FORWARD)[:7]
    _, spilling, broken, wrong, crashing, slower, best = shapes
    fates = {("compile", spilling): "spill", ("compile", broken): "crash"}
    fates |= {("check", wrong): "wrong", ("time", crashing): "crash"}
    seconds = dict.fromkeys(shapes[1:5], 0.1) | {slower: 0.6, best: 0.5, "flash": 0.25}
    sweep = scripted_sweep(tmp_path, ScriptedTrials(fates, seconds), most_shapes=7)
    sweep.run([FORWARD])

    assert sweep.is_finished(FORWARD)
    assert [failure.partition(", in its ")[2] for failure in sweep.failures(FORWARD)] == [
        "compile: ended by signal 9 (Killed)",
        "check: AssertionError: out is off by 1",
        "time: ended by signal 9 (Killed)",
    ]
    assert list(shapes_taken_from(sweep.row(FORWARD))) == [(best, best)]


def test_a_shape_whose_products_are_serialised_is_neither_checked_nor_timed(tmp_path):
    present, serialised, best = scripted_sweep(tmp_path, ScriptedTrials()).shapes(HOPPER)[:3]
    script = ScriptedTrials({("compile", serialised): "serialise"}, {serialised: 0.1, best: 0.5})
    sweep = scripted_sweep(tmp_path, script, most_shapes=3)
    sweep.run([HOPPER])
    assert sweep.journal.get("check", HOPPER, present)
    assert not sweep.journal.get("check", HOPPER, serialised)
    assert list(shapes_taken_from(sweep_tilings.table_of(sweep, "A GPU"))) == [(best, best)]


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_the_shapes_that_are_timed_include_each_change_of_one_value(tmp_path, head_size):
    case = replace(HOPPER, head_size=head_size)
    sweep = scripted_sweep(tmp_path, ScriptedTrials(), most_shapes=sweep_tilings.MOST_SHAPES)
    present, *others = sweep.shapes(case)
    legal = case.native(H100).legal_shapes
    assert present == case.native(H100).shape
    assert {x for x in legal if sum(a != b for a, b in zip(x, present, strict=True)) == 1} <= set(
        others
    )
    assert {x[:3] for x in others} == {x[:3] for x in legal}


@pytest.mark.parametrize(
    ("both_fates", "rivals_seconds", "winner"), [(None, 0.99, 0), ("spill", 0.9, 1)]
)
def test_the_present_shape_is_the_one_to_beat(tmp_path, both_fates, rivals_seconds, winner):
    shapes = scripted_sweep(tmp_path, ScriptedTrials()).shapes(FORWARD)
    fates = {("compile", shape): both_fates for shape in shapes}
    script = ScriptedTrials(fates, {shapes[1]: rivals_seconds})
    sweep = scripted_sweep(tmp_path, script, most_shapes=2)
    sweep.run([FORWARD])
    assert list(shapes_taken_from(sweep.row(FORWARD))) == [(shapes[winner],) * 2]


def test_a_sweep_resumes_where_it_was_cut_off_but_only_on_the_same_setup(tmp_path):
    resume = partial(scripted_sweep, tmp_path, ScriptedTrials(), most_shapes=2)
    late = resume(deadline=0)
    late.run([FORWARD])
    assert not late.is_finished(FORWARD)

    resume().run([FORWARD])
    journal = tmp_path / "sweep.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:3]) + lines[3][:20])
    assert not resume().is_finished(FORWARD)
    resume().run([FORWARD])
    assert journal.read_text().splitlines(keepends=True) == lines
    assert resume().is_finished(FORWARD)
    assert not resume({"gpu": "another"}).is_finished(FORWARD)


def test_a_wrong_shape_fails_the_sweep_but_the_winner_is_written(tmp_path, monkeypatch):
    present, wrong = scripted_sweep(tmp_path, ScriptedTrials(), most_shapes=2).shapes(FORWARD)
    script = ScriptedTrials({("check", wrong): "wrong"}, {wrong: 0.1})
    monkeypatch.setattr(command_line, "start", lambda arguments: (script, {}, [[FORWARD]]))
    monkeypatch.setattr(command_line, "in_words", lambda setup: "A GPU")
    assert sweep_tilings.main(["--folder", str(tmp_path), "--shapes", "2"]) == 1
    assert list(shapes_taken_from((tmp_path / "tilings.txt").read_text())) == [(present, present)]


def test_a_rehearsed_sweep_writes_winners_that_the_table_takes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "cuda"))  # The Makefile puts a real NVRTC there.
    arguments = f"--kernels forward --extras plain --rehearse {STAND_IN}".split()
    assert sweep_tilings.main([*arguments, "--folder", str(tmp_path)]) == 0
    entries = list(map(json.loads, (tmp_path / "sweep.jsonl").read_text().splitlines()))
    assert [entry["trial"] for entry in entries] == ["compile"] * 2 + ["check"] * 2 + ["time"] * 4
    assert entries[0]["registers"] > 0
    assert entries[0]["setup"]["torch"] == torch.__version__
    peers = {entry["contender"]: entry for entry in entries[-2:]}
    assert peers["flash"]["seconds"]
    assert peers["cudnn"]["refusal"]  # The peers of a rehearsal run on the CPU.
    ((own, taken),) = shapes_taken_from((tmp_path / "tilings.txt").read_text())
    assert own == taken


def test_a_rehearsed_stress_passes(capsys):
    assert gpu_stress.main(f"--kernels forward --extras plain --rehearse {STAND_IN}".split()) == 0
    assert "forward 32 plain: the same bits" in capsys.readouterr().out


# The ladder


def test_every_rung_has_a_kernel_that_calls_reach_and_a_legal_shape():
    for rung in (*RUNGS["forward"], *RUNGS["backward"]):
        assert rung.case.exists
        assert rung.shape(H100) in rung.case.native(H100).legal_shapes


def test_the_ladder_names_the_first_rung_that_fails_and_goes_no_higher(capsys):
    script = ScriptedTrials({("climb", "two slabs"): "wrong", ("climb", "many tiles"): "crash"})
    failure = gpu_ladder.first_failure(script, RUNGS["forward"], 300)
    assert failure.startswith("the rung 'two slabs' (sm90 forward 128 plain, ")
    assert failure.endswith("tile 64): AssertionError: out is off by 1")
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["one tile"]


@pytest.mark.parametrize("ladder", RUNGS if "RAPT_TEST_MATRIX" in os.environ else ["forward"])
def test_a_rehearsed_ladder_passes(ladder, capsys):
    rungs = [] if "RAPT_TEST_MATRIX" in os.environ else ["--rung", "one tile"]
    assert gpu_ladder.main([ladder, *rungs, "--rehearse", str(STAND_IN)]) == 0
    assert "one tile: right" in capsys.readouterr().out
