"""Each bias class of xFormers, against its documented meaning."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat.xformers.ops import fmha, memory_efficient_attention
from rapt.compat.xformers.ops.fmha import attn_bias
from support.errors import assert_names
from support.graphs import compiled
from support.processes import needs_procfs, peak_growth_megabytes
from support.xformers import CASES, STORAGE_CASES, both_passes, definition

each_class = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_storage = pytest.mark.parametrize("case", STORAGE_CASES.values(), ids=STORAGE_CASES)


def test_every_class_has_a_case():
    others = {"AttentionBias", "LowerTriangularMaskWithTensorBias", "VARLEN_BIASES"}
    assert set(CASES) == set(attn_bias.__all__) - others
    assert [type(case.make(attn_bias)).__name__ for case in CASES.values()] == list(CASES)


@each_class
@pytest.mark.parametrize("heads", [(2,), (2, 3)], ids=["heads", "groups"])
def test_both_passes_follow_the_definition(case, heads):
    inputs, bias, visible = case.inputs(heads), case.make(attn_bias), case.visible()
    expected = both_passes(lambda *qkv: definition(*qkv, visible)[0], *inputs)
    assert_close(
        both_passes(lambda *qkv: memory_efficient_attention(*qkv, bias), *inputs), expected
    )
    assert_close(
        fmha.memory_efficient_attention_partial(*inputs, bias), definition(*inputs, visible)
    )


@each_class
def test_materialize_hides_the_same_keys_after_a_move_and_a_pickle(case):
    visible = case.visible()
    bias = pickle.loads(pickle.dumps(case.make(attn_bias).to(torch.device("cpu"))))
    expected = visible.bfloat16().log().expand(1, 2, -1, -1)
    assert_close(bias.materialize(expected.shape, torch.bfloat16), expected)


@each_storage
def test_keys_that_no_query_sees_may_hold_anything(case):
    (q, k, v), bias, visible = case.inputs(), case.make(attn_bias), case.visible()
    expected = both_passes(lambda *qkv: definition(*qkv, visible)[0], q, k, v)
    k[:, ~visible.any(0)] = v[:, ~visible.any(0)] = torch.nan
    assert_close(memory_efficient_attention(q, k, v, bias), expected[0])
    assert_close(both_passes(lambda *x: memory_efficient_attention(*x, bias), q, k, v), expected)


@each_storage
def test_a_compiled_graph_takes_a_bias(case):
    inputs, bias, visible = case.inputs(), case.make(attn_bias), case.visible()
    expected = both_passes(lambda *qkv: definition(*qkv, visible)[0], *inputs)
    torch.compiler.reset()
    attend = compiled(memory_efficient_attention)
    assert_close(attend(*inputs, bias), expected[0])
    assert_close(both_passes(lambda *qkv: attend(*qkv, bias), *inputs), expected)


def test_a_compiled_graph_makes_a_bias():
    case = CASES["BlockDiagonalCausalLocalAttentionMask"]
    inputs = case.inputs()
    attend = compiled(lambda *qkv: memory_efficient_attention(*qkv, case.make(attn_bias)))
    assert_close(attend(*inputs), definition(*inputs, case.visible())[0])


def test_a_tensor_joins_the_lower_triangle_and_gets_its_gradient():
    case, learned = CASES["LowerTriangularMask"], torch.randn(2, 2, 5, 9, dtype=torch.float64)
    inputs, visible = case.inputs(), case.visible()

    def attend(q, k, v, tensor):
        return memory_efficient_attention(q, k, v, fmha.LowerTriangularMask().add_bias(tensor))

    expected = both_passes(lambda q, k, v, x: definition(q, k, v, visible, x)[0], *inputs, learned)
    assert_close(both_passes(attend, *inputs, learned), expected)
    assert_close(both_passes(compiled(attend), *inputs, learned), expected)
    bias = attn_bias.LowerTriangularMaskWithTensorBias(learned).to("cpu")
    assert_close(bias.materialize(learned.shape, torch.float64), learned + visible.log())


def test_lists_of_batches_are_joined_and_split():
    qs = [torch.randn(2, 3, 2, 8).double(), torch.randn(1, 5, 2, 8).double()]
    ks = [torch.randn(2, 4, 2, 8).double(), torch.randn(1, 2, 2, 8).double()]
    bias, x = fmha.BlockDiagonalMask.from_tensor_list(qs)
    outs = bias.to("cpu").split(memory_efficient_attention(x, x, x, bias))
    assert_close(outs, [definition(q, q, q)[0] for q in qs])

    bias, *joined = fmha.BlockDiagonalMask.from_tensor_lists_qkv(qs, ks, ks)
    outs = bias.split_queries(memory_efficient_attention(*joined, bias))
    assert_close(outs, [definition(q, k, k)[0] for q, k in zip(qs, ks, strict=True)])
    assert_close(bias.make_causal().split_kv(joined[1]), ks)
    info = bias.k_seqinfo
    assert (info.seqstart_py, info.min_seqlen, info.max_seqlen) == ([0, 4, 8, 10], 2, 4)
    assert_close(info.seqstart, torch.tensor([0, 4, 8, 10], dtype=torch.int32))


def test_a_decoding_loop_may_change_the_lengths_in_place():
    q, k = torch.randn(1, 2, 2, 8).double(), torch.randn(1, 12, 2, 8).double()
    bias = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 6, [2, 4])
    lengths = bias.k_seqinfo.seqlen

    def assert_sees(first, second):
        visible = (torch.arange(6) < torch.tensor([[first], [second]])).split(1)
        expected = definition(q, k, k, torch.block_diag(*visible))[0]
        assert_close(memory_efficient_attention(q, k, k, bias), expected)

    lengths += 2
    assert_sees(4, 6)
    bias.k_seqinfo.from_seqlens_padded_inplace([1, 3])
    assert_sees(1, 3)
    assert bias.k_seqinfo.seqlen is lengths


@needs_procfs
@pytest.mark.parametrize("storage", ["packed", "padded", "gappy"])
def test_blocks_need_no_mask(storage):
    """A mask of bytes would take 256 MB."""
    lengths, starts = [64] * 256, range(0, 2**14 + 1, 64)
    bias = {
        "packed": attn_bias.BlockDiagonalCausalMask.from_seqlens(lengths),
        "padded": attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens(lengths, 64, lengths),
        "gappy": attn_bias.BlockDiagonalGappyKeysMask.from_seqlens(lengths, starts, lengths),
    }[storage]
    x = torch.randn(1, 2**14, 1, 4)
    both_passes(memory_efficient_attention, *[x[:, :2]] * 3)  # Autograd loads code at first use.

    def attend():
        memory_efficient_attention(x, x, x, bias)
        both_passes(lambda *qkv: memory_efficient_attention(*qkv, bias), x, x, x)

    assert peak_growth_megabytes(attend) < 32


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda b: b.BlockDiagonalMask.from_seqlens([1, 2], [3]), "kv_seqlen"),
        (lambda b: b.BlockDiagonalMask.from_seqlens([1, -2]), "length"),
        (lambda b: b.BlockDiagonalMask.from_seqlens([1]).make_local_attention(0), "window_size"),
        (lambda b: b.BlockDiagonalMask.from_seqlens([1]).materialize((2, 1)), "shape"),
        (lambda b: b.BlockDiagonalMask.from_seqlens([1], [2]).split(None), "split_kv"),
        (lambda b: b.LocalAttentionFromBottomRightMask(1, -1), "window_right"),
        (lambda b: b.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5]), "padding"),
        (lambda b: b.BlockDiagonalGappyKeysMask.from_seqlens([1], [0], [1]), "kv_seqstarts"),
    ],
)
def test_a_wrong_bias_is_refused(make, word):
    with pytest.raises(rapt.ArgumentError) as raised:
        make(attn_bias)
    assert_names(raised.value, word)


@pytest.mark.parametrize("storage", ["packed", "padded", "gappy", "paged", "paged gappy"])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_too_few_keys_are_an_error(storage, is_tracked):
    case = STORAGE_CASES[storage]
    q, k, v = case.inputs()
    with pytest.raises((ValueError, IndexError), match=r"expected|out of"):
        memory_efficient_attention(
            q.requires_grad_(is_tracked), k[:, :-8], v[:, :-8], case.make(attn_bias)
        )
