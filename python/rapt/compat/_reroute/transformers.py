"""Lets Transformers use a rerouted `flash_attn`, which it would refuse on a host with no GPU.

Transformers has no hook for this, so its private checks are patched. A release that lacks one of
them is left as it is at that point, and gives its own error if it then refuses flash-attn.
"""

import sys
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

from rapt.compat._reroute.patching import when_imported

_CHECK = "is_flash_attn_2_available"
_IMPLEMENTATION = "flash_attention_2"
_OLDEST_ACCEPTED = "2.3.3"


def reroute(undo: ExitStack) -> None:
    when_imported(undo, "transformers.utils.import_utils", _report_available)
    when_imported(undo, "transformers.modeling_flash_attention_utils", _accept_the_cpu)


def _report_available(undo: ExitStack, checks: ModuleType) -> None:
    """Make the test for flash-attn ask for the package alone, not for a GPU as well."""
    original = getattr(checks, _CHECK, None)
    if original is None:
        return

    @wraps(original)
    def available(*args: Any, **kwargs: Any) -> bool:
        # A program that imported this function by name keeps it after the rerouting ends.
        rerouted = getattr(checks, _CHECK) is not original
        if rerouted and checks.is_flash_attn_greater_or_equal(_OLDEST_ACCEPTED):
            return True
        return bool(original(*args, **kwargs))

    # Releases up to 5.17, at least, list the installed distributions once, as they are imported.
    if (owners := getattr(checks, "PACKAGE_DISTRIBUTION_MAPPING", None)) is not None:
        undo.callback(owners.update, flash_attn=owners.get("flash_attn", []))
        owners["flash_attn"] = ["flash-attn"]
    _forget_answers(checks)
    undo.callback(_forget_answers, checks)
    _rebind(original, available)
    undo.callback(_rebind, available, original)


def _rebind(old: object, new: object) -> None:
    """Swap the check wherever Transformers holds it: most of its modules import it by name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "transformers" or module is None:
            continue
        if vars(module).get(_CHECK) is old:
            setattr(module, _CHECK, new)
        if (row := _requirements(module)).get("general_availability_check") is old:
            row["general_availability_check"] = new


def _requirements(module: ModuleType) -> dict[str, Any]:
    """What the module says that flash-attn 2 needs; empty if it does not say."""
    row: dict[str, Any] = vars(module).get("FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).get(2, {})
    return row


def _forget_answers(checks: ModuleType) -> None:
    for name, function in vars(checks).items():
        if name.startswith("is_flash_attn") or name == "_package_distribution_mapping":
            getattr(function, "cache_clear", lambda: None)()


def _accept_the_cpu(undo: ExitStack, loader: ModuleType) -> None:
    """Have Transformers accept a model on the CPU, and load its flash-attn functions afresh."""
    row = _requirements(loader)
    if (devices := row.get("supported_devices")) is not None:
        row["supported_devices"] = (*devices, (lambda: True, "cpu"))
        undo.callback(row.update, supported_devices=devices)
    _forget_functions(loader)
    undo.callback(_forget_functions, loader)


def _forget_functions(loader: ModuleType) -> None:
    if vars(loader).get("_loaded_implementation") == _IMPLEMENTATION:
        vars(loader)["_loaded_implementation"] = None
