"""PyTorch's forward mode and second derivatives, through the kernels on the emulator."""

import torch
from stand_in import count, lend_tensors_to_the_gpu

from support.gpu import check_narrow_tangents, check_tangents
from support.training import full_call, functions_for


def lending(monkeypatch):
    def move(value):
        lend_tensors_to_the_gpu(monkeypatch)
        return value

    return move


def test_the_tensor_cores_are_as_accurate_as_the_formula(monkeypatch):
    before = count("launches")
    check_narrow_tangents(lending(monkeypatch), torch.bfloat16, 32)
    assert count("launches") > before


def test_every_option_has_the_tangents_that_it_has_on_the_cpu(monkeypatch):
    before = count("launches")
    call = full_call("packed", torch.float64) | functions_for("function", torch.float64)
    # The driver would clear a contiguous gradient, and the stand-in only clears its own memory.
    call["bias"] = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in call["bias"]]
    check_tangents(lending(monkeypatch), call)
    assert count("launches") > before
