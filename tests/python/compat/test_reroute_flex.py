"""PyTorch's FlexAttention is served by Rapt while it is rerouted, however it is reached."""

import inspect
import pickle

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
)

from rapt.compat import flex, install
from rapt.compat._reroute import flex_call
from support.flex import assert_matches, assert_near, causal, dense_flex, flex_inputs
from support.rerouting import assert_unharmed, leaving, serving

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
needs_wide_heads = pytest.mark.skipif(
    torch.__version__ < (2, 7), reason="this PyTorch's own Flex refuses so wide a head"
)


@pytest.fixture(autouse=True)
def _no_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    torch.compiler.reset()


def halve(score, b, h, q_idx, kv_idx):
    return score / 2


def program(attend=flex_attention):
    """Trains, which PyTorch cannot do on a CPU."""
    qkv = flex_inputs()
    mask = create_block_mask(causal, None, None, 70, 70, device="cpu")
    assert_matches(attend(*qkv, halve, mask), dense_flex(*qkv, halve, causal)[0], qkv)


def test_an_early_import_is_served_until_the_rerouting_ends():
    q = torch.randn(1, 1, 4, 8)
    signature, attributes = inspect.signature(flex_attention), dict(vars(flex_attention))
    with install(), serving(2):
        program()
        ours = flex_attention(query=q, key=q, value=q)
        assert inspect.signature(flex_attention) == signature
    with serving(0):
        assert_near(flex_attention(q, q, q), ours)
    assert vars(flex_attention) == attributes


def test_it_can_be_left_out():
    with install(flex=False):
        assert type(create_block_mask(causal, 1, 1, 4, 4, "cpu")) is BlockMask


def test_masks_are_rapts():
    with install():
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 9, 9)
        dense = create_mask(pickle.loads(pickle.dumps(mask)).mask_mod, None, None, 9, 9)
    assert isinstance(mask, flex.BlockMask)
    assert torch.equal(dense[0, 0], torch.ones(9, 9, dtype=torch.bool).tril())


def test_where_a_mask_may_move_to_an_accelerator_it_is_pytorchs(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    with install(), serving(1):
        assert type(create_block_mask(causal, 1, 1, 4, 4, "cpu")) is BlockMask
        program()


def test_another_device_is_left_to_pytorch():
    q = torch.empty(1, 1, 4, 8, device="meta")
    with leaving("device"):
        assert flex_call.flex_attention(lambda *_: "theirs", q, q, q) == "theirs"
    with install():
        assert type(create_block_mask(causal, 1, 1, 4, 4, "meta")) is BlockMask


def by_bessel(score, b, h, q_idx, kv_idx):
    return score + torch.special.i0e(score)


def where_bessel_is_small(b, h, q_idx, kv_idx):
    return torch.special.i0e((q_idx - kv_idx).float()) > 0.2


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "channels", "reason"),
    [
        (by_bessel, causal, 8, "cannot be traced"),
        (None, where_bessel_is_small, 8, "cannot be traced"),
        pytest.param(halve, causal, 2048, "head", marks=needs_wide_heads),
    ],
    ids=["score", "mask", "head"],
)
def test_what_rapt_cannot_serve_is_left(score_mod, mask_mod, channels, reason, is_compiled):
    def model(q, k, v):
        mask = create_block_mask(mask_mod, None, None, 9, 9, "cpu")
        return flex_attention(q, k, v, score_mod, mask), create_mask(mask_mod, 1, 1, 9, 9, "cpu")

    run = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    assert_unharmed(lambda: run(*torch.randn(3, 1, 2, 9, channels)), left=(reason, 1))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_mask_that_is_given_an_untraceable_function_is_left(is_compiled):
    attend = torch.compile(flex_attention, backend="eager", fullgraph=True)

    def run():
        mask = create_block_mask(causal, None, None, 9, 9, "cpu")
        mask.mask_mod = where_bessel_is_small
        qkv = torch.randn(3, 1, 2, 9, 8)
        return (attend if is_compiled else flex_attention)(*qkv, block_mask=mask)

    assert_unharmed(run, left=("cannot be traced", 1))


def test_a_mask_whose_function_becomes_untraceable_is_left():
    def run():
        functions = [causal]
        mask = create_block_mask(lambda b, h, i, j: functions[0](b, h, i, j), 1, 1, 9, 9, "cpu")
        functions[0] = where_bessel_is_small
        return flex_attention(*torch.randn(3, 1, 2, 9, 8), block_mask=mask)

    assert_unharmed(run, left=("cannot be traced", 1))


def test_a_function_with_a_cond_is_left():
    def branching(score, b, h, q_idx, kv_idx):
        return torch.cond(q_idx > kv_idx, lambda x: x * 2, lambda x: x * 3, (score,))

    assert_unharmed(
        lambda: flex_attention(*torch.randn(3, 1, 2, 9, 8), branching), left=("cannot be traced", 1)
    )


def test_a_function_that_was_compiled_earlier_is_served():
    attend = torch.compile(flex_attention, backend="eager", fullgraph=True)
    q = torch.randn(1, 1, 4, 8)
    expected = attend(q, q, q)
    with install(), serving(2):
        assert_near(attend(q, q, q), expected)
        program(attend)
    with serving(0):
        assert_near(attend(q, q, q), expected)


def test_a_compiled_model_that_builds_its_mask_is_served():
    def model(q, k, v):
        mask = create_block_mask(causal, None, None, q.shape[2], k.shape[2], device=q.device)
        return flex_attention(q, k, v, score_mod=halve, block_mask=mask)

    qkv = flex_inputs()
    with install(), serving(1):
        out = torch.compile(model, backend="aot_eager", fullgraph=True)(*qkv)
    assert_matches(out, dense_flex(*qkv, halve, causal)[0], qkv)


def test_a_compiled_builder_gives_a_usable_mask():
    qkv = flex_inputs()
    with install():
        build = torch.compile(create_block_mask, backend="eager", fullgraph=True)
        out = flex_attention(*qkv, block_mask=build(causal, None, None, 70, 70))
    assert_near(out, dense_flex(*qkv, mask=causal)[0])


def test_transformers_trains_with_flex_attention_on_a_cpu():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 9))
    is_real = torch.arange(9) >= torch.tensor([[0], [3]])

    def logits(implementation):
        model.set_attn_implementation(implementation)
        return model(tokens, attention_mask=is_real.long()).logits[is_real]

    with install(sdpa=False), serving(1), torch.compiler.set_stance("force_eager"):
        out = logits("flex_attention")
    assert_matches(out, logits("eager"), list(model.parameters()))
