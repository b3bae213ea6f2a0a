"""Trains a small MeanFlow transformer, whose every step takes a JVP through attention.

The model learns the average velocity u(z, r, t) from noise at time t to data at time r, so one
call turns noise into a sample. Its target is v - (t - r) du/dt, and du/dt is the JVP. The data are
sine waves of a random phase and pitch, with one token for each stretch of the wave.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt

HEADS, WIDTH, LAYERS = 2, 64, 2
TOKEN_SAMPLES = 4
BATCH = 8
INSTANTS = 6  # These have r = t, so their target is v itself. Without them, training diverges.
REPORTS = 10
TOLERANCE = 1e-3  # The two runs round differently, and training lets that grow.

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def math_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Of SDPA's kernels only this one has a JVP, and it stores every score."""
    with sdpa_kernel(SDPBackend.MATH):
        return nn.functional.scaled_dot_product_attention(q, k, v)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class AverageVelocity(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.embed, self.embed_times = nn.Linear(TOKEN_SAMPLES, WIDTH), nn.Linear(2, WIDTH)
        self.positions = nn.Parameter(torch.randn(tokens, WIDTH) / 10)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, TOKEN_SAMPLES)

    def forward(self, z: Tensor, r: Tensor, t: Tensor, *, attend: Attend) -> Tensor:
        x = self.embed(z) + self.embed_times(torch.cat([t, t - r], dim=-1)) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        velocity: Tensor = self.head(x)
        return velocity


def waves(tokens: int, generator: torch.Generator) -> Tensor:
    phase, pitch = torch.rand(2, BATCH, 1, generator=generator)
    place = torch.linspace(0, 1, tokens * TOKEN_SAMPLES)
    return torch.sin(math.tau * (phase + (1 + 2 * pitch) * place)).view(BATCH, tokens, -1)


def train(model: AverageVelocity, attend: Attend, steps: int) -> tuple[Tensor, float]:
    """Each step's loss, and the seconds that a step took."""
    generator = torch.Generator().manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses, started = [], time.perf_counter()
    for _ in range(steps):
        data = waves(len(model.positions), generator)
        noise = torch.randn(data.shape, generator=generator)
        r, t = torch.rand(2, BATCH, 1, 1, generator=generator).sort(dim=0).values
        r[:INSTANTS] = t[:INSTANTS]
        z, v = torch.lerp(data, noise, t), noise - data
        u, du_dt, *_ = torch.func.jvp(
            partial(model, attend=attend), (z, r, t), (v, torch.zeros_like(r), torch.ones_like(t))
        )
        loss = nn.functional.mse_loss(u, (v - (t - r) * du_dt).detach())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), (time.perf_counter() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.tokens < 1:
        parser.error("expected --steps and --tokens of 1 or more")

    torch.manual_seed(0)
    model = AverageVelocity(arguments.tokens)
    attend = partial(rapt.attention, layout="bhsd")
    theirs, their_seconds = train(copy.deepcopy(model), math_attention, arguments.steps)
    ours, our_seconds = train(model, attend, arguments.steps)

    print(f"{'Steps':>11} {'Rapt':>9} {'SDPA math':>10}")
    for steps in torch.arange(arguments.steps).chunk(REPORTS):
        span = f"{steps[0] + 1}-{steps[-1] + 1}"
        print(f"{span:>11} {ours[steps].mean():9.5f} {theirs[steps].mean():10.5f}")
    print(f"{'ms a step':>11} {our_seconds * 1e3:9.1f} {their_seconds * 1e3:10.1f}")
    if not torch.allclose(ours, theirs, rtol=TOLERANCE):
        raise SystemExit("The loss does not follow that of SDPA's math kernel.")


if __name__ == "__main__":
    main()
