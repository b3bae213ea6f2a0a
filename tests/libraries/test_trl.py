"""TRL's own command fine-tunes under `rapt run`, and its losses follow those of eager attention."""

import json
import os
import random
import subprocess
import sys

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from support.processes import DEADLINE_SECONDS

WORDS = [f"w{number}" for number in range(30)]
LAYERS, STEPS = 2, 6
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a small model with its tokenizer, and texts of many lengths."""
    folder = tmp_path_factory.mktemp("trl")
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<end>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
    ).save_pretrained(folder / "model")
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS[:9], k=draw.randint(3, 14))) for _ in range(80)]
    (folder / "texts").mkdir()
    (folder / "texts/train.json").write_text(json.dumps([{"text": text} for text in texts]))
    return folder


def fine_tune(folder, launcher, implementation):
    """The loss and the norm of the gradients at each step, and what went to stderr."""
    output = folder / implementation
    settings = {
        "model_name_or_path": str(folder / "model"),
        "dataset_name": str(folder / "texts"),
        "output_dir": str(output),
        "attn_implementation": implementation,
        "packing": True,
        "padding_free": True,
        "max_length": 32,
        "per_device_train_batch_size": 2,
        "gradient_checkpointing": True,
        "learning_rate": 0.01,
        "max_steps": STEPS,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    finished = subprocess.run(
        [sys.executable, *launcher, "-m", "trl.scripts.sft", "--config", folder / "config.yaml"],
        env=os.environ | OFFLINE | {"HF_HOME": str(folder / "cache")},
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert finished.returncode == 0, finished.stderr
    state = json.loads((output / f"checkpoint-{STEPS}/trainer_state.json").read_text())
    steps = state["log_history"][:STEPS]
    return [step[name] for name in ("loss", "grad_norm") for step in steps], finished.stderr


@pytest.fixture(scope="module")
def plain(folder):
    figures, _ = fine_tune(folder, [], "eager")
    assert figures[STEPS - 1] < figures[0]
    return figures


@pytest.mark.parametrize(
    ("implementation", "drop_in"), [("flash_attention_2", "flash_attn"), ("rapt", "transformers")]
)
def test_a_packed_fine_tune_follows_the_plain_one(folder, plain, implementation, drop_in):
    figures, errors = fine_tune(folder, ["-m", "rapt", "run"], implementation)
    assert figures == pytest.approx(plain, rel=1e-4)
    calls = 2 * LAYERS * STEPS  # A checkpoint runs each layer twice.
    assert errors.endswith(f"rapt: served {calls} attention calls ({drop_in}: {calls})\n")
