"""Rapt as an attention implementation of Hugging Face Transformers.

>>> import rapt, transformers
>>> rapt.transformers.register()
>>> model = transformers.AutoModel.from_pretrained(
...     "google-bert/bert-base-uncased", attn_implementation="rapt"
... )
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rapt.transformers._cache import Cache

__all__ = ["Cache", "register"]


def __getattr__(name: str) -> "type[Cache]":
    """The class derives from one of Transformers', so it waits until it is asked for."""
    if name != "Cache":
        raise AttributeError(f"module 'rapt.transformers' has no attribute {name!r}")
    from rapt.transformers._cache import Cache

    return Cache


def register() -> None:
    """Make ``attn_implementation="rapt"`` available to Transformers models in this process.

    Models that do not ask for Rapt are unaffected. A model that asks for it and cannot call it
    raises `rapt.UnsupportedError`. On Rapt, `generate` uses a `Cache` unless the caller chooses
    another. Calling this again changes nothing.
    """
    # The imports wait here, so that this module itself needs neither Transformers nor PyTorch.
    from transformers import AttentionInterface, AttentionMaskInterface

    from rapt.transformers._attention import attention_forward
    from rapt.transformers._generate import patch_generate
    from rapt.transformers._mask import make_mask
    from rapt.transformers._models import NAMES, patch_transformers

    patch_transformers()
    patch_generate()
    for name in NAMES:
        # Without a mask function of the same name, Transformers drops the padding with no error.
        AttentionMaskInterface.register(name, make_mask)
        AttentionInterface.register(name, attention_forward)
