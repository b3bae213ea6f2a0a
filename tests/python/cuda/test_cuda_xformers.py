"""xFormers' biases, whose offsets and tables only kernels read on a GPU."""

import pytest
from stand_in import lend_tensors_to_the_gpu
from torch.testing import assert_close

from rapt.compat.xformers.ops import fmha, memory_efficient_attention
from support.xformers import STORAGE_CASES, both_passes, definition


@pytest.mark.parametrize("case", STORAGE_CASES.values(), ids=STORAGE_CASES)
def test_both_passes_follow_the_definition(monkeypatch, case):
    inputs, bias, visible = case.inputs(), case.make(fmha.attn_bias), case.visible()
    expected = [x.float() for x in both_passes(lambda *x: definition(*x, visible)[0], *inputs)]
    inputs = [x.float() for x in inputs]
    lend_tensors_to_the_gpu(monkeypatch)
    assert_close(memory_efficient_attention(*inputs, bias), expected[0])
    assert_close(both_passes(lambda *x: memory_efficient_attention(*x, bias), *inputs), expected)
