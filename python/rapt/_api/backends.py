"""Seeing and steering the choice of back end."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rapt import _cuda, _native, _scalars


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
    Asking starts NVIDIA's driver, if there is one.
    """
    _cuda.prepare()
    return _native.backends()


@contextlib.contextmanager
def _scope(name: str) -> Iterator[None]:
    token = _native.scoped_backend.set(name)
    try:
        yield
    finally:
        _native.scoped_backend.reset(token)


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Run the calls in a `with` block on one back end.

    It holds for this thread or asyncio task alone. It outranks RAPT_BACKEND, and yields to a
    call's own `backend`. A back end that this machine cannot run raises BackendError at once.
    """
    _cuda.prepare()
    _native.check_scoped_backend(_scalars.backend_name("use_backend's name", name))
    return _scope(name)
