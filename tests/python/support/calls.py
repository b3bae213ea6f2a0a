"""Making calls and running them."""

import itertools
from typing import NamedTuple

import pytest
import torch

import rapt
from support.arrays import to_torch

# Those with kernels of their own, which take arrays of any library.
CPU_BACKENDS = [name for name in rapt.backends() if not name.startswith("cuda")]
# The two that are left out share their float64 kernels with the next back end.
FP64_BACKENDS = [name for name in CPU_BACKENDS if name not in ("cpu-amx", "cpu-neon")]


@pytest.fixture(name="backend", params=[*CPU_BACKENDS, "torch"])
def backend_or_torch(request):
    """In a module that imports this, `backend` is also the one that takes only tensors."""
    return request.param


class Result(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor


def normal_qkv(q_shape, k_shape=None, value_dim=None, dtype=torch.float32):
    k_shape = k_shape or q_shape
    v_shape = (*k_shape[:-1], value_dim or k_shape[-1])
    shapes = {"q": q_shape, "k": k_shape, "v": v_shape}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def dense_call(q_shape, k_shape=None, *, value_dim=None, dtype=torch.float32, **options):
    """A call on unit-normal inputs, whose shapes are (B, H, L, D) unless `layout` is given."""
    return {**normal_qkv(q_shape, k_shape, value_dim, dtype), "layout": "bhsd", **options}


def packed_call(q_lengths, k_lengths, *, heads=(4, 2), dim=16, dtype=torch.float32, **options):
    """A call on unit-normal packed sequences; `heads` counts those of q and those of k."""
    q_shape, k_shape = (sum(q_lengths), heads[0], dim), (sum(k_lengths), heads[1], dim)
    return {
        **normal_qkv(q_shape, k_shape, dtype=dtype),
        "cu_seqlens_q": offsets_of(q_lengths),
        "cu_seqlens_k": offsets_of(k_lengths),
        **options,
    }


def offsets_of(lengths, first=0):
    return torch.tensor(list(itertools.accumulate(lengths, initial=first)), dtype=torch.int32)


def is_packed(call):
    return "cu_seqlens_q" in call


def token_axis(call):
    return -2 if call.get("layout") == "bhsd" else -3


def entry_point(call):
    return rapt.attention_packed if is_packed(call) else rapt.attention


def backends_for(dtype):
    return [name for name in CPU_BACKENDS if dtype != torch.float64 or name in FP64_BACKENDS]


def run(call, backend=None):
    """Rapt's output and lse, as tensors whatever kind of array the call holds."""
    out, lse = entry_point(call)(**call, return_lse=True, backend=backend)
    return Result(to_torch(out), to_torch(lse))
