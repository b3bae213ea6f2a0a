"""Brings a call into the form that PyTorch's machinery needs."""

import torch

from rapt._arrays.torch.inputs import as_tensor, autocast, device_type, home, mover_to
from rapt._call import Call
from rapt._torch import seeds


def apply_autocast(call: Call) -> None:
    """Casts q, k and v as SDPA does. Biases are read in any type, so they keep their precision."""
    device = device_type(call.q)
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        call.q, call.k, call.v = [autocast(x, dtype, device) for x in (call.q, call.k, call.v)]


def as_tensors(call: Call) -> Call:
    """The same call with a tensor for each of its arrays."""
    arrays = call.arrays()
    if all(isinstance(array, torch.Tensor) for array in arrays.values()):
        return call
    device = home(call.q)
    return call.with_arrays({name: as_tensor(name, x, device) for name, x in arrays.items()})


def complete(call: Call) -> None:
    """`Call.complete` for a call on tensors. Its seed is a tensor too."""
    if call.needs_seed():
        call.seed = seeds.draw(home(call.q))
    if call.q.is_cuda:
        call.move_arrays(mover_to(call.q))
