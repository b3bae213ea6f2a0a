"""`install`, and the record of which reroutings are wanted."""

import re
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from rapt._errors import ArgumentError, wrong_type
from rapt.compat._reroute import checkpoints, diffusers, diversion, packages, sdpa, transformers

DEFAULT_VERSION = packages.VERSIONS["flash-attn"]
_VERSION_PATTERN = re.compile(r"[0-9]+(\.[0-9]+)+[a-z0-9.+]*")


def install(
    flash_attn: bool = True,
    sdpa: bool = True,
    flex: bool = True,
    *,
    xformers: bool = True,
    flash_attn_version: str | None = None,
) -> AbstractContextManager[None]:
    """Reroute this process's attention calls to Rapt, at once and for every thread.

    Nothing is imported: a library that is not loaded yet is rerouted when it is.
    Transformers also learns `attn_implementation="rapt"`, and keeps it.

    Args:
        flash_attn: Present the drop-ins for flash-attn 2, 3 and 4 as those packages, and let
            Transformers use them, as for `attn_implementation="flash_attention_2"`.
        sdpa: Serve PyTorch's `scaled_dot_product_attention` and `varlen_attn`, on the devices that
            Rapt supports.
        flex: Serve PyTorch's `flex_attention`, and build its masks, on those devices.
        xformers: Present `rapt.compat.xformers` as `xformers`.
        flash_attn_version: The flash-attn version to present, such as "2.6.3". By default, the
            one that an earlier call in force named, or else the drop-in's own. Naming one
            before 3.0 withholds FlashAttention 3 and 4.

    Returns:
        A context manager whose exit withdraws this call's request. A rerouting lasts while any
        call wants it, so False never ends one. Without `with`, it lasts as long as the process.
    """
    request = Request(flash_attn, sdpa, flex, xformers, flash_attn_version)
    with _lock:
        _requests.append(request)
        try:
            _reconcile()
        except BaseException:
            _withdraw(request)
            raise
    return _Installation(request)


@dataclass(frozen=True, eq=False)
class Request:
    """The checked arguments of one call of `install`."""

    flash_attn: bool
    sdpa: bool
    flex: bool
    xformers: bool
    flash_attn_version: str | None

    def __post_init__(self) -> None:
        for name in ("flash_attn", "sdpa", "flex", "xformers"):
            _check_type(name, getattr(self, name), bool, "True or False")
        if (version := self.flash_attn_version) is None:
            return
        _check_type("flash_attn_version", version, str, f"a string such as {DEFAULT_VERSION!r}")
        if not _VERSION_PATTERN.fullmatch(version):
            raise ArgumentError(
                f"flash_attn_version is {version!r}; expected a version such as {DEFAULT_VERSION!r}"
            )
        if not self.flash_attn:
            raise ArgumentError("flash_attn_version is given, but flash_attn is not to be rerouted")


def _check_type(name: str, value: object, kind: type, expected: str) -> None:
    if not isinstance(value, kind):
        raise wrong_type(name, value, expected)


class _Installation(AbstractContextManager[None]):
    def __init__(self, request: Request) -> None:
        self._request = request

    def __enter__(self) -> None:
        if self._request not in _requests:
            raise ArgumentError("this rerouting has ended; call rapt.compat.install() again")

    def __exit__(self, *exception: object) -> None:
        _withdraw(self._request)


class _Switch:
    """One rerouting: off, or on with the arguments that it was last given."""

    def __init__(self, reroute: Callable[..., None]) -> None:
        self._reroute = reroute
        self._arguments: tuple[object, ...] | None = None
        self._undo = ExitStack()

    def set(self, on: bool, *arguments: object) -> None:
        if self._arguments == (arguments if on else None):
            return
        self._arguments = None
        self._undo.close()
        if on:
            self._arguments = arguments  # First, so that a failure midway is undone too.
            self._reroute(self._undo, *arguments)


_lock = threading.RLock()
_requests: list[Request] = []
_packages = _Switch(packages.reroute)
_diffusers = _Switch(diffusers.reroute)
_transformers = _Switch(transformers.reroute)
_registration = _Switch(transformers.register)
_sdpa = _Switch(sdpa.reroute)
_varlen = _Switch(diversion.reroute_varlen)
_flex = _Switch(diversion.reroute_flex)
_checkpoints = _Switch(checkpoints.reroute)


def _withdraw(request: Request) -> None:
    with _lock:
        if request in _requests:
            _requests.remove(request)
            _reconcile()


def _reconcile() -> None:
    """Derive the state from the requests in force, so that they may end in any order."""
    named = (request.flash_attn_version for request in reversed(_requests))
    wants_flash_attn = any(request.flash_attn for request in _requests)
    wants_xformers = any(request.xformers for request in _requests)
    versions = packages.choose(wants_flash_attn, wants_xformers, next(filter(None, named), None))
    _packages.set(bool(versions), versions)
    _diffusers.set(bool(versions), versions)
    _transformers.set(wants_flash_attn, versions)
    _registration.set(bool(_requests))
    wants_sdpa = any(request.sdpa for request in _requests)
    wants_flex = any(request.flex for request in _requests)
    _sdpa.set(wants_sdpa)
    _varlen.set(wants_sdpa)
    _flex.set(wants_flex)
    _checkpoints.set(wants_sdpa or wants_flex, install, wants_sdpa, wants_flex)
