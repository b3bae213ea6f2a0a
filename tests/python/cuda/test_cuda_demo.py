"""Where the demo puts its model. The stand-in's GPUs answer Rapt's questions for PyTorch's."""

import importlib
from pathlib import Path

import pytest
import torch
from stand_in import GpuArray

import rapt

AMPERE, TURING = 1, 3


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("demo")


def give_pytorch(monkeypatch, gpu):
    real_empty = torch.empty

    def empty(*shape, device=None, **settings):
        tensor = real_empty(*shape, **settings)
        return GpuArray(tensor, gpu) if device == "cuda" else tensor

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA X1")


def printed_choice(demo, capsys, may_use_gpu=True):
    placement = demo.choose_placement(may_use_gpu)
    demo.print_placement(placement, demo.backend_for(placement.device, placement.dtype))
    return placement.device, placement.dtype, " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("gpu", "dtype", "words"),
    [
        (AMPERE, torch.bfloat16, "on its tensor cores Back end cuda-sm80, bfloat16"),
        (TURING, torch.float32, "without tensor cores Back end cuda-generic, float32"),
    ],
)
def test_a_gpu_is_used_and_named(demo, monkeypatch, capsys, gpu, dtype, words):
    give_pytorch(monkeypatch, gpu)
    assert printed_choice(demo, capsys) == ("cuda", dtype, f"Device the GPU, NVIDIA X1, {words}")


@pytest.mark.parametrize("has_gpu", [False, True], ids=["no gpu", "--cpu"])
def test_the_cpu_is_used_otherwise(demo, monkeypatch, capsys, has_gpu):
    give_pytorch(monkeypatch, AMPERE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    device, dtype, words = printed_choice(demo, capsys, may_use_gpu=not has_gpu)
    assert (device, dtype) == ("cpu", torch.float32)
    assert words.startswith("Device the CPU Back end cpu-")


def test_a_gpu_that_rapt_cannot_use_is_passed_over_with_the_reason(demo, monkeypatch, capsys):
    give_pytorch(monkeypatch, TURING)
    with rapt.use_backend("cuda-sm80"):
        device, dtype, words = printed_choice(demo, capsys)
    assert (device, dtype) == ("cpu", torch.float32)
    assert words.startswith("Device the CPU, since Rapt cannot use the GPU, NVIDIA X1: ")
    assert "sm_75" in words
