"""The registered attention and mask functions, called as a layer or a model calls them."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import masking_utils

import rapt


class Layer(torch.nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


@pytest.fixture
def attend():
    rapt.transformers.register()
    return transformers.AttentionInterface()["rapt"]


@pytest.fixture
def make_mask():
    rapt.transformers.register()
    return transformers.AttentionMaskInterface()["rapt"]


def weights(attend, layer, mask=None, queries=8, **keywords):
    """The attention weights over 8 keys of equal score: zero queries, and V the identity."""
    identity = torch.eye(8)[None, None]
    output, returned_weights = attend(
        layer, torch.zeros(1, 1, queries, 8), identity, identity, mask, **keywords
    )
    assert returned_weights is None
    return output[0, :, 0]


def uniform_over(visible):
    return visible / visible.sum(-1, keepdim=True)


EVERYTHING = torch.ones(8, 8)


def test_a_sliding_window_of_four_holds_four_keys(attend, make_mask):
    mask = make_mask(
        batch_size=1,
        q_length=8,
        kv_length=8,
        mask_function=masking_utils.sliding_window_causal_mask_function(4),
        local_size=4,
    )
    for given in (mask, None):
        result = weights(attend, Layer(is_causal=True), given, sliding_window=4)
        assert result[7].tolist() == [0, 0, 0, 0, 0.25, 0.25, 0.25, 0.25]
        assert_close(result, uniform_over(EVERYTHING.tril().triu(-3)))


def test_a_window_with_no_mask_reaches_both_ways_in_an_encoder(attend):
    result = weights(attend, Layer(is_causal=False), sliding_window=3)
    assert_close(result, uniform_over(EVERYTHING.tril(2).triu(-2)))


@pytest.mark.parametrize("local_size", [None, 2, 5])
def test_the_mask_function_decides_and_not_the_size_hint(attend, make_mask, local_size):
    mask = make_mask(
        batch_size=1,
        q_length=8,
        kv_length=8,
        mask_function=masking_utils.sliding_window_causal_mask_function(4),
        local_size=local_size,
    )
    assert_close(weights(attend, Layer(), mask), uniform_over(EVERYTHING.tril().triu(-3)))


@pytest.mark.parametrize(
    ("attributes", "keywords", "causal"),
    [
        ({"is_causal": True}, {}, True),
        ({"is_causal": True}, {"is_causal": None}, True),
        ({"is_causal": True}, {"is_causal": False}, False),
        ({"is_causal": False}, {"is_causal": True}, True),
        ({}, {}, False),
    ],
)
def test_with_no_mask_the_keyword_and_then_the_layer_decide(attend, attributes, keywords, causal):
    expected = uniform_over(EVERYTHING.tril() if causal else EVERYTHING)
    assert_close(weights(attend, Layer(**attributes), **keywords), expected)


def test_one_query_with_no_mask_sees_the_whole_cache(attend):
    assert_close(weights(attend, Layer(is_causal=True), queries=1), uniform_over(EVERYTHING[:1]))


def test_three_axis_positions_are_not_taken_for_packed_sequences(attend):
    positions = torch.arange(8).expand(3, 1, 8)
    result = weights(attend, Layer(is_causal=True), position_ids=positions)
    assert_close(result, uniform_over(EVERYTHING.tril()))


@pytest.mark.parametrize("offsets", [[0, 8, 16, 24], [0, 6, 4, 8], [-2, 0, 8]])
@pytest.mark.parametrize("masked", [False, True], ids=["no mask", "mask"])
def test_offsets_that_do_not_fit_the_tokens_are_refused(attend, make_mask, masked, offsets):
    mask = make_mask(batch_size=1, q_length=8, kv_length=8) if masked else None
    offsets = torch.tensor(offsets)
    with pytest.raises(rapt.ArgumentError, match=r"cu_seq_?lens_q"):
        weights(attend, Layer(), mask, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("causal", [False, True])
def test_offsets_with_no_mask_keep_sequences_apart(attend, causal):
    offsets = torch.tensor([0, 3, 3, 8], dtype=torch.int32)
    result = weights(attend, Layer(is_causal=causal), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    visible = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5))
    assert_close(result, uniform_over(visible.tril() if causal else visible))


@pytest.mark.parametrize("form", ["bool", "additive", "bias", "blocks", "built"])
def test_offsets_apply_on_top_of_any_mask(attend, make_mask, form):
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 3, 8]))
    causal, built = EVERYTHING.tril(), make_mask(batch_size=1, q_length=8, kv_length=8)
    built.sum()
    given = {
        "bool": {"mask": causal.bool()},
        "additive": {"mask": causal.log()},
        "bias": {"position_bias": causal.log()},
        "blocks": {"mask": rapt.block_mask(lambda b, h, p, j: j <= p, 8, 8)},
        "built": {"mask": built},
    }[form]
    visible = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)).tril()
    assert_close(weights(attend, Layer(), **given, **offsets), uniform_over(visible))


def test_offsets_that_cannot_be_applied_are_refused(attend, make_mask):
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 3, 8]))
    with pytest.raises(rapt.ArgumentError, match="only one of cu_seq_lens_q and cu_seq_lens_k"):
        weights(attend, Layer(), cu_seq_lens_q=offsets["cu_seq_lens_q"])
    after_a_cache = make_mask(batch_size=1, q_length=3, kv_length=8, q_offset=5)
    with pytest.raises(rapt.UnsupportedError, match="3 queries and 8 keys"):
        weights(attend, Layer(), after_a_cache, queries=3, **offsets)


def test_a_counter_may_advance_once_the_mask_is_made(attend, make_mask):
    counter = torch.tensor(4)
    mask = make_mask(
        batch_size=1,
        q_length=3,
        kv_length=8,
        q_offset=counter,
        kv_offset=1,
        mask_function=masking_utils.chunked_causal_mask_function(3, torch.tensor([0])),
    )
    counter += 3

    query, key = torch.arange(4, 7)[:, None], torch.arange(1, 9)
    visible = (key <= query) & (key // 3 == query // 3)
    assert_close(weights(attend, Layer(), mask, queries=3), uniform_over(visible))


def test_a_function_that_cannot_be_traced_is_evaluated_with_a_warning(attend, make_mask):
    def function(batch, head, query, key):
        return torch.gcd(query + 1, key + 1) == 1

    with pytest.warns(RuntimeWarning, match=r"built as an array of shape \(1, 8, 8\).*gcd"):
        mask = make_mask(batch_size=1, q_length=8, kv_length=8, mask_function=function)
    visible = function(0, 0, torch.arange(8)[:, None], torch.arange(8))
    assert_close(weights(attend, Layer(), mask), uniform_over(visible))


def test_a_mask_edited_in_place_keeps_the_edit(attend, make_mask):
    mask = make_mask(batch_size=1, q_length=8, kv_length=8)
    mask[..., 7] = 0

    visible = EVERYTHING.tril()
    visible[:, 7] = 1
    assert_close(weights(attend, Layer(), mask), uniform_over(visible))


def test_a_mask_and_its_rows_share_their_edits(attend, make_mask):
    mask = make_mask(batch_size=1, q_length=12, kv_length=8)
    first, last = mask[:, :, :8], mask[:, :, 2:][:, :, -8:]
    assert_close(weights(attend, Layer(), last), uniform_over(EVERYTHING.tril(4)))

    last[:, :, 0].fill_(0)

    visible = EVERYTHING.tril()
    visible[4] = 1
    assert_close(weights(attend, Layer(), first), uniform_over(visible))


def test_a_mask_made_for_one_query_is_broadcast_to_all(attend, make_mask):
    mask = make_mask(batch_size=1, q_length=1, kv_length=8, q_offset=3)
    visible = (torch.arange(8) <= 3).expand(8, 8)
    assert_close(weights(attend, Layer(), mask), uniform_over(visible))


def test_a_model_that_computes_with_the_mask_sees_the_eager_one(make_mask):
    description = {
        "batch_size": 2,
        "q_length": 2,
        "kv_length": 6,
        "q_offset": 2,
        "attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]], dtype=torch.bool),
        "dtype": torch.bfloat16,
    }
    mask, eager = make_mask(**description), masking_utils.eager_mask(**description)

    assert (mask.shape, mask.dtype) == (eager.shape, eager.dtype)
    assert torch.equal(torch.cat([mask, mask[..., :1]], -1), torch.cat([eager, eager[..., :1]], -1))


def test_scale_softcap_biases_and_sinks_combine_over_grouped_heads(attend):
    query, key, value = torch.randn(1, 4, 5, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 6)
    position_bias, mask, sinks = torch.randn(4, 5, 7), torch.randn(3, 1, 1, 7), torch.randn(4)

    output, _ = attend(
        Layer(is_causal=True),
        query=query,
        key=key,
        value=value,
        attention_mask=mask,
        scaling=0.7,
        softcap=2.0,
        position_bias=position_bias,
        s_aux=sinks,
    )

    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    scores = 2.0 * torch.tanh(0.7 * query @ key.mT / 2.0) + position_bias + mask
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(3, 4, 5, 1)], -1)
    assert_close(output, (with_sinks.softmax(-1)[..., :-1] @ value).transpose(1, 2))
    assert output.is_contiguous()


def test_dropout_is_handed_on(attend, monkeypatch):
    monkeypatch.setattr(rapt, "attention", lambda *arrays, **options: options["dropout"])
    heads = torch.zeros(1, 1, 2, 4)
    assert attend(Layer(), heads, heads, heads, None, dropout=0.25) == (0.25, None)


CASTS = {
    "to": lambda mask: mask.to(torch.bfloat16),
    "device and type": lambda mask: mask.to("cpu", torch.float16),
    "type_as": lambda mask: mask.type_as(torch.zeros(1, dtype=torch.float64)),
    "there and back": lambda mask: mask.half().float(),
    "clone": lambda mask: mask.clone(),
    "rows": lambda mask: mask[:, :, 1:].bfloat16()[:, :, 1:],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_cast_builds_nothing_and_has_the_numbers_of_eager(attend, make_mask, cast, mode):
    description = {"batch_size": 1, "q_length": 8, "kv_length": 8}
    expected = cast(masking_utils.eager_mask(**description))
    with mode():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(masking_utils, "eager_mask", None)
            mask = cast(make_mask(**description))
            result = weights(attend, Layer(), mask, queries=mask.shape[2])
        assert_close(result, uniform_over((expected[0, 0] == 0).float()))
        assert_close(mask + 0, expected, atol=0, rtol=0)


def test_a_cast_has_earlier_edits_and_shares_no_later_one(attend, make_mask):
    mask = make_mask(batch_size=1, q_length=8, kv_length=8)
    before, edited = mask.double(), mask.clone()
    edited.zero_()
    assert_close(weights(attend, Layer(), mask), uniform_over(EVERYTHING.tril()))
    mask.zero_()
    assert_close(weights(attend, Layer(), before), uniform_over(EVERYTHING.tril()))
    for unmasked in (edited, mask.bfloat16()):
        assert_close(weights(attend, Layer(), unmasked), uniform_over(EVERYTHING))


@pytest.mark.parametrize("mask", [torch.ones(1, 1, 8, 8, dtype=torch.int64), [[True] * 8] * 8])
def test_a_mask_that_is_neither_bool_nor_additive_is_refused(attend, mask):
    with pytest.raises(rapt.ArgumentTypeError, match=r"attention_mask is of type .*(int64|list)"):
        weights(attend, Layer(), mask)


def test_padding_with_three_axes_is_refused(make_mask):
    with pytest.raises(rapt.ArgumentError, match=r"attention_mask has shape \(1, 8, 8\)"):
        make_mask(batch_size=1, q_length=8, kv_length=8, attention_mask=torch.ones(1, 8, 8))
