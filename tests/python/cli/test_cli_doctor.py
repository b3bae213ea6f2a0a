"""`rapt doctor`, and the command line's entry points."""

import importlib.metadata
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import rapt
from rapt._cli import machine as _machine
from rapt._cli import main, system


@pytest.fixture(autouse=True)
def _no_override(monkeypatch):
    monkeypatch.delenv("RAPT_BACKEND", raising=False)


def doctor(capsys):
    """The exit status, the JSON and the text."""
    status = main(["doctor", "--json"])
    diagnosis = json.loads(capsys.readouterr().out)
    assert main(["doctor"]) == status
    return status, diagnosis, capsys.readouterr().out


def python(*arguments, **options):
    options.setdefault("stdout", subprocess.PIPE)
    command = [sys.executable, *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)


def test_a_healthy_machine_has_no_problems(capsys):
    status, diagnosis, text = doctor(capsys)
    assert (status, diagnosis["problems"]) == (0, [])
    assert text.endswith("No problem found.\n")
    assert diagnosis["versions"]["rapt"] == rapt.__version__
    assert diagnosis["versions"]["numpy"] == np.__version__
    assert diagnosis["processor"]["features"] == _machine.cpu_features()
    assert diagnosis["threads"]["count"] == rapt.get_num_threads()
    assert diagnosis["choice"]["override"] is None
    assert diagnosis["choice"]["backend"] in set(rapt.backends()) - {"reference"}


def test_every_back_end_can_run_or_says_why_not(capsys):
    _, diagnosis, text = doctor(capsys)
    obstacles = {backend["name"]: backend["obstacle"] for backend in diagnosis["backends"]}
    assert {name for name, why in obstacles.items() if why is None} == {*rapt.backends(), "torch"}
    lines = text.partition("Back ends")[2].splitlines()
    for name, why in obstacles.items():
        (line,) = (line for line in lines if line.startswith(f"  {name} "))
        assert ("can run" if why is None else f"cannot run: {why}") in line


def test_a_failed_self_check_is_a_problem(capsys, monkeypatch):
    report = _machine.BackendReport("cpu-avx2", None, {"fp32": None, "bf16": "off by 0.5"}, {})
    monkeypatch.setattr(_machine, "backend_reports", lambda: [report])
    status, diagnosis, text = doctor(capsys)
    assert status == 1
    assert diagnosis["problems"] == ["cpu-avx2 failed its bf16 self-check: off by 0.5"]
    assert "self-checks passed: fp32; self-checks FAILED: bf16" in text


def test_an_override_is_shown_with_its_effect(capsys, monkeypatch):
    monkeypatch.setenv("RAPT_BACKEND", "cpu-generic")
    status, diagnosis, _ = doctor(capsys)
    assert status == 0
    assert diagnosis["choice"]["override"] == diagnosis["choice"]["backend"] == "cpu-generic"
    assert "RAPT_BACKEND" in diagnosis["choice"]["reason"]


@pytest.mark.parametrize("kind", ["unknown", "unable"])
def test_a_bad_override_is_explained(capsys, monkeypatch, kind):
    unable = next(name for name in ("cpu-neon", "cpu-avx2") if name not in rapt.backends())
    value = "cpu-warp" if kind == "unknown" else unable
    monkeypatch.setenv("RAPT_BACKEND", value)
    status, diagnosis, text = doctor(capsys)
    (problem,) = diagnosis["problems"]
    assert status == 1
    assert "RAPT_BACKEND" in problem
    assert value in problem
    assert problem in text


def test_a_missing_package_is_no_problem(capsys, monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    status, diagnosis, text = doctor(capsys)
    assert (status, diagnosis["versions"]["torch"]) == (0, None)
    assert "not installed" in text


def test_a_package_is_found_under_any_of_its_distributions():
    assert system.package_version("no-such-distribution", "numpy") == np.__version__


def test_doctor_imports_none_of_the_packages_that_it_lists():
    script = (
        "import sys; from rapt._cli import main; main(['doctor']);"
        "sys.exit(sorted({'torch', 'transformers', 'onnxruntime', 'openvino'}"
        " & set(sys.modules)) or 0)"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_the_package_runs_as_a_module():
    result = python("-m", "rapt", "--version")
    assert (result.returncode, result.stdout) == (0, f"rapt {rapt.__version__}\n")


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = python("-m", "rapt", "doctor", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize("arguments", [[], ["nurse"]])
def test_a_missing_or_unknown_command_lists_the_commands(capsys, arguments):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "doctor" in line
    assert "bench" in line
