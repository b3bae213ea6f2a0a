"""No entry point lets an 8-bit cache hide a number that is not finite, or clip one unasked."""

import math

import pytest
import torch

import rapt
from rapt.compat.flash_attn import flash_attn_with_kvcache
from support.caches import FLOAT8, bits
from support.calls import backend_or_torch  # noqa: F401
from support.errors import assert_names

NOT_FINITE = [math.nan, math.inf, -math.inf]
GIVEN = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def through_write_cache(stored, k, v, **scales):
    caches = torch.zeros(2, 1, 4, 2, 20).to(stored)
    try:
        rapt.write_cache(*caches, k, v, [0, 1, 2], **scales)
    except rapt.Error:
        assert not bits(caches).any()
        raise
    return rapt.attention_cached(torch.ones(1, 1, 2, 20), *caches, [3], **scales)[0, 0]


def through_paged_cache(stored, k, v, **scales):
    cache = rapt.PagedCache(layers=1, pages=1, kv_heads=2, head_size=20, dtype=stored, **scales)
    step, q = cache.reserve({cache.add(): 3}), torch.ones(3, 2, 20)
    try:
        step.write(0, k, v)
    except rapt.Error:
        step.write(0, q, q)  # The layer is still unwritten.
        raise
    return step.attend(0, q)[0]


def through_flash_attn(stored, k, v, **more):
    caches, q = torch.zeros(2, 1, 4, 2, 20).to(stored), torch.ones(1, 1, 2, 20)
    try:
        return flash_attn_with_kvcache(q, *caches, k[None], v[None], cache_seqlens=0, **more)[0, 0]
    except rapt.Error:
        assert not bits(caches).any()
        raise


NATIVE = [through_write_cache, through_paged_cache]
ALL = [*NATIVE, through_flash_attn]


def holding(name, value, given=torch.float32):
    """Ones, but for the last element of k or v."""
    tokens = {side: torch.ones(3, 2, 20, dtype=given) for side in "kv"}
    tokens[name][-1, -1, -1] = value
    return tokens


@pytest.mark.parametrize("through", NATIVE)
@pytest.mark.parametrize("name", "kv")
def test_int8_refuses_what_is_not_finite(through, name):
    for given in GIVEN:
        for value in NOT_FINITE:
            with pytest.raises(rapt.ArgumentError, match=r"\(2, 1, 19\)") as raised:
                through(torch.int8, **holding(name, value, given), k_scale=0.5, v_scale=0.5)
            assert_names(raised.value, name, "finite")
    with pytest.raises(rapt.ArgumentError, match="finite"):
        through_paged_cache(torch.int8, **holding(name, math.nan))


@pytest.mark.parametrize("through", ALL)
@pytest.mark.parametrize("name", "kv")
def test_float8_keeps_what_is_not_finite_as_nan(through, name):
    for scales in [{}, {"k_scale": 0.5, "v_scale": 4}] if through in NATIVE else [{}]:
        for given in GIVEN:
            for value in NOT_FINITE:
                out = through(FLOAT8, **holding(name, value, given), **scales)
                assert out[1, -1].isnan()
                assert out[0].isfinite().all()


@pytest.mark.parametrize("through", [through_write_cache, through_flash_attn])
@pytest.mark.parametrize("name", "kv")
def test_float8_without_a_scale_rounds_to_448_but_refuses_to_clip(through, name):
    for given in GIVEN:
        for value in (466, -466, torch.finfo(given).max):
            with pytest.raises(rapt.ArgumentError) as raised:
                through(FLOAT8, **holding(name, value, given))
            assert_names(raised.value, name, f"{name}_scale", 448)
        assert through(FLOAT8, **holding("v", 464, given))[1, -1] == pytest.approx(150)


@pytest.mark.parametrize("through", NATIVE)
def test_a_scale_asks_for_saturation_on_its_own_side(through):
    for stored, most in ((FLOAT8, 448), (torch.int8, 127)):
        for given in GIVEN:
            tokens = holding("v", torch.finfo(given).max, given)
            out = through(stored, **tokens, k_scale=1, v_scale=0.5)
            assert out[1, -1] == pytest.approx((2 + most / 2) / 3)


def test_a_side_without_a_scale_is_not_clipped():
    with pytest.raises(rapt.ArgumentError, match="k_scale"):
        through_write_cache(FLOAT8, **holding("k", 1000), v_scale=1)
    for stored in (FLOAT8, torch.int8):
        out = through_paged_cache(stored, **holding("v", 1000), k_scale=1)
        assert out[1, -1] == pytest.approx(334)


def test_a_token_that_is_skipped_may_hold_anything():
    caches = torch.zeros(2, 1, 4, 2, 20, dtype=torch.int8)
    rapt.write_cache(*caches, **holding("k", math.nan), slots=[0, 1, -1], k_scale=1, v_scale=1)
    assert caches[:, 0, :2].eq(1).all()


def test_a_rotation_cannot_clip_float8_keys():
    k, angles = torch.full((3, 2, 20), 448.0).to(FLOAT8), torch.full((4, 10), math.pi / 4)
    with pytest.raises(rapt.ArgumentError, match="448"):
        through_flash_attn(FLOAT8, k, k, rotary_cos=angles.cos(), rotary_sin=angles.sin())
