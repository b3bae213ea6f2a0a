"""PyTorch's compiled FlexAttention as a peer. This module imports PyTorch."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

from rapt._cli.bench.check import MASK_BLOCK
from rapt._cli.bench.contenders import Call, Contender, RefusedError, Spellings
from rapt._cli.bench.inputs import BHSD, Inputs
from rapt._cli.bench.problems import Array, Function, Shape, is_causal
from rapt._cli.bench.pytorch import Tensors

# On the CPU the kernel's tile is the mask's block, and each size costs a compilation.
_BLOCK_SIZES = (64, 128, 256)
# A GPU's tiles are chosen for the default block, and a sweep cannot afford to compile for others.
_DEFAULT_BLOCK = 128
_MOST_PAIRS = 2**30  # Compiled, `create_block_mask` still visits every pair.
_MOST_UNCOMPILED_PAIRS = 2**26  # Uncompiled, it needs about ten bytes for each pair.


class Flex(Contender):
    refuses_with = (RuntimeError, TypeError)

    def __init__(self, tensors: Tensors) -> None:
        super().__init__("flex", str(torch.__version__), tensors)
        self._device = tensors.device
        self._for_any_length = cache(lambda dtype: _compiled(flex.flex_attention, dynamic=True))

    def spellings(self, inputs: Inputs) -> Spellings:
        if inputs.shape.variant is None:  # Only a sweep gives it a shape without functions.
            name = f"compiled with dynamic lengths, blocks of {_DEFAULT_BLOCK}"
            attend = self._for_any_length(inputs.dtype)
            return {name: lambda: self._call(attend, inputs, _plain_mask(inputs.shape))}
        sizes = _BLOCK_SIZES if self._device == "cpu" else [_DEFAULT_BLOCK]
        return {f"compiled, blocks of {n}": partial(self._with_blocks, inputs, n) for n in sizes}

    def mask_spellings(self, shape: Shape) -> Spellings:
        def prepare() -> Call:
            build = self._mask_builder(shape, MASK_BLOCK, is_compiled=True)

            def answer() -> Callable[[], Array]:
                with self.refusals():
                    mask = build()
                return lambda: mask.to_dense()[0, 0].numpy() != 0

            return Call(build, answer)

        return {"compiled": prepare}

    def _with_blocks(self, inputs: Inputs, block_size: int) -> Call:
        is_large = inputs.shape.q_len * inputs.shape.kv_len > _MOST_UNCOMPILED_PAIRS
        with self.refusals():
            mask = self._mask_builder(inputs.shape, block_size, is_compiled=is_large)()
        return self._call(_compiled(flex.flex_attention), inputs, mask)

    def _call(self, attend: Function, inputs: Inputs, mask: flex.BlockMask) -> Call:
        q, k, v = (self.arrays.wrap(array, inputs.dtype) for array in inputs.arrange(BHSD))
        _, score_mod = inputs.shape.functions(self.arrays.dialect)
        run = partial(attend, q, k, v, score_mod, mask, enable_gqa=inputs.shape.group > 1)
        return self.call(run, inputs, BHSD)

    def _mask_builder(self, shape: Shape, block: int, *, is_compiled: bool) -> Callable[[], Any]:
        if (pairs := shape.q_len * shape.kv_len) > _MOST_PAIRS:
            raise RefusedError(f"it would evaluate all {pairs:.1e} pairs")
        build = _compiled(flex.create_block_mask) if is_compiled else flex.create_block_mask
        mask_mod, _ = shape.functions(self.arrays.dialect)
        return partial(build, mask_mod, None, None, shape.q_len, shape.kv_len, self._device, block)


def _plain_mask(shape: Shape) -> flex.BlockMask:
    """A causal or full mask from its blocks, where `create_block_mask` would visit every pair."""
    count = -(-shape.q_len // _DEFAULT_BLOCK)
    blocks = torch.arange(count, dtype=torch.int32)
    # Each row's one partial block is its last, which the diagonal or the end of the keys cuts.
    last = blocks if shape.causal else torch.full_like(blocks, count - 1)
    tables = {
        "kv_num_blocks": torch.ones_like(blocks),
        "kv_indices": (last[:, None] + blocks) % count,
        "full_kv_num_blocks": last,
        "full_kv_indices": blocks.repeat(count, 1),
    }
    arguments: dict[str, Any] = {name: table[None, None].clone() for name, table in tables.items()}
    return flex.BlockMask.from_kv_blocks(
        **arguments,
        BLOCK_SIZE=_DEFAULT_BLOCK,
        mask_mod=is_causal if shape.causal else flex.noop_mask,
        seq_lengths=(shape.q_len, shape.kv_len),
    )


def _compiled(function: Function, *, dynamic: bool = False) -> Function:
    """Compiles through fresh code, since PyTorch compiles one piece of code only 8 times.

    With `fullgraph`, a failure is an error, and never a quiet fall to the unfused form.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=dynamic)
