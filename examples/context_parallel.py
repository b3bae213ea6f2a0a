"""Trains a small language model on a sequence that is spread over several processes.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each rank holds a part of the tokens and all the weights. The text is this repository's licence, a
byte to a token. The first step's loss is checked against one process that holds the whole text.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import rapt
import rapt.distributed

TEXT_FILE = Path(__file__).resolve().parent.parent / "LICENSE"
BYTES, WIDTH, HEADS, KV_HEADS, LAYERS = 256, 64, 4, 2, 2
HEAD_SIZE = WIDTH // HEADS

Attend = Callable[..., Tensor]


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary embeddings. A rank's tokens are not neighbours, so their positions must be given."""
    rates = 10_000 ** -(torch.arange(0, HEAD_SIZE, 2, device=x.device) / HEAD_SIZE)
    angles = positions[:, None, None] * rates
    cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
        )
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        heads = self.to_heads(x).unflatten(-1, (-1, HEAD_SIZE))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], -2)
        out = attend(rotate(q, positions), rotate(k, positions), v, causal=True, sinks=self.sinks)
        x = x + self.from_heads(out.flatten(-2))
        return torch.add(x, self.mlp(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor, targets: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The loss, summed over these tokens."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, positions, attend)
        return nn.functional.cross_entropy(self.predict(x).mT, targets, reduction="sum")


def train(text: Tensor, steps: int) -> None:
    torch.manual_seed(0)
    model = Model().to(text.device)
    # It averages the ranks' gradients. Here they are shares of a sum, so the loss is scaled up.
    parallel, ranks = DistributedDataParallel(model), dist.get_world_size()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)

    # The targets are shifted while the text is whole.
    whole, length = (text[:, :-1], text[:, 1:]), text.shape[1] - 1
    tokens, targets = (rapt.distributed.shard(x) for x in whole)
    positions = rapt.distributed.positions(length, device=text.device)
    with torch.no_grad():
        alone = model(*whole, torch.arange(length, device=text.device), rapt.attention) / length

    for step in range(steps):
        share = parallel(tokens, targets, positions, rapt.distributed.attention) / length
        optimiser.zero_grad()
        (share * ranks).backward()
        optimiser.step()
        loss = share.detach()
        dist.all_reduce(loss)
        if step == 0:
            torch.testing.assert_close(loss, alone)
            report(
                f"{length} tokens on {ranks} ranks; in one process the loss starts at {alone:.4f}"
            )
        if step % 5 == 0 or step == steps - 1:
            report(f"step {step:3}  loss {loss:.4f}")


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4001)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    data = TEXT_FILE.read_bytes()
    if not 1 <= arguments.tokens < len(data):
        parser.error(f"--tokens is {arguments.tokens}; expected 1 to {len(data) - 1}")
    if "LOCAL_RANK" not in os.environ:
        parser.error("run this with torchrun --standalone --nproc-per-node 2")

    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if arguments.device == "cpu" else "cpu:gloo,cuda:nccl")
    text = torch.tensor([list(data[: arguments.tokens + 1])], device=arguments.device)
    train(text, arguments.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
