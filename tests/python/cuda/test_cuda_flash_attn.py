"""The later generations of flash-attn, whose tokens in use and appends reach a GPU as indices."""

import pytest
from stand_in import lend_tensors_to_the_gpu

from support.flash_attn_calls import check_attention, check_cache


@pytest.mark.parametrize(("generation", "seed"), [(3, 29), (4, 2)])
def test_both_passes_follow_the_definition(monkeypatch, generation, seed):
    lend_tensors_to_the_gpu(monkeypatch)
    check_attention(generation, seed)


def test_a_step_follows_the_definition(monkeypatch):
    lend_tensors_to_the_gpu(monkeypatch)
    check_cache(149)
