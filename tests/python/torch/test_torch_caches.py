"""Reading and writing a cache through the operators."""

import pytest
import torch

import rapt
from support.accuracy import assert_same_bits
from support.caches import FLOAT8, bits
from support.graphs import compiled

TABLE = torch.tensor([[2, 0], [1, 3]])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def decode(q, k_cache, v_cache, x, lengths):
    """One step of generation: `lengths` counts the tokens before it."""
    slots = TABLE.gather(1, lengths[:, None] // 4) * 4 + lengths[:, None] % 4
    scales = {"k_scale": 0.5, "v_scale": torch.tensor([0.25, 2.0])}
    rapt.write_cache(k_cache, v_cache, x, -x, slots, **scales)
    return rapt.attention_cached(
        q, k_cache, v_cache, lengths + 1, page_table=TABLE, **scales, return_lse=True,
        mask=lambda b, h, p, j: p - j < 3,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("compiler", "stored"), [("aot_eager", FLOAT8), ("inductor", torch.bfloat16)], ids=str
)
def test_one_graph_writes_and_then_reads_at_every_step(compiler, stored):
    function = compiled(decode, compiler)
    ours, theirs = ([torch.zeros(4, 4, 2, 8).to(stored) for _ in "kv"] for _ in range(2))
    for step in range(5):
        q, x, lengths = (
            torch.randn(2, 1, 4, 8),
            torch.randn(2, 1, 2, 8),
            torch.tensor([0, 3]) + step,
        )
        version = ours[0]._version
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_bits(function(q, *ours, x, lengths), decode(q, *theirs, x, lengths))
        assert ours[0]._version > version
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("compiler", "form"),
    [("inductor", "apart"), ("aot_eager", "inside"), ("aot_eager", "one side")],
    ids=str,
)
def test_a_graph_writes_token_scales_before_it_reads_them(compiler, form):
    def step(caches, scales, x, slots):
        is_inside = form == "inside"
        both = caches[0], caches[0][..., :6] if is_inside else caches[1]
        v_scale = 0.5 if form == "one side" else scales[0 if is_inside else 1]
        keywords = {"k_scale": scales[0], "v_scale": v_scale}
        rapt.write_cache(*both, x, x[..., :6] if is_inside else -3 * x, slots, **keywords)
        return rapt.attention_cached(x, *both, slots[:, 0] + 1, **keywords)

    function = compiled(step, compiler)
    ours, theirs = (
        (torch.zeros(2, 1, 4, 2, 8, dtype=torch.int8), torch.zeros(2, 1, 4, 2)) for _ in range(2)
    )
    for slot in range(3):
        new = torch.randn(1, 1, 2, 8), torch.tensor([[slot]])
        assert_same_bits(function(*ours, *new), step(*theirs, *new))
        assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def test_a_graph_takes_lists_and_an_out_and_values_inside_the_keys():
    def attend(q, cache, x, out):
        rapt.write_cache(cache, cache[..., :6], x, x[..., :6], [4, 5, 0])
        rapt.attention_cached(
            q, cache, cache[..., :6], [2, 1], page_table=[[1], [0]], cu_seqlens_q=[0, 2, 3], out=out
        )
        return cache, out

    q, x = torch.randn(3, 2, 8), torch.randn(3, 1, 8)
    results = [
        function(q, torch.zeros(2, 4, 1, 8), x, torch.empty(3, 2, 6, dtype=torch.float16))
        for function in (compiled(attend), attend)
    ]
    assert_same_bits(*results)


def test_a_graph_refuses_a_bad_slot_and_leaves_the_cache_alone():
    k_cache, v_cache, x = torch.zeros(2, 4, 1, 8), torch.zeros(2, 4, 1, 8), torch.ones(2, 1, 8)
    with pytest.raises(rapt.ArgumentError, match="slots"):
        compiled(lambda *arguments: rapt.write_cache(*arguments))(
            k_cache, v_cache, x, x, torch.tensor([0, 8])
        )
    assert not k_cache.any()


def test_transforms_map_it_and_never_get_a_detached_result():
    q, cache = torch.randn(3, 1, 1, 2, 8), torch.randn(1, 4, 2, 8)

    def attend(q):
        return rapt.attention_cached(q, cache, cache, [3])

    assert_same_bits(torch.vmap(attend)(q), torch.stack([attend(entry) for entry in q]))
    for derivative in (
        lambda: torch.func.grad(lambda q: attend(q).sum())(q[0]),
        lambda: torch.func.grad(lambda q: torch.vmap(attend)(q).sum())(q),
        lambda: torch.func.jvp(attend, (q[0],), (q[1],)),
    ):
        with pytest.raises(rapt.UnsupportedError, match="q requires a gradient"):
            derivative()


def test_meta_tensors_give_shapes():
    q, cache = torch.empty(5, 4, 8, device="meta"), torch.empty(9, 16, 2, 8, device="meta")
    out, lse = rapt.attention_cached(
        q, cache, cache[..., :6], [7], cu_seqlens_q=[0, 5], return_lse=True
    )
    assert (out.shape, lse.shape, out.device.type) == ((5, 4, 6), (4, 5), "meta")


def test_a_meta_tensor_among_real_ones_is_refused():
    real, lse = torch.zeros(1, 1, 2, 8), torch.zeros(1, 2, 1)
    meta = real.to("meta")
    for call in (
        lambda: rapt.attention_cached(meta, real, real, [1]),
        lambda: rapt.write_cache(meta, real, real, real, [[0]]),
        lambda: rapt.merge([real, meta], [lse.requires_grad_(), lse]),
    ):
        with pytest.raises(rapt.UnsupportedError, match="is on meta"):
            call()
