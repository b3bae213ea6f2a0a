"""Reads the presented release, for the few behaviours that flash-attn changed along the way."""

import rapt.compat.flash_attn as package


def presented_before(major: int, minor: int) -> bool:
    first, second, *_ = f"{package.__version__}.0".split(".")
    return (_leading_number(first), _leading_number(second)) < (major, minor)


def _leading_number(part: str) -> int:
    """Reads "7" and "7rc1" alike, with string methods that Dynamo can trace."""
    digits = len(part) - len(part.lstrip("0123456789"))
    return int(part[:digits] or "0")
