"""How tensors reach a GPU, and which copy a graph gets. The meta device stands in for the GPU."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import rapt
from rapt._arrays.torch import internals, uploads
from rapt._paged.storage import GpuStorage

DEVICE = torch.device("meta", 0)


class Transfers(TorchFunctionMode):
    """Pretends to pin memory, which needs a GPU, and keeps the source of each copy to DEVICE."""

    def __init__(self):
        super().__init__()
        self.pinned, self.sources, self.waits = [], [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_pinned = kwargs.pop("pin_memory", False)
        result = function(*args, **kwargs)
        if is_pinned:
            self.pinned.append(result)
        if function is torch.Tensor.to and args[1] == DEVICE:
            if not kwargs.get("non_blocking"):
                self.waits += 1
                return result
            assert any(args[0] is tensor for tensor in self.pinned), "the source is pageable"
            self.sources.append(args[0])
        return result


@pytest.fixture(autouse=True)
def transfers():
    with Transfers() as mode:
        yield mode


@pytest.fixture
def gpu(monkeypatch):
    """What PyTorch would say of the GPU, for a test to change."""
    state = mock.Mock(is_capturing=False, handle=0)
    monkeypatch.setattr(uploads, "_is_capturing", lambda device: state.is_capturing)
    monkeypatch.setattr(internals, "current_stream", lambda index: state.handle)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state.stream)
    monkeypatch.setattr(torch.Tensor, "record_stream", state.record_stream)
    return state


def send_as_a_paged_cache(tensor):
    storage = mock.Mock(GpuStorage, geometry=mock.Mock(gpu=DEVICE), is_torch=True, is_cuda=True)
    return GpuStorage.in_kind(storage, tensor.numpy())


@pytest.mark.parametrize(
    "send",
    [
        lambda tensor: uploads.send("bias", tensor, DEVICE),
        lambda tensor: uploads.fresh_copy("bias", tensor, DEVICE),
        lambda tensor: uploads.kept_copy(tensor, DEVICE),
        send_as_a_paged_cache,
    ],
    ids=["differentiable", "constant", "block mask", "paged cache"],
)
def test_a_copy_is_made_from_pinned_memory_that_the_caller_cannot_change(gpu, transfers, send):
    tensor = torch.arange(12)[::2]
    assert send(tensor).is_meta
    tensor.zero_()
    (source,) = transfers.sources
    assert transfers.waits == 0
    assert source.is_contiguous()  # Or PyTorch would first gather it in pageable memory.
    np.testing.assert_array_equal(source, range(0, 12, 2))


def test_a_huge_array_is_copied_with_a_wait_and_pins_nothing(gpu, transfers):
    assert uploads.fresh_copy("bias", torch.empty(2**24 + 1), DEVICE).is_meta
    assert (transfers.waits, transfers.pinned) == (1, [])


def test_a_watched_call_copies_from_memory_that_the_caller_cannot_change(monkeypatch):
    monkeypatch.setattr(internals, "is_intercepted", lambda: True)
    table = torch.ones(3)
    with mock.patch.object(torch.Tensor, "to", lambda source, *_, **__: source):
        source = uploads.send("table 0", table, DEVICE)
    table.zero_()
    assert source.tolist() == [1, 1, 1]


def test_a_gradient_flows_through_the_staging_tensor_and_a_graph_refuses_it(gpu, transfers):
    table = torch.ones(3, requires_grad=True)
    assert uploads.send("table 0", table, DEVICE).requires_grad
    transfers.sources[0].backward(torch.arange(3.0))
    assert table.grad.tolist() == [0, 1, 2]
    gpu.is_capturing = True
    with pytest.raises(rapt.UnsupportedError, match="table 0 is on the host"):
        uploads.send("table 0", table, DEVICE)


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
