"""Presents the drop-ins as the packages that they stand in for.

What a drop-in lacks comes from the real package, if one is installed, so that a program which ran
on that package still does. Otherwise it is an error that names Rapt.
"""

import dis
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rapt.compat import _count
from rapt.compat._reroute import distributions
from rapt.compat._reroute.patching import ask_first, replace, set_item, when_imported

_HOME = "rapt.compat."
_PROBE = importlib.util.find_spec.__code__

# Each distribution's modules. `startup/sitecustomize.py` waits for the same names.
_MODULES = {
    "flash-attn": ("flash_attn",),
    "flash_attn_3": ("flash_attn_3", "flash_attn_interface"),
    "flash-attn-4": ("flash_attn.cute",),
    "xformers": ("xformers",),
}
_ALL_MODULES = {name for names in _MODULES.values() for name in names}
# These are kept here, since importing a drop-in imports PyTorch.
VERSIONS = {
    "flash-attn": "2.8.4",
    "flash_attn_3": "3.0.0",
    "flash-attn-4": "4.0.0",
    "xformers": "0.0.36",
}
# Any other module has its own name in `rapt.compat`.
_DROP_INS = {"flash_attn_interface": "flash_attn_3.flash_attn_interface"}


def choose(flash_attn: bool, xformers: bool, version: str | None) -> dict[str, str]:
    """The distributions to present, with their versions."""
    chosen = {
        name: default
        for name, default in VERSIONS.items()
        if (xformers if name == "xformers" else flash_attn)
    }
    if version is not None:
        chosen["flash-attn"] = version
        # A program for that release would prefer these if it found them.
        if re.match(r"[0-2]\.", version):
            del chosen["flash_attn_3"], chosen["flash-attn-4"]
    return chosen


def reroute(undo: ExitStack, versions: dict[str, str]) -> None:
    finder = _Finder(undo, [module for name in versions for module in _MODULES[name]])
    finder.exchange_modules()
    undo.callback(finder.exchange_modules)
    ask_first(undo, finder)
    distributions.present(
        undo, [distributions.Presented(name, versions[name], _MODULES[name]) for name in versions]
    )
    if "flash-attn" in versions:
        if "flash-attn-4" not in versions and not _locate("flash_attn.cute", sys.path):
            # Python's own finder would come upon it in the drop-in's directory.
            sys.modules["flash_attn.cute"] = None  # type: ignore[assignment]
        when_imported(undo, f"{_HOME}flash_attn", partial(_as_released, versions["flash-attn"]))
    for name in ("_fa3", "_fa4"):
        hide = partial(_hide_from, finder, f"{name}_import_module")
        when_imported(undo, f"torch.nn.attention.{name}", hide)


def _hide_from(finder: "_Finder", name: str, undo: ExitStack, module: ModuleType) -> None:
    """PyTorch's `activate_flash_attention_impl` wants the real kernels, or an ImportError."""
    if name in vars(module):
        replace(undo, module, name, cache(finder.aside()(getattr(module, name))))


def _as_released(version: str, undo: ExitStack, drop_in: ModuleType) -> None:
    replace(undo, drop_in, "__version__", version)
    for name in drop_in.__all__:
        function = drop_in._version.as_released(getattr(drop_in, name), version)
        for module in (drop_in, drop_in.flash_attn_interface):
            replace(undo, module, name, function)
    interface = drop_in.flash_attn_interface
    for name in drop_in._version.PASSES:
        function = drop_in._version.as_released(getattr(interface, name), version)
        replace(undo, interface, name, function)


class _Finder(MetaPathFinder):
    def __init__(self, undo: ExitStack, modules: Sequence[str]) -> None:
        self._undo = undo
        self._packages = {name.partition(".")[0] for name in modules}
        self._withheld = _ALL_MODULES - set(modules)
        self._set_aside: dict[str, ModuleType] = {}
        self._real_imports = 0  # While any is under way, the finder stands aside.

    def exchange_modules(self) -> None:
        """Put the real packages' modules in the place of the presented ones, or the reverse."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._packages]
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._set_aside)
        self._set_aside = taken

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = fullname.partition(".")[0]
        # Only a real module can be the target of a reload, since a drop-in keeps its own name.
        if package not in _ALL_MODULES or self._real_imports or target is not None:
            return None
        if found := self._find_drop_in(fullname):
            load = self._load_drop_in
        elif found := _locate(fullname, sys.path):
            load = self._load_real
            # Python will enter the module in its package, which may be a drop-in.
            parent, _, child = fullname.rpartition(".")
            if parent and sys.modules[parent].__name__.startswith(_HOME):
                self._undo.callback(vars(sys.modules[parent]).pop, child, None)
        # An import needs an error that says who is answering, but a mere probe needs None.
        elif package not in self._packages or sys._getframe(2).f_code is _PROBE:
            return None
        else:
            _count.lacked(fullname)
            raise ModuleNotFoundError(_lacks(fullname), name=fullname)
        alias = ModuleSpec(fullname, _AliasLoader(load, found), origin=found.origin)
        alias.submodule_search_locations = found.submodule_search_locations
        return alias

    def _find_drop_in(self, name: str) -> ModuleSpec | None:
        if any(f"{name}.".startswith(f"{withheld}.") for withheld in self._withheld):
            return None
        return _locate(_DROP_INS.get(name, name), sys.modules["rapt.compat"].__path__)

    def _load_drop_in(self, name: str) -> ModuleType:
        drop_in = importlib.import_module(_HOME + _DROP_INS.get(name, name))
        _count.presented(name.partition(".")[0])
        self._answer_for(name, drop_in)
        # The modules that it has imported can be reached as attributes, without this finder.
        for other, module in list(sys.modules.items()):
            if other.startswith(f"{drop_in.__name__}.") and "._" not in other:
                self._answer_for(other.removeprefix(_HOME), module)
        return drop_in

    def _answer_for(self, name: str, module: ModuleType) -> None:
        if "__getattr__" not in vars(module):
            set_item(self._undo, vars(module), "__getattr__", partial(self._look_up, name))

    def _load_real(self, name: str) -> ModuleType:
        with self.aside():
            return importlib.import_module(name)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A real package must see no drop-in: xFormers, for one, reads flash-attn's kernels."""
        self._real_imports += 1
        if self._real_imports == 1:
            self.exchange_modules()
        try:
            yield
        finally:
            self._real_imports -= 1
            if self._real_imports == 0:
                self.exchange_modules()

    def _look_up(self, module: str, attribute: str) -> object:
        """The `__getattr__` of a presented module."""
        name = f"{module}.{attribute}"
        cause: Exception | None = None
        if attribute.isidentifier() and not attribute.startswith("__") and not self._real_imports:
            if self._find_drop_in(name):
                return self._load_drop_in(name)
            try:
                if _locate(module, sys.path):
                    real = self._load_real(module)
                    is_module = not hasattr(real, attribute) and _locate(name, sys.path)
                    return self._load_real(name) if is_module else getattr(real, attribute)
            except Exception as error:  # The real package may well be broken.
                cause = error
        caller = sys._getframe(1)
        instruction = dis.opname[caller.f_code.co_code[caller.f_lasti]]
        if instruction in ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD"):  # Not a probe by `hasattr`.
            _count.lacked(name)
        # Python would reword an AttributeError. A program may catch only what it gets with no Rapt.
        kind = ModuleNotFoundError if instruction == "IMPORT_FROM" else AttributeError
        raise kind(_lacks(name)) from cause


def _lacks(name: str) -> str:
    package = name.partition(".")[0]
    return f"{name} is not available: {package} is rerouted to Rapt, whose drop-in lacks it"


def _locate(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Where a module lies below these directories. Not even its package is imported."""
    first, _, rest = name.partition(".")
    found = PathFinder.find_spec(first, path)
    return _locate(rest, found.submodule_search_locations or ()) if found and rest else found


class _AliasLoader(Loader):
    """Enters a module that is loaded elsewhere, so that both of its names share its state."""

    def __init__(self, load: Callable[[str], ModuleType], found: ModuleSpec) -> None:
        self._load = load
        self._found: Any = found

    def get_code(self, name: str) -> Any:
        """`python -m` asks for this."""
        return self._found.loader.get_code(self._found.name)

    def create_module(self, spec: ModuleSpec) -> None:
        # The slow part comes here, before other threads can see Python's empty placeholder.
        self._module = self._load(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module
