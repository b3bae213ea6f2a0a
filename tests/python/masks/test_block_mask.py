"""`rapt.BlockMask` as a value: what it holds, and how it travels."""

import copy
import gc
import io
import os
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import rapt
from rapt import masks
from rapt._trace import trace_mask
from support import accuracy
from support.calls import dense_call, run
from support.errors import assert_names
from support.processes import needs_procfs, peak_growth_megabytes, run_python


def two_documents(first=15):
    ids = (torch.arange(40) >= first).long()
    return lambda b, h, p, j: ids[p] == ids[j]


@pytest.fixture
def mask():
    return rapt.block_mask(two_documents(), 40, 40)


def through_torch(mask, _):
    file = io.BytesIO()
    torch.save({"mask": mask}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)["mask"]


def through_file(mask, folder):
    mask.save(folder / "mask")
    return rapt.BlockMask.load(str(folder / "mask"))


JOURNEYS = {
    "pickle": lambda mask, _: pickle.loads(pickle.dumps(mask)),
    "copy": lambda mask, _: copy.copy(mask),
    "deepcopy": lambda mask, _: copy.deepcopy(mask),
    "torch.save": through_torch,
    "save": through_file,
    "devices": lambda mask, _: mask.to("meta").to(torch.device("cpu"), non_blocking=True),
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_a_mask_travels_with_its_tables(journey, tmp_path):
    moved = JOURNEYS[journey](rapt.block_mask(two_documents(), 40, 40), tmp_path)
    gc.collect()
    assert moved == rapt.block_mask(two_documents(), 40, 40)
    assert (moved.q_len, moved.kv_len, moved.batch, moved.heads) == (40, 40, 1, 1)
    call = dense_call((1, 2, 40, 8))
    for form in (moved, moved & masks.window(None, None)):
        accuracy.Expectation(call | {"mask": two_documents()}).check(run(call | {"mask": form}))


def test_a_mask_holds_neither_its_function_nor_its_tables():
    ids = torch.arange(40) // 15
    function = masks.documents(ids)
    mask, expected = rapt.block_mask(function, 40, 40), ids[:, None] == ids
    ids.zero_()
    references = [weakref.ref(ids), weakref.ref(function)]
    del ids, function
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert torch.equal(mask(0, 0, torch.arange(40)[:, None], torch.arange(40)), expected)


def test_masks_are_equal_if_their_functions_tables_and_sizes_are(mask):
    assert len({mask, rapt.block_mask(two_documents(), 40, 40)}) == 1
    assert mask != rapt.block_mask(two_documents(16), 40, 40)
    assert mask != rapt.block_mask(two_documents(), 39, 40)
    assert mask != rapt.block_mask(masks.causal(), 40, 40)
    assert mask != "mask"


@pytest.mark.parametrize("size", [(128, 128), (7, 100), (1000, 3)])
def test_blocks_of_any_size_are_classed_exactly(size):
    def function(b, h, p, j):
        return (j <= p + 50 * h) & (p - j < 200)

    visible = np.broadcast_to(function(*np.ogrid[:3, :2, :300, :333]), (3, 2, 300, 333))
    some, every = visible, visible
    for axis, step in zip((2, 3), size, strict=True):
        starts = range(0, visible.shape[axis], step)
        some = np.logical_or.reduceat(some, starts, axis)
        every = np.logical_and.reduceat(every, starts, axis)
    blocks = rapt.block_mask(function, 300, 333, batch=3, heads=2).blocks(size)
    np.testing.assert_array_equal(blocks, some.astype(np.int8) + every, strict=True)


def test_a_mask_prints_as_a_picture():
    mask = rapt.block_mask(lambda b, h, p, j: (j <= p) | (h > 0), 300, 300, heads=2)
    assert [line.rstrip() for line in mask.picture(cells=3).splitlines()] == [
        "░░· ·",
        "██░░·",
        "████░░",
    ]
    assert mask.picture(0, 1, cells=1).strip() == "██"
    title, *lines = str(mask).splitlines()
    assert title == repr(mask) == "BlockMask(q_len=300, kv_len=300, batch=1, heads=2)"
    assert 8 < len(lines) <= 16
    assert str(rapt.block_mask(masks.causal(), 0, 5)).startswith("BlockMask(q_len=0,")


def test_a_mask_on_another_device_is_refused_by_a_call_on_the_cpu(mask):
    moved = mask.to("meta")
    assert (mask.device, moved.device, copy.deepcopy(moved).device) == ("cpu", "meta", "meta")
    with pytest.raises(rapt.UnsupportedError, match="mask is on meta"):
        run(dense_call((1, 1, 40, 4), mask=moved))
    x = torch.empty(40, 1, 4, device="meta")
    assert rapt.attention(x, x, x, mask=moved).shape == x.shape


def test_pinning_pins_all_of_a_mask(mask, monkeypatch):
    pinned = []
    if not torch.cuda.is_available():  # PyTorch can pin only beside an accelerator.
        monkeypatch.setattr(
            torch.Tensor, "pin_memory", lambda x: pinned.append(x.clone()) or pinned[0]
        )
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: any(x is y for y in pinned))
    batch = torch.utils.data._utils.pin_memory.pin_memory({"mask": mask})
    assert batch["mask"].is_pinned()
    assert not mask.is_pinned()
    assert batch["mask"]._bytes.nbytes == mask.nbytes
    call = dense_call((1, 2, 40, 8))
    accuracy.assert_same_bits(run(call | batch), run(call | {"mask": mask}))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(mask, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "mask"
    mask.save(path)
    assert path.stat().st_size == mask.nbytes
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=f"No space left.*{path}"):
        rapt.block_mask(masks.causal(), 9, 9).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert rapt.BlockMask.load(path) == mask


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-8],
    "another file": lambda data: b"\x89PNG" * 100,
    "a flipped bit": lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name(mask, tmp_path, damage):
    path = tmp_path / "mask"
    mask.save(path)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(rapt.ArgumentError, match=str(path)):
        rapt.BlockMask.load(path)


VALUE, TYPE = rapt.ArgumentError, rapt.ArgumentTypeError
REFUSALS = {
    "an array": (lambda _: rapt.block_mask(np.eye(3) > 0, 3, 3), TYPE, "fn", "from_dense"),
    "numbers": (lambda _: rapt.block_mask(lambda b, h, p, j: p - j, 3, 3), TYPE, "bool"),
    "negative length": (lambda mask: rapt.block_mask(mask, -1, 3), VALUE, "q_len", -1),
    "float length": (lambda mask: rapt.block_mask(mask, 3, 3.0), TYPE, "kv_len", "float"),
    "huge length": (lambda _: rapt.block_mask(masks.causal(), 2**40, 3), VALUE, "queries", 2**40),
    "no batch": (lambda mask: rapt.block_mask(mask, 3, 3, batch=None), TYPE, "batch"),
    "empty blocks": (lambda mask: mask.blocks(0), VALUE, "size", 0),
    "no such head": (lambda mask: mask.picture(h=-1), VALUE, -1),
    "no cells": (lambda mask: mask.picture(cells=0), VALUE, "cells", 0),
    "a type for a device": (lambda mask: mask.to(torch.float16), TYPE, "device", "dtype"),
    "no such device": (lambda mask: mask.to("abacus"), VALUE, "device", "abacus"),
    "a file for a path": (lambda mask: mask.save(io.BytesIO()), TYPE, "path", "BytesIO"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_argument_is_refused(mask, name):
    act, error_type, *words = REFUSALS[name]
    with pytest.raises(error_type) as raised:
        act(mask)
    assert_names(raised.value, *words)


@pytest.mark.parametrize("entry", ["block_mask", "attention"])
def test_other_threads_run_while_a_mask_is_built(entry):
    """The build ends in a fault, so no kernel runs, which would release the GIL too."""
    noise, x = np.arange(2048) * 7919 % 251, np.zeros((2049, 1, 1), np.float32)
    function = trace_mask(lambda b, h, p, j: (rapt.table(noise)[p] + j) % 5 > 0)
    started, seen, gate = [], [], threading.Event()
    watcher = threading.Thread(target=lambda: gate.wait() and seen.append(len(started)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(300)  # Now only a release lets the watcher run.
    try:
        watcher.start()
        gate.set()
        while not seen and len(started) < 1000:
            started.append(True)
            with pytest.raises(rapt.TableIndexError):
                ENTRIES[entry](function, x)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


ENTRIES = {
    "block_mask": lambda function, x: rapt.block_mask(function, len(x), len(x)),
    "attention": lambda function, x: rapt.attention(x, x, x, mask=function),
}


@needs_procfs
def test_a_million_tokens_take_little_memory():
    mask = masks.documents(lengths=[2**16 - 1] * 16 + [16]) & masks.causal() | masks.window(99, 0)
    assert peak_growth_megabytes(lambda: rapt.block_mask(mask, 2**20, 2**20)) < 200


def test_masks_need_no_pytorch_and_pickle_alike_with_it(mask, tmp_path):
    (tmp_path / "theirs").write_bytes(pickle.dumps(mask))
    script = f"""
        import copy, os, pickle, sys
        sys.modules["torch"] = None  # As if it were not installed.
        import numpy as np, rapt

        os.chdir({str(tmp_path)!r})
        ids = rapt.table((np.arange(40) >= 15).astype(np.int64))
        mask = rapt.block_mask(lambda b, h, p, j: ids[p] == ids[j], 40, 40)
        mask.save("ours")
        with open("theirs", "rb") as file:
            assert copy.deepcopy(mask).to("cpu") == pickle.load(file)
        q, v = np.zeros((40, 1, 1)), np.arange(40.0).reshape(40, 1, 1)
        out = rapt.attention(q, q, v, mask=mask & rapt.masks.prefix(18))
        print(out[[0, -1]].ravel().tolist(), mask.is_pinned())
    """
    assert run_python(script) == "[7.0, 16.0] False"
    assert rapt.BlockMask.load(tmp_path / "ours") == mask
