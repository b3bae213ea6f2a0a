"""Argument parsing that answers a mistake with one line."""

import argparse
import math
from typing import Any, NoReturn, Protocol


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


class Parser(argparse.ArgumentParser):
    """Raises `UsageError` where argparse would print its whole usage text and exit."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break as soon as a similar option is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


class Subparsers(Protocol):
    """What `add_subparsers` returns; argparse keeps the class private."""

    def add_parser(self, name: str, *, help: str, description: str) -> Parser: ...


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def duration(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, got {text!r}")
    return seconds
