"""A pretrained language model continues a long text through Rapt, beside PyTorch's own attention.

Both sides are a plain call of `generate`. The text is Rapt's manual, read from this repository.
With no network, the same architecture runs with seeded weights. It runs on an NVIDIA GPU if there
is one, and otherwise on the CPU.
"""

import argparse
import re
import statistics
import sys
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from common import load, print_row
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

import rapt.transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
MANUAL = Path(__file__).resolve().parent.parent / "docs"
WARM_UP_TOKENS = 64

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


class Clock(BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token, which waits for a GPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def backend_for(device: str, dtype: torch.dtype) -> str:
    """The back end that Rapt chooses for the model's heads."""
    heads_count = ARCHITECTURE.num_attention_heads
    shape = 1, 1, heads_count, ARCHITECTURE.hidden_size // heads_count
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


def read_prompt(tokenizer: PreTrainedTokenizerBase | None, length: int) -> list[int]:
    """The first `length` tokens of the text; with no tokenizer, each byte is a token."""
    pages = [page.read_text(encoding="utf-8") for page in sorted(MANUAL.glob("*.md"))]
    paragraphs = re.sub(r"(?s)```.*?```", "", "\n".join(pages)).split("\n\n")
    prose = [" ".join(paragraph.split()) for paragraph in paragraphs if paragraph[:1].isalpha()]
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", "\n".join(prose))  # A link keeps only its words.
    tokens = tokenizer.encode(text, verbose=False) if tokenizer else text.encode()
    return list(tokens[:length])


def continue_text(model: Any, prompt: list[int], new_tokens: int) -> Run:
    ids, clock = torch.tensor([prompt], device=model.device), Clock()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=new_tokens,
        # Left to its likeliest token, so small a model falls into a loop or ends the text early.
        min_new_tokens=new_tokens,
        repetition_penalty=1.2,
        pad_token_id=model.config.eos_token_id,
        streamer=clock,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt_seconds, *token_seconds = (end - start for start, end in pairwise(clock.times))
    tokens, logits = output.sequences[0, len(prompt) :], torch.cat(output.logits)
    return Run(tokens, logits, prompt_seconds, statistics.median(token_seconds))


def compare(
    model: LlamaForCausalLM, prompt: list[int], new_tokens: int, rounds: int
) -> dict[str, list[Run]]:
    """Run both implementations on the same weights, in turns, each after a short warm-up."""
    runs: dict[str, list[Run]] = {"rapt": [], "sdpa": []}
    order = list(runs)
    for _ in range(rounds):
        for name in order:
            print_row("Running", f'attn_implementation="{name}"')
            model.set_attn_implementation(name)
            # A GPU compiles its kernels at their first use, and chooses them by the lengths.
            is_cpu = model.device.type == "cpu"
            continue_text(model, prompt[:WARM_UP_TOKENS] if is_cpu else prompt, 2)
            runs[name].append(continue_text(model, prompt, new_tokens))
        order.reverse()
    return runs


def print_placement(placement: Placement, backend: str) -> None:
    threads = f"{rapt.get_num_threads()} threads, " if placement.device == "cpu" else ""
    print_row("Device", placement.description)
    print_row("Back end", f"{backend}, {threads}{str(placement.dtype).removeprefix('torch.')}")


def print_text(tokenizer: PreTrainedTokenizerBase | None, prompt: list[int], run: Run) -> None:
    print_row("Prompt", f"{len(prompt)} tokens of Rapt's manual")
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
    print("\nThe whole model, in a plain call of generate:")
    print(f"{'':<20}{'rapt':>12}{'sdpa':>12}{'sdpa / rapt':>14}")
    for label, field in (("Prompt", "prompt_seconds"), ("Each new token", "token_seconds")):
        ours, theirs = (
            1e3 * statistics.median(getattr(run, field) for run in runs[name])
            for name in ("rapt", "sdpa")
        )
        print(f"{label:<20}{ours:>9.1f} ms{theirs:>9.1f} ms{theirs / ours:>14.2f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--prompt-tokens", type=int, default=6000, help="length of the prompt")
    parser.add_argument("--new-tokens", type=int, default=40, help="length of the continuation")
    parser.add_argument("--rounds", type=int, default=1, help="timed runs of each implementation")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    arguments = parser.parse_args()
    if arguments.prompt_tokens < 1 or arguments.new_tokens < 2 or arguments.rounds < 1:
        parser.error("at least 1 prompt token, 2 new tokens and 1 round are needed")
    context = ARCHITECTURE.max_position_embeddings
    if arguments.prompt_tokens + arguments.new_tokens > context:
        parser.error(f"the prompt and the new tokens must fit the model's context of {context}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rapt.transformers.register()
    model, tokenizer = load(MODEL, LlamaForCausalLM, ARCHITECTURE)
    prompt = read_prompt(tokenizer, arguments.prompt_tokens)
    placement = choose_placement(not arguments.cpu)
    backend = backend_for(placement.device, placement.dtype)
    # The rotary frequencies are a buffer, which must stay in float32 to tell far positions apart.
    for weight in model.to(placement.device).parameters():
        weight.data = weight.data.to(placement.dtype)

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
