"""Lets Transformers use the presented flash-attn, which it would refuse on a host with no GPU.

Transformers has no hook for this, so its private checks are patched. A release that lacks one of
them is left as it is at that point, and gives its own error if it then refuses flash-attn.
"""

import sys
from contextlib import ExitStack, suppress
from functools import partial, wraps
from importlib.metadata import distribution
from inspect import unwrap
from types import ModuleType
from typing import Any

import rapt
from rapt.compat._reroute.patching import replace, set_item, when_imported

_BATCHING = "transformers.generation.continuous_batching.continuous_api"
_CHECK = "is_flash_attn_{}_available"
_GENERATIONS = {"flash-attn": 2, "flash_attn_3": 3, "flash-attn-4": 4}
_OLDEST_ACCEPTED = "2.3.3"


def register(undo: ExitStack) -> None:
    """Have `attn_implementation="rapt"` known before any model is made. This is never undone."""
    when_imported(undo, "transformers.modeling_utils", _register)


def _register(_undo: ExitStack, _models: ModuleType) -> None:
    # A program on a release that Rapt does not support must still run, without the name.
    with suppress(ImportError, AttributeError):
        rapt.transformers.register()


def reroute(undo: ExitStack, versions: dict[str, str]) -> None:
    names = [name for name in versions if name in _GENERATIONS]
    when_imported(undo, "transformers.utils.import_utils", partial(_report_installed, names))
    when_imported(undo, "transformers.modeling_flash_attention_utils", _accept_the_cpu)
    when_imported(undo, _BATCHING, _keep_the_choice)


def _report_installed(names: list[str], undo: ExitStack, checks: ModuleType) -> None:
    _forget_answers(checks)
    undo.callback(_forget_answers, checks)
    # Releases up to 5.17, at least, list the installed distributions once, as they are imported.
    owners = getattr(checks, "PACKAGE_DISTRIBUTION_MAPPING", {})
    for name in names:
        for module in (distribution(name).read_text("top_level.txt") or "").split():
            set_item(undo, owners, module, [*owners.get(module, ()), name])
        _report_available(undo, checks, _GENERATIONS[name])


def _report_available(undo: ExitStack, checks: ModuleType, generation: int) -> None:
    """Make the test for flash-attn ask for the package alone, not for a GPU as well."""
    check = _CHECK.format(generation)
    original = getattr(checks, check, None)
    if original is None:
        return

    @wraps(original)
    def available(*args: Any, **kwargs: Any) -> bool:
        # A program that imported this function by name keeps it after the rerouting ends.
        rerouted = getattr(checks, check) is not original
        if rerouted and checks.is_flash_attn_greater_or_equal(_OLDEST_ACCEPTED):
            return True
        return bool(original(*args, **kwargs))

    _rebind(check, original, available)
    undo.callback(_rebind, check, available, original)


def _rebind(check: str, old: object, new: object) -> None:
    """Swap the check wherever Transformers holds it: most of its modules import it by name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "transformers" or module is None:
            continue
        if vars(module).get(check) is old:
            setattr(module, check, new)
        for row in _requirements(module):
            if row.get("general_availability_check") is old:
                row["general_availability_check"] = new


def _requirements(module: ModuleType) -> list[dict[str, Any]]:
    """What the module says that each generation needs; empty if it does not say."""
    return list(vars(module).get("FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).values())


def _forget_answers(checks: ModuleType) -> None:
    for name, function in vars(checks).items():
        if name.startswith("is_flash_attn") or name == "_package_distribution_mapping":
            getattr(function, "cache_clear", lambda: None)()


def _accept_the_cpu(undo: ExitStack, loader: ModuleType) -> None:
    """Have Transformers accept a model on the CPU, and load its flash-attn functions afresh."""
    for row in _requirements(loader):
        if (devices := row.get("supported_devices")) is not None:
            set_item(undo, row, "supported_devices", (*devices, (lambda: True, "cpu")))
    _forget_functions(loader)
    undo.callback(_forget_functions, loader)


def _keep_the_choice(undo: ExitStack, batching: ModuleType) -> None:
    """Continuous batching moves a model to any flash-attn that it finds, which some cannot use."""
    for check in vars(batching).keys() & {_CHECK.format(n) for n in _GENERATIONS.values()}:
        replace(undo, batching, check, unwrap(getattr(batching, check)))


def _forget_functions(loader: ModuleType) -> None:
    if str(vars(loader).get("_loaded_implementation")).startswith("flash_attention_"):
        vars(loader)["_loaded_implementation"] = None
