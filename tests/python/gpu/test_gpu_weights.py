"""`weights` and `key_weights` of CUDA tensors, against the oracle."""

import pytest
import torch

from support.calls import dense_call
from support.devices import on
from support.training import full_call, functions_for
from support.weights import key_weights, totals_checker, weights, weights_checker


def check_both_calls(device, call, rows, backend=None):
    choice, moved = {"rows": rows, "heads": [1, 0]}, on(device, call)
    weights_checker(call, **choice)(weights(moved, **choice, backend=backend).cpu())
    totals_checker(call)(key_weights(moved, backend=backend).cpu())


@pytest.mark.parametrize("backend", [None, "cuda-generic"])
@pytest.mark.parametrize("queries", [3, 150], ids=["split keys", "tiles"])
def test_both_calls(device, backend, queries):
    call = dense_call((2, 4, queries, 64), (2, 2, 601, 64), dtype=torch.bfloat16, window=(400, 0))
    check_both_calls(device, call, list(range(queries - 1, -1, -2)), backend)


@pytest.mark.parametrize("form", ["function", "block mask"])
def test_every_option_means_what_it_does_on_the_cpu(device, form):
    check_both_calls(device, full_call("dense") | functions_for(form), [-1, 0, 2, 0])
