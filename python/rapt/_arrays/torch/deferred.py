"""Tensors whose values are built each time they are read, and stored each time they are changed."""

from collections.abc import Callable
from typing import Any

import torch

from rapt._arrays.torch import internals
from rapt._errors import UnsupportedError

Change = Callable[[torch.Tensor], object]


class Deferred(torch.Tensor):
    """It has no memory of its own. A view of it is deferred too, so that no change is lost."""

    def build(self) -> torch.Tensor:
        """Its values in new memory, with its strides."""
        raise NotImplementedError

    def edit(self, change: Change) -> None:
        """Let `change` alter a float32 copy of its values, with its strides, and store that."""
        raise NotImplementedError

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Any,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and isinstance(args[0], Deferred):
            return args[0]._viewed(operator, args[1:], kwargs)
        written = internals.written_arguments(operator, args, kwargs)
        if not any(isinstance(each, Deferred) for each in written):
            args, kwargs = internals.tree_map(with_values, (args, kwargs))
            return operator(*args, **kwargs)
        # `torch.mul(x, 2, out=x)` writes its first argument, but through another parameter.
        is_method = len(written) == 1 and internals.writes_first_argument(operator)
        if not is_method or written[0] is not args[0] or torch.Tag.inplace_view in operator.tags:
            raise _refusal(str(operator))
        rest, kwargs = internals.tree_map(_operand, (args[1:], kwargs))
        args[0].edit(lambda values: operator(values, *rest, **kwargs))
        return args[0]

    def _viewed(self, operator: Any, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Inference mode passes on whole operators, such as reshape, which need not give a view.
        if (result := operator.decompose(self, *rest, **kwargs)) is not NotImplemented:
            return result
        source = self.source if isinstance(self, View) else self
        blank = _part(torch.empty(source.shape, dtype=source.dtype, device="meta"), self)
        # PyTorch requires a view to be an inference tensor just if its base is one.
        with torch.inference_mode(self.is_inference()):
            return internals.tree_map(
                lambda x: View(source, x.dtype, x.shape, x.stride(), x.storage_offset()),
                operator(blank, *rest, **kwargs),
            )

    def numpy(self, *, force: bool = False) -> Any:
        array = self.build().numpy(force=force)
        array.flags.writeable = False  # A change to this copy would be lost.
        return array

    def tolist(self) -> Any:
        return self.build().tolist()

    def __format__(self, specification: str) -> str:
        return format(self.build(), specification)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        # PyTorch would lend a null pointer.
        raise BufferError("the keys or values of a Cache with a dtype have no memory; lend a clone")


class View(Deferred):
    """Its strides and offset pick it out of the values of `source`, which is contiguous."""

    source: Deferred

    def __new__(cls, source: Deferred, dtype: torch.dtype, *layout: Any) -> "View":
        shape, strides, offset = layout
        return cls._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=source.device
        )

    def __init__(self, source: Deferred, dtype: torch.dtype, *layout: Any) -> None:
        self.source = source

    def build(self) -> torch.Tensor:
        return _part(self.source.build(), self)

    def edit(self, change: Change) -> None:
        if self.dtype != self.source.dtype:
            raise _refusal(f"a change to their bits as {self.dtype}")
        layout = self.shape, self.stride(), self.storage_offset()
        self.source.edit(lambda values: change(values.as_strided(*layout)))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"View({self.build()})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.build()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.build().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["source"], (self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], own: Any, shape: Any, strides: Any) -> "View":
        dtype, offset = own
        return View(parts["source"], dtype, shape, strides, offset)


def with_values(value: Any) -> Any:
    """`value` itself, or its values if it is deferred."""
    return value.build() if isinstance(value, Deferred) else value


def _part(whole: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    return whole.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())


def _operand(value: Any) -> Any:
    is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
    return with_values(value).float() if is_real else with_values(value)


def _refusal(what: str) -> Exception:
    return UnsupportedError(
        f"the keys or values of a Cache with a dtype cannot store {what}; expected an assignment "
        "to them, an in-place method such as copy_, or a change to a clone"
    )
