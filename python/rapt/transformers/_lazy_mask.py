"""A mask that is a 4-D tensor to the model and a few keywords to Rapt."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class LazyMask(torch.Tensor):
    """The additive mask of eager attention, built only if a model computes with it.

    Between the mask function and the attention function a mask is in the model's hands. Most
    models only pass it on, and then no (queries, keys) array ever exists. Some slice it, join it
    to another or add it to scores of their own: they get the numbers that they were written for.
    """

    _sizes: tuple[int, int, int]
    _options: dict[str, Any]
    _build: Callable[[], torch.Tensor]
    _dense: torch.Tensor | None

    def __new__(
        cls,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device | str,
        options: dict[str, Any],
        build: Callable[[], torch.Tensor],
    ) -> "LazyMask":
        mask = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        batch, _, queries, keys = shape
        mask._sizes = (batch, queries, keys)
        mask._options = options
        mask._build = build
        mask._dense = None
        return mask

    def options(self, batch: int, queries: int, keys: int) -> dict[str, Any] | None:
        """Keywords of `rapt.attention` that stand for this mask in a call of the given sizes.

        None when they may not: the numbers were handed out and could have been edited in place,
        or the mask has to be broadcast to other sizes.
        """
        fits = not self._options or self._sizes == (batch, queries, keys)
        return self._options if fits and self._dense is None else None

    def dense(self) -> torch.Tensor:
        """The mask as a plain tensor."""
        if self._dense is None:
            self._dense = self._build()
        return self._dense

    # Reading the shape, and calls that change nothing such as `contiguous`, must not build it.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return operator(*args, **(kwargs or {}))
