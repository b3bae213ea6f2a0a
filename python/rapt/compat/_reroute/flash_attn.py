"""Presents `rapt.compat.flash_attn` as the package and the distribution `flash_attn`."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType

from rapt.compat._reroute.patching import ask_first, replace, when_imported

_PACKAGE = "flash_attn"
_DISTRIBUTION = "flash-attn"
_HOME = "rapt.compat"
_DROP_IN = f"{_HOME}.{_PACKAGE}"


def reroute(undo: ExitStack, version: str) -> None:
    # A real flash-attn that is loaded already is set aside, and none of ours is left behind.
    undo.callback(sys.modules.update, _take_modules())
    undo.callback(_take_modules)
    ask_first(undo, _Finder(version))
    when_imported(undo, _DROP_IN, lambda undo, ours: _present(undo, ours, version))


def _present(undo: ExitStack, drop_in: ModuleType, version: str) -> None:
    replace(undo, drop_in, "__version__", version)
    for name in drop_in.__all__:
        function = drop_in._version.as_released(getattr(drop_in, name), version)
        for module in (drop_in, drop_in.flash_attn_interface):
            replace(undo, module, name, function)


def _take_modules() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _PACKAGE]
    return {name: sys.modules.pop(name) for name in names}


class _Finder(DistributionFinder):
    def __init__(self, version: str) -> None:
        self._version = version

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # `from flash_attn import x` looks for a submodule x under the drop-in's own name.
        name = fullname.removeprefix(f"{_HOME}.")
        if name.partition(".")[0] != _PACKAGE:
            return None
        found = PathFinder.find_spec(f"{_HOME}.{name}", path or sys.modules[_HOME].__path__)
        if found is None:
            # An import needs an error that says who is answering, but a mere probe needs None.
            if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
                return None
            # It has no `name`, or `from flash_attn import x` would swap it for Python's own.
            raise ModuleNotFoundError(
                f"{name} is not available: flash_attn is rerouted to Rapt, whose drop-in lacks it"
            )
        if name != fullname:
            return None
        alias = ModuleSpec(name, _AliasLoader(found.name), origin=found.origin)
        alias.submodule_search_locations = found.submodule_search_locations
        return alias

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> list[Distribution]:
        context = context or DistributionFinder.Context()
        wanted = re.sub(r"[-_.]+", "-", context.name or _DISTRIBUTION).lower() == _DISTRIBUTION
        # An installer asks what given directories hold, and must get the truth.
        return [_Distribution(self._version)] if wanted and context.path == sys.path else []


class _AliasLoader(Loader):
    """Enters a module under a second name, so that both names share its state."""

    def __init__(self, name: str) -> None:
        self._name = name

    def create_module(self, spec: ModuleSpec) -> None:
        # The slow part comes here, before other threads can see Python's empty placeholder.
        importlib.import_module(self._name)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[self._name]


class _Distribution(Distribution):
    def __init__(self, version: str) -> None:
        self._texts = {
            "METADATA": "Metadata-Version: 2.1\n"
            f"Name: {_DISTRIBUTION}\n"
            f"Version: {version}\n"
            "Summary: Rapt, standing in for flash-attn\n",
            "top_level.txt": f"{_PACKAGE}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(sys.modules[_HOME].__path__[0], path)
