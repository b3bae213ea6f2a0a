"""`attention_backward` of CUDA arrays, on the emulator."""

import math

import pytest
import torch
from stand_in import GpuArray

from support.accuracy import GradientExpectation
from support.arrays import map_arrays
from support.calls import Result, dense_call, run
from support.gradients import from_lse, normal_upstream


@pytest.mark.parametrize("mark", [math.inf, -math.inf])
def test_gradients_follow_from_an_lse_with_empty_rows(mark):
    call = dense_call((1, 4, 90, 64), (1, 2, 70, 64), dtype=torch.bfloat16, causal=True)
    upstream, (out, lse) = normal_upstream(call, lse=True), run(call)
    saved = GpuArray(out), GpuArray(lse.masked_fill(lse.isinf(), mark))
    found = from_lse(map_arrays(GpuArray, call), Result(*map(GpuArray, upstream)), saved)
    GradientExpectation(call, upstream).check({name: x.fetch() for name, x in found.items()})
