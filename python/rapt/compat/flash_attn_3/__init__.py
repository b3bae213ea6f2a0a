"""The interface of the `flash_attn_3` package, served by Rapt."""

from rapt.compat._reroute.packages import VERSIONS as _VERSIONS
from rapt.compat.flash_attn_3.flash_attn_interface import *  # noqa: F403
from rapt.compat.flash_attn_3.flash_attn_interface import __all__ as __all__

__version__ = _VERSIONS["flash_attn_3"]
