"""A mask answers from what its function reads at the call. Only a pickle is a snapshot."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import rapt
from rapt import _native, masks
from rapt.compat.flex import create_block_mask, flex_attention
from support.errors import assert_names
from support.flex import assert_matches, assert_near, dense_flex, flex_inputs, on_every_pair
from support.graphs import Recorder, compiled

LENGTH = 40


class Scene(torch.nn.Module):
    """Each of its parts can change which pairs `keeps` keeps."""

    def __init__(self):
        super().__init__()
        self.ahead, self.is_strided = 0, False
        self.reaches, self.layer = torch.tensor([30, 4]), torch.tensor(0)
        self.register_buffer("live", torch.ones(LENGTH))

    def keeps(self, b, h, i, j):
        kept = (j <= i + self.ahead) & (i - j < self.reaches[self.layer]) & (self.live[j] > 0)
        return kept & (j % 2 == 0) if self.is_strided else kept

    def pairs(self):
        return on_every_pair(self.keeps, (1, 1, LENGTH, LENGTH))


CHANGES = {
    "number": lambda scene: setattr(scene, "ahead", 20),
    "flag": lambda scene: setattr(scene, "is_strided", True),
    "attribute": lambda scene: setattr(scene, "reaches", torch.tensor([7])),
    "index": lambda scene: scene.layer.add_(1),
    "cast": lambda scene: scene.half().live[3:9].zero_(),
}


def flex_mask(function):
    return create_block_mask(function, None, None, LENGTH, LENGTH, BLOCK_SIZE=8)


def flex_mask_that_was_read(function):
    mask = flex_mask(function)
    assert mask.kv_num_blocks.shape == (1, 1, 5)
    return mask


def mask_value(function):
    return masks.window(None, None) & function


def attend(q, k, v, mask):
    if isinstance(mask, masks.Mask):
        return rapt.attention(q, k, v, layout="bhsd", mask=mask)
    return flex_attention(q, k, v, block_mask=mask)


def attend_by_operators(*arguments):
    with Recorder():
        return attend(*arguments)


def check(mask, pairs, call=attend):
    qkv = flex_inputs(q_len=LENGTH)
    assert_matches(call(*qkv, mask), dense_flex(*qkv, mask=pairs)[0], qkv)


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


@pytest.fixture(params=[flex_mask, flex_mask_that_was_read, mask_value])
def make(request):
    return request.param


@pytest.mark.parametrize("call", [attend, attend_by_operators])
@pytest.mark.parametrize("change", CHANGES)
def test_a_call_sees_a_change(make, change, call):
    scene = Scene()
    mask, before = make(scene.keeps), scene.pairs()
    check(mask, before, call)
    CHANGES[change](scene)
    assert not torch.equal(scene.pairs(), before)
    check(mask, scene.pairs(), call)


@pytest.mark.parametrize("make", [flex_mask, flex_mask_that_was_read])
def test_a_compiled_call_sees_changes_made_outside_it_and_inside(make):
    def step(*arguments):
        scene.layer.add_(1).remainder_(2)
        return attend(*arguments)

    scene, qkv = Scene(), flex_inputs(q_len=LENGTH)
    mask, run = make(lambda b, h, i, j: scene.keeps(b, h, i, j)), compiled(step)
    for scene.ahead in (0, 0, 20):
        out = run(*qkv, mask)
        assert_matches(out, dense_flex(*qkv, mask=scene.pairs())[0], qkv)


def test_copies_see_a_change_and_a_pickle_does_not(make):
    scene = Scene()
    mask = make(lambda b, h, i, j: scene.keeps(b, h, i, j))
    scene.ahead = 5
    snapshot, before = pickle.loads(pickle.dumps(mask)), scene.pairs()
    copies = copy.copy(mask), copy.deepcopy(mask), tree_map_only(torch.Tensor, torch.neg, mask)
    for change in CHANGES.values():
        change(scene)
    scene.layer.zero_()
    for each in copies:
        check(each, scene.pairs())
    check(snapshot, before)
    check(snapshot, before, attend_by_operators)


def test_a_deep_copy_of_a_module_has_a_mask_that_reads_the_copy(make):
    scene = Scene()
    scene.mask = make(scene.keeps)
    twin = copy.deepcopy(scene)
    twin.ahead = 20
    check(twin.mask, twin.pairs())
    check(scene.mask, Scene().pairs())


@pytest.mark.parametrize("make", [flex_mask, flex_mask_that_was_read])
def test_what_is_made_of_a_flex_mask_sees_a_change(make):
    scene = Scene()
    mask = make(scene.keeps)
    moved, cropped = mask.to("cpu"), mask._adjust(LENGTH, LENGTH)
    scene.ahead = 20
    assert torch.equal(mask.to_dense(), flex_mask(scene.keeps).to_dense())
    part = mask[0]
    part.mask_mod = mask.mask_mod = mask.mask_mod
    for each in (moved, cropped, part, mask):
        check(each, scene.pairs())


@pytest.mark.parametrize("call", [attend, attend_by_operators])
@pytest.mark.parametrize("change", ["number", "index"])
def test_blocks_are_built_once_for_each_change(monkeypatch, change, call):
    scene, builds, build = Scene(), [], _native.BlockMask.build
    mask = flex_mask(scene.keeps)
    monkeypatch.setattr(_native.BlockMask, "build", lambda *x: builds.append(x) or build(*x))
    for expected in (0, 1):
        check(mask, scene.pairs(), call)
        check(mask, scene.pairs(), call)
        assert len(builds) == expected
        CHANGES[change](scene)


def documents(*lengths):
    ids = torch.tensor([n for n, length in enumerate(lengths) for _ in range(length)])
    return ids[:, None] == ids


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_documents_follow_their_lengths(kind):
    lengths = kind([5, 5, 5])
    mask = masks.documents(lengths=lengths)
    lengths[:] = kind([25, 0, 15])
    for each in (mask, copy.copy(mask)):
        check(each, documents(25, 15))
    lengths[1] = -1
    with pytest.raises(rapt.ArgumentError) as raised:
        check(mask, documents(25, 15))
    assert_names(raised.value, "lengths", -1)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_compiled_documents_follow_their_lengths_or_raise(kind):
    lengths, run = kind([20, 10, 10]), compiled(attend)
    mask = masks.documents(lengths=lengths)
    check(mask, documents(20, 10, 10), run)
    lengths[:] = kind([3, 0, 37])
    check(mask, documents(3, 37), run)
    for wrong in ([3, 0, 36], [30, -5, 15]):
        lengths[:] = kind(wrong)
        with pytest.raises(rapt.TableIndexError):
            check(mask, documents(3, 37), run)


@pytest.mark.parametrize("kind", [np.array, torch.tensor, lambda x: np.array(x, np.uint64)])
def test_sides_and_sizes_that_are_arrays_are_followed(kind):
    side, size = kind(1), kind(2)
    window, chunks = masks.window(side, 0), masks.chunks(size, right=side)
    side += 2
    size += 3
    check(window, lambda b, h, i, j: (i - j <= 3) & (j <= i))
    check(chunks, lambda b, h, i, j: (j // 5 >= i // 5) & (j // 5 <= i // 5 + 3))


def test_a_map_over_a_tree_does_not_mind_a_function_that_cannot_be_traced():
    mask, qkv = flex_mask(Scene().keeps), flex_inputs(q_len=LENGTH)
    mask.mask_mod = lambda b, h, i, j: i > j if i > 3 else i < j
    assert tree_map_only(torch.Tensor, torch.neg, [mask])[0] is mask
    with pytest.raises(rapt.Error, match="cannot be traced"):
        attend(*qkv, mask)


def test_a_mask_passes_through_vmap_as_an_argument():
    scene, qkv = Scene(), flex_inputs(q_len=LENGTH)
    expected = dense_flex(*qkv, mask=scene.pairs())[0]
    for mask in (flex_mask(scene.keeps), rapt.block_mask(scene.keeps, LENGTH, LENGTH)):
        out = torch.vmap(attend, (0, 0, 0, None))(*(x[:, None] for x in qkv), mask)
        assert_near(out[:, 0], expected)


def test_tracing_does_not_keep_a_module_that_has_a_class_of_its_own():
    def use_and_drop():
        layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
        create_block_mask(lambda b, h, i, j: layer.bias[i] > layer.bias[j], 1, 1, 4, 4)
        return weakref.ref(layer)

    layer = use_and_drop()
    gc.collect()
    assert layer() is None
