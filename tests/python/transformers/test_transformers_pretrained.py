"""Pretrained models give the logits and the greedy text of eager attention."""

import pytest
import torch
import transformers

import rapt
from support.models import assert_equals_eager, generated_logits

pytestmark = pytest.mark.download

SENTENCES = ["Attention weighs every earlier word before it chooses.", "The capital of France is"]


def load(auto_class, name, **settings):
    try:
        return auto_class.from_pretrained(name, **settings)
    except OSError as error:
        pytest.skip(f"{name} is not cached and cannot be downloaded: {error}")


def load_model(auto_class, name):
    rapt.transformers.register()
    return load(auto_class, name, attn_implementation="rapt", dtype=torch.float32)


def encode(name, sentences=SENTENCES, **settings):
    tokenizer = load(transformers.AutoTokenizer, name, **settings)
    return tokenizer(sentences, padding=True, return_tensors="pt")


def assert_generates_as_eager(model, inputs, **settings):
    def logits_and_tokens():
        logits = generated_logits(model, inputs, steps=4, **settings)
        return logits, logits.argmax(-1)

    assert_equals_eager(model, logits_and_tokens)


@pytest.mark.parametrize(
    ("name", "cache"),
    [("distilbert/distilgpt2", "static"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "dynamic")],
    ids=["gpt2", "llama"],
)
def test_a_decoder_continues_left_padded_prompts(name, cache):
    model = load_model(transformers.AutoModelForCausalLM, name)
    inputs = encode(name, padding_side="left", pad_token="<|endoftext|>")
    assert_generates_as_eager(model, inputs, cache_implementation=cache)


def test_bert_ranks_padded_passages():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = load_model(transformers.AutoModelForSequenceClassification, name)
    assert model.config.model_type == "bert"
    inputs = encode(name, [["Where is Paris?", sentence] for sentence in SENTENCES])

    def run():
        output = model(**inputs, output_hidden_states=True)
        return output.logits, output.hidden_states[-1][inputs["attention_mask"].bool()]

    assert_equals_eager(model, run)


def test_t5_translates():
    name = "google-t5/t5-small"
    model = load_model(transformers.AutoModelForSeq2SeqLM, name)
    inputs = encode(name, [f"translate English to German: {sentence}" for sentence in SENTENCES])
    assert_generates_as_eager(model, inputs)


def test_vit_classifies():
    model = load_model(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    picture = torch.rand(1, 3, 96, 96) * 2 - 1
    assert_equals_eager(model, lambda: model(picture, interpolate_pos_encoding=True).logits)


def test_whisper_transcribes():
    name = "openai/whisper-tiny"
    model = load_model(transformers.AutoModelForSpeechSeq2Seq, name)
    chirp = torch.sin(torch.linspace(0, 2, 32_000) ** 2 * 1500).numpy()
    extractor = load(transformers.AutoFeatureExtractor, name)
    inputs = extractor(chirp, sampling_rate=16_000, return_tensors="pt")
    assert_generates_as_eager(model, inputs, language="en")
