"""Seeing and steering the choice of back end."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rapt import _cuda, _native, _scalars
from rapt._arrays import has_torch
from rapt._errors import BackendError
from rapt._torch import UNFUSED


@dataclass(frozen=True)
class Explanation:
    """Which back end a call runs on, why, and why each other one was passed over."""

    backend: str
    reason: str
    passed_over: dict[str, str]

    def __str__(self) -> str:
        others = (f"  not {name}: {why}" for name, why in self.passed_over.items())
        return "\n".join([f"{self.backend}: {self.reason}", *others])


def backends() -> list[str]:
    """The names of the back ends that can run on this machine, fastest first.

    Those whose names begin with "cuda" take arrays on a GPU, and the others arrays on the CPU.
    "torch" is not listed, since it takes only tensors. Asking starts NVIDIA's driver, if there is
    one.
    """
    _cuda.prepare()
    return _native.backends()


def unfused_obstacle() -> str | None:
    is_there = has_torch() or importlib.util.find_spec("torch") is not None
    return None if is_there else "PyTorch is not installed"


@functools.cache
def _key_of_jax_jit() -> Any:
    """jax.jit traces again when this changes. It is made late, as that outdates every trace."""
    return sys.modules["jax"].make_user_context()


@contextlib.contextmanager
def _scope(name: str) -> Iterator[None]:
    has_jax = hasattr(sys.modules.get("jax"), "make_user_context")
    token = _native.scoped_backend.set(name)
    try:
        with _key_of_jax_jit()(name) if has_jax else contextlib.nullcontext():
            yield
    finally:
        _native.scoped_backend.reset(token)


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Run the calls in a `with` block on one back end.

    It holds for this thread or asyncio task alone. It outranks RAPT_BACKEND, and yields to a
    call's own `backend`. A back end that this machine cannot run raises BackendError at once.
    """
    if _scalars.backend_name("use_backend's name", name) != UNFUSED:
        _cuda.prepare()
        _native.check_scoped_backend(name)
    elif obstacle := unfused_obstacle():
        raise BackendError(f"use_backend asks for '{name}', but {obstacle}")
    return _scope(name)
