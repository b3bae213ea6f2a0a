"""Loading a PagedCache and its steps, and the migration of pickles that have no version.

Those hold the attributes of a cache that did its bookkeeping in Python. Its steps do not refer to
it, but share its Storage and its entries.
"""

from collections.abc import Callable
from typing import Any

from rapt._errors import ArgumentError

VERSION = 2

# In place of a scale: a float8 cache that was saved without token scales goes on without them.
UNSCALED = object()

# For each sequence: its pages, its length, and how many of its tokens every layer has.
Sequences = dict[int, tuple[list[int], int, int]]


def has_version(state: dict[str, Any]) -> bool:
    if "_storage" in state:
        return False
    if state.get("version") not in range(1, VERSION + 1):
        raise ArgumentError(
            f"the PagedCache was saved in version {state.get('version')} of its format; "
            f"expected at most {VERSION}, or a newer Rapt"
        )
    return True


def settings_in(state: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the cache. Version 1 had no token scales."""
    settings = dict(state["settings"])
    for name in ("k_scale", "v_scale"):
        if settings[name] is None and name not in state.get("token_scales", ()):
            settings[name] = UNSCALED
    return settings


def once_loaded(cache: Any, action: Callable[[], None]) -> None:
    """A step is loaded before its cache if it is one of that cache's attributes."""
    if "_manager" in vars(cache):
        action()
    else:
        vars(cache).setdefault("_waiting", []).append(action)


def finish_loading(cache: Any) -> None:
    for owner in (cache, cache._storage):
        for action in vars(owner).pop("_waiting", ()):
            action()


class Record:
    """Receives the attributes of a Pool, an Entry or a Lease."""


def migrate_cache(cache: Any, state: dict[str, Any]) -> tuple[Sequences, int]:
    """Gives the cache its storage, and returns the sequences and the next one's number."""
    sequences = {}
    for number, entry in state["_entries"].items():
        entry.cache, entry.number = cache, number
        sequences[number] = entry.pages, entry.length, entry.written
    gone = ("_page_size", "_pool", "_entries", "_added")
    vars(cache).update({name: value for name, value in state.items() if name not in gone})
    return sequences, state["_added"]


def migrate_step(
    state: dict[str, Any], empty: Any, resume: Callable[[dict[str, Any]], None]
) -> None:
    """Until its cache has been loaded, the step is a stale one of `empty`, a blank PagedCache."""
    storage, entries = state["_storage"], state["_entries"]
    empty._storage = storage
    empty._keep_books({}, 0)
    stale = {"positions": state["_positions"], "offsets": state["_offsets"], "progress": None}
    resume({**stale, "cache": empty})
    if state["_lease"].ended_by or not entries:
        return

    def join_cache() -> None:
        progress = [layer not in state["_unwritten"] for layer in range(storage.geometry.layers)]
        numbers = [entry.number for entry in entries]
        resume({**stale, "cache": entries[0].cache, "sequences": numbers, "progress": progress})

    if hasattr(entries[0], "cache"):
        join_cache()
    else:
        vars(storage).setdefault("_waiting", []).append(join_cache)
