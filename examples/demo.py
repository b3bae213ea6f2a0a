"""A pretrained language model continues a long text through Rapt, beside PyTorch's own attention.

The text is the opening of the Apache License 2.0, by the Apache Software Foundation, read from
this repository's LICENSE file. With no network, the same architecture runs with seeded weights.
It runs on an NVIDIA GPU if there is one, and otherwise on the CPU.
"""

import argparse
import statistics
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerBase

import rapt.transformers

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
TEXT_FILE = Path(__file__).resolve().parent.parent / "LICENSE"

# Rounding moves float32 logits by about 1e-6 of their size; one wrongly hidden key, by far more.
# In bfloat16 every layer rounds to 8 bits, and PyTorch's own attentions differ by about 1e-2.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Placement:
    """Where the model runs, in which type, and the words that say so."""

    device: str
    dtype: torch.dtype
    description: str


@dataclass(frozen=True)
class Run:
    """One continuation: its tokens, the logits that they were chosen from, and its times."""

    tokens: torch.Tensor
    logits: torch.Tensor
    prompt_seconds: float
    token_seconds: float


def backend_for(device: str, dtype: torch.dtype) -> str:
    """The back end that Rapt chooses for the model's heads."""
    config = GPT2Config()
    shape = 1, 1, config.n_head, config.n_embd // config.n_head
    heads = torch.empty(shape, dtype=dtype, device=device)
    return rapt.explain(heads, heads, heads, causal=True).backend


def choose_placement(may_use_gpu: bool) -> Placement:
    """A GPU's tensor cores in bfloat16 if Rapt can use them; failing that, float32."""
    if not (may_use_gpu and torch.cuda.is_available()):
        return Placement("cpu", torch.float32, "the CPU")
    gpu = f"the GPU, {torch.cuda.get_device_name()}"
    try:
        backend = backend_for("cuda", torch.bfloat16)
    except (rapt.BackendError, rapt.UnsupportedError) as error:
        return Placement("cpu", torch.float32, f"the CPU, since Rapt cannot use {gpu}: {error}")
    if backend == "cuda-generic":
        return Placement("cuda", torch.float32, f"{gpu}, without tensor cores")
    return Placement("cuda", torch.bfloat16, f"{gpu}, on its tensor cores")


def fetch_model() -> Path | None:
    """The folder of the pretrained model, downloaded if need be; None if it cannot be had."""
    cached = [huggingface_hub.try_to_load_from_cache(MODEL, name) for name in MODEL_FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        # Unlike a download, this request is not retried, so a missing network shows at once.
        weights = huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url(MODEL, WEIGHTS_FILE), timeout=HUB_TIMEOUT_SECONDS
        )
        size = f"{weights.size / 1e6:.0f} MB" if weights.size else "size unknown"
        print(f"Downloading {MODEL} ({size}) from the Hugging Face Hub.", flush=True)
        return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=list(MODEL_FILES)))
    except Exception as error:  # The hub's releases use different HTTP libraries, and their errors.
        print(f"Cannot download {MODEL} from the Hugging Face Hub ({type(error).__name__}).")
        print("Using the same architecture with seeded weights; its words mean nothing.\n")
        return None


def load_model() -> tuple[GPT2LMHeadModel, PreTrainedTokenizerBase | None]:
    """The pretrained model and its tokenizer, or a seeded model and no tokenizer."""
    folder = fetch_model()
    if folder is None:
        torch.manual_seed(0)
        return GPT2LMHeadModel(GPT2Config(n_layer=MODEL_LAYERS)).train(False), None
    model = GPT2LMHeadModel.from_pretrained(folder, attn_implementation="rapt")
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def read_prompt(tokenizer: PreTrainedTokenizerBase | None, length: int) -> list[int]:
    """The first `length` tokens of the text; with no tokenizer, each byte is a token."""
    text = " ".join(TEXT_FILE.read_text(encoding="utf-8").split())
    tokens = tokenizer.encode(text, verbose=False) if tokenizer else text.encode()
    return list(tokens[:length])


@torch.inference_mode()
def continue_text(model: GPT2LMHeadModel, prompt: list[int], new_tokens: int) -> Run:
    """Read the prompt in one pass, then add one token at a time."""
    cache = transformers.DynamicCache(config=model.config)
    tokens: list[int] = []
    steps: list[torch.Tensor] = []

    def add_token_after(unread: list[int]) -> None:
        ids = torch.tensor([unread], device=model.device)
        logits = model(ids, cache, logits_to_keep=1).logits[0, -1].float()
        steps.append(logits)
        # Left to its likeliest token, so small a model falls into a loop or ends the text early.
        barred = torch.tensor([*tokens, model.config.eos_token_id], device=model.device)
        # Reading the token waits for a GPU, so the times include its work.
        tokens.append(int(logits.index_fill(0, barred, -torch.inf).argmax()))

    start = time.perf_counter()
    add_token_after(prompt)
    prompt_read = time.perf_counter()
    while len(tokens) < new_tokens:
        add_token_after(tokens[-1:])
    token_seconds = (time.perf_counter() - prompt_read) / (new_tokens - 1)
    return Run(torch.tensor(tokens), torch.stack(steps), prompt_read - start, token_seconds)


def compare(
    model: GPT2LMHeadModel, prompt: list[int], new_tokens: int, rounds: int
) -> dict[str, list[Run]]:
    """Run both implementations on the same weights, in turns, after a warm-up of each."""
    runs: dict[str, list[Run]] = {"rapt": [], "sdpa": []}
    order = list(runs)
    for _ in range(1 + rounds):
        for name in order:
            model.set_attn_implementation(name)
            runs[name].append(continue_text(model, prompt, new_tokens))
        order.reverse()
    return {name: all_runs[1:] for name, all_runs in runs.items()}


def print_placement(placement: Placement, backend: str) -> None:
    threads = f"{rapt.get_num_threads()} threads, " if placement.device == "cpu" else ""
    print_row("Device", placement.description)
    print_row("Back end", f"{backend}, {threads}{str(placement.dtype).removeprefix('torch.')}")


def print_text(tokenizer: PreTrainedTokenizerBase | None, prompt: list[int], run: Run) -> None:
    print_row("Prompt", f"the first {len(prompt)} tokens of the Apache License 2.0")
    if tokenizer:
        print_row("Its end", f"...{tokenizer.decode(prompt[-40:])}")
        print_row("Continuation", f"{tokenizer.decode(run.tokens)}".strip())
    else:
        print_row("Continuation", f"token ids {run.tokens.tolist()}")


def print_agreement(ours: Run, theirs: Run, tolerance: float) -> bool:
    """Say how close two runs are, and return whether that is within rounding."""
    same_tokens = int((ours.tokens == theirs.tokens).cumprod(0).sum())
    # After a near tie has gone different ways, the two are reading different texts.
    ours_logits, their_logits = ours.logits[: same_tokens + 1], theirs.logits[: same_tokens + 1]
    difference = float((ours_logits - their_logits).abs().max() / their_logits.abs().max())
    print_row(
        "Agreement",
        f"{same_tokens} of {len(ours.tokens)} tokens are those of PyTorch's attention (sdpa); "
        f"the logits differ by at most {difference:.1e} of the largest",
    )
    return difference <= tolerance


def print_times(runs: dict[str, list[Run]]) -> None:
    print(f"\nThe whole model, median of {len(runs['rapt'])} warm runs taken in turns:")
    print(f"{'':<20}{'rapt':>12}{'sdpa':>12}{'sdpa / rapt':>14}")
    for label, field in (("Prompt", "prompt_seconds"), ("Each new token", "token_seconds")):
        ours, theirs = (
            1e3 * statistics.median(getattr(run, field) for run in runs[name])
            for name in ("rapt", "sdpa")
        )
        print(f"{label:<20}{ours:>9.1f} ms{theirs:>9.1f} ms{theirs / ours:>14.2f}")


def print_row(label: str, text: str) -> None:
    indent = 14
    row = textwrap.fill(
        text, 96, initial_indent=label.ljust(indent), subsequent_indent=" " * indent
    )
    print(row, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--prompt-tokens", type=int, default=984, help="length of the prompt")
    parser.add_argument("--new-tokens", type=int, default=40, help="length of the continuation")
    parser.add_argument("--rounds", type=int, default=6, help="timed runs of each implementation")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    arguments = parser.parse_args()
    if arguments.prompt_tokens < 1 or arguments.new_tokens < 2 or arguments.rounds < 1:
        parser.error("at least 1 prompt token, 2 new tokens and 1 round are needed")
    context = GPT2Config().n_positions
    if arguments.prompt_tokens + arguments.new_tokens > context:
        parser.error(f"the prompt and the new tokens must fit the model's context of {context}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rapt.transformers.register()
    model, tokenizer = load_model()
    prompt = read_prompt(tokenizer, arguments.prompt_tokens)
    placement = choose_placement(not arguments.cpu)
    backend = backend_for(placement.device, placement.dtype)
    model.to(placement.device, placement.dtype)

    print_row("Model", f"{MODEL}, {'pretrained' if tokenizer else 'seeded'} weights")
    print_placement(placement, backend)
    with rapt.use_backend(backend):  # A call that this back end could not run would be an error.
        runs = compare(model, prompt, arguments.new_tokens, arguments.rounds)
    print_text(tokenizer, prompt, runs["rapt"][0])
    agrees = print_agreement(runs["rapt"][0], runs["sdpa"][0], TOLERANCES[placement.dtype])
    print_times(runs)
    if not agrees:
        sys.exit("Rapt and PyTorch differ by more than rounding. Run `rapt doctor`.")


if __name__ == "__main__":
    main()
