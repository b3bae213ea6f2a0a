"""Whole engines of vLLM, on Rapt, against Transformers' own attention."""

import contextlib
import re

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import rapt

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SPEECH_MODEL = "openai/whisper-tiny"
STORY = "The keeper of the lighthouse climbed the stairs every night, and counted the ships. " * 4
PROMPTS = ["The capital of France is", STORY + "One night,", "def fibonacci(n):", STORY + "Why?"]
NEW_TOKENS = 24
GREEDY = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)


@contextlib.contextmanager
def engine(model, **arguments):
    defaults = {
        "attention_backend": "RAPT",
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 256,
        "kv_cache_memory_bytes": 2**28,
    }
    llm = LLM(str(model), **defaults | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of Rapt's attention in this process."""
    seen = []

    def watched(function):
        def call(*arrays, **options):
            # vLLM reuses the memory of its offsets.
            counts = options["cu_seqlens_q"].diff().tolist() if "cu_seqlens_q" in options else None
            seen.append(options | {"counts": counts})
            return function(*arrays, **options)

        return call

    for name in ("attention_cached", "attention_packed"):
        monkeypatch.setattr(rapt, name, watched(getattr(rapt, name)))
    return seen


def load(kind, model):
    return kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def continuation(model, prompt):
    """Greedy, with no cache and no rule of the model's generation config."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            logits = model(torch.tensor([tokens]), logits_to_keep=1).logits
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def generated(results):
    return [list(result.outputs[0].token_ids) for result in results]


def assert_follows(result, logits):
    """The engine chose the best token of each row of logits, and gave it the same probability."""
    best, output = logits.log_softmax(-1).max(-1), result.outputs[0]
    assert list(output.token_ids) == best.indices.tolist()
    assert output.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-3)


@pytest.fixture(scope="module")
def expected():
    model = load(transformers.AutoModelForCausalLM, LANGUAGE_MODEL)
    prompts = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(PROMPTS).input_ids
    return [continuation(model, prompt) for prompt in prompts]


def test_greedy_text_survives_chunked_prompts_and_a_cached_prefix(expected, calls):
    with engine(LANGUAGE_MODEL, block_size=16, max_num_batched_tokens=32, max_num_seqs=4) as llm:
        calls.clear()
        assert generated(llm.generate(PROMPTS, GREEDY)) == expected
        again = llm.generate(PROMPTS, GREEDY)
    assert generated(again) == expected
    assert again[1].num_cached_tokens >= 64
    assert any(min(call["counts"]) == 1 < max(call["counts"]) for call in calls)


def test_the_next_engine_is_vllms_own_unless_it_asks(expected, calls):
    with engine(LANGUAGE_MODEL):
        pass
    calls.clear()
    with engine(LANGUAGE_MODEL, attention_backend=None) as llm:
        assert generated(llm.generate(PROMPTS, GREEDY)) == expected
    assert calls == []


def test_the_choice_reaches_the_processes_that_an_engine_spawns(expected, monkeypatch, capfd):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    with engine(LANGUAGE_MODEL) as llm:
        assert generated(llm.generate(PROMPTS, GREEDY)) == expected
    assert 'runs 30 attention layers, chosen by attention_backend="RAPT"' in capfd.readouterr().out


def check_small_gemma(folder, **arguments):
    torch.manual_seed(0)
    config = transformers.Gemma2Config(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=24,
        sliding_window=20,
        attn_logit_softcapping=2.0,
        initializer_range=0.3,
        tie_word_embeddings=True,
    )
    transformers.Gemma2ForCausalLM(config).save_pretrained(folder)
    model = load(transformers.AutoModelForCausalLM, folder)
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (90, 7, 41)]
    sampling = GREEDY.clone()
    sampling.logprobs = 0
    arguments |= {"block_size": 16, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    with engine(folder, skip_tokenizer_init=True, **arguments) as llm:
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
    for prompt, result, tokens in zip(prompts, results, generated(results), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
        assert_follows(result, logits)


def test_windowed_and_capped_layers_alternate_with_full_ones(tmp_path, calls):
    check_small_gemma(tmp_path)
    assert {(call["window"], call["softcap"]) for call in calls} == {(None, 2), ((19, 19), 2)}


def test_two_workers_share_the_heads(tmp_path, monkeypatch, capfd):
    # vLLM would otherwise want a NUMA node for each.
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    check_small_gemma(tmp_path, tensor_parallel_size=2)
    assert re.search(r"Worker_TP1.*Rapt \S+ runs", capfd.readouterr().out)


def test_embeddings_follow_transformers(calls):
    with engine(EMBEDDING_MODEL, runner="pooling") as llm:
        results = llm.embed(PROMPTS)
    model = load(transformers.AutoModel, EMBEDDING_MODEL)
    for result in results:
        with torch.no_grad():
            states = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0]
        embedding = torch.nn.functional.normalize(states.mean(0), dim=0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), embedding)
    assert calls


def test_a_speech_model_attends_across_to_its_encoder(calls):
    seconds = torch.arange(32000) / 16000
    sounds = [torch.sin(2 * torch.pi * hertz * seconds**2).numpy() for hertz in (200, 900)]
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    requests = [{"prompt": start, "multi_modal_data": {"audio": (x, 16000)}} for x in sounds]
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    with engine(SPEECH_MODEL, max_num_seqs=2, max_num_batched_tokens=4096) as llm:
        results = llm.generate(requests, sampling)
    model = load(transformers.WhisperForConditionalGeneration, SPEECH_MODEL)
    extract = transformers.AutoFeatureExtractor.from_pretrained(SPEECH_MODEL)
    for sound, result, tokens in zip(sounds, results, generated(results), strict=True):
        features = extract(sound, sampling_rate=16000, return_tensors="pt").input_features
        decoded = torch.tensor([result.prompt_token_ids + tokens[:-1]])
        with torch.no_grad():
            logits = model(features, decoder_input_ids=decoded).logits[0, -len(tokens) :]
        assert_follows(result, logits)
    assert {call.get("causal", False) for call in calls} == {True, False}
