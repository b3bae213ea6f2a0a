"""8-bit caches with a scale for each token and KV head, which the write finds."""

import math
import random

import numpy as np
import pytest
import torch

import rapt
from support import oracle
from support.accuracy import Expectation, assert_same_bits
from support.arrays import Foreign, fenced, map_arrays, to_numpy
from support.caches import FLOAT8, dequantise, in_cache, run_cached, token_scales, with_token_scales
from support.calls import (
    CPU_BACKENDS,
    backend_or_torch,  # noqa: F401
    packed_call,
)
from support.errors import assert_names

each_type = pytest.mark.parametrize("stored", [torch.int8, FLOAT8], ids=["int8", "fp8"])
QUERIES, KEYS = [1, 1, 3, 40, 70, 0, 1], [1, 300, 67, 130, 70, 9, 0]


def uneven_call(queries=QUERIES, keys=KEYS, **options):
    """Its tokens differ in size, so that no scale could stand in for another."""
    call = packed_call(queries, keys, **options)
    return call | {
        name: call[name] * (0.1 + 2 * torch.rand_like(call[name][..., :1])) for name in "kv"
    }


@each_type
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_every_storage_gives_the_oracles_answer_with_the_same_bits(backend, stored):
    narrow, exact = with_token_scales(uneven_call(causal=True), stored)
    first = run_cached(in_cache(narrow), backend)
    Expectation(exact).check(first)
    for page_size, heads_first in ((1, False), (7, True), (16, True), (256, False)):
        assert_same_bits(run_cached(in_cache(narrow, page_size, heads_first), backend), first)
    swapped = {
        name: x.transpose(-3, -2) if name in ("q", "k_cache", "v_cache") else x.mT
        for name, x in in_cache(narrow).items()
        if name.startswith(("q", "k_", "v_"))
    }
    arguments = map_arrays(to_numpy, in_cache(narrow) | swapped)
    assert_same_bits(run_cached(arguments | {"layout": "bhsd"}, backend).lse, first.lse)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_call_agrees_with_the_definition(backend, seed):
    rng = random.Random(seed)
    options = {
        "causal": True,
        "window": (rng.randrange(90), 2),
        "key_mask": torch.rand(2, 700) < 0.7,
        "mask": torch.rand(2, 1, 30, 700) < 0.7,
        "bias": torch.randn(30, 700),
        "softcap": 2.0,
        "score_mod": lambda score, b, h, p, j: score + 0.01 * (j - p),
        "dropout": 0.3,
    }
    call = uneven_call(
        [rng.choice([1, 2, 3, 5]), rng.randint(1, 30)],
        [rng.randint(250, 700), rng.randint(1, 200)],
        heads=(2 * rng.choice([1, 2, 3, 4, 7]), 2),
        dim=rng.choice([8, 33, 64]),
        seed=seed,
        **dict(rng.sample(sorted(options.items()), rng.randrange(4))),
    )
    narrow, exact = with_token_scales(call, rng.choice([torch.int8, FLOAT8]))
    if name := rng.choice(["k", "v", None, None]):
        narrow[f"{name}_scale"], exact[name] = 0.01, dequantise(narrow[name], 0.01)
    arguments = in_cache(narrow, rng.choice([None, 3, 16]), rng.random() < 0.5)
    Expectation(exact).check(run_cached(arguments, backend))


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("hider", ["mask", "bias"])
@pytest.mark.parametrize("queries", [1, 3, 40])
def test_a_scale_that_is_not_finite_reaches_only_the_rows_that_see_it(
    backend, queries, hider, name
):
    mask = torch.rand(1, 2, queries, 300) < 0.5
    mask[..., 70:75] = False
    mask[0, :, 0, 100] = torch.tensor([True, False])
    hiding = mask if hider == "mask" else torch.where(mask, 0, -math.inf)
    call = uneven_call([queries], [300], heads=(2, 1), **{hider: hiding})
    narrow, _ = with_token_scales(call, torch.int8)
    clean = run_cached(in_cache(narrow, 16), backend).out
    narrow[name][70:75, 0] = torch.tensor([math.nan, math.inf, -math.inf, -1e38, 0])
    assert_same_bits(run_cached(in_cache(narrow, 16), backend).out, clean)
    narrow[name][100] = math.nan
    out, sees = run_cached(in_cache(narrow, 16), backend).out, mask[0, ..., 100].T
    assert out[sees].isnan().all()
    assert_same_bits(out[~sees], clean[~sees])


@pytest.mark.parametrize("keys", [1, 17, 64, 321])
def test_no_scale_past_the_last_key_is_read(backend, queries, keys):
    narrow, exact = with_token_scales(uneven_call([queries], [keys], heads=(1, 1)), torch.int8)
    caches = (narrow[name][None] for name in "qkv")
    scales = {name: fenced(narrow[name][None], "end") for name in ("k_scale", "v_scale")}
    out = rapt.attention_cached(*caches, [keys], **scales, backend=backend)
    Expectation(exact).check_output(out[0])


def blank(stored=torch.int8, size=20):
    """The arguments of a write, with caches and scales of sevens."""
    return {
        **{f"{name}_cache": torch.full((3, 4, 2, size), 7.0).to(stored) for name in "kv"},
        **{f"{name}_scale": torch.full((3, 4, 2), 7.0) for name in "kv"},
        **{name: torch.randn(4, 2, size) * 100 ** torch.randn(4, 2, 1) for name in "kv"},
        "slots": [11, -1, 0, 6],
    }


def written(own, name):
    return (own[f"{name}_{part}"].flatten(0, 1).float()[[11, 0, 6]] for part in ("cache", "scale"))


def is_blank(own):
    return all((own[f"{x}_{part}"].float() == 7).all() for x in "kv" for part in ("cache", "scale"))


@each_type
@pytest.mark.parametrize("way", ["tensors", "numpy", "bhsd"])
def test_a_write_fits_each_head_of_each_token_to_the_range(stored, dtype, way):
    own = blank(stored)
    own |= {name: own[name].clamp(-6e4, 6e4).to(dtype) for name in "kv"}
    passed = map_arrays(to_numpy, own) if way == "numpy" else dict(own)
    if way == "bhsd":
        passed |= {name: own[name].transpose(0, 1) for name in "kv"} | {"layout": "bhsd"}
        passed |= {name: x.transpose(1, 2) for name, x in own.items() if "_" in name}
    rapt.write_cache(**passed)
    for name in "kv":
        x, (cache, scales) = own[name][[0, 2, 3]], written(own, name)
        assert torch.equal(scales, token_scales(x, stored))
        quotient = (x.to(torch.promote_types(dtype, torch.float32)) / scales[..., None]).float()
        assert torch.equal(
            cache, (quotient if stored == FLOAT8 else quotient.round()).to(stored).float()
        )
        assert (own[f"{name}_scale"] == 7).sum() == 9 * 2


@each_type
def test_rows_at_either_end_of_float32_come_back(stored):
    most = torch.finfo(torch.float32).max
    v = torch.tensor([0, 1e-45, 1e-39, 1e-30, most])[:, None] * torch.tensor([1, -1, 0])
    k_cache, v_cache = torch.zeros(2, 1, 1, 5, 3).to(stored)
    scales = dict(zip(("k_scale", "v_scale"), torch.zeros(2, 1, 1, 5), strict=True))
    rapt.write_cache(k_cache, v_cache, 0 * v[None], v[None], [0], **scales)
    assert all((x >= 2.0**-126).all() for x in scales.values())
    out = rapt.attention_cached(torch.ones(1, 1, 5, 3), k_cache, v_cache, [1], **scales)
    torch.testing.assert_close(out[0, 0], v, rtol=1e-6, atol=2.0**-126)


def test_float8_fits_the_finite_numbers_and_keeps_the_others_as_nan():
    own = blank(FLOAT8, 4)
    own["v"][0, 1] = torch.tensor([math.inf, 224, math.nan, -1])
    rapt.write_cache(**own)
    cache, scales = written(own, "v")
    assert scales[0, 1] == 0.5
    expected = torch.tensor([math.nan, 448, math.nan, -2])
    torch.testing.assert_close(cache[0, 1], expected, rtol=0, atol=0, equal_nan=True)


@each_type
def test_tokens_that_have_the_caches_type_keep_their_values(stored):
    own = blank(stored)
    own["k"] = torch.randint(-16, 16, own["k"].shape).to(stored)
    rapt.write_cache(**own)
    cache, scales = written(own, "k")
    assert torch.equal(cache, own["k"].float()[[0, 2, 3]])
    assert (scales == 1).all()


def test_values_inside_the_keys_share_their_scales():
    own = blank()
    own |= {"v": own["k"][..., :6], "v_cache": own["k_cache"][..., :6]}
    for other in (own["v_scale"], 0.5):
        with pytest.raises(rapt.ArgumentError, match="v_scale differs"):
            rapt.write_cache(**own | {"v_scale": other})
    assert is_blank(own)
    rapt.write_cache(**own | {"v_scale": own["k_scale"]})
    assert torch.equal([*written(own, "k")][1], token_scales(own["k"][[0, 2, 3]], torch.int8))


def test_scales_may_lie_between_the_rows_of_their_cache():
    own, apart = blank(), blank()
    memory = torch.full((3, 4, 2, 24), 7, dtype=torch.int8)
    own |= {"k_cache": memory[..., :20], "k_scale": memory.view(torch.float32)[..., 5]}
    rapt.write_cache(**own)
    rapt.write_cache(**apart | {"k": own["k"]})
    assert_same_bits(tuple(written(own, "k")), tuple(written(apart, "k")))


def test_autograd_learns_that_the_scales_have_changed():
    own = blank()
    loss = (torch.ones((), requires_grad=True) * own["v_scale"]).sum()
    rapt.write_cache(**own)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def read_only(own, wrap=np.asarray):
    arrays = map_arrays(to_numpy, own)
    arrays["v_scale"].flags.writeable = False
    return {name: x if name == "slots" else wrap(x) for name, x in arrays.items()}


def with_nan(own):
    own["v"][3, 1, 19] = math.nan
    return {}


REFUSALS = {
    "NaN for int8": (with_nan, ValueError, "v"),
    "a slot twice": (lambda _: {"slots": [1, 2, 3, 1]}, ValueError, "slots"),
    "the other layout": (lambda own: {"v_scale": own["v_scale"].mT}, ValueError, "v_scale"),
    "float16": (lambda own: {"v_scale": own["v_scale"].half()}, TypeError, "v_scale"),
    "a list": (
        lambda own: {"v_scale": own["v_scale"].tolist()},
        (TypeError, ValueError),
        "v_scale",
    ),
    "another kind": (lambda own: {"v_scale": own["v_scale"].numpy()}, TypeError, "v_scale"),
    "a kind with no shape": (
        lambda own: {"v_scale": Foreign(own["v_scale"])},
        TypeError,
        "v_scale",
    ),
    "read-only": (read_only, ValueError, "v_scale"),
    "read-only DLPack": (lambda own: read_only(own, Foreign), ValueError, "v_scale"),
    "broadcast": (lambda _: {"v_scale": torch.ones(2).expand(3, 4, 2)}, ValueError, "v_scale"),
    "one array for both": (lambda own: {"v_scale": own["k_scale"]}, ValueError, "v_scale"),
    "inside a cache": (
        lambda own: {"v_scale": own["k_cache"].view(torch.float32)[..., 0]},
        ValueError,
        "v_scale",
    ),
    "inside the tokens": (
        lambda own: {"k_scale": own["v"].flatten()[:24].view(3, 4, 2)},
        ValueError,
        "k_scale",
    ),
    "a wide cache": (
        lambda own: {name: own[name].half() for name in ("k_cache", "v_cache")},
        TypeError,
        "k_scale",
    ),
}


@pytest.mark.parametrize(("change", "error_type", "word"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_write_is_refused_by_name_and_changes_nothing(change, error_type, word):
    own = blank()
    with pytest.raises(error_type) as raised:
        rapt.write_cache(**own | change(own))
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, word)
    assert is_blank(own)


def test_the_result_may_not_overwrite_the_scales():
    own = blank(size=4)
    out = own["v_scale"].view(3, 1, 2, 4)
    cache = {name: x for name, x in own.items() if "_" in name}
    with pytest.raises(rapt.ArgumentError, match="out overlaps v_scale"):
        rapt.attention_cached(torch.ones_like(out), kv_lengths=[1, 1, 1], out=out, **cache)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_int8_errs_by_under_one_percent_on_values_of_any_size(size):
    call = packed_call([1], [1024], heads=(32, 8), dim=128)
    call["v"] *= size
    cache = rapt.PagedCache(layers=1, pages=64, kv_heads=8, head_size=128, dtype=torch.int8)
    sequence = cache.add()
    for part in (slice(1023), slice(1023, 1024)):
        step = cache.reserve({sequence: len(call["k"][part])})
        step.write(0, call["k"][part], call["v"][part])
    exact = oracle.evaluate(call).out
    assert (step.attend(0, call["q"]) - exact).norm() < 0.01 * exact.norm()
