"""The Flex drop-in under `torch.compile(fullgraph=True)`."""

import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as pytorch
from torch.testing import assert_close

from rapt.compat import flex
from rapt.compat.flex import AuxRequest, create_block_mask, flex_attention
from support.flex import assert_matches, assert_near, causal, dense_flex, flex_inputs


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def packed(ids, prefix):
    def same_document(b, h, q_idx, kv_idx):
        return ids[q_idx] == ids[kv_idx]

    return flex.or_masks(flex.and_masks(causal, same_document), lambda b, h, i, j: j < prefix)


def test_functions_and_masks_that_are_made_inside_give_both_passes():
    qkv, ids = flex_inputs(heads=4, kv_heads=2), torch.arange(70) // 30
    table = torch.randn(4, 70, requires_grad=True)

    def relative(table):
        return lambda score, b, h, q_idx, kv_idx: score + table[h, abs(q_idx - kv_idx)]

    def attend(q, k, v):
        mask = create_block_mask(packed(ids, 3), None, None, q.shape[2], k.shape[2], q.device)
        request = AuxRequest(lse=True, max_scores=True)
        return flex_attention(q, k, v, relative(table), mask, enable_gqa=True, return_aux=request)

    out, aux = compiled(attend)(*qkv)
    expected, lse, maxima = dense_flex(*qkv, relative(table), packed(ids, 3))
    assert_near(aux.lse, lse)
    assert_near(aux.max_scores, maxima)
    assert_matches(out, expected, [*qkv, table])


@pytest.mark.parametrize("place", ["outside", "inside"])
def test_a_new_mask_and_length_for_each_batch_compiles_at_most_twice(place):
    def build(ids, prefix):
        return create_block_mask(packed(ids, prefix), None, None, len(ids), len(ids))

    def model(q, k, v, *given):
        mask = given[0] if place == "outside" else build(*given)
        return flex_attention(q, k, v, lambda score, b, h, i, j: score * 2, mask)

    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(model, counter)
    for batch in range(20):
        length, prefix = 50 + 7 * batch, 2 + batch
        qkv, ids = flex_inputs(q_len=length), torch.randint(4, (length,)).sort().values
        out = run(*qkv, *([build(ids, prefix)] if place == "outside" else [ids, prefix]))
        assert_matches(out, dense_flex(*qkv, mask=packed(ids, prefix), scale=0.5)[0], qkv)
    assert counter.frame_count <= 2


def test_masks_from_pickles_share_a_graph_whatever_their_functions():
    counter = CompileCounterWithBackend("eager")
    run, qkv = compiled(flex_attention, counter), flex_inputs()
    for function in (causal, lambda b, h, i, j: abs(i - j) < 9, lambda b, h, i, j: j % 3 != b):
        mask = pickle.loads(pickle.dumps(create_block_mask(function, None, None, 70, 70)))
        assert_near(run(*qkv, block_mask=mask), dense_flex(*qkv, mask=function)[0])
    assert counter.frame_count == 1


@pytest.mark.parametrize("library", [flex, pytorch], ids=["rapts", "pytorchs"])
def test_a_mask_from_outside_follows_its_tensors(library):
    qkv, offset = flex_inputs(q_len=3, kv_len=100), torch.tensor(0)

    def shifted(b, h, q_idx, kv_idx):
        return q_idx + offset >= kv_idx

    counter = CompileCounterWithBackend("eager")
    run = compiled(flex_attention, counter)
    mask = library.create_block_mask(shifted, None, None, 3, 100, "cpu")
    for _ in range(3):
        assert_matches(run(*qkv, block_mask=mask), dense_flex(*qkv, mask=shifted)[0], qkv)
        offset += 40
    assert counter.frame_count == 1


def test_a_decoding_step_slices_its_mask_inside():
    whole = create_block_mask(causal, None, None, 96, 96, BLOCK_SIZE=32)
    q, k, v = (x.detach() for x in flex_inputs(q_len=96))

    def step(position):
        mask = whole[:, :, position // 32]
        mask.mask_mod = lambda b, h, i, j: whole.mask_mod(b, h, i + position[0], j)
        mask.seq_lengths = (1, 96)
        return flex_attention(q[:, :, position], k, v, block_mask=mask)

    run = compiled(step, "eager")
    rows = torch.cat([run(torch.tensor([position])) for position in (0, 40, 95)], 2)
    assert_near(rows, dense_flex(q, k, v, mask=causal)[0][:, :, [0, 40, 95]])


def test_masks_that_are_made_inside_can_be_read_and_returned():
    ids = torch.arange(70) // 30

    def build():
        mask = create_block_mask(packed(ids, 3), None, None, 70, 70, BLOCK_SIZE=16)
        return mask, mask.to("cpu")._adjust(20, 40).to_dense(), mask.q_indices

    (mask, *arrays), (_, *expected) = compiled(build, "eager")(), build()
    assert_close(arrays, expected)
    qkv = flex_inputs()
    for attend in (flex_attention, compiled(flex_attention, "eager")):
        assert_near(attend(*qkv, block_mask=mask), dense_flex(*qkv, mask=packed(ids, 3))[0])


@pytest.mark.skipif(
    torch.__version__ < (2, 7), reason="this Dynamo cannot count a closure's parameters"
)
def test_dense_masks_are_made_inside_from_both_kinds_of_function():
    ids, zero = torch.arange(70) // 30, torch.tensor(0)

    def build():
        def hiding(score, b, h, q_idx, kv_idx, reach=3):
            return torch.where(q_idx - kv_idx < reach + zero, score, -torch.inf)

        return [flex.create_mask(mod, None, None, 70, 70) for mod in (packed(ids, 3), hiding)]

    q_idx, kv_idx = torch.arange(70)[:, None], torch.arange(70)
    expected = (q_idx >= kv_idx) & (ids[:, None] == ids) | (kv_idx < 3), q_idx - kv_idx < 3
    assert_close(compiled(build, "eager")(), [mask[None, None] for mask in expected])
