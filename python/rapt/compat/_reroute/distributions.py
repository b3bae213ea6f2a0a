"""The metadata of the presented packages, which libraries read to learn what is installed."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType

from rapt.compat._reroute.patching import ask_first, set_item, when_imported

_HOME = Path(__file__).parents[1]


class Presented(Distribution):
    def __init__(self, name: str, version: str, modules: Sequence[str]) -> None:
        self.key = _normalised(name)
        self._texts = {
            "METADATA": "Metadata-Version: 2.1\n"
            f"Name: {name}\n"
            f"Version: {version}\n"
            f"Summary: Rapt, standing in for {name}\n",
            "top_level.txt": "\n".join({module.partition(".")[0] for module in modules}),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return _HOME / path


def present(undo: ExitStack, distributions: Sequence[Presented]) -> None:
    ask_first(undo, _Finder(distributions))
    when_imported(undo, "pkg_resources", partial(_join_working_set, distributions))


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class _Finder(DistributionFinder):
    def __init__(self, distributions: Sequence[Presented]) -> None:
        self._distributions = distributions

    def find_spec(self, fullname: str, path: object, target: object = None) -> None:
        return None

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> list[Distribution]:
        context = context or DistributionFinder.Context()
        # An installer asks what given directories hold, and must get the truth.
        if context.path != sys.path:
            return []
        key = _normalised(context.name or "")
        return [found for found in self._distributions if key in ("", found.key)]


def _join_working_set(
    distributions: Sequence[Presented], undo: ExitStack, pkg_resources: ModuleType
) -> None:
    """`pkg_resources` asks no finder. This serves its look-ups by name, and not its listings."""
    for ours in distributions:
        theirs = pkg_resources.Distribution(str(_HOME), None, ours.name, ours.version)
        set_item(undo, pkg_resources.working_set.by_key, ours.key, theirs)
