"""`tools/check-gpu.sh`: how it runs steps, what its stages ask for, and its slice of calls."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rapt
from rapt._cli import _make_parser
from rapt._cli.bench import options
from support.manual import DOCS, ROOT
from support.processes import DEADLINE_SECONDS

if sys.platform != "linux":
    pytest.skip("the tool is for Linux", allow_module_level=True)

import check_gpu
import gpu_slice
from on_gpu.proofs import PASSES, PROVING_STAGES
from on_gpu.stages import PROBES, STAGES, CannotContinueError, Check
from on_gpu.steps import Runner, Step


def shell(name, script, **fields):
    return Step(name, ["sh", "-c", script], **fields)


def results_in(logs):
    lines = (logs / "summary.txt").read_text().splitlines()
    return {name: " ".join(words) for name, *words in map(str.split, lines)}


@pytest.fixture
def runner(tmp_path):
    made = Runner(tmp_path, os.environ)
    made.begin("stage", DEADLINE_SECONDS)
    return made


@pytest.mark.parametrize(
    ("step", "failure"),
    [
        (shell("step", "exit 3"), "exit status 3"),
        (shell("step", "kill -KILL $$"), "ended by signal 9"),
        (shell("step", "sleep 1000", seconds=0.2), "stopped at its limit"),
        (Step("step", ["no-such-sanitizer"]), "cannot start no-such-sanitizer"),
        (shell("step", "echo cpu", must_print="cuda"), "it did not print 'cuda'"),
        (shell("step", "echo 2 skipped", must_not_print=r"\d+ skipped"), "it printed '2 skipped'"),
    ],
    ids=["status", "crash", "hang", "missing", "silent", "skipped"],
)
def test_a_step_that_does_not_do_its_work_fails_alone(runner, tmp_path, step, failure):
    assert not runner.run(step, shell("other", "echo cuda", must_print="cuda"))
    results = results_in(tmp_path)
    assert results["stage:step"].startswith(f"FAILED {failure}")
    assert results["stage:other"].startswith("passed")
    assert runner.failures == 1


def test_a_step_that_gets_no_time_fails(runner, tmp_path):
    runner.begin("stage", 0)
    assert not runner.run(shell("step", "true"))
    assert results_in(tmp_path) == {"stage:step": "FAILED no time was left for it"}


def test_output_reaches_the_log_while_the_step_runs(runner, tmp_path):
    script = 'echo early; until grep -qx "stage:step. early" "$LOG"; do sleep 0.01; done'
    assert runner.run(shell("step", script, settings={"LOG": str(tmp_path / "log.txt")}))


def test_nothing_that_a_step_starts_outlives_it(runner, tmp_path):
    assert runner.run(shell("step", "sleep 1000 & echo $!"))
    status = Path("/proc", (tmp_path / "log.txt").read_text().split()[-1], "status")
    deadline = time.monotonic() + DEADLINE_SECONDS
    while subprocess.run(["grep", "-qs", "^State:.[^Z]", status], check=False).returncode == 0:
        assert time.monotonic() < deadline


class Recorder:
    """A runner that runs nothing."""

    def __init__(self, logs, failing=None, digest="1"):
        self.logs, self.steps, self._failing, self._digest = logs, [], failing, digest

    def run(self, *steps):
        self.steps += steps
        if steps[0].name == "find-digests":
            subject = {name: f"{name} {self._digest}" for name in PASSES} | {"machine": "A GPU"}
            steps[0].command[3].write_text(json.dumps(subject))
        return steps[0].name != self._failing

    def seconds_left(self):
        return 400


def steps_of(stage, folder, is_rehearsal=False, **script):
    (folder / "CMakeCache.txt").write_text("A:BOOL=ON\nRAPT_NVRTC_LIBRARY:FILEPATH=/libnvrtc.so\n")
    recorder = Recorder(folder, **script)
    STAGES[stage](Check(recorder, folder, is_rehearsal))
    return recorder.steps


@pytest.mark.parametrize("is_rehearsal", [False, True], ids=["real", "rehearsed"])
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_builds_what_it_needs_and_names_only_what_exists(stage, tmp_path, is_rehearsal):
    steps = steps_of(stage, tmp_path, is_rehearsal)
    assert "compile" in [step.name for step in steps[:-1]]
    listings = "".join(file.read_text() for file in ROOT.glob("[st]*/**/CMakeLists.txt"))
    for step in steps:
        words = list(map(str, step.command))
        assert all((ROOT / word).is_file() for word in words if word.endswith(".py"))
        if step.name == "compile":
            assert f"({words[-1]}" in listings
        if words[1:3] == ["-m", "rapt"]:
            arguments = _make_parser().parse_args(words[3:])
            for work in options.requested_works(arguments) if words[3] == "bench" else ():
                assert options.requested_shapes(arguments, work)
        assert is_rehearsal or "stand_in" not in f"{words} {step.settings}"


def test_every_file_of_gpu_tests_is_in_one_stage_that_allows_no_skip(tmp_path):
    steps = [steps_of(stage, tmp_path)[-1] for stage in ("pytorch", "arrays", "sm90-pytorch")]
    named = [Path(word) for step in steps for word in step.command if word.endswith(".py")]
    assert sorted(named) == sorted((ROOT / "tests/python/gpu").glob("test_*.py"))
    assert all("skipped" in step.must_not_print for step in steps)


# FloatSums would skip on a GPU, which fails a shard.
@pytest.mark.parametrize(
    ("stage", "tests"),
    [("kernels", "-FloatSums.*:*sm90*:Hopper.*"), ("sm90-kernels", "*sm90*:Hopper.*")],
)
def test_the_shards_of_the_kernels_tests_cover_them_all_and_are_given_an_nvrtc(
    tmp_path, stage, tests
):
    shards = [step.settings for step in steps_of(stage, tmp_path) if "shard" in step.name]
    expected = {"RAPT_NVRTC": "/libnvrtc.so", "GTEST_TOTAL_SHARDS": str(len(shards))}
    expected["GTEST_FILTER"] = tests
    assert shards
    assert shards == [expected | {"GTEST_SHARD_INDEX": str(n)} for n in range(len(shards))]


def test_each_suite_of_probes_has_a_process(tmp_path):
    source = (ROOT / "tests/cuda/probes/probes_test.cpp").read_text()
    assert set(PROBES) == set(re.findall(r"(?m)^TEST(?:_P)?\((\w+),", source))
    filters = [step.command[-1] for step in steps_of("probes", tmp_path)[-len(PROBES) :]]
    assert filters == [f"--gtest_filter={suite}.*" for suite in PROBES]


def proved_in(logs):
    file = logs / "proved.txt"
    return re.findall(r"# A GPU\n(.*)\n", file.read_text()) if file.exists() else None


def test_a_pass_is_proved_only_while_all_of_its_stages_have_passed_on_this_build(tmp_path):
    for stage in PROVING_STAGES["forward"]:
        assert proved_in(tmp_path) is None
        steps_of(stage, tmp_path)
    assert proved_in(tmp_path) == ["forward 1"]
    steps_of("sm90-kernels", tmp_path)
    assert proved_in(tmp_path) == ["forward 1", "backward 1"]
    steps_of("ladder", tmp_path, failing="backward-rungs")
    assert proved_in(tmp_path) == ["forward 1"]
    steps_of("ladder", tmp_path)
    with pytest.raises(CannotContinueError):
        steps_of("sm90-stress", tmp_path, failing="forward-bits")
    assert proved_in(tmp_path) is None
    steps_of("sm90-stress", tmp_path, digest="2")
    assert proved_in(tmp_path) is None


def test_a_rehearsal_proves_nothing(tmp_path):
    for stage in PROVING_STAGES["backward"]:
        steps_of(stage, tmp_path, is_rehearsal=True)
    assert proved_in(tmp_path) is None


def test_the_manual_lists_the_stages_in_order():
    rows = DOCS["tuning.md"].table("Stages")[1:]
    assert [row[0] for row in rows] == [f"`{name}`" for name in STAGES]


def test_a_failed_stage_fails_the_run_and_stops_no_other(tmp_path, monkeypatch):
    def broken(check):
        check.require(shell("build", "false"))
        check.runner.run(shell("tests", "true"))

    def sound(check):
        check.runner.run(shell("driver", 'test -z "$RAPT_CUDA_DRIVER"'))

    monkeypatch.setattr(check_gpu, "STAGES", {"broken": broken, "sound": sound})
    monkeypatch.setenv("RAPT_CUDA_DRIVER", "stand-in.so")
    assert check_gpu.main(["--logs", str(tmp_path)]) == 1
    results = {name: result.split()[0] for name, result in results_in(tmp_path).items()}
    assert results == {"broken:build": "FAILED", "broken:rest": "FAILED", "sound:driver": "passed"}
    assert check_gpu.main(["--logs", str(tmp_path), "sound"]) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("kernel", "a stage is 'kernel'; expected any of doctor"),
        ("prepare doctor", "a stage is 'prepare'"),
        ("--seconds 0", "expected at least 1"),
        ("prepare --googletest .", "does not hold GoogleTest's sources"),
    ],
)
def test_the_script_refuses_bad_arguments(tmp_path, arguments, words):
    finished = subprocess.run(
        [ROOT / "tools/check-gpu.sh", "--logs", tmp_path, *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode != 0
    assert words in finished.stderr


def test_the_slice_passes_right_results_and_names_wrong_ones(monkeypatch):
    merge, signs = rapt.merge, iter([1, -1])
    monkeypatch.setattr(rapt, "merge", lambda *parts: [merge(*parts)[0] * next(signs)])
    (fault,) = gpu_slice.faults("cpu", ["cpu-generic"], gpu_slice.CASES)
    assert fault.startswith("merged on cpu-generic: result 0 is off by")
