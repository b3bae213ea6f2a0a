"""Which copy a call gets while a graph is captured. The meta device stands in for a GPU."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import rapt
from rapt._arrays import uploads
from rapt._torch import internals

DEVICE = torch.device("meta", 0)


@pytest.fixture
def gpu(monkeypatch):
    """What PyTorch would say of the GPU, for a test to change."""
    state = mock.Mock(is_capturing=False, handle=0)
    monkeypatch.setattr(uploads, "_is_capturing", lambda device: state.is_capturing)
    monkeypatch.setattr(internals, "current_stream", lambda index: state.handle)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state.stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", state.record_stream)
    return state


def test_a_graph_takes_the_last_copy_of_the_same_values_and_keeps_it(gpu):
    slopes = torch.tensor([0.5, 0.25])
    copy = weakref.ref(uploads.fresh_copy("alibi", slopes, DEVICE))
    gpu.is_capturing = True
    assert uploads.fresh_copy("alibi", slopes.clone(), DEVICE) is copy()
    for other in (slopes.flip(0), slopes.view(torch.int32), slopes[None]):
        with pytest.raises(rapt.UnsupportedError, match=r"alibi .* just before the capture"):
            uploads.fresh_copy("alibi", other, DEVICE)

    gpu.is_capturing = False
    others = [weakref.ref(uploads.fresh_copy("slots", x, DEVICE)) for x in torch.arange(300)]
    assert copy() is not None
    assert sum(other() is not None for other in others) == 256


def test_a_large_array_is_not_kept_for_a_graph(gpu):
    bias = torch.zeros(200, 200)
    copy = weakref.ref(uploads.fresh_copy("bias", bias, DEVICE))
    assert copy() is None
    gpu.is_capturing = True
    with pytest.raises(rapt.UnsupportedError, match="expected a tensor on"):
        uploads.fresh_copy("bias", bias, DEVICE)


def test_a_masks_copy_is_made_once_awaited_by_each_stream_and_freed_with_the_mask(gpu):
    mask = rapt.block_mask(rapt.masks.causal(), 9, 9)
    copy = weakref.ref(uploads.kept_copy(mask._bytes, DEVICE))
    for handle in (0, 7, 7):
        gpu.handle = handle
        assert uploads.kept_copy(mask._bytes.detach(), DEVICE) is copy()
    gpu.stream.wait_event.assert_called_once_with(gpu.stream.record_event.return_value)
    gpu.record_stream.assert_called_once_with(gpu.stream)
    del mask
    gc.collect()
    assert copy() is None


def test_a_graph_refuses_a_mask_that_has_not_been_copied(gpu):
    gpu.is_capturing = True
    with pytest.raises(rapt.UnsupportedError, match=r"mask\.to"):
        uploads.kept_copy(rapt.block_mask(rapt.masks.causal(), 9, 9)._bytes, DEVICE)
