"""Block masks of both kinds, as inputs of `torch.export`'s programs."""

import io

import pytest
import torch
from torch.export import Dim, export

import rapt
from rapt import masks
from rapt.compat.flex import BlockMask, create_block_mask, flex_attention
from support.flex import assert_near, causal, dense_flex, flex_inputs

needs_leaves = pytest.mark.skipif(
    torch.__version__ < (2, 11), reason="this strict export traces the example inputs themselves"
)


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask):
        if isinstance(mask, BlockMask):
            return flex_attention(q, k, v, block_mask=mask)
        return rapt.attention(q, k, v, layout="bhsd", mask=mask)


def inputs(length=70):
    return [x.detach() for x in flex_inputs(q_len=length)]


def documents(size, reach=50):
    ids = torch.arange(70) // size
    return lambda b, h, i, j: (ids[i] == ids[j]) & (i - j < reach + b)


def check(program, mask, meaning, length=70):
    qkv = inputs(length)
    assert_near(program.module()(*qkv, mask), dense_flex(*qkv, mask=meaning)[0])


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_takes_a_block_mask_with_other_tables(strict):
    def mask(size):
        return rapt.block_mask(documents(size), 70, 70, batch=2)

    check(export(Attend(), (*inputs(), mask(30)), strict=strict), mask(9), documents(9))


@needs_leaves
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_takes_any_block_mask(strict):
    program = export(Attend(), (*inputs(), rapt.block_mask(causal, 70, 70)), strict=strict)
    for each in (program, saved_and_loaded(program)):
        for function in (causal, documents(9)):
            check(each, rapt.block_mask(function, 70, 70, batch=2), function)


@needs_leaves
def test_a_program_takes_block_masks_of_other_lengths():
    shapes = [*[{2: Dim("length", min=4)}] * 3, [{0: Dim.AUTO}]]
    example = *inputs(20), rapt.block_mask(causal, 20, 20)
    program = export(Attend(), example, dynamic_shapes=shapes, strict=False)
    check(program, rapt.block_mask(documents(9), 70, 70, batch=2), documents(9))
    with pytest.raises(rapt.ArgumentError):
        check(program, example[-1], causal)


class Combine(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return rapt.attention(
            q, k, v, layout="bhsd", mask=lambda b, h, i, j: mask(b, h, i, j) & (j < 9)
        )


def test_a_program_cannot_keep_the_function_of_its_example():
    example = *inputs(), rapt.block_mask(causal, 70, 70)
    with pytest.raises(rapt.UnsupportedError, match="input of an exported program"):
        export(Combine(), example, strict=False)
    # Which step refuses, and with what error, depends on the version of Dynamo.
    with pytest.raises((RuntimeError, ValueError, AttributeError), match="BlockMask"):
        export(Combine(), example, strict=True).module()(
            *inputs(), rapt.block_mask(masks.prefix(3), 70, 70)
        )


def flex_mask(function):
    return create_block_mask(function, None, None, 70, 70, BLOCK_SIZE=16)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=needs_leaves)])
def test_a_program_takes_a_flex_mask_with_other_tensors_and_no_other_expression(strict):
    program = export(Attend(), (*inputs(), flex_mask(documents(30))), strict=strict)
    for each in (program, saved_and_loaded(program)):
        check(each, flex_mask(documents(9)), documents(9))
    with pytest.raises(ValueError, match="tree spec"):
        check(program, flex_mask(documents(30, reach=2)), documents(30, reach=2))


def test_a_program_takes_other_lists():
    def listing(*columns):
        indices = torch.tensor(columns)[:, None].expand(-1, 2)
        lists = torch.ones(2, dtype=torch.int32), indices.contiguous()
        return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=35)

    program = export(Attend(), (*inputs(), listing(0, 1)), strict=False)
    check(program, listing(1, 0), lambda b, h, i, j: i // 35 != j // 35)
