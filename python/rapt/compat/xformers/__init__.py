"""The attention of the `xformers` package, served by Rapt."""

from rapt.compat.xformers import ops
from rapt.compat.xformers.version import __version__

__all__ = ["__version__", "ops"]

# Programs read this to learn whether the attention kernels were built.
_has_cpp_library = True
