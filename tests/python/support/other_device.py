"""A simulated device on which Rapt has no kernels, with real values.

PyTorch cannot forget a device, so only a process of its own may import this. The device is strict
in the ways that real ones are. It has no float64, takes no operand from the host but a number or an
index, and counts what is copied back.
"""

import functools

import torch
from torch.utils import _pytree, backend_registration

backend_registration._setup_privateuseone_for_python_backend("other")
DEVICE = torch.device("other", 0)
aten = torch.ops.aten

# The elements of each copy to the host.
downloads = []


class OtherTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64, "the device has no float64"
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype,
            device=DEVICE,
        )  # fmt: skip
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"other({self.values_})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace == "rapt":
            kernel = torch._C.DispatchKey.CompositeExplicitAutograd
            return operator._op_dk(kernel, *args, **kwargs or {})
        return _run(operator, *args, **kwargs or {})


def _run(operator, *args, **kwargs):
    if operator is aten.copy_.default and args[0].is_cpu:
        downloads.append(args[1].numel())
    elif operator is not aten.copy_.default:
        is_indexing = "index" in operator.__name__ and not args[0].is_cpu
        operands = [args[0], *args[2:]] if is_indexing else args
        for x in _pytree.tree_leaves(operands):
            is_stray = type(x) is torch.Tensor and x.ndim > 0 and "device" not in kwargs
            assert not is_stray, f"{operator} has an operand on the host"
    leaves = (kwargs.get("device") or DEVICE).type == "cpu"
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    plain, kwargs = _pytree.tree_map_only(OtherTensor, lambda x: x.values_, (args, kwargs))
    result = operator(*plain, **kwargs)
    if leaves:
        downloads.append(result.numel() if operator is aten._to_copy.default else 0)
        return result
    if operator._schema.is_mutable and result is plain[0]:
        if torch.Tag.inplace_view in operator.tags:
            with torch.utils._mode_utils.no_dispatch():
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
                aten.as_strided_.default.redispatch(keys, args[0], result.shape, result.stride())
        return args[0]
    return _pytree.tree_map_only(torch.Tensor, OtherTensor, result)


# These make a tensor on the device, or run where PyTorch passes over its subclass.
_LIBRARY = torch.library.Library("aten", "IMPL")
for _operator in (
    aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default, aten.arange.default,
    aten.arange.start, aten.arange.start_step,
):  # fmt: skip
    _LIBRARY.impl(_operator, functools.partial(_run, _operator), "PrivateUse1")
