"""A pretrained GPT-2 continues several prompts at once, from one rapt.PagedCache.

The prompts share a prefix, which is read once and stored once. Each pass of the model takes a
ragged batch: a chunk of each prompt that is still being read, and one token of each other one.
With no network, the same architecture runs with seeded weights.
"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from common import MODEL, load_model, print_row
from transformers import GPT2LMHeadModel

import rapt
import rapt.transformers

PREFIX = (
    "The lighthouse stood at the far end of the island, where the road gave way to rock and the "
    "wind never dropped. Its keeper had lived there alone for thirty years."
)
ENDINGS = (
    " One morning",
    " He had never seen the sea so calm, and so he decided to",
    " When the supply boat failed to come for the third week running, and the radio gave nothing "
    "but static, he climbed the stairs and",
)
PAGE_TOKENS = 16
CHUNK_TOKENS = 12  # So that a long prompt does not hold up the sequences that are generating.


@dataclass
class Request:
    unread: list[int]
    answer: list[int] = field(default_factory=list)


def run_model(
    model: GPT2LMHeadModel, cache: rapt.PagedCache, chunks: dict[int, list[int]]
) -> torch.Tensor:
    """Read a chunk of tokens into each sequence, and give the logits of what follows each."""
    step = cache.reserve({sequence: len(chunk) for sequence, chunk in chunks.items()})
    tokens = torch.tensor([token for chunk in chunks.values() for token in chunk])
    x = model.transformer.wte(tokens) + model.transformer.wpe(step.positions)
    blocks: Iterable[Any] = model.transformer.h
    for layer, block in enumerate(blocks):
        qkv = block.attn.c_attn(block.ln_1(x))
        q, k, v = qkv.unflatten(-1, (3, model.config.n_head, -1)).unbind(1)
        step.write(layer, k, v)
        x = x + block.attn.c_proj(step.attend(layer, q, causal=True).flatten(1))
        x = x + block.mlp(block.ln_2(x))
    logits: torch.Tensor = model.lm_head(model.transformer.ln_f(x[step.offsets[1:] - 1]))
    return logits


def make_cache(model: GPT2LMHeadModel, pages: int) -> rapt.PagedCache:
    config = model.config
    return rapt.PagedCache(
        layers=config.n_layer,
        pages=pages,
        page_size=PAGE_TOKENS,
        kv_heads=config.n_head,
        head_size=config.n_embd // config.n_head,
        dtype=model.dtype,
    )


@torch.inference_mode()
def serve(
    model: GPT2LMHeadModel,
    cache: rapt.PagedCache,
    prefix: list[int],
    endings: list[list[int]],
    new_tokens: int,
) -> list[list[int]]:
    """The greedy continuation of the prefix with each ending."""
    shared = cache.add()
    run_model(model, cache, {shared: prefix})
    requests = [Request(ending) for ending in endings]
    active = {cache.fork(shared): request for request in requests}
    cache.free(shared)

    while active:
        chunks = {sequence: request.unread[:CHUNK_TOKENS] for sequence, request in active.items()}
        likeliest = run_model(model, cache, chunks).argmax(-1).tolist()
        for sequence, token in zip(chunks, likeliest, strict=True):
            request = active[sequence]
            request.unread = request.unread[CHUNK_TOKENS:]
            if request.unread:
                continue
            request.answer.append(token)
            request.unread = [token]
            if len(request.answer) == new_tokens or token == model.config.eos_token_id:
                cache.free(sequence)
                del active[sequence]
    return [request.answer for request in requests]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--new-tokens", type=int, default=20, help="length of each continuation")
    new_tokens = parser.parse_args().new_tokens
    if not 1 <= new_tokens <= 512:
        parser.error("--new-tokens must be from 1 to 512")

    rapt.transformers.register()
    model, tokenizer = load_model()
    prefix, *endings = (
        tokenizer.encode(text) if tokenizer else list(text.encode()) for text in (PREFIX, *ENDINGS)
    )
    # Each sequence needs its own tokens, and its copy of the prefix's last page.
    own_pages = sum(2 + (len(ending) + new_tokens) // PAGE_TOKENS for ending in endings)
    cache = make_cache(model, len(prefix) // PAGE_TOKENS + own_pages)
    answers = serve(model, cache, prefix, endings, new_tokens)

    print_row("Model", f"{MODEL}, {'pretrained' if tokenizer else 'seeded'} weights")
    print_row("Prefix", f"{PREFIX} ({len(prefix)} tokens, stored once)")
    for text, answer in zip(ENDINGS, answers, strict=True):
        print()
        print_row("Prompt", f"...{text}")
        print_row("Continuation", f"{tokenizer.decode(answer) if tokenizer else answer}".strip())


if __name__ == "__main__":
    main()
