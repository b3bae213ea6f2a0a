"""The release of xFormers that is presented."""

from rapt.compat._reroute.packages import VERSIONS as _VERSIONS

__all__ = ["__version__"]

__version__ = _VERSIONS["xformers"]
