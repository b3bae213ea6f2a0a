"""Changes to other people's modules that wait for their import and can be undone.

Each change pushes its reversal on an `ExitStack`. They are not generator context managers, which
would run their reversals while the interpreter is being torn down.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ExitStack, ModuleType], None]


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Give another value to an attribute that `owner` itself holds."""
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def set_item(undo: ExitStack, table: dict[str, Any], key: str, value: object) -> None:
    """Give a value to a key that the table may not have."""
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key, None)
    table[key] = value


def add_kernel(undo: ExitStack, operator: Any, kernel: Any, key: str, **options: bool) -> None:
    """Give one of PyTorch's own operators a kernel for a dispatch key."""
    library = sys.modules["torch"].library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator, kernel, key, **options)


def forget_compiled_code() -> None:
    """Make `torch.compile` trace afresh, since its guards do not see a rerouting start or end."""
    if (dynamo := sys.modules.get("torch._dynamo")) is not None:
        dynamo.reset_code_caches()


def ask_first(undo: ExitStack, finder: MetaPathFinder) -> None:
    """Put a finder ahead of all others."""

    def remove() -> None:
        with suppress(ValueError):  # Some test runners restore the list themselves.
            sys.meta_path.remove(finder)

    sys.meta_path.insert(0, finder)
    undo.callback(remove)


def when_imported(undo: ExitStack, name: str, patch: Patch) -> None:
    """Apply a patch to a module now or, if it is not loaded, the moment that its import ends."""
    patched: set[ModuleType] = set()

    def apply(module: ModuleType) -> None:
        # Another library's import hook may repeat the search, and so report a module twice.
        if module not in patched:
            patched.add(module)
            patch(undo, module)

    if (module := sys.modules.get(name)) is not None:
        apply(module)
    ask_first(undo, _Watcher(name, apply))


class _Watcher(MetaPathFinder):
    """Lets the other finders find one module, and arranges to be told once it has run."""

    def __init__(self, name: str, notify: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._notify = notify

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            find_spec = getattr(finder, "find_spec", None)
            spec: ModuleSpec | None = find_spec and find_spec(fullname, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec, spec.loader, self._notify)
                return spec
        return None


class _NotifyingLoader(Loader):
    def __init__(
        self, spec: ModuleSpec, loader: Loader, notify: Callable[[ModuleType], None]
    ) -> None:
        self._spec = spec
        self._loader = loader
        self._notify = notify

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        # The module keeps no trace of having been watched.
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._notify(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
