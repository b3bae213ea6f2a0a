"""The drop-in's `BlockMask`, and PyTorch's own in its place."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import rapt
from rapt.compat import flex
from rapt.compat.flex import BlockMask, _blocks, create_block_mask, flex_attention
from support.errors import assert_names
from support.flex import assert_matches, assert_near, causal, dense_flex, flex_inputs, on_every_pair
from support.processes import needs_procfs, peak_growth_megabytes

LISTS = [
    f"{kind}{side}_{part}"
    for kind in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


@pytest.fixture(params=[flex, pytorch], ids=["rapts", "pytorchs"])
def library(request):
    return request.param


def band(b, h, q_idx, kv_idx):
    return (q_idx + 40 * b >= kv_idx) & (q_idx - kv_idx < 90 + 50 * h)


def documents(*lengths):
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return lambda b, h, q_idx, kv_idx: ids[q_idx] == ids[kv_idx]


def shifted(mask_mod, offset):
    return lambda b, h, q_idx, kv_idx: mask_mod(b, h, q_idx + offset, kv_idx)


def check(block_mask, meaning, batch=2, heads=2):
    qkv = flex_inputs(batch, heads, *block_mask.seq_lengths)
    out = flex_attention(*qkv, block_mask=block_mask)
    assert_matches(out, dense_flex(*qkv, mask=meaning)[0], qkv)


def assert_same_lists(ours, theirs):
    assert_close(*({name: getattr(mask, name) for name in LISTS} for mask in (ours, theirs)))


def both(*arguments, **options):
    return [each.create_block_mask(*arguments, "cpu", **options) for each in (flex, pytorch)]


@pytest.mark.parametrize("size", [128, 16, (32, 48)])
@pytest.mark.parametrize("lengths", [(256, 384), (300, 200), (1, 70)])
def test_the_lists_are_pytorchs(lengths, size):
    ours, theirs = both(band, 2, 3, *lengths, BLOCK_SIZE=size)
    for name in ("shape", "seq_lengths", "BLOCK_SIZE"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert_close(ours.to_dense(), theirs.to_dense())
    assert (ours.numel(), ours.to_string()) == (theirs.numel(), theirs.to_string())
    assert_same_lists(ours, theirs)
    assert_close(ours.as_tuple()[:-1], theirs.as_tuple()[:-1])


def test_it_describes_itself():
    mask = create_block_mask(causal, None, None, 512, 512)
    assert isinstance(mask, pytorch.BlockMask)
    assert mask.sparsity() == 37.5
    assert "37.50%" in str(mask)
    assert "(1, 1, 512, 512)" in repr(mask)
    assert_close(on_every_pair(mask.mask_mod, (1, 1, 9, 9)), on_every_pair(causal, (1, 1, 9, 9)))


def test_full_blocks_may_be_listed_among_the_partial_ones():
    mask = create_block_mask(causal, 1, 1, 64, 64, BLOCK_SIZE=32, separate_full_blocks=False)
    assert (mask.kv_num_blocks.tolist(), mask.q_num_blocks.tolist()) == ([[[1, 2]]], [[[2, 1]]])
    assert mask.full_kv_indices is mask.full_q_indices is mask[0].full_kv_indices is None
    check(mask, causal)


@needs_procfs
def test_the_lists_are_made_only_on_request():
    def build():
        mask = create_block_mask(causal, None, None, 2**17, 2**17, BLOCK_SIZE=16)
        assert len(pickle.dumps(mask.to("cpu"))) < 2**20
        assert mask.shape == (1, 1, 2**17, 2**17)

    assert peak_growth_megabytes(build) < 32  # Each list would take 256 MB.


def test_a_batch_and_heads_of_none_serve_a_function_that_uses_them():
    mask = create_block_mask(band, None, None, 200, 200)
    check(mask, band, batch=3)
    assert_same_lists(mask, pytorch.create_block_mask(band, None, None, 200, 200, "cpu"))


def test_pytorchs_mask_is_accepted():
    check(pytorch.create_block_mask(band, 2, 2, 200, 150, "cpu", 32), band)


@pytest.mark.parametrize(
    "index",
    [
        1,
        (0, -1),
        (slice(1, 2), 1, 2),
        (slice(None), slice(1, 3), slice(1, None)),
        (0, 0, torch.tensor([1])),
    ],
    ids=str,
)
def test_indexing_selects_what_pytorchs_does(index):
    ours, theirs = (mask[index] for mask in both(band, 2, 3, 300, 300))
    assert ours.kv_indices.dim() == 4
    assert_close(ours.to_dense().flatten(), theirs.to_dense().flatten())
    assert_close(ours.full_kv_num_blocks.flatten(), theirs.full_kv_num_blocks.flatten())


def test_a_slice_of_queries_asks_for_a_function_and_is_right_with_one():
    whole = create_block_mask(causal, None, None, 300, 300)
    assert [whole[:, :, rows].seq_lengths[0] for rows in (1, -1, slice(1, 9))] == [128, 44, 172]
    part = whole[:, :, 1]
    with pytest.raises(rapt.ArgumentError, match="mask_mod"):
        flex_attention(*flex_inputs(1, 1, 128, 300), block_mask=part)
    part.mask_mod = shifted(whole.mask_mod, 128)
    check(part, shifted(causal, 128))


def test_an_oversized_mask_is_refused_until_it_is_cropped(library):
    mask = library.create_block_mask(causal, None, None, 256, 256, "cpu")
    with pytest.raises(rapt.ArgumentError) as raised:
        flex_attention(*flex_inputs(1, 1, 200), block_mask=mask)
    assert_names(raised.value, 256, 200, "_adjust")
    check(mask._adjust(200, 200), causal)


def test_a_mask_of_unbounded_blocks_fits_any_call(library):
    for lengths in ((70, 70), (3, 200)):
        qkv = flex_inputs(2, 2, *lengths)
        empty = pytorch._create_empty_block_mask(*qkv[:2])
        assert_matches(flex_attention(*qkv, block_mask=empty), dense_flex(*qkv)[0], qkv)
        lists = empty.kv_num_blocks, empty.kv_indices, None, None
        mask = library.BlockMask.from_kv_blocks(*lists, empty.BLOCK_SIZE, band, (1, 1))
        assert_matches(flex_attention(*qkv, block_mask=mask), dense_flex(*qkv, mask=band)[0], qkv)


def test_cropping_keeps_the_meaning_of_lists():
    mask = create_block_mask(causal, None, None, 96, 96, BLOCK_SIZE=32)
    mask.mask_mod = flex.noop_mask
    check(mask._adjust(40, 70), lambda b, h, q_idx, kv_idx: q_idx // 32 >= kv_idx // 32)


def test_a_mask_whose_lists_were_only_read_is_cropped_as_its_function():
    lengths = torch.tensor([100, 256])

    def is_there(b, h, q_idx, kv_idx):
        return kv_idx < lengths[b]

    mask = create_block_mask(is_there, None, None, 256, 256)
    assert mask.kv_num_blocks.tolist() == [[[1, 1]]]
    cropped, qkv = mask._adjust(200, 200), flex_inputs(2, 1, 200)
    for _ in range(2):
        assert_near(flex_attention(*qkv, block_mask=cropped), dense_flex(*qkv, mask=is_there)[0])
        lengths.copy_(torch.tensor([180, 10]))


def test_cropping_keeps_an_edit_that_was_made_in_place():
    mask = create_block_mask(causal, None, None, 96, 96, BLOCK_SIZE=32)
    mask.full_kv_num_blocks.zero_()
    check(mask._adjust(70, 70), lambda b, h, i, j: (i >= j) & (i // 32 == j // 32))


def test_decoding_with_a_slice_and_an_offset_that_changes_in_place(library):
    whole = library.create_block_mask(causal, None, None, 96, 96, "cpu", 32)
    (q, k, v), offset = flex_inputs(q_len=96), torch.tensor(0)
    expected = dense_flex(q, k, v, mask=causal)[0]
    for position in (0, 1, 31, 32, 33, 95):
        if position % 32 == 0 or position == 95:
            step = whole[:, :, position // 32 : position // 32 + 1]
            step.mask_mod, step.seq_lengths = shifted(whole.mask_mod, offset), (1, 96)
        offset.fill_(position)
        row = slice(position, position + 1)
        assert_near(flex_attention(q[:, :, row], k, v, block_mask=step), expected[:, :, row])


@pytest.mark.parametrize(
    "make",
    [
        lambda length: lambda b, h, q_idx, kv_idx: kv_idx < length[b],
        lambda length: lambda b, h, q_idx, kv_idx: kv_idx < length[0],
        lambda length: lambda b, h, q_idx, kv_idx: kv_idx <= length.max() - 1,
    ],
    ids=["read", "view", "worked-out"],
)
def test_a_built_mask_follows_its_tensors(make):
    length = torch.tensor([5, 9])
    mask = create_block_mask(make(length), 2, None, 3, 300)
    for moved in (mask, mask.to("cpu")):
        length.numpy()[:] += 100  # PyTorch cannot see this change.
        check(moved, make(length))
    check(pickle.loads(pickle.dumps(mask)), make(length))


def test_reading_the_lists_changes_nothing_and_editing_them_does():
    offset = torch.tensor(0)
    mask = create_block_mask(shifted(causal, offset), None, None, 64, 64, BLOCK_SIZE=32)
    assert mask.kv_num_blocks.tolist() == [[[1, 1]]]
    offset.fill_(7)
    check(mask, shifted(causal, 7))
    offset.fill_(0)
    mask.full_kv_num_blocks.zero_()
    check(mask, flex.and_masks(causal, documents(32, 32)))
    mask.kv_num_blocks = torch.tensor([[[0, 1]]])
    check(mask, flex.and_masks(causal, documents(32, 32), lambda b, h, i, j: i >= 32))


@pytest.mark.parametrize(
    ("name", "place", "value", "blocks"),
    [
        ("kv_indices", (2, 0), 1, [[1, 0, 0], [2, 1, 0], [2, 2, 0]]),
        ("full_kv_indices", (2, 1), 0, [[1, 0, 0], [2, 1, 0], [2, 0, 1]]),
        ("full_kv_indices", (1, 0), 2, [[1, 0, 0], [0, 1, 2], [2, 2, 1]]),
        ("full_kv_num_blocks", (0,), 1, [[2, 0, 0], [2, 1, 0], [2, 2, 1]]),
        ("kv_num_blocks", (1,), 0, [[1, 0, 0], [2, 0, 0], [2, 2, 1]]),
    ],
)
def test_an_edit_that_pytorch_cannot_see_is_followed(name, place, value, blocks):
    mask, blocks = create_block_mask(causal, 1, 1, 48, 48, BLOCK_SIZE=16), torch.tensor(blocks)
    getattr(mask, name).numpy()[0, 0][place] = value
    check(mask, lambda b, h, i, j: blocks[i // 16, j // 16] + (i >= j) >= 2)


def test_a_call_does_not_spell_out_lists_that_were_only_read(monkeypatch):
    mask = create_block_mask(band, 2, 2, 200, 150, BLOCK_SIZE=16)
    assert mask.q_indices.shape == (2, 2, 10, 13)
    monkeypatch.setattr(_blocks, "_classes", None)
    monkeypatch.setattr(rapt, "block_mask", None)
    check(mask, band)


def test_lists_have_the_fused_meaning(library):
    def lists(*rows):
        # Out of order, and with numbers past each count that would mean something.
        indices = torch.tensor([[*row, 1, 1, 1][:3] for row in rows], dtype=torch.int32)
        return torch.tensor([[[len(row) for row in rows]]], dtype=torch.int32), indices[None, None]

    def is_odd(b, h, q_idx, kv_idx):
        return (q_idx + kv_idx + b) % 2 == 1

    partial, full = lists([2, 0], [], [1]), lists([], [], [2])
    mask = library.BlockMask.from_kv_blocks(*partial, *full, (8, 16), is_odd)
    assert mask.seq_lengths == (24, 48)
    classes = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 2]])

    def meaning(b, h, q_idx, kv_idx):
        block = classes[q_idx // 8, kv_idx // 16]
        return (block == 2) | ((block == 1) & is_odd(b, h, q_idx, kv_idx))

    check(mask, meaning)
    full[0][0, 0, 1], classes[1, 1] = 1, 2  # The mask refers to its lists.
    check(mask, meaning)


def test_lists_need_no_function_no_leading_axes_and_no_transpose():
    numbers, indices = torch.tensor([1, 2]), torch.tensor([[1, 0], [0, 1]])
    mask = BlockMask.from_kv_blocks(numbers, indices, BLOCK_SIZE=8, compute_q_blocks=False)
    assert (mask.shape, mask.q_indices, mask.full_kv_indices) == ((16, 16), None, None)
    assert mask.to_dense().tolist() == [[0, 1], [1, 1]]
    check(mask, lambda b, h, q_idx, kv_idx: (q_idx >= 8) | (kv_idx >= 8))


def test_tables_are_compared_by_their_bits():
    table = torch.tensor([0.0, torch.nan] * 8)

    def mask_mod(b, h, q_idx, kv_idx):
        return (kv_idx == q_idx) | (1 / table[kv_idx] < 0)

    mask = create_block_mask(mask_mod, None, None, 16, 16)
    built = mask._built
    check(mask, mask_mod)
    assert mask._built is built
    table.nan_to_num_()
    check(mask, mask_mod)
    table.neg_()
    check(mask, mask_mod)


def test_a_mask_of_learned_values_can_be_copied():
    scores = torch.linspace(-1, 1, 16, requires_grad=True) * 2

    def mask_mod(b, h, q_idx, kv_idx):
        return scores[kv_idx] >= scores[q_idx]

    check(copy.deepcopy(create_block_mask(mask_mod, None, None, 16, 16)), mask_mod)


def through_torch_save(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask)), through_torch_save],
    ids=["copy", "deepcopy", "pickle", "save"],
)
def test_a_mask_travels_with_its_tensors(duplicate):
    mask = create_block_mask(documents(15, 25), None, None, 40, 40, BLOCK_SIZE=8)
    check(duplicate(mask), documents(15, 25))
    part = duplicate(mask[:, :, 2:])
    part.mask_mod = shifted(mask.mask_mod, 16)
    check(duplicate(part), shifted(documents(15, 25), 16))


def test_a_mask_gives_back_its_function():
    mask_mod = documents(15, 25)
    mask = create_block_mask(mask_mod, None, None, 40, 40)
    assert mask.mask_mod is mask.to("cpu").mask_mod is mask._adjust(9, 9).mask_mod is mask_mod


def test_moving_and_pinning_reach_every_tensor_of_a_pickled_mask(monkeypatch):
    mask = pickle.loads(pickle.dumps(create_block_mask(documents(15, 25), None, None, 40, 40)))
    assert mask.kv_indices.is_cpu
    moved = mask.to("meta")
    assert all(x.is_meta for x in (moved.kv_indices, *moved.mask_mod.tables))

    pinned = []  # Real pinning needs an accelerator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x.dtype) or x.clone())
    check(mask.pin_memory(), documents(15, 25))
    assert set(pinned) >= {torch.uint8, torch.int32, torch.int64}


class SameDocument:
    def __init__(self, ids):
        self.ids = ids

    def __call__(self, b, h, q_idx, kv_idx):
        return self.ids[q_idx] == self.ids[kv_idx]


def packed(length):
    return flex.and_masks(causal, SameDocument(torch.arange(length) // 25))


def collate(length):
    return create_block_mask(packed(length), None, None, length, length)


def test_masks_come_from_the_workers_of_a_data_loader():
    lengths = [40, 130, 77]
    loader = DataLoader(lengths, batch_size=None, collate_fn=collate, num_workers=2)
    for length, mask in zip(lengths, loader, strict=True):
        check(mask.to("cpu"), packed(length))


def test_a_short_table_is_an_index_error():
    with pytest.raises(IndexError) as raised:
        create_block_mask(packed(100), None, None, 101, 101)
    assert_names(raised.value, 100)


def listing(numbers, indices, **options):
    return BlockMask.from_kv_blocks(torch.tensor(numbers), torch.tensor(indices), **options)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: create_block_mask(None, 1, 1, 8, 8), TypeError, ["mask_mod"]),
        (lambda: create_block_mask(causal, 1, 1, -8, 8), ValueError, ["Q_LEN", "-8"]),
        (lambda: create_block_mask(causal, 1.0, 1, 8, 8), TypeError, ["B", "float"]),
        (lambda: create_block_mask(causal, 1, 1, 8, 8, BLOCK_SIZE=0), ValueError, ["BLOCK_SIZE"]),
        (lambda: create_block_mask(causal, 1, 1, 4, 8), ValueError, ["block_mask", 4, 8]),
        (lambda: flex.and_masks(causal, 3), TypeError, ["mask_mods[1]"]),
        (lambda: listing([1, 1], [[0]]), ValueError, ["kv_num_blocks", "(2,)", "(1, 1)"]),
        (lambda: listing([1.0], [[0]]), TypeError, ["kv_num_blocks", "integers"]),
        (lambda: listing([1], [[0]], full_kv_indices=0), TypeError, ["full_kv_num_blocks"]),
        (lambda: listing([2], [[0]], BLOCK_SIZE=8), ValueError, ["kv_num_blocks", 2]),
        (lambda: listing([1], [[5]], BLOCK_SIZE=8), ValueError, ["kv_indices", 5]),
        (lambda: listing([1], [[0]], BLOCK_SIZE=4, seq_lengths=(8, 8)), ValueError, ["rows"]),
        (lambda: listing([[[1]]] * 2, [[[[0]]]] * 2, BLOCK_SIZE=8), ValueError, ["B", 2, 3]),
    ],
)
def test_a_bad_mask_says_what_is_wrong(make, error, words):
    with pytest.raises(error) as raised:
        flex_attention(*flex_inputs(3, 1, 8), block_mask=make())
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, *words)
