"""The operators that programs pass as `op`, and what they ask of one before they choose it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rapt._arrays import is_on_gpu
from rapt.compat.xformers.ops.fmha.attn_bias import AttentionBias

__all__ = ["AttentionBwOpBase", "AttentionFwOpBase", "AttentionOp", "AttentionOpBase", "Inputs"]


@dataclass(eq=False)
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Tensor | AttentionBias | None = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False


class AttentionOpBase:
    """Every operator stands for Rapt, and so has Rapt's limits."""

    NAME = "rapt"
    SUPPORTED_DEVICES = frozenset(("cpu", "cuda", "mps", "xpu"))
    SUPPORTED_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
    SUPPORTED_MAX_K = 1024

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        size = max(d.key.shape[-1], d.value.shape[-1])
        has_backend = d.key.device.type in cls.SUPPORTED_DEVICES or is_on_gpu(d.key)
        limits = {
            f"the device is {d.key.device.type}": has_backend,
            f"the type is {d.key.dtype}": d.key.dtype in cls.SUPPORTED_DTYPES,
            f"a head has {size} channels": size <= cls.SUPPORTED_MAX_K,
        }
        return [reason for reason, is_met in limits.items() if not is_met]


class AttentionFwOpBase(AttentionOpBase):
    pass


class AttentionBwOpBase(AttentionOpBase):
    pass


AttentionOp = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
