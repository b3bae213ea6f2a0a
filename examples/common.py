"""What the examples share: a pretrained model, or seeded weights with no network, and printing."""

import textwrap
from pathlib import Path
from typing import TypeVar

import huggingface_hub
import torch
from transformers import (
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

MODEL = "distilbert/distilgpt2"
MODEL_LAYERS = 6  # In all else it has GPT-2's default configuration.
WEIGHTS_FILE = "model.safetensors"
MODEL_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    WEIGHTS_FILE,
)
HUB_TIMEOUT_SECONDS = 5

Model = TypeVar("Model", bound=PreTrainedModel)


def fetch_model(model: str) -> Path | None:
    """The folder of the pretrained model, downloaded if need be; None if it cannot be had."""
    cached = [huggingface_hub.try_to_load_from_cache(model, name) for name in MODEL_FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        # Unlike a download, this request is not retried, so a missing network shows at once.
        weights = huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url(model, WEIGHTS_FILE), timeout=HUB_TIMEOUT_SECONDS
        )
        size = f"{weights.size / 1e6:.0f} MB" if weights.size else "size unknown"
        print(f"Downloading {model} ({size}) from the Hugging Face Hub.", flush=True)
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(MODEL_FILES)))
    except Exception as error:  # The hub's releases use different HTTP libraries, and their errors.
        print(f"Cannot download {model} from the Hugging Face Hub ({type(error).__name__}).")
        print("Using the same architecture with seeded weights; its words mean nothing.\n")
        return None


def load(
    name: str, model_class: type[Model], architecture: PreTrainedConfig
) -> tuple[Model, PreTrainedTokenizerBase | None]:
    """The pretrained model and its tokenizer, or a seeded model and no tokenizer."""
    folder = fetch_model(name)
    if folder is None:
        torch.manual_seed(0)
        return model_class(architecture).train(False), None
    model = model_class.from_pretrained(folder, attn_implementation="rapt")
    return model, AutoTokenizer.from_pretrained(folder)


def load_model() -> tuple[GPT2LMHeadModel, PreTrainedTokenizerBase | None]:
    return load(MODEL, GPT2LMHeadModel, GPT2Config(n_layer=MODEL_LAYERS))


def print_row(label: str, text: str) -> None:
    indent = 14
    row = textwrap.fill(
        text, 96, initial_indent=label.ljust(indent), subsequent_indent=" " * indent
    )
    print(row, flush=True)
