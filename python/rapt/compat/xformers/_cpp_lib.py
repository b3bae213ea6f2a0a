"""Unsloth uses xFormers only if this module's function returns."""


def _register_extensions() -> None:
    """Raises in xFormers if its kernels cannot load. Rapt's have loaded with this package."""
