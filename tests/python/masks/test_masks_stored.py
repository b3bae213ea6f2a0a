"""Pickles and `torch.save` files of masks: those that release 0.1.0 wrote, and today's."""

import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

import rapt
from rapt import masks
from rapt.compat import flex
from support.flex import assert_near, dense_flex, flex_inputs, on_every_pair

FIXTURES = Path(__file__).parents[1] / "fixtures"
LENGTH = 24
IDS = torch.arange(LENGTH) // 10
FLAGS = torch.arange(LENGTH) % 5 == 0


def packed(b, h, i, j):
    return (IDS[i] == IDS[j]) & (j <= i + b)


def near(i, j):
    return (i.clamp(1, LENGTH - 2) - j).abs() <= 1


# What each mask in the files was made to keep.
MEANINGS = {
    "block mask": packed,
    "causal": lambda b, h, i, j: j <= i,
    "window": lambda b, h, i, j: (i - j <= 3) & (j - i <= 1),
    "prefix": lambda b, h, i, j: j < 4 + 5 * b,
    "padding": lambda b, h, i, j: j < 20,
    "documents": lambda b, h, i, j: IDS[i] == IDS[j],
    "document lengths": lambda b, h, i, j: IDS[i] == IDS[j],
    "chunks": lambda b, h, i, j: j // 4 <= i // 4,
    "global tokens": lambda b, h, i, j: FLAGS[i] | FLAGS[j],
    "neighbourhood": lambda b, h, i, j: near(i, j),
    "dense": lambda b, h, i, j: FLAGS[j] | (i == j),
    "blocks": lambda b, h, i, j: i // 8 == j // 8,
    "combination": lambda b, h, i, j: ((j >= 4) & packed(b, h, i, j)) | (j == 0),
    "flex": packed,
    "flex, read": packed,
    "flex, edited": lambda b, h, i, j: (j <= i) & (i // 8 == j // 8),
    "flex, lists": lambda b, h, i, j: (i // 8 + j // 8 == 2) & packed(b, h, i, j),
    "flex, indexed": packed,
}


def from_pickle():
    return pickle.loads((FIXTURES / "masks-0_1_0.pickle").read_bytes())


def from_torch_save():
    return torch.load(FIXTURES / "masks-0_1_0.pt", weights_only=False)


def stored_again():
    return pickle.loads(pickle.dumps(from_pickle()))


@pytest.mark.parametrize("load", [from_pickle, from_torch_save, stored_again])
def test_each_stored_mask_keeps_its_pairs(load):
    stored, qkv = load(), flex_inputs(q_len=LENGTH)
    assert set(stored) == set(MEANINGS)
    with pytest.raises(rapt.ArgumentError, match="mask_mod"):
        flex.flex_attention(*qkv, block_mask=stored["flex, indexed"])
    stored["flex, indexed"].mask_mod = packed
    for name, mask in stored.items():
        if isinstance(mask, flex.BlockMask):
            out = flex.flex_attention(*qkv, block_mask=mask)
        else:
            out = rapt.attention(*qkv, layout="bhsd", mask=mask)
        pairs = on_every_pair(MEANINGS[name], (2, 2, LENGTH, LENGTH))
        assert_near(out, dense_flex(*qkv, mask=pairs)[0])


def test_a_stored_block_mask_loads_with_weights_only():
    expected = rapt.block_mask(packed, LENGTH, LENGTH, batch=2)
    mask = torch.load(FIXTURES / "block-mask-0_1_0.pt", weights_only=True)
    np.testing.assert_array_equal(mask.blocks(1), expected.blocks(1))


def test_a_new_pickle_names_only_public_classes():
    stored = [from_pickle(), masks.documents(lengths=torch.tensor([3])) & packed]
    operations = pickletools.genops(pickle.dumps(stored, protocol=3))
    names = {name for code, name, _ in operations if code.name == "GLOBAL"}
    expected = {"rapt BlockMask", "rapt.masks Mask", "rapt.compat.flex BlockMask"}
    assert {name for name in names if name.startswith("rapt")} == expected


@pytest.mark.parametrize(
    ("module", "name"), [("rapt.masks._mask", "causal"), ("rapt.compat.flex._block_mask", "flex")]
)
def test_a_pickle_of_a_later_version_is_refused(monkeypatch, module, name):
    file, mask = io.BytesIO(), from_pickle()[name]
    with monkeypatch.context() as later:
        later.setattr(f"{module}._PICKLE_VERSION", 99)
        pickle.dump(mask, file)
    with pytest.raises(rapt.ArgumentError, match="version 99"):
        pickle.loads(file.getvalue())
