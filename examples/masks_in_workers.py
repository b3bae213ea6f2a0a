"""Builds a block mask for each batch in DataLoader workers, draws it, and attends with it.

Each batch is a row of documents of a new length. A token sees what came before it in its own
document: the recent tokens, and the document's first few. Tokens of one image see each other both
ways. The masks cross from the workers as plain values, with their tables inside them.
"""

import argparse
import multiprocessing
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import rapt
from rapt import masks

HEADS, CHANNELS = 4, 32
DOCUMENTS_PER_BATCH = 3


class Documents(Dataset[Tensor]):
    """Stands in for a corpus. A document is a flag for each token: whether it is of the image."""

    def __init__(self, count: int, longest: int) -> None:
        self.count, self.longest = count, longest

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        generator = torch.Generator().manual_seed(index)
        length = int(torch.randint(self.longest // 3, self.longest, (), generator=generator))
        tokens = torch.arange(length)
        return (tokens >= length // 2) & (tokens < length * 5 // 6)


class Openings:
    """Keeps each document's first tokens. An object is traced just as a function is."""

    def __init__(self, lengths: list[int], count: int) -> None:
        self.place = torch.cat([torch.arange(length) for length in lengths])
        self.count = count

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        return self.place[j] < self.count


class Batch(NamedTuple):
    lengths: list[int]
    mask: rapt.BlockMask
    seconds: float


def collate(documents: list[Tensor]) -> Batch:
    started = time.perf_counter()
    lengths, is_image = [len(document) for document in documents], torch.cat(documents)
    text = masks.causal() & (masks.window(max(lengths) // 4, 0) | Openings(lengths, 4))
    rule = masks.documents(lengths=lengths) & (
        text | (lambda b, h, p, j: is_image[p] & is_image[j])
    )
    mask = rapt.block_mask(rule, sum(lengths), sum(lengths))
    return Batch(lengths, mask, time.perf_counter() - started)


def error_of(mask: rapt.BlockMask) -> float:
    """How far the result and the gradients lie from PyTorch's, with a dense mask in float64."""
    qkv = torch.randn(3, 1, HEADS, mask.q_len, CHANNELS, requires_grad=True)
    out = rapt.attention(qkv[0], qkv[1], qkv[2], layout="bhsd", mask=mask)
    tokens = torch.arange(mask.q_len)
    q, k, v = qkv.double()
    dense = mask(0, 0, tokens[:, None], tokens)
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, dense)
    ours, theirs = (torch.autograd.grad(x.square().sum(), qkv)[0] for x in (out, exact))
    return max((out - exact).abs().max().item(), (ours - theirs).abs().max().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--longest", type=int, default=700, help="a document's most tokens")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--start", choices=multiprocessing.get_all_start_methods())
    arguments = parser.parse_args()
    if arguments.batches < 1 or arguments.longest < 3 or arguments.workers < 0:
        parser.error("expected --batches of 1 or more, --longest of 3, and --workers of 0")

    loader = DataLoader(
        Documents(arguments.batches * DOCUMENTS_PER_BATCH, arguments.longest),
        batch_size=DOCUMENTS_PER_BATCH,
        collate_fn=collate,
        num_workers=arguments.workers,
        multiprocessing_context=arguments.start if arguments.workers else None,
        pin_memory=torch.cuda.is_available(),
    )
    for lengths, mask, seconds in loader:
        print(f"Documents of {lengths}: {mask.nbytes:,} bytes, built in {seconds * 1e3:.1f} ms")
        print(mask)
        error = error_of(mask)
        print(f"Largest difference from dense attention, in both passes: {error:.1e}\n")
        if not error < 1e-4:
            raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
