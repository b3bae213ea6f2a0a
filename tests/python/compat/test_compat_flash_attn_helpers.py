"""flash-attn's padding helpers, `rearrange` and `all_gather`."""

import os
import sys

import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat import flash_attn
from rapt.compat.flash_attn import bert_padding
from rapt.compat.flash_attn.bert_padding import pad_input, rearrange, unpad_input
from support.processes import run_python

MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("mask_type", [torch.bool, torch.int64, torch.float32])
def test_unpad_input_returns_five_values(mask_type):
    x = torch.randn(3, 4, 2, 5)
    tokens, indices, offsets, longest, used = unpad_input(x, MASK.to(mask_type))
    assert_close(tokens, x[MASK.bool()])
    assert_close(indices, torch.tensor([0, 1, 9, 10, 11]))
    assert_close((offsets, used), (int32(0, 2, 2, 5), int32(2, 0, 3)))
    assert (type(longest), longest) == (int, 3)


def test_unused_tokens_get_room_but_are_not_counted_as_used():
    unused = torch.tensor([[0, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, indices, offsets, longest, used = unpad_input(torch.randn(3, 4, 2), MASK, unused)
    assert indices.tolist() == [0, 1, 2, 3, 4, 9, 10, 11]
    assert_close((offsets, longest, used), (int32(0, 4, 5, 8), 4, int32(2, 0, 3)))


@pytest.mark.parametrize(
    ("version", "values"),
    [("1.0.9", 4), ("2.6.3", 4), ("2.6", 4), ("2.7.0.post2", 5), ("2.7rc1", 5), ("2.10.0", 5)],
)
def test_unpad_input_returns_what_the_presented_release_did(monkeypatch, version, values):
    monkeypatch.setattr(flash_attn, "__version__", version)
    assert len(unpad_input(torch.randn(3, 4, 2), MASK)) == values


def test_an_empty_batch_can_be_unpadded_and_padded():
    tokens, indices, offsets, longest, _ = unpad_input(torch.randn(0, 4, 2), MASK[:0])
    assert (offsets.tolist(), longest) == ([0], 0)
    assert pad_input(tokens, indices, 0, 4).shape == (0, 4, 2)


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(rapt.ArgumentError, match=r"attention_mask has shape \(4, 3\)"):
        unpad_input(torch.randn(3, 4, 2), MASK.T)


def test_concatenated_sequences_are_told_apart():
    x, lengths = torch.randn(2, 6, 3), torch.tensor([[2, 3, 0, 0, 0, 0], [6, 0, 0, 0, 0, 0]])
    result = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    indices = torch.tensor([0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11])
    assert_close(result, (torch.cat([x[0, :5], x[1]]), indices, int32(0, 2, 5, 11), 6))


def test_padding_undoes_unpadding_in_values_and_gradients():
    x, upstream = torch.randn(3, 4, 2, requires_grad=True), torch.randn(3, 4, 2)
    tokens, indices, *_ = unpad_input(x, MASK)
    padded = pad_input(tokens, indices, 3, 4)
    assert_close(padded, x * MASK[..., None])
    assert_close(torch.autograd.grad(padded, x, upstream)[0], upstream * MASK[..., None])


def test_the_residual_gather_adds_both_gradients():
    x, indices = torch.randn(4, 2, requires_grad=True), torch.tensor([3, 1])
    rows, residual = bert_padding.index_first_axis_residual(x, indices)
    assert_close((rows, residual), (bert_padding.index_first_axis(x, indices), x))
    assert_close(rows, torch.stack([x[3], x[1]]))
    (2 * rows.sum() + residual.sum()).backward()
    assert x.grad[:, 0].tolist() == [1, 3, 1, 3]


def test_a_padded_layer_compiles_whole():
    def layer(x, mask):
        tokens, indices, offsets, longest, _ = unpad_input(x, mask)
        qkv = rearrange(tokens, "t (three h d) -> t three h d", three=3, h=2)
        out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, longest)
        return pad_input(rearrange(out, "... h d -> ... (h d)"), indices, *mask.shape)

    x = torch.randn(3, 4, 48)
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x, MASK), layer(x, MASK))


@pytest.mark.parametrize(
    ("pattern", "sizes", "meaning"),
    [
        ("b s ... -> (b s) ...", {}, lambda x: x.flatten(0, 1)),
        ("b ... -> b (...)", {}, lambda x: x.flatten(1)),
        ("b s one d ... -> ... d s b one", {}, lambda x: x.permute(3, 1, 0, 2)),
        ("b s 1 (h d) -> b h s d", {"h": 3}, lambda x: x.view(2, 5, 3, 4).transpose(1, 2)),
        ("... (d two) -> ... (two d)", {"two": 2}, lambda x: x.unflatten(3, (6, 2)).mT.flatten(3)),
        ("b s () d->1 (s b) d ()", {"d": 12}, lambda x: x.transpose(0, 1).reshape(1, 10, 12, 1)),
    ],
)
def test_rearrange(pattern, sizes, meaning):
    x = torch.randn(2, 5, 1, 12)
    assert_close(rearrange(x, pattern, **sizes), meaning(x))
    assert_close(rearrange(list(x), pattern, **sizes), meaning(x))


@pytest.mark.parametrize(
    ("pattern", "sizes", "reason"),
    [
        ("a b", {}, "one '->'"),
        ("a b c -> a b c", {}, "3 axes"),
        ("a b -> a", {}, "once on each side"),
        ("a a -> a a", {}, "once on each side"),
        ("a (b c) -> a b c", {}, "all but one of b, c"),
        ("a (b c) -> a b c", {"b": 4}, "size 6"),
        ("1 b -> b", {}, "size 2"),
        ("a b -> b a", {"c": 1}, "no axis c"),
        ("a b -> (a b", {}, "not closed"),
        ("a b -> ((a) b)", {}, "nested"),
        ("a b -> a b 2", {}, "'2'"),
    ],
)
def test_rearrange_refuses_a_pattern_that_does_not_fit(pattern, sizes, reason):
    with pytest.raises(rapt.ArgumentError, match=reason):
        rearrange(torch.zeros(2, 6), pattern, **sizes)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="PyTorch lacks torch.distributed")
def test_all_gather_joins_the_ranks_and_sums_their_gradients(tmp_path):
    source = """
        import os, torch
        from rapt.compat.flash_attn.utils.distributed import all_gather

        child = os.fork()
        rank = int(child == 0)
        store = "file://" + os.environ["STORE"]
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        own = torch.full((2, 3), float(rank), requires_grad=True)
        gathered = all_gather(own.T, torch.distributed.group.WORLD)
        (gathered * torch.arange(6)[:, None] * (rank + 1)).sum().backward()
        assert gathered.tolist() == [[0, 0]] * 3 + [[1, 1]] * 3
        assert own.grad.tolist() == [[3 * (3 * rank + row) for row in range(3)]] * 2
        torch.distributed.destroy_process_group()
        if child:
            print(os.waitpid(child, 0)[1])
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    store = os.fspath(tmp_path / "store")
    assert run_python(source, STORE=store, GLOO_SOCKET_IFNAME=loopback) == "0"
