"""The interface of the `flash_attn` 2 package, served by Rapt."""

from rapt.compat._reroute.install import DEFAULT_VERSION as _DEFAULT_VERSION
from rapt.compat.flash_attn.flash_attn_interface import *  # noqa: F403
from rapt.compat.flash_attn.flash_attn_interface import __all__ as __all__

# The release of flash-attn to present. `rapt.compat.install` may assign another.
__version__: str = _DEFAULT_VERSION
