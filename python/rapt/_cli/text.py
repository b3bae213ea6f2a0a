"""Plain-text layout."""

from collections.abc import Container, Sequence
from itertools import zip_longest


def columns(rows: Sequence[Sequence[str]], *, right: Container[int] = ()) -> list[str]:
    """Align cells into columns; those numbered in `right` are set flush right."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]

    def pad(index: int, cell: str) -> str:
        return cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])

    return ["  ".join(pad(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def section(title: str, lines: Sequence[str]) -> str:
    return "\n".join([title, *(f"  {line}" for line in lines)])


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
