"""flash-attn's attention modules against their formulas, written out over a state dict."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import rapt
from rapt.compat.flash_attn import flash_attn_triton
from rapt.compat.flash_attn.flash_attention import FlashAttention, FlashMHA
from rapt.compat.flash_attn.modules import mha
from rapt.compat.flash_attn.modules.mha import MHA
from rapt.compat.flash_attn.utils.generation import InferenceParams
from support.errors import assert_names
from support.flash_attn import one_sequence
from support.gradients import assert_same_with_gradients
from support.rerouting import serving

WIDTH, HEADS, CHANNELS = 32, 4, 8
SLOPES = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256], dtype=torch.float64)
FLASH = {"use_flash_attn": True}
# The rotary tables are made in float32, whatever the module's type.
ROUNDED_TABLES = {"rtol": 1e-5, "atol": 1e-5}

DECODERS = {
    "plain": {"causal": True, "softmax_scale": 0.2},
    "plain-grouped-rotary": {"causal": True, "num_heads_kv": 1, "rotary_emb_dim": 8},
    "rotary": {**FLASH, "causal": True, "rotary_emb_dim": 4, "rotary_emb_interleaved": True},
    "alibi-grouped": {**FLASH, "causal": True, "use_alibi": True, "num_heads_kv": 2},
    "window": {**FLASH, "causal": True, "window_size": (2, -1), "softmax_scale": 0.2},
}
LAYERS = DECODERS | {
    "bidirectional": {**FLASH, "use_alibi": True, "qkv_proj_bias": False, "out_proj_bias": False},
    "checkpointed": {**FLASH, "checkpointing": True, "rotary_emb_dim": 8, "num_heads_kv": 2},
    "convolved": {"dwconv": True, "rotary_emb_dim": 8},
    "convolved-grouped": {**FLASH, "dwconv": True, "num_heads_kv": 2, "rotary_emb_dim": 8},
    "cross-on-itself": {"cross_attn": True, "dwconv": True},
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def layer_with(options):
    return MHA(WIDTH, HEADS, layer_idx=3, dtype=torch.float64, **options)


def definition(layer, options, x, x_kv=None):
    """The layer's output for one sequence of (L, WIDTH)."""
    state = dict(layer.named_parameters())

    def linear(name, x):
        return x @ state[f"{name}.weight"].T + state.get(f"{name}.bias", 0)

    def convolved(name, x):
        if f"{name}.weight" not in state:
            return x
        past, taps = functional.pad(x, (0, 0, 2, 0)), state[f"{name}.weight"][:, 0].T
        return sum(past[n : n + len(x)] * taps[n] for n in range(3)) + state[f"{name}.bias"]

    def rotated(x):
        pairs = options.get("rotary_emb_dim", 0) // 2
        x = x.clone()
        for m in range(pairs):
            a, b = (2 * m, 2 * m + 1) if options.get("rotary_emb_interleaved") else (m, m + pairs)
            angles = torch.arange(len(x), dtype=x.dtype)[:, None] / 10000 ** (m / pairs)
            turned = torch.complex(x[..., a].clone(), x[..., b].clone()) * torch.exp(1j * angles)
            x[..., a], x[..., b] = turned.real, turned.imag
        return x

    if "Wq.weight" in state:
        q, kv = linear("Wq", x), linear("Wkv", x if x_kv is None else x_kv)
    else:
        q, kv = convolved("dwconv_qkv", linear("Wqkv", x)).tensor_split([WIDTH], 1)
    parts = convolved("dwconv_q", q), *convolved("dwconv_kv", kv).chunk(2, 1)
    q, k, v = (part.unflatten(1, (-1, CHANNELS)) for part in parts)
    shared = {n: options[n] for n in ("softmax_scale", "causal", "window_size") if n in options}
    slopes = SLOPES if options.get("use_alibi") else None
    heads, _, _ = one_sequence(rotated(q), rotated(k), v, alibi_slopes=slopes, **shared)
    return linear("out_proj", heads.flatten(1))


@pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)
def test_a_layer_follows_its_definition(options):
    layer, x = layer_with(options), normal(2, 7, WIDTH)
    with serving(1):
        out = layer(x)
    expected = torch.stack([definition(layer, options, each) for each in x])
    tolerance = ROUNDED_TABLES if "rotary_emb_dim" in options else {}
    assert_same_with_gradients(out, expected, [x, *layer.parameters()], **tolerance)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"rotary_emb_dim": 8, "use_alibi": True, **FLASH}, {"Wqkv": (96, 32)}),
        ({"dwconv": True}, {"Wqkv": (96, 32), "dwconv_qkv": (96, 1, 3)}),
        ({"cross_attn": True, "num_heads_kv": 1}, {"Wq": (32, 32), "Wkv": (16, 32)}),
        (
            {"dwconv": True, "num_heads_kv": 2},
            {"Wqkv": (64, 32), "dwconv_q": (32, 1, 3), "dwconv_kv": (32, 1, 3)},
        ),
        (None, {"Wqkv": (96, 32)}),
    ],
)
def test_a_state_dict_has_flash_attns_keys_shapes_and_order(options, shapes):
    layer = FlashMHA(WIDTH, HEADS) if options is None else layer_with(options)
    expected = []
    for name, shape in (shapes | {"out_proj": (32, 32)}).items():
        expected += (f"{name}.weight", shape), (f"{name}.bias", shape[:1])
    assert [(name, value.shape) for name, value in layer.state_dict().items()] == expected


@pytest.mark.parametrize("flash", [False, True])
def test_cross_attention_from_a_subset_of_the_tokens(flash):
    options = {"cross_attn": True, "num_heads_kv": 2, "causal": True, "use_flash_attn": flash}
    layer = layer_with(options | {"return_residual": True})
    x, memory = normal(2, 7, WIDTH), normal(2, 9, WIDTH)
    out, residual = layer(x, memory, mixer_subset=slice(1, 4))
    expected = torch.stack([definition(layer, options, x[b, 1:4], memory[b]) for b in range(2)])
    assert residual is x
    assert_same_with_gradients(out, expected, [x, memory, *layer.parameters()])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("cross", [False, True], ids=["self", "cross"])
def test_padded_keys_are_as_if_absent(cross, causal):
    options = {"cross_attn": cross, "causal": causal}
    layer, x, lengths = layer_with(options), normal(2, 7, WIDTH), [7, 4]
    mask = torch.arange(7) < torch.tensor(lengths)[:, None]
    queries = normal(2, 3, WIDTH)
    out = layer(queries, x, mask).flatten(0, 1) if cross else layer(x, None, mask)[mask]
    expected = [
        definition(layer, options, *([queries[b]] if cross else []), x[b, :length])
        for b, length in enumerate(lengths)
    ]
    assert_same_with_gradients(out, torch.cat(expected), [x, *layer.parameters()])


@pytest.mark.parametrize("name", ["window", "alibi-grouped"])
def test_packed_sequences_are_apart(name):
    layer, x = layer_with(LAYERS[name]), normal(9, WIDTH)
    out = layer(x, cu_seqlens=torch.tensor([0, 5, 9]).int(), max_seqlen=5)
    expected = torch.cat([definition(layer, LAYERS[name], each) for each in x.split(5)])
    assert_same_with_gradients(out, expected, [x, *layer.parameters()])


def test_packed_cross_attention_takes_the_offsets_of_its_keys():
    options = {**FLASH, "cross_attn": True}
    layer, x, memory = layer_with(options), normal(4, WIDTH), normal(9, WIDTH)
    offsets = {"cu_seqlens": torch.tensor([0, 2, 4]), "cu_seqlens_k": torch.tensor([0, 5, 9])}
    out = layer(x, memory, max_seqlen=2, max_seqlen_k=5, **offsets)
    pairs = zip(x.split(2), memory.split(5), strict=True)
    assert_close(out, torch.cat([definition(layer, options, *pair) for pair in pairs]))


@pytest.mark.parametrize("options", DECODERS.values(), ids=DECODERS)
@torch.no_grad()
def test_generation_gives_what_the_whole_sequence_does(options):
    layer, x = layer_with(options), normal(2, 8, WIDTH)
    params, outs = InferenceParams(8, 3, batch_size_offset=1), []
    for step in x.split([4, 1, 2, 1], 1):
        outs.append(layer(step, inference_params=params))
        params.seqlen_offset += step.shape[1]
    expected = torch.stack([definition(layer, options, each) for each in x])
    assert_close(torch.cat(outs, 1), expected, **ROUNDED_TABLES)
    assert params.key_value_memory_dict[3].shape == layer.allocate_inference_cache(3, 8).shape
    with pytest.raises(rapt.ArgumentError):
        layer(x[:, :1], inference_params=params)
    params.reset(8, 3)
    assert_close(layer(x, inference_params=params), expected, **ROUNDED_TABLES)


@pytest.mark.parametrize("options", DECODERS.values(), ids=DECODERS)
@torch.no_grad()
def test_each_sequence_may_go_on_from_its_own_length(options):
    layer, x, new = layer_with(options), normal(2, 5, WIDTH), normal(2, 1, WIDTH)
    params = InferenceParams(8, 2, key_value_memory_dict={3: layer.allocate_inference_cache(2, 8)})
    layer(x, inference_params=params)
    params.seqlen_offset, params.lengths_per_sample = 5, torch.tensor([5, 2]).int()
    wholes = [torch.cat((x[b, :length], new[b])) for b, length in enumerate([5, 2])]
    expected = torch.stack([definition(layer, options, whole)[-1:] for whole in wholes])
    assert_close(layer(new, inference_params=params), expected, **ROUNDED_TABLES)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: mha.SelfAttention(attention_dropout=p),
        lambda p: mha.FlashSelfAttention(attention_dropout=p),
        lambda p: FlashAttention(attention_dropout=p),
    ],
    ids=["plain", "flash", "1.x"],
)
def test_dropout_applies_only_in_training(make):
    qkv = normal(1, 9, 3, 2, 8)
    expected = make(0.0)(qkv)[0]
    assert_close(make(0.5).eval()(qkv)[0], expected)
    assert not torch.allclose(make(0.5)(qkv)[0], expected)


@pytest.mark.parametrize(
    ("options", "arguments", "word"),
    [
        ({"num_heads_kv": 3}, {}, "num_heads_kv"),
        ({"use_alibi": True}, {}, "use_alibi"),
        ({"window_size": (1, 1)}, {}, "window_size"),
        ({"cross_attn": True, "rotary_emb_dim": 4}, {}, "rotary_emb_dim"),
        ({}, {"x_kv": torch.ones(1, 2, WIDTH)}, "x_kv"),
        ({}, {"cu_seqlens": torch.tensor([0, 2])}, "cu_seqlens"),
        (FLASH, {"key_padding_mask": torch.ones(1, 2)}, "key_padding_mask"),
        ({**FLASH, "rotary_emb_dim": 4}, {"cu_seqlens": torch.tensor([0, 2])}, "rotary_emb_dim"),
        ({"dwconv": True}, {"inference_params": InferenceParams(4, 1)}, "dwconv"),
        ({}, {"inference_params": InferenceParams(1, 1)}, "inference_params"),
    ],
)
def test_what_a_layer_cannot_honour_is_refused_by_name(options, arguments, word):
    with pytest.raises(rapt.ArgumentError) as raised:
        layer_with(options)(normal(1, 2, WIDTH), **arguments)
    assert_names(raised.value, word)


def test_the_slopes_are_those_of_the_alibi_paper():
    assert mha.get_alibi_slopes(8) == [2.0**-n for n in range(1, 9)]
    assert mha.get_alibi_slopes(6) == [*SLOPES.tolist(), 1 / 2, 1 / 8]
    assert mha.get_alibi_slopes(12)[8:] == pytest.approx([2 ** (0.5 - n) for n in range(1, 5)])


@pytest.mark.parametrize("causal", [False, True])
def test_the_first_generation_drops_padding_wherever_it_lies(causal):
    layer, x = FlashMHA(WIDTH, HEADS, causal=causal, dtype=torch.float64), normal(2, 5, WIDTH)
    mask = torch.tensor([[0, 1, 0, 1, 1], [1, 1, 1, 0, 0]]).bool()
    out, weights = layer(x, mask)
    expected = layer.out_proj.bias.repeat(2, 5, 1)
    for b in range(2):
        expected[b, mask[b]] = definition(layer, {"causal": causal}, x[b, mask[b]])
    assert weights is None
    assert_same_with_gradients(out, expected, [x, *layer.parameters()])
    assert_close(layer(x)[0][0], definition(layer, {"causal": causal}, x[0]))
    with pytest.raises(rapt.UnsupportedError, match="need_weights"):
        layer(x, need_weights=True)


def test_the_first_generation_takes_packed_sequences():
    qkv, offsets = normal(9, 3, 2, 8), torch.tensor([0, 5, 9]).int()
    out, _ = FlashAttention(0.3)(qkv, causal=True, cu_seqlens=offsets, max_s=5)
    expected = [one_sequence(*each.unbind(1), 0.3, True)[0] for each in qkv.split(5)]
    assert_same_with_gradients(out, torch.cat(expected), [qkv])


def test_the_triton_functions_add_a_bias_and_align_with_the_first_key():
    qkv, bias = normal(2, 5, 3, 2, 8), normal(1, 2, 1, 5)
    q, k, v = qkv.unbind(2)
    scores = 0.3 * torch.einsum("bihd,bjhd->bhij", q, k) + bias
    scores = scores.masked_fill(torch.ones(5, 5).triu(1).bool(), -math.inf)
    expected = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)
    fewer = flash_attn_triton.flash_attn_kvpacked_func(q[:, :3], qkv[:, :, 1:], bias, True, 0.3)
    assert_close(fewer, expected[:, :3])
    out = flash_attn_triton.flash_attn_qkvpacked_func(qkv, bias, True, 0.3)
    assert_same_with_gradients(out, expected, [qkv, bias])


def test_the_layers_compile_whole():
    layers = torch.nn.ModuleList(layer_with(LAYERS[name]) for name in ("rotary", "checkpointed"))
    layers += layer_with({"cross_attn": True, "causal": True}), FlashMHA(WIDTH, HEADS).double()
    x, mask = normal(2, 5, WIDTH), torch.arange(5) < torch.tensor([[5], [3]])

    def model(x):
        return layers[3](layers[2](layers[1](layers[0](x)), key_padding_mask=mask), mask)[0]

    out = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert_same_with_gradients(out, model(x), [x, *layers.parameters()])


@torch.no_grad()
def test_a_step_of_generation_compiles_whole():
    options = LAYERS["rotary"]
    layer, x, params = layer_with(options), normal(1, 5, WIDTH), InferenceParams(8, 1)
    layer(x[:, :4], inference_params=params)
    params.seqlen_offset = 4
    step = torch.compile(layer, fullgraph=True, backend="aot_eager")
    out = step(x[:, 4:], inference_params=params)
    assert_close(out[0], definition(layer, options, x[0])[4:], **ROUNDED_TABLES)
