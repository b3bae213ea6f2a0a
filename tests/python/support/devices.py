"""Taking a call to another device, and its results back to the oracle."""

import torch

from support.arrays import map_arrays
from support.calls import Result


def converted(convert, call):
    """`call` with `convert` applied to each tensor, the tables of a ScoreMod included."""
    moved = map_arrays(convert, call)
    if hasattr(call.get("score_mod"), "with_tables"):
        tables = [convert(table) for table in call["score_mod"].tables]
        moved["score_mod"] = call["score_mod"].with_tables(tables)
    return moved


def on(device, call):
    return converted(lambda tensor: tensor.to(device), call)


def on_host(value):
    """A tensor, or a Result, a dict or a list of them."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, dict):
        return {name: on_host(item) for name, item in value.items()}
    items = [on_host(item) for item in value]
    return Result(*items) if isinstance(value, tuple) else items
