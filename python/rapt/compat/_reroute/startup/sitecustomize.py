"""Reroutes a Python process that was started under `rapt run`.

`rapt run` puts this directory on PYTHONPATH, so every Python below it runs this file as it starts,
even one that lacks Rapt. Rapt is imported only when the program first asks for PyTorch or a
package that Rapt presents: a program that never does pays nothing, and one that sets its
environment before it imports NumPy is still in time.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would cost more than all the rest.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution, DistributionFinder
    from typing import Any

_PRESENTED = ("flash_attn", "flash_attn_3", "flash_attn_interface", "xformers")
_PACKAGES = (*_PRESENTED, "rapt.compat.flash_attn", "torch", "transformers")
# Read now, as the program may clear its environment.
_SETTINGS = os.environ.get("_RAPT_RUN")


class _Tripwire:
    """A finder that starts the rerouting when asked a question whose answer depends on it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in _PACKAGES or self not in sys.meta_path:
            return None
        self.trip()
        return importlib.util.find_spec(name)

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> list[Distribution]:
        name = (getattr(context, "name", None) or "").lower()
        if (name and not name.startswith(("flash", "xformers"))) or self not in sys.meta_path:
            return []
        finders = [finder for finder in self.trip() if hasattr(finder, "find_distributions")]
        return [found for finder in finders for found in finder.find_distributions(context)]

    def trip(self) -> list[Any]:
        """Start the rerouting, and return the finders that it adds."""
        others = [finder for finder in sys.meta_path if finder is not self]
        sys.meta_path = list(others)  # A new list, since Python is looping over the old one.
        if importlib.util.find_spec("rapt") is None:
            print(f"rapt: {sys.executable} lacks Rapt, so it is not rerouted", file=sys.stderr)
        elif _SETTINGS is not None:
            from rapt.compat._reroute.launch import join

            join(_SETTINGS)
        return [finder for finder in sys.meta_path if finder not in others]


def _run_the_hidden_sitecustomize() -> None:
    """Leave `sys.path`, and give the program the `sitecustomize` that it would have had."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


_tripwire = _Tripwire()
sys.meta_path.insert(0, _tripwire)
if any(name in sys.modules for name in _PACKAGES):  # A .pth file has imported it.
    _tripwire.trip()
_run_the_hidden_sitecustomize()
