"""PyTorch's compiled FlexAttention as a peer. Importing this module imports PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
    noop_mask,
)

from rapt._cli.bench.contender import MASK_BLOCK, Call, RefusedError, Spelling
from rapt._cli.bench.device import CPU
from rapt._cli.bench.dtypes import Array, DType
from rapt._cli.bench.inputs import Form, Inputs
from rapt._cli.bench.pytorch import Tensors, refusals, unwrap
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.variants import is_causal

# On the CPU its kernel's tile is the mask's block. Each size costs a compilation.
_BLOCK_SIZES = (64, 128, 256)
# On a GPU it has tiles of its own, which are chosen for this block and must divide it.
_GPU_BLOCK_SIZES = (128,)
# A sweep cannot afford a compilation for each size, so it takes FlexAttention's default.
_SWEEP_BLOCK_SIZE = 128
# Compiled, it visits every pair, so its time grows with the area.
_MOST_PAIRS = 2**30
# Uncompiled, it needs about ten bytes for each pair.
_MOST_UNCOMPILED_PAIRS = 2**26


class Flex:
    name = "flex"
    version = str(torch.__version__)

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._for_any_length: dict[DType, Callable[..., Any]] = {}

    def takes(self, dtype: DType) -> bool:
        return True

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        if inputs.shape.variant is None:  # Only a sweep gives it a shape without functions.
            name = f"compiled with dynamic lengths, blocks of {_SWEEP_BLOCK_SIZE}"
            yield Spelling(name, partial(self._prepare_for_sweep, inputs))
            return
        for size in _BLOCK_SIZES if self._tensors.device == CPU else _GPU_BLOCK_SIZES:
            yield Spelling(
                f"compiled, blocks of {size}", partial(_prepare, self._tensors, inputs, size)
            )

    def mask_spellings(self, shape: Shape) -> Iterator[Spelling]:
        yield Spelling("compiled", partial(_prepare_building, self._tensors, shape))

    def _prepare_for_sweep(self, inputs: Inputs) -> Call:
        if inputs.dtype not in self._for_any_length:
            self._for_any_length[inputs.dtype] = _compiled(flex_attention, dynamic=True)
        attend = self._for_any_length[inputs.dtype]
        return _call(attend, self._tensors, inputs, None, _plain_mask(inputs.shape))


def _prepare(tensors: Tensors, inputs: Inputs, block_size: int) -> Call:
    shape = inputs.shape
    is_small = shape.q_len * shape.kv_len <= _MOST_UNCOMPILED_PAIRS
    with refusals():
        build = create_block_mask if is_small else _compiled_builder(shape)
        mask = _builder(build, tensors, shape, block_size)()
    score_mod = shape.functions(tensors.dialect).score
    return _call(_compiled(flex_attention), tensors, inputs, score_mod, mask)


def _call(
    attend: Callable[..., Any],
    tensors: Tensors,
    inputs: Inputs,
    score_mod: Callable[..., Any] | None,
    mask: BlockMask,
) -> Call:
    form = Form("bhsd")
    q, k, v = (tensors.wrap(array, inputs.dtype) for array in inputs.arrange(form))
    run = partial(attend, q, k, v, score_mod, mask, enable_gqa=inputs.shape.group > 1)

    def output() -> Array:
        with refusals():
            return inputs.restore(form, unwrap(run(), inputs.dtype))

    return Call(run, output)


def _plain_mask(shape: Shape) -> BlockMask:
    """A causal or full mask from its blocks, where `create_block_mask` would visit every pair."""
    count = -(-shape.q_len // _SWEEP_BLOCK_SIZE)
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
    return BlockMask.from_kv_blocks(
        **arguments,
        BLOCK_SIZE=_SWEEP_BLOCK_SIZE,
        mask_mod=is_causal if shape.causal else noop_mask,
        seq_lengths=(shape.q_len, shape.kv_len),
    )


def _prepare_building(tensors: Tensors, shape: Shape) -> Call:
    run = _builder(_compiled_builder(shape), tensors, shape, MASK_BLOCK)

    def output() -> Callable[[], Array]:
        with refusals():
            mask = run()
        return lambda: mask.to_dense()[0, 0].numpy() != 0

    return Call(run, output)


def _builder(
    build: Callable[..., Any], tensors: Tensors, shape: Shape, block_size: int
) -> Callable[[], Any]:
    mask_mod = shape.functions(tensors.dialect).mask
    return partial(
        build, mask_mod, None, None, shape.q_len, shape.kv_len, tensors.device, block_size
    )


def _compiled_builder(shape: Shape) -> Callable[..., Any]:
    if shape.q_len * shape.kv_len > _MOST_PAIRS:
        raise RefusedError(f"it would evaluate all {shape.q_len * shape.kv_len:.1e} pairs")
    return _compiled(create_block_mask)


def _compiled(function: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Any]:
    """Compiled through code of its own, since PyTorch compiles one piece of code only 8 times.

    With `fullgraph`, a failure is an error, and never a quiet fall to the unfused form.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=dynamic)
