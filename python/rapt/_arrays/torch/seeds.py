"""Dropout's seed: a tensor from PyTorch's generator, which a graph draws afresh at each run."""

from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from rapt._arrays.torch import internals
from rapt._errors import UnsupportedError

# The bound of the draw, by which it is also told from a graph's other random numbers.
_SEEDS = 2**63 - 1
# Stands for the checkpoint that the draws pretend to be in. Real ones are numbered from 0.
_CHECKPOINT = 2**31


def draw(device: torch.device | str) -> Any:
    """From that device's generator, which a CUDA graph advances at each replay."""
    if internals.is_intercepted() and not internals.is_transforming():
        # randint's number, by an operator that Inductor keeps. In PyTorch 2.6 the one that it puts
        # in randint's place is not replayed. But only randint follows vmap's randomness flag.
        return torch.ops.aten.random.to(torch.empty((), dtype=torch.int64, device=device), _SEEDS)
    return torch.randint(_SEEDS, (), dtype=torch.int64, device=device)


def _draws_under_memory_budget() -> list[Any]:
    return [
        node
        for node in internals.nodes_under_memory_budget()
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        and _SEEDS in node.args
    ]


def keep_replayable() -> None:
    """Marks the draws of the graph that is being traced as checkpointed, if that is needed.

    Short of memory, the compiler recomputes whatever it likes for the backward pass, but restores
    the generator only for what a checkpoint covers. A new seed there would give wrong gradients.
    """
    for node in _draws_under_memory_budget():
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", _CHECKPOINT)


def check_replayable() -> None:
    """Refuses the backward pass of a graph whose seed came from randint.

    The forward pass could tell as much, but it is traced inside the transform, and PyTorch 2.11
    replaces an error from there with a failed assertion of its own.
    """
    operators = [node.target.overloadpacket for node in _draws_under_memory_budget()]
    if torch.ops.aten.randint in operators:
        raise UnsupportedError(
            "dropout inside a torch.func transform cannot be replayed under an "
            "activation_memory_budget below 1; expected a seed, or a budget of 1"
        )
