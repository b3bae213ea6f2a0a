"""A pretrained model's own q, k and v, through the public API to the emulated tensor cores.

Unlike random inputs they have outlying channels, large scores, and a first key that takes most of
the weight.
"""

import os
from pathlib import Path

import pytest
import torch
import transformers
from stand_in import GpuArray, count, fetched, lend_tensors_to_the_gpu

import rapt
from support.accuracy import Expectation, GradientExpectation
from support.arrays import map_arrays
from support.caches import in_cache
from support.calls import Result, offsets_of
from support.gradients import run_backward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 30 layers of 9 heads over 3, of size 64.
TEXT = Path(__file__).parents[3] / "LICENSE"
LAYERS = (0, 14, 29)
# The prompt ends inside a tile. The context is long enough for decoding to split its keys.
PROMPT_TOKENS, CONTEXT_TOKENS = 203, 701

pytestmark = [pytest.mark.download, pytest.mark.parametrize("layer", LAYERS)]


@pytest.fixture(scope="module")
def recorded():
    """For each layer, in bfloat16 and as (tokens, heads, channels): q, k and v over the context,
    and the gradient that the loss on the prompt sends to the attention's output."""
    layers = {}

    def record(module, q, k, v, *arguments, **options):
        out, _ = transformers.AttentionInterface()["sdpa"](module, q, k, v, *arguments, **options)
        if torch.is_grad_enabled():
            own = layers[module.layer_idx]
            out.register_hook(lambda gradient: own.update(grad_out=gradient[0].bfloat16()))
        else:
            heads = {"q": q, "k": k, "v": v}
            layers[module.layer_idx] = {
                name: x[0].transpose(0, 1).contiguous().bfloat16() for name, x in heads.items()
            }
        return out, None

    transformers.AttentionInterface.register("recorded", record)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, attn_implementation="recorded", dtype=torch.float32
        )
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{MODEL} is not cached and cannot be downloaded: {error}")
    text = " ".join(TEXT.read_text(encoding="utf-8").split())
    tokens = torch.tensor([tokenizer.encode(text)[:CONTEXT_TOKENS]])
    assert tokens.numel() == CONTEXT_TOKENS
    with torch.no_grad():
        model.base_model(tokens)
    prompt = tokens[:, :PROMPT_TOKENS]
    embedded = model.requires_grad_(False).get_input_embeddings()(prompt).requires_grad_()
    model(inputs_embeds=embedded, labels=prompt).loss.backward()
    return layers


@pytest.fixture(autouse=True)
def _on_tensor_cores():
    """In this scope a call on a GPU runs on cuda-sm80 or fails, and a launch shows that it was."""
    before = count("launches")
    with rapt.use_backend("cuda-sm80"):
        yield
    assert count("launches") > before


def prompt_call(heads):
    return {name: heads[name][None, :PROMPT_TOKENS] for name in "qkv"} | {"causal": True}


def test_prefill(recorded, layer):
    call = prompt_call(recorded[layer])
    arrays = map_arrays(GpuArray, call)
    assert rapt.explain(**arrays).backend == "cuda-sm80"
    Expectation(call).check(fetched(rapt.attention(**arrays, return_lse=True)))


@pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "pages"])
@pytest.mark.parametrize("new_tokens", [1, 5])
def test_decoding(recorded, layer, new_tokens, page_size):
    """One sequence has read the whole context, and its batch mate only the prompt."""
    heads, lengths = recorded[layer], [CONTEXT_TOKENS, PROMPT_TOKENS]
    call = {
        "q": torch.cat([heads["q"][length - new_tokens : length] for length in lengths]),
        **{name: torch.cat([heads[name][:length] for length in lengths]) for name in "kv"},
        "cu_seqlens_q": offsets_of([new_tokens] * 2),
        "cu_seqlens_k": offsets_of(lengths),
        "causal": True,
    }
    arrays = map_arrays(GpuArray, in_cache(call, page_size))
    Expectation(call).check(fetched(rapt.attention_cached(**arrays, return_lse=True)))


def test_the_backward_pass(recorded, layer, monkeypatch):
    call = prompt_call(recorded[layer])
    upstream = Result(recorded[layer]["grad_out"][None], None)
    expectation = GradientExpectation(call, upstream)
    lend_tensors_to_the_gpu(monkeypatch)
    assert rapt.explain(**call).backend == "cuda-sm80"
    expectation.check(run_backward(call, upstream))
