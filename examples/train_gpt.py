"""Trains a small GPT through Rapt, with dropout, packed documents and gradient checkpointing.

The text is the Python language reference, by the Python Software Foundation, which Python ships
for its help(); or a file of your own. Each byte is a token. Paragraphs are joined into documents of
differing lengths, and a batch is a row of documents with no padding between them.
"""

import argparse
import copy
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rapt

VOCABULARY = 256
WIDTH, HEADS, LAYERS = 96, 3, 2
CONTEXT = 256
BATCH_TOKENS = 2048
LEARNING_RATE = 5e-3
DEFAULT_DROPOUT = 0.1
ROTARY_BASE = 1000

CURVE_POINTS = 10
BAR_WIDTH = 30
# Training amplifies rounding, but over a default run it stays far below this difference in loss.
TOLERANCE = 0.02

# Causal attention within each document: (q, k, v, offsets, dropout), on (tokens, heads, channels).
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def rapt_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, dropout: float) -> Tensor:
    return rapt.attention_packed(q, k, v, offsets, offsets, causal=True, dropout=dropout)


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, dropout: float) -> Tensor:
    """SDPA knows nothing of packing, so it takes the documents one by one."""
    lengths = offsets.diff().tolist()
    pieces = (torch.split(x.transpose(0, 1)[None], lengths, dim=2) for x in (q, k, v))
    outputs = [
        functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True
        )
        for query, key, value in zip(*pieces, strict=True)
    ]
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


@dataclass(frozen=True)
class Batch:
    """Documents laid end to end. Document `n` is `tokens[offsets[n] : offsets[n + 1]]`."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor
    offsets: Tensor


def read_text(path: Path | None) -> bytes:
    return path.read_bytes() if path else "\n\n".join(topics.values()).encode()


def split_documents(text: bytes) -> list[bytes]:
    """Runs of whole paragraphs that fit the context; a longer paragraph is cut."""
    most = CONTEXT + 1  # The last byte is only a target.
    documents = [b""]
    for paragraph in text.split(b"\n\n"):
        words = b" ".join(paragraph.split()) + b"\n"
        for start in range(0, len(words), most):
            piece = words[start : start + most]
            if len(documents[-1]) + len(piece) > most:
                documents.append(b"")
            documents[-1] += piece
    return [document for document in documents if len(document.strip()) > 1]


def pack(documents: Sequence[bytes]) -> Batch:
    lengths = [len(document) - 1 for document in documents]
    return Batch(
        tokens=torch.tensor([byte for document in documents for byte in document[:-1]]),
        targets=torch.tensor([byte for document in documents for byte in document[1:]]),
        positions=torch.cat([torch.arange(length) for length in lengths]),
        offsets=torch.tensor([0, *itertools.accumulate(lengths)]),
    )


def batches(documents: Sequence[bytes], seed: int) -> Iterator[Batch]:
    """Endless batches of up to `BATCH_TOKENS` tokens, in a new order each epoch."""
    generator = random.Random(seed)
    chosen: list[bytes] = []
    while True:
        for document in generator.sample(documents, len(documents)):
            if sum(map(len, chosen)) + len(document) > BATCH_TOKENS:
                yield pack(chosen)
                chosen = []
            chosen.append(document)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary position embedding."""
    first, second = x.chunk(2, dim=-1)
    half = first.shape[-1]
    angles = positions[:, None, None] * ROTARY_BASE ** (-torch.arange(half) / half)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, batch: Batch, attention: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(1)
        q, k = rotate(q, batch.positions), rotate(k, batch.positions)
        attended = attention(q, k, v, batch.offsets, self.dropout if self.training else 0.0)
        x = x + self.mix(attended.flatten(1))
        output: Tensor = x + self.mlp(x)
        return output


class Gpt(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, batch: Batch, attention: Attention) -> Tensor:
        x = self.embedding(batch.tokens)
        for block in self.blocks:
            # The backward pass runs each block again, and Rapt then drops the same pairs.
            x = checkpoint(block, x, batch, attention, use_reentrant=False)
        logits: Tensor = self.head(x)
        return logits


class Trainer:
    """One model on one implementation of attention."""

    def __init__(self, model: Gpt, attention: Attention, steps: int) -> None:
        self.losses: list[float] = []
        self._model = model
        self._attention = attention
        self._optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
        # A short warm-up, then a straight line down.
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min((step + 1) / math.ceil(steps / 20), 1 - step / steps)
        )

    def step(self, batch: Batch) -> None:
        loss = functional.cross_entropy(self._model(batch, self._attention), batch.targets)
        self._optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._schedule.step()
        self.losses.append(loss.item())


@torch.no_grad()
def write_sample(model: Gpt, prompt: bytes, length: int) -> str:
    model.train(False)
    text = prompt
    for _ in range(length):
        logits = model(pack([text[-CONTEXT:] + b" "]), rapt_attention)[-1]  # The space is a target.
        text += bytes([int(torch.multinomial((logits / 0.6).softmax(-1), 1))])
    return "".join(c if c.isprintable() else " " for c in text.decode(errors="replace"))


def show_progress(step: int, steps: int, loss: float, seconds: float) -> None:
    """A bar that redraws itself on a terminal, and elsewhere prints a line now and then."""
    redraws = sys.stderr.isatty()
    if redraws or step == steps or step % math.ceil(steps / CURVE_POINTS) == 0:
        bar = ("#" * (BAR_WIDTH * step // steps)).ljust(BAR_WIDTH, ".")
        left = seconds * (steps - step) / step
        line = f"[{bar}] step {step}/{steps}, loss {loss:.3f}, {left:3.0f} s left"
        print(line, end="\r" if redraws and step < steps else "\n", file=sys.stderr, flush=True)


def print_curves(curves: dict[str, list[float]], steps: int) -> None:
    print("\nMean loss, in nats a byte")
    print(f"{'steps':>12}" + "".join(f"{name:>10}" for name in curves))
    stride = math.ceil(steps / CURVE_POINTS)
    for first in range(0, steps, stride):
        last = min(first + stride, steps)
        means = (statistics.fmean(losses[first:last]) for losses in curves.values())
        print(f"{f'{first + 1}-{last}':>12}" + "".join(f"{mean:>10.5f}" for mean in means))


def parse_arguments() -> tuple[argparse.Namespace, list[bytes]]:
    """The options, and the documents of the text that they name."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=600, help="batches to train on")
    parser.add_argument("--sample", type=int, default=200, help="bytes that the model then writes")
    parser.add_argument("--seed", type=int, default=0, help="for weights, batches and dropout")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--dropout", type=float, default=DEFAULT_DROPOUT, help="in attention")
    choice.add_argument(
        "--compare",
        action="store_true",
        help="train the same model on PyTorch's attention (sdpa) too, both without dropout",
    )
    arguments = parser.parse_args()
    if arguments.steps < 1 or not 0 <= arguments.dropout < 1:
        parser.error("--steps must be at least 1, and --dropout at least 0 and below 1")
    try:
        text = read_text(arguments.text)
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    documents = split_documents(text)
    if not documents:
        parser.error(f"{arguments.text} holds no text")
    return arguments, documents


def main() -> None:
    arguments, documents = parse_arguments()
    steps, dropout = arguments.steps, 0.0 if arguments.compare else arguments.dropout
    torch.manual_seed(arguments.seed)
    model = Gpt(dropout)
    trainers = {"rapt": Trainer(model, rapt_attention, steps)}
    if arguments.compare:
        trainers["sdpa"] = Trainer(copy.deepcopy(model), sdpa_attention, steps)

    source = arguments.text or "the Python language reference"
    print(f"Text    {source}: {sum(map(len, documents)):,} bytes in {len(documents):,} documents")
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"Model   {size:,} parameters, attention dropout {dropout:g}", flush=True)

    start = time.perf_counter()
    for step, batch in enumerate(itertools.islice(batches(documents, arguments.seed), steps), 1):
        for trainer in trainers.values():
            trainer.step(batch)
        show_progress(step, steps, trainers["rapt"].losses[-1], time.perf_counter() - start)

    curves = {name: trainer.losses for name, trainer in trainers.items()}
    print_curves(curves, steps)
    print(f"\nSample  {write_sample(model, documents[0][:12], arguments.sample)}")
    if arguments.compare:
        gap = float((torch.tensor(curves["rapt"]) - torch.tensor(curves["sdpa"])).abs().max())
        print(f"\nThe two losses differ by at most {gap:.1e} at any step.")
        if not gap <= TOLERANCE:
            sys.exit("Rapt's loss does not follow PyTorch's. Run `rapt doctor`.")


if __name__ == "__main__":
    main()
