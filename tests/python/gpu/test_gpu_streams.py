"""Streams, CUDA graphs and the compiler: no route waits for the GPU, or misses what changed."""

import pytest
import torch

import rapt
from rapt.compat import flash_attn, flex, sdpa
from support.accuracy import assert_same_bits
from support.calls import dense_call, offsets_of, run
from support.devices import on
from support.gpu import captured, never_waiting
from support.graphs import compiled
from support.training import as_function, assert_identical, full_call, functions_for, leaves, train

BF16 = torch.bfloat16


def routes(device, x):
    """Functions of no arguments, which read `x`: (2, 128, 2, 64)."""
    ids, offsets = (torch.arange(128) // 50).to(device), offsets_of([100, 156]).to(device)
    blocks = rapt.block_mask(rapt.masks.documents(ids), 128, 128)
    same = flex.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], 1, 1, 128, 128, device)
    lengths, caches = torch.tensor([5, 90], device=device), torch.randn(2, *x.shape).to(x)
    packed, heads_first, new = x.flatten(0, 1), x.transpose(1, 2), x[:, :1]

    def gradient():
        (leaf,) = leaves([x])
        return torch.autograd.grad(rapt.attention(leaf, leaf, leaf, q_start=0).sum(), leaf)[0]

    def decode():
        rapt.write_cache(*caches, new, new, [[4], [217]])
        return rapt.attention_cached(new, *caches, lengths)

    def merged():
        out, lse = rapt.attention(x, x, x, return_lse=True)
        return rapt.merge([out, x], [lse, lse])[0]

    return {
        "lists": lambda: rapt.attention(x, x, x, alibi=[0.5, 0.25]),
        "packed": lambda: rapt.attention_packed(packed, packed, packed, offsets, offsets),
        "function": lambda: rapt.attention(x, x, x, mask=rapt.masks.documents(ids)),
        "block mask": lambda: rapt.attention(x, x, x, mask=blocks),
        "gradient": gradient,
        "decode": decode,
        "merge": merged,
        "weights": lambda: rapt.weights(x, x, rows=[100, 3], heads=1, causal=True),
        "key weights": lambda: rapt.key_weights(x, x, causal=True),
        "sdpa": lambda: sdpa.scaled_dot_product_attention(*[heads_first] * 3),
        "flex": lambda: flex.flex_attention(*[heads_first] * 3, block_mask=same),
        "kvcache": lambda: flash_attn.flash_attn_with_kvcache(
            new, *caches, new, new, cache_seqlens=lengths
        ),
    }


@pytest.mark.parametrize(
    "name",
    [
        "lists", "packed", "function", "block mask", "gradient", "decode", "merge", "sdpa", "flex",
        "kvcache", "weights", "key weights",
    ],
)  # fmt: skip
def test_a_route_never_waits_and_its_graph_follows_its_inputs(device, name):
    x = torch.randn(2, 128, 2, 64, dtype=BF16, device=device)
    route = routes(device, x)[name]
    replay = captured(route)
    x.normal_()
    actual = replay().clone()
    with never_waiting():
        expected = route()
    assert_same_bits(actual, expected)


def test_a_step_of_a_paged_cache_never_waits(device):
    cache = rapt.PagedCache(layers=1, pages=4, kv_heads=2, head_size=64, dtype=BF16, device=device)
    x = torch.randn(3, 2, 64, dtype=BF16, device=device)

    def prefill():
        step = cache.reserve({cache.add(): 3})
        step.write(0, x, x)
        return step.attend(0, x, causal=True)

    expected = prefill()
    with never_waiting():
        actual = prefill()
    assert_same_bits(actual, expected)


def test_copies_from_the_host_queue_up_behind_a_busy_stream(device):
    """PyTorch's debug mode cannot see the driver wait, as it may for pageable memory."""
    cache = rapt.PagedCache(layers=1, pages=4, kv_heads=2, head_size=64, dtype=BF16, device=device)
    x, bias = torch.randn(2, 1024, 2, 64, dtype=BF16, device=device), torch.randn(1024, 1024)

    def behind_a_sleep():
        changing = bias.numpy().copy()
        torch.cuda._sleep(4 * 10**9)
        cache.reserve({cache.add(): 3})
        out = rapt.attention(x, x, x, bias=changing)
        changing[...] = torch.nan
        is_busy = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        return out, is_busy

    behind_a_sleep()  # It compiles the kernel and allocates the pinned memory, which may wait.
    out, is_busy = behind_a_sleep()
    assert is_busy
    assert_same_bits(out, rapt.attention(x, x, x, bias=bias.to(device)))


def test_a_call_runs_on_the_current_stream(device):
    blocks = rapt.block_mask(rapt.masks.window(40, 0), 128, 128)
    call = on(device, dense_call((2, 2, 128, 64), dtype=BF16, mask=blocks))
    expected, late = run(call), torch.zeros_like(call["q"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # On any other stream the call would run meanwhile, on zeros.
        actual = run(call | {"q": late.copy_(call["q"])})
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


def test_each_replay_draws_a_new_dropout_pattern(device):
    call = on(device, dense_call((2, 2, 128, 64), dtype=BF16, dropout=0.5))
    replay = captured(lambda: run(call).out)
    assert not torch.equal(replay().clone(), replay())


def test_a_graph_refuses_a_list_that_no_earlier_call_has_sent(device):
    x = torch.randn(2, 128, 2, 64, dtype=BF16, device=device)
    slopes = iter([[0.5, 0.75], [0.5, 0.875]])
    with pytest.raises(rapt.UnsupportedError, match="alibi is on the host"):
        captured(lambda: rapt.attention(x + 1, x, x, alibi=next(slopes)))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("form", ["function", "block mask"])
def test_a_compiled_call_gives_the_eager_bits(device, form):
    attend, inputs = as_function(on(device, full_call("dense") | functions_for(form)))
    assert_identical(train(compiled(attend), inputs), train(attend, inputs))


def test_an_exported_call_gives_the_eager_bits(device):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return rapt.attention(x, x, x, q_start=0)

    x = torch.randn(2, 128, 2, 64, dtype=BF16, device=device)
    assert_same_bits(torch.export.export(Layer(), (x,)).module()(x), Layer()(x))


def test_the_compilers_cuda_graphs_train(device):
    def attend(x):
        return rapt.attention(x, x, x, q_start=0)

    def gradient(function, x):
        (leaf,) = leaves([x])
        return torch.autograd.grad(function(leaf), leaf, x)[0].clone()

    graphed = compiled(attend, "inductor", mode="reduce-overhead")
    for x in torch.randn(4, 2, 128, 2, 64, device=device):  # It warms up, records, then replays.
        torch.compiler.cudagraph_mark_step_begin()
        assert_identical(gradient(graphed, x), gradient(attend, x))


def test_the_compilers_cuda_graphs_follow_a_new_block_mask(device):
    def attend(x, mask):
        return rapt.attention(x * 2, x, x, mask=mask) * 2

    graphed = compiled(attend, "inductor", mode="reduce-overhead")
    x = torch.randn(2, 128, 2, 64, dtype=BF16, device=device)
    for size in (50, 50, 50, 20):
        mask = rapt.block_mask(rapt.masks.documents(torch.arange(128) // size), 128, 128)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_bits(graphed(x, mask), attend(x, mask))
