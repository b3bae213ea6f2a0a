"""PyTorch's compiled FlexAttention as a peer. Importing this module imports PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from rapt._cli.bench.contender import MASK_BLOCK, Call, RefusedError, Spelling
from rapt._cli.bench.device import CPU
from rapt._cli.bench.dtypes import Array, DType
from rapt._cli.bench.inputs import Form, Inputs
from rapt._cli.bench.pytorch import Tensors, refusals, unwrap
from rapt._cli.bench.shapes import Shape

# On the CPU its kernel's tile is the mask's block. Each size costs a compilation.
_BLOCK_SIZES = (64, 128, 256)
# On a GPU it has tiles of its own, which are chosen for this block and must divide it.
_GPU_BLOCK_SIZES = (128,)
# Compiled, it visits every pair, so its time grows with the area.
_MOST_PAIRS = 2**30
# Uncompiled, it needs about ten bytes for each pair.
_MOST_UNCOMPILED_PAIRS = 2**26


class Flex:
    name = "flex"
    version = str(torch.__version__)

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def takes(self, dtype: DType) -> bool:
        return True

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        for size in _BLOCK_SIZES if self._tensors.device == CPU else _GPU_BLOCK_SIZES:
            yield Spelling(
                f"compiled, blocks of {size}", partial(_prepare, self._tensors, inputs, size)
            )

    def mask_spellings(self, shape: Shape) -> Iterator[Spelling]:
        yield Spelling("compiled", partial(_prepare_building, self._tensors, shape))


def _prepare(tensors: Tensors, inputs: Inputs, block_size: int) -> Call:
    shape, form = inputs.shape, Form("bhsd")
    q, k, v = (tensors.wrap(array, inputs.dtype) for array in inputs.arrange(form))
    is_small = shape.q_len * shape.kv_len <= _MOST_UNCOMPILED_PAIRS
    with refusals():
        build = create_block_mask if is_small else _compiled_builder(shape)
        mask = _builder(build, tensors, shape, block_size)()
    score_mod = shape.functions(tensors.dialect).score
    run = partial(_compiled(flex_attention), q, k, v, score_mod, mask, enable_gqa=shape.group > 1)

    def output() -> Array:
        with refusals():
            return inputs.restore(form, unwrap(run(), inputs.dtype))

    return Call(run, output)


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


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled through code of its own, since PyTorch compiles one piece of code only 8 times.

    With `fullgraph`, a failure is an error, and never a quiet fall to the unfused form.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(fresh, fullgraph=True, dynamic=False)
