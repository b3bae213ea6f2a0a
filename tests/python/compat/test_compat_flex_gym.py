"""Every mask and score function of PyTorch's attention-gym runs unchanged, in both passes."""

import importlib
import inspect
import pkgutil
import re

import pytest
import torch

if torch.__version__ < (2, 9):
    pytest.skip("attention-gym imports AuxRequest, new in PyTorch 2.9", allow_module_level=True)

from attn_gym import masks, mods
from attn_gym.masks import causal, vsa

from rapt.compat.flex import AuxRequest, create_block_mask, flex_attention
from support.flex import assert_matches, assert_near, dense_flex, flex_inputs

BATCH, HEADS, LENGTH = 2, 2, 144
TILE = 16  # Of the video masks.
TILES = LENGTH // TILE


def offsets():
    return torch.tensor([0, 15, 80, 81, LENGTH])


def chosen_tiles():
    return torch.rand(BATCH, HEADS, TILES, TILES).topk(3).indices.int()


def tile_sizes():
    return torch.tensor([16, 5, 16, 16, 9, 1, 16, 12, 16])


def tree():
    return masks.build_tree_ancestor_matrix([-1, *(n // 2 for n in range(LENGTH - 1))], "cpu")


# Each factory, with what makes each set of arguments for it.
MASKS = [
    (masks.batchify_mask_mod, lambda: (masks.causal_mask, 50)),
    (masks.generate_block_diffusion_mask, lambda: (LENGTH // 2, 8)),
    (masks.generate_dilated_sliding_window, lambda: (20, 3)),
    (masks.generate_doc_mask_mod, lambda: (masks.generate_sliding_window(9), offsets())),
    (masks.generate_packed_causal_doc_mask_mod, lambda: (offsets().int(),)),
    (
        masks.generate_vision_cross_attention_mask_mod,
        lambda: (torch.tensor([[3, 70], [60, 100], [100, 140]]), LENGTH // 3),
    ),
    (masks.generate_global_sliding_window, lambda: (5, torch.arange(LENGTH) % 61 == 7)),
    (masks.generate_jetspec_training_mask_mod, lambda: (21, 8)),
    (masks.generate_jetspec_tree_causal_mask_mod, lambda: (21, tree())),
    (masks.generate_natten, lambda: (12, 12, 5, 3)),
    (masks.generate_tiled_natten, lambda: (12, 12, 5, 3, 4, 4)),
    (masks.generate_morton_natten, lambda: (16, 16, 5, 3)),
    (masks.generate_prefix_lm_mask, lambda: (70,)),
    (masks.generate_shared_prefix_mask_mod, lambda: (offsets(), torch.tensor([0, 0, 2, 1]))),
    (masks.generate_sliding_window, lambda: (20,)),
    (masks.generate_sta_mask_mod_2d, lambda: ((8, 16), (4, 12), (2, 4), 10)),
    (masks.generate_sta_mask_mod_3d, lambda: ((4, 4, 8), (2, 4, 6), (2, 2, 2), 10)),
    (masks.generate_spatial_head_mask_mod, lambda: (4, 7, 20, 2, False, 16)),
    (masks.generate_spatial_head_mask_mod, lambda: (4, 7, 20, 2, True, 16)),
    (masks.generate_temporal_head_mask_mod, lambda: (4, 7, 20, 2)),
    (masks.generate_vsa_mask_mod, lambda: (chosen_tiles(), TILE)),
    (masks.generate_vsa_mask_mod, lambda: (chosen_tiles(), TILE, tile_sizes())),
    (vsa.generate_vsa_padding_mask_mod, lambda: (tile_sizes(), TILE)),
]


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def graph():
    edges = torch.rand(BATCH, LENGTH, LENGTH) < 0.02
    return edges | edges.mT


def edge_arguments():
    edge_types = torch.randint(4, (BATCH, LENGTH, LENGTH))
    return learned(HEADS, 3, 4), *mods.shortest_path_edge_types(graph(), edge_types, 3)


SCORES = [
    (mods.generate_activation_score_mod, lambda: ()),
    (mods.generate_activation_score_mod, lambda: (torch.nn.functional.relu, 0.5)),
    (mods.generate_alibi_bias, lambda: (HEADS,)),
    (mods.generate_graphormer_edge_bias, edge_arguments),
    (
        mods.generate_graphormer_spatial_bias,
        lambda: (learned(HEADS, 5), mods.shortest_path_distances(graph(), 3)),
    ),
    (
        mods.generate_mla_rope_score_mod,
        lambda: (learned(BATCH, HEADS, LENGTH, 8), learned(BATCH, 1, LENGTH, 8), HEADS, 0.25),
    ),
    (mods.generate_sandwich_bias, lambda: (HEADS, LENGTH)),
    (mods.generate_tanh_softcap, lambda: (2,)),
    (mods.generate_tanh_softcap, lambda: (2, True)),
]

# These make PyTorch's own masks, from lists of blocks.
BUILDERS = [
    causal.create_causal_block_mask_fast,
    masks.create_vsa_block_mask,
    masks.create_vsa_flash_block_mask,
]


def name_of(value):
    return value.__name__.removeprefix("generate_").replace("<lambda>", "")


def check(score_mod=None, mask_mod=None, block_mask=None, tables=()):
    qkv = flex_inputs(BATCH, HEADS, LENGTH)
    if block_mask is None and mask_mod is not None:
        block_mask = create_block_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH)
    out = flex_attention(*qkv, score_mod, block_mask)
    assert_matches(out, dense_flex(*qkv, score_mod, mask_mod)[0], [*qkv, *tables])


def test_the_causal_mask():
    check(mask_mod=masks.causal_mask)


@pytest.mark.parametrize(("factory", "arguments"), MASKS, ids=name_of)
def test_a_mask_function(factory, arguments):
    check(mask_mod=factory(*arguments()))


@pytest.mark.parametrize("mask_mod", [None, masks.causal_mask], ids=["unmasked", "causal"])
@pytest.mark.parametrize(("factory", "arguments"), SCORES, ids=name_of)
def test_a_score_function(factory, arguments, mask_mod):
    arguments = arguments()
    tables = [each for each in arguments if getattr(each, "requires_grad", False)]
    check(factory(*arguments), mask_mod, tables=tables)


@pytest.mark.parametrize("separate_full_blocks", [True, False])
def test_the_causal_mask_from_lists(separate_full_blocks):
    sizes = None, None, LENGTH, LENGTH, "cpu", 32
    block_mask = causal.create_causal_block_mask_fast(*sizes, separate_full_blocks)
    check(mask_mod=masks.causal_mask, block_mask=block_mask)


@pytest.mark.parametrize("sizes", [None, tile_sizes()], ids=["whole", "padded"])
def test_video_masks_whose_sparsity_is_in_their_lists_alone(sizes):
    tiles = chosen_tiles()
    meaning = masks.generate_vsa_mask_mod(tiles, TILE, sizes)
    check(mask_mod=meaning, block_mask=masks.create_vsa_block_mask(tiles, TILE, TILES, sizes))
    halved = masks.create_vsa_flash_block_mask(tiles, TILE, TILES, TILE // 2, sizes)
    check(mask_mod=meaning, block_mask=halved)


def test_the_lse_undoes_the_softmax():
    q, k, v = flex_inputs(q_len=20)
    score_mod = mods.generate_activation_score_mod(torch.sigmoid)
    out, aux = flex_attention(q, k, v, score_mod, return_aux=AuxRequest(lse=True))
    plain = mods.undo_softmax(out, aux.lse, v.sum(2, keepdim=True))
    assert_near(plain, torch.sigmoid(q.double() @ k.double().mT / 4) @ v.double())


def is_a_function_or_makes_one(function):
    signature = inspect.signature(function)
    makes_one = re.search("Callable|_mod_signature|BlockMask", str(signature.return_annotation))
    return makes_one or "kv_idx" in signature.parameters


def test_none_is_missed():
    found = set()
    for package in (masks, mods):
        for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            members = inspect.getmembers(importlib.import_module(info.name), inspect.isfunction)
            found |= {
                function
                for _, function in members
                if function.__module__ == info.name and is_a_function_or_makes_one(function)
            }
    tested = {masks.causal_mask, *BUILDERS, *(factory for factory, _ in MASKS + SCORES)}
    assert found == tested
