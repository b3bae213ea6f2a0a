"""vLLM's own layers and builders, on Rapt, against the definition in float64."""

import functools
import itertools
import logging
import types

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import rapt
from support.accuracy import Expectation

HEADS, KV_HEADS, HEAD_SIZE, SCALE = 6, 2, 64, 0.2
BLOCK, BLOCKS, BLOCKS_OF_A_SEQUENCE = 16, 48, 8
PADDING = 3
SLOPES = [2.0**-h for h in range(1, HEADS + 1)]
SINKS = torch.linspace(-1, 4, HEADS)
# Each feature as vLLM's layer takes it, and as the oracle does.
FEATURES = {
    "plain": ({}, {}),
    "window": ({"per_layer_sliding_window": 20}, {"window": (19, 19)}),
    "softcap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
    "softcap of 0": ({"logits_soft_cap": 0}, {}),
    "alibi": ({"alibi_slopes": SLOPES}, {"alibi": torch.tensor(SLOPES)}),
    "sinks": ({"sinks": SINKS}, {"sinks": SINKS}),
    "narrow values": ({"head_size_v": 32}, {}),
}
FEATURES["all"] = (
    {
        "per_layer_sliding_window": 20,
        "logits_soft_cap": 2.0,
        "alibi_slopes": SLOPES,
        "sinks": SINKS,
    },
    {"window": (19, 19), "softcap": 2.0, "alibi": torch.tensor(SLOPES), "sinks": SINKS},
)
# Each step's new tokens, by sequence: prompts, then their chunks beside single tokens.
STEPS = ({0: 37, 1: 1, 2: 16}, {0: 1, 2: 50, 1: 1, 3: 5}, {3: 1, 0: 1, 2: 1})


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    """Makes an engine's configuration, with no layers yet."""
    model = tmp_path_factory.mktemp("model")
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(model)

    def make(**arguments):
        defaults = {"attention_backend": "RAPT", "dtype": "float32", "block_size": BLOCK}
        engine = EngineArgs(
            str(model), skip_tokenizer_init=True, enforce_eager=True, **defaults | arguments
        )
        return engine.create_engine_config()

    return make


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


@pytest.fixture
def caplog_of_rapt(caplog, monkeypatch):
    """vLLM's loggers do not reach the root, where pytest listens."""
    monkeypatch.setattr(logging.getLogger("vllm.rapt"), "handlers", [caplog.handler])
    return caplog


def offsets_of(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


class Runner:
    """Does for one layer what vLLM's model runner does, and remembers each sequence's tokens."""

    def __init__(self, config, kind=Attention, layout=KVCacheLayout.LBHNC, number=0, **options):
        self.config, self.dtype = config, config.model_config.dtype
        self.name = f"layers.{number}.attn"
        options.update(num_kv_heads=KV_HEADS, cache_config=config.cache_config, prefix=self.name)
        with set_current_vllm_config(config), set_default_torch_dtype(self.dtype):
            self.layer = kind(HEADS, HEAD_SIZE, SCALE, **options)
        self.value_size = self.layer.head_size_v
        spec = AttentionSpec(
            block_size=BLOCK,
            num_kv_heads=KV_HEADS,
            head_size=HEAD_SIZE,
            head_size_v=self.value_size,
            dtype=self.layer.kv_cache_torch_dtype,
        )
        builder = self.layer.get_attn_backend().get_builder_cls()
        self.builder = builder(spec, [self.name], config, torch.device("cpu"))

        # All bits set are NaN in every type, so a read of an unwritten slot shows.
        shape = 2, BLOCKS, KV_HEADS, BLOCK, HEAD_SIZE + self.value_size
        layers = torch.empty_permuted(shape, layout.stride_order, dtype=spec.dtype)
        layers.untyped_storage().fill_(0xFF)
        self.layer.kv_cache = layers[1]
        # Block 0 is vLLM's placeholder.
        blocks = 1 + torch.randperm(BLOCKS - 1, dtype=torch.int32)
        self.table = blocks[: 4 * BLOCKS_OF_A_SEQUENCE].view(4, -1)
        self.keys = [torch.empty(0, KV_HEADS, HEAD_SIZE, dtype=self.dtype)] * 4
        self.values = [torch.empty(0, KV_HEADS, self.value_size, dtype=self.dtype)] * 4

    def draw(self, tokens):
        """Views of one projection, as a model makes them."""
        sizes = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE, KV_HEADS * self.value_size
        return torch.randn(tokens, sum(sizes)).to(self.dtype).split(sizes, dim=1)

    def remember(self, counts, k, v):
        """Returns the slots of the new tokens."""
        slots = []
        for (b, count), first in zip(counts.items(), offsets_of(counts.values()), strict=False):
            positions = len(self.keys[b]) + torch.arange(count)
            slots.append(self.table[b, positions // BLOCK] * BLOCK + positions % BLOCK)
            for stored, new in ((self.keys, k), (self.values, v)):
                own = new[first : first + count].unflatten(1, (KV_HEADS, -1))
                stored[b] = torch.cat([stored[b], own])
        return torch.cat(slots)

    def describe(self, counts, lengths, slots, **others):
        offsets, lengths = offsets_of(counts.values()), torch.tensor(lengths, dtype=torch.int32)
        return CommonAttentionMetadata(
            query_start_loc=offsets,
            query_start_loc_cpu=offsets,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(counts),
            num_actual_tokens=sum(counts.values()),
            max_query_len=max(counts.values()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[list(counts)],
            slot_mapping=slots,
            **others,
        )

    def run(self, common, q, k, v):
        metadata, slots = self.builder.build(0, common), common.slot_mapping
        with set_forward_context(
            {self.name: metadata}, self.config, slot_mapping={self.name: slots}
        ):
            return self.layer(q, k, v)

    def step(self, counts, **others):
        """Runs new tokens and some padding, and returns q and the result."""
        q, k, v = self.draw(sum(counts.values()) + PADDING)
        slots = torch.cat([self.remember(counts, k, v), torch.full((PADDING,), -1)])
        lengths = [len(self.keys[b]) for b in counts]
        return q, self.run(self.describe(counts, lengths, slots, **others), q, k, v)

    def check(self, counts, q, out, **options):
        call = {
            "q": q.unflatten(1, (HEADS, -1)),
            "k": torch.cat([self.keys[b] for b in counts]),
            "v": torch.cat([self.values[b] for b in counts]),
            "cu_seqlens_q": offsets_of(counts.values()),
            "cu_seqlens_k": offsets_of(len(self.keys[b]) for b in counts),
            "scale": SCALE,
        }
        Expectation(call | options).check_output(out.unflatten(1, (HEADS, -1)))

    def check_steps(self, **options):
        for counts in STEPS:
            self.check(counts, *self.step(counts), causal=True, **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_decoder_mixes_chunks_and_single_tokens(configure, feature, dtype):
    given, meant = FEATURES[feature]
    Runner(configure(dtype=dtype), **given).check_steps(**meant)


@pytest.mark.parametrize("layout", KVCacheLayout)
def test_each_layout_of_the_cache_is_read_in_place(configure, layout):
    Runner(configure(), layout=layout).check_steps()


@pytest.mark.parametrize("feature", ["plain", "all"])
@pytest.mark.parametrize("flags", [None, torch.bool, torch.int32])
def test_a_decoder_may_look_both_ways(configure, feature, flags):
    given, meant = FEATURES[feature]
    runner = Runner(configure(), **given)
    for counts in STEPS:
        is_causal = torch.tensor([flags is not None and b % 2 == 1 for b in range(len(counts))])
        q, out = runner.step(counts, causal=False if flags is None else is_causal.to(flags))

        def mask(b, h, p, j, is_causal=is_causal):
            return ~((j > p) & is_causal[b])

        runner.check(counts, q, out, mask=mask, **meant)


def test_sequences_share_the_blocks_of_a_prefix(configure):
    runner = Runner(configure())
    runner.step({0: 40})
    runner.table[1, :2] = runner.table[0, :2]
    runner.keys[1], runner.values[1] = runner.keys[0][:32], runner.values[0][:32]
    counts = {0: 1, 1: 9}
    runner.check(counts, *runner.step(counts), causal=True)


def test_blocks_that_have_left_the_window_may_be_taken_away(configure):
    given, meant = FEATURES["window"]
    runner = Runner(configure(), **given)
    runner.step({0: 70})
    runner.table[0, :3] = 0
    runner.check({0: 2}, *runner.step({0: 2}), causal=True, **meant)


def test_a_sequence_of_padding_is_passed_over(configure):
    runner = Runner(configure())
    counts = {0: 5, 1: 0}
    runner.check(counts, *runner.step(counts), causal=True)


def test_a_warm_up_may_send_every_token_to_the_null_block(configure):
    runner = Runner(configure())
    runner.table.zero_()
    counts = {0: 37, 1: 5}
    q, out = runner.step(counts)
    # The block keeps the first tokens that it was sent, and stands for all of a sequence's blocks.
    for stored in (runner.keys, runner.values):
        stored[:2] = (stored[0][torch.arange(count) % BLOCK] for count in counts.values())
    runner.check(counts, q, out, causal=True)


def test_a_repeated_slot_keeps_its_first_token(configure):
    runner = Runner(configure())
    q, k, v = runner.draw(5)
    slots = runner.remember({0: 3}, k, v)
    runner.run(runner.describe({0: 5}, [3], slots[[0, 1, 2, 2, 2]]), q, k, v)
    runner.check({0: 1}, *runner.step({0: 1}), causal=True)


def test_chunked_attention_keeps_to_its_chunk(configure):
    runner = Runner(configure(), ChunkedLocalAttention, attention_chunk_size=32)
    runner.check_steps(mask=lambda b, h, p, j: p // 32 == j // 32)


def test_a_shared_layer_reads_its_target_and_writes_nothing(configure):
    config = configure()
    target = Runner(config)
    shared = Runner(config, number=1, kv_sharing_target_layer_name=target.name)
    shared.layer.kv_cache, shared.table = target.layer.kv_cache, target.table
    for counts in STEPS:
        target.step(counts)
        q, out = shared.step(counts)
        target.check(counts, q, out, causal=True)


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3"])
@pytest.mark.parametrize(("k_scale", "v_scale"), [(0.03, 0.5), ([0.03, 2.0], [0.5, 0.002])])
def test_an_fp8_cache_uses_the_layers_scales(configure, name, k_scale, v_scale):
    runner = Runner(configure(kv_cache_dtype=name))
    assert runner.layer.kv_cache.itemsize == 1
    runner.layer._k_scale, runner.layer._v_scale = torch.tensor(k_scale), torch.tensor(v_scale)

    def rounded(sequences, scale):
        scale = torch.tensor(scale).view(-1, 1)
        stored = ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn) for x in sequences)
        return torch.cat([x.float() * scale for x in stored])

    for counts in STEPS:
        q, out = runner.step(counts)
        k = rounded([runner.keys[b] for b in counts], k_scale)
        v = rounded([runner.values[b] for b in counts], v_scale)
        runner.check(counts, q, out, causal=True, k=k, v=v)


def test_the_cache_may_be_given_the_models_type_by_name(configure):
    Runner(configure(dtype="bfloat16", kv_cache_dtype="bfloat16")).check_steps()


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    "kind", [EncoderOnlyAttention, functools.partial(Attention, attn_type=AttentionType.ENCODER)]
)
def test_an_encoder_looks_both_ways_and_has_no_cache(configure, kind, feature):
    given, meant = FEATURES[feature]
    runner = Runner(configure(), kind, **given)
    runner.layer.kv_cache = torch.tensor([])
    runner.check(STEPS[0], *runner.step(STEPS[0]), **meant)


@pytest.mark.parametrize("feature", ["plain", "softcap", "sinks"])
def test_cross_attention_stores_each_encoders_tokens_once(configure, feature):
    given, meant = FEATURES[feature]
    runner = Runner(configure(), CrossAttention, **given)
    decoded = [0] * 4
    for counts, arrivals in zip(STEPS, ({0: 20, 1: 70, 2: 3}, {3: 33}, {}), strict=True):
        q, k, v = runner.draw(sum(counts.values()))[0], None, None
        if arrivals:
            _, k, v = runner.draw(sum(arrivals.values()))
            runner.remember(arrivals, k, v)
        for b, count in counts.items():
            decoded[b] += count
        encoded = np.array([len(runner.keys[b]) for b in counts], np.int32)
        common = runner.describe(
            counts,
            [decoded[b] for b in counts],
            torch.zeros(len(q), dtype=torch.int64),
            encoder_seq_lens=torch.from_numpy(encoded),
            encoder_seq_lens_cpu=encoded,
        )
        runner.check(counts, q, runner.run(common, q, k, v), **meant)


def test_a_warm_up_gives_zeros(configure):
    runner = Runner(configure())
    runner.layer.kv_cache = torch.tensor([])
    with set_forward_context(None, runner.config, slot_mapping={runner.name: torch.arange(5)}):
        assert not runner.layer(*runner.draw(5)).any()


@pytest.mark.parametrize("causal", [True, torch.tensor([True, False, True])])
def test_no_tensor_is_read_on_the_host(configure, causal):
    """Reading a meta tensor is an error, where reading one on a GPU would wait."""
    config = configure(kv_cache_dtype="fp8")
    config.device_config.device = torch.device("meta")
    runner = Runner(config, **FEATURES["all"][0] | {"sinks": SINKS.to("meta")})
    layer, tokens = runner.layer.to("meta"), sum(STEPS[0].values())
    common = runner.describe(STEPS[0], list(STEPS[0].values()), torch.arange(tokens), causal=causal)
    for name in common.__slots__:
        if isinstance(tensor := getattr(common, name), torch.Tensor):
            setattr(common, name, tensor.to("meta"))
    layer.kv_cache = layer.kv_cache.to("meta")
    q, k, v = (x.to("meta").unflatten(1, (-1, HEAD_SIZE)) for x in runner.draw(tokens))
    with torch.profiler.profile() as profile:
        layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, common.slot_mapping)
        batch = runner.builder.build(0, common)
        layer.impl.forward(layer, q, k, v, layer.kv_cache, batch, torch.empty_like(q))
    assert len({event.name for event in profile.events() if event.name.startswith("rapt::")}) == 2


def test_a_step_is_two_calls_and_copies_only_its_slots(configure):
    runner = Runner(configure(kv_cache_dtype="fp8"), **FEATURES["all"][0])
    q, k, v = runner.draw(5)
    common = runner.describe({0: 5}, [5], runner.remember({0: 5}, k, v))
    with torch.profiler.profile(record_shapes=True) as profile:
        runner.run(common, q, k, v)
    names = [event.name for event in profile.events()]
    assert len([name for name in names if name.startswith("rapt::")]) == 2
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert all(shape in ([], [4], [5]) for shape in copied)


def backend_of(config, **layer):
    with set_current_vllm_config(config):
        return get_attn_backend(
            **{"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"} | layer
        )


def test_the_choice_stays_with_its_engine(configure):
    choices = [None, "RAPT", None, "CPU_ATTN", "rapt"]
    names = [backend_of(configure(attention_backend=name)).get_name() for name in choices]
    assert names == ["CPU_ATTN", "RAPT", "CPU_ATTN", "CPU_ATTN", "RAPT"]
    assert not AttentionBackendEnum.CPU_ATTN.is_overridden()


def test_registering_again_changes_nothing(configure):
    config = configure()
    rapt.vllm.register()
    assert backend_of(config).get_name() == "RAPT"


def test_another_release_of_vllm_is_left_alone(monkeypatch, caplog_of_rapt):
    monkeypatch.setattr("vllm.__version_tuple__", (0, 37, 0))
    monkeypatch.setattr("rapt.vllm._choice.offer", pytest.fail)
    rapt.vllm.register()
    assert "RAPT is not offered: it needs vLLM 0.36" in caplog_of_rapt.text


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"use_mla": True}, "MLA not supported"),
        ({"use_sparse": True}, "sparse not supported"),
        ({"use_mm_prefix": True}, "multimodal token full attention not supported"),
        ({"head_size": 1025}, "head_size not supported"),
        ({"dtype": torch.float64}, "dtype not supported"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "float16"}, "needs a model of that type or of float32"),
    ],
)
def test_what_rapt_lacks_is_an_error_that_names_the_setting(configure, layer, reason):
    with pytest.raises(rapt.BackendError, match=f'attention_backend="RAPT".*{reason}'):
        backend_of(configure(), **layer)


def test_a_layer_that_avoids_the_selector_is_checked_too(configure):
    backend = AttentionBackendEnum.RAPT.get_class()
    with pytest.raises(rapt.BackendError, match=r'attention_backend="RAPT".*fp8_e5m2'):
        Runner(configure(kv_cache_dtype="fp8_e5m2"), attn_backend=backend)


def test_image_tokens_are_refused_where_the_selector_is_not_told_of_them(configure):
    config = configure(hf_overrides={"is_mm_prefix_lm": True})
    with pytest.raises(rapt.BackendError, match="multimodal tokens see each other"):
        Runner(config, ChunkedLocalAttention, attention_chunk_size=32)
    Runner(config, number=1, use_mm_prefix=False).check_steps()


def test_a_choice_for_the_draft_alone_is_named(configure):
    config = configure(attention_backend=None)
    config.speculative_config = types.SimpleNamespace(attention_backend=AttentionBackendEnum.RAPT)
    with pytest.raises(rapt.BackendError, match=r"by speculative_config\.attention_backend,"):
        Runner(config, attn_backend=AttentionBackendEnum.RAPT.get_class(), block_m=16)


def test_other_callers_of_the_platforms_selector_are_unchanged(configure):
    layer = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)
    with set_current_vllm_config(configure(attention_backend=None)):
        path = current_platform.get_attn_backend_cls(None, layer, HEADS)
    assert path == AttentionBackendEnum.CPU_ATTN.get_path()


def test_a_choice_for_one_kind_of_layer_is_honoured_and_named(configure):
    per_kind = {"backend_per_kind": {"sliding_window": "RAPT"}}
    config = configure(attention_backend=None, attention_config=per_kind)
    assert backend_of(config).get_name() == "CPU_ATTN"
    assert backend_of(config, has_sliding_window=True).get_name() == "RAPT"
    with pytest.raises(rapt.BackendError, match=r'backend_per_kind\["sliding_window"\]'):
        backend_of(config, has_sliding_window=True, head_size=2048)


@pytest.mark.parametrize(("capability", "is_served"), [((7, 0), False), ((7, 5), True)])
def test_a_gpu_must_be_turing_or_later(configure, capability, is_served):
    backend = backend_of(configure())
    assert backend.supports_compute_capability(DeviceCapability(*capability)) == is_served


@pytest.mark.parametrize(
    "option", [{"dual_chunk_attention_config": {"chunk_size": 8}}, {"use_alibi_sqrt": True}]
)
def test_an_unknown_option_of_a_layer_is_refused(configure, option):
    with pytest.raises((rapt.BackendError, ValueError), match=next(iter(option))):
        Runner(configure(), **option)


def test_the_log_explains_the_choice(configure, monkeypatch, caplog_of_rapt):
    monkeypatch.setenv("RAPT_BACKEND", "cpu-generic")
    Runner(configure())
    for words in ('attention_backend="RAPT"', "cpu-generic", "RAPT_BACKEND"):
        assert words in caplog_of_rapt.text


def test_kernels_that_cannot_run_stop_the_start(configure, monkeypatch):
    monkeypatch.setenv("RAPT_BACKEND", "abacus")
    with pytest.raises(rapt.BackendError, match=r'attention_backend="RAPT".*RAPT_BACKEND'):
        Runner(configure())
