"""PyTorch's forward mode and second derivatives, on CUDA tensors."""

import pytest
import torch

from support.devices import on
from support.gpu import check_narrow_tangents, check_tangents
from support.training import full_call, functions_for


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_tensor_cores_are_as_accurate_as_the_formula(device, dtype, size):
    check_narrow_tangents(lambda x: x.to(device), dtype, size)


@pytest.mark.parametrize(("storage", "form"), [("dense", "block mask"), ("packed", "function")])
def test_every_option_has_the_tangents_that_it_has_on_the_cpu(device, storage, form):
    call = full_call(storage, torch.float64) | functions_for(form, torch.float64)
    check_tangents(lambda call: on(device, call), call)


def test_tables_on_the_cpu_have_their_tangents_there(device):
    call = full_call("dense", torch.float64) | functions_for("function", torch.float64)
    check_tangents(lambda call: on(device, call) | {"score_mod": call["score_mod"]}, call)
