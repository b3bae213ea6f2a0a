"""What Python says of a machine with GPUs, and which of them rerouting takes."""

import json
import sys

import pytest
import torch

from rapt import _cuda
from rapt._cli import main
from rapt.compat._reroute import serves
from support.processes import run_python

DOCTOR = "from rapt._cli import main; print(main(['doctor']))"


def test_the_doctor_reports_the_driver_nvrtc_the_gpus_and_the_cache(capsys):
    assert main(["doctor", "--json"]) == 0
    diagnosis = json.loads(capsys.readouterr().out)
    cuda = diagnosis["cuda"]
    assert "stand_in" in cuda["driver"]["path"]
    assert "stand_in" in cuda["nvrtc"]["path"]
    assert [gpu["architecture"] for gpu in cuda["gpus"]] == [90, 80, 86, 75]
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("cuda:3", "sm_75", cuda["kernel_cache"]))


def test_a_gpu_without_nvrtc_is_a_problem_and_stays_with_pytorch(tmp_path):
    missing = str(tmp_path / "libnvrtc.so.13")
    *text, status = run_python(DOCTOR, RAPT_NVRTC=missing).splitlines()
    assert status == "1"
    assert "No GPU can be used" in text[-1]
    assert missing in text[-1]
    script = "from rapt import _cuda; print(_cuda.can_serve(0), _cuda.can_serve(None))"
    assert run_python(script, RAPT_NVRTC=missing) == "False False"


def test_rerouting_takes_the_gpus_that_are_there_but_not_amds(monkeypatch):
    assert serves("cuda", 0)
    assert serves("cuda", None)
    assert not serves("cuda", 4)
    assert not serves("mps", 0)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert not serves("cuda", 0)


def test_neither_the_import_nor_a_call_on_the_cpu_loads_the_driver():
    script = """
        import pathlib, numpy as np, rapt
        x = np.ones((3, 2, 4), np.float32)
        rapt.attention(x, x, x), rapt.explain(x, x, x), rapt.check()
        with rapt.use_backend("cpu-generic"):
            rapt.attention(x, x, x)
        print("stand_in" in pathlib.Path("/proc/self/maps").read_text())
    """
    assert run_python(script) == "False"


@pytest.mark.parametrize(("torchs", "first"), [("12.8", 1), ("13.0", 0), (None, 0)])
def test_pytorchs_major_version_of_nvrtc_comes_first(monkeypatch, tmp_path, torchs, first):
    folders = [tmp_path / "nvidia" / name / "lib" for name in ("cu13", "cuda_nvrtc")]
    for folder in folders:
        folder.mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path)])
    monkeypatch.setattr(torch.version, "cuda", torchs)
    assert _cuda.nvrtc_folders() == [str(folders[first]), str(folders[1 - first])]
