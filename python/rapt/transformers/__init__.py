"""Rapt as an attention implementation of Hugging Face Transformers.

>>> import rapt, transformers
>>> rapt.transformers.register()
>>> model = transformers.AutoModel.from_pretrained(
...     "google-bert/bert-base-uncased", attn_implementation="rapt"
... )
"""

__all__ = ["register"]


def register() -> None:
    """Make ``attn_implementation="rapt"`` available to Transformers models in this process.

    Models that do not ask for Rapt are unaffected. A model that asks for it and cannot call it
    raises `rapt.UnsupportedError`. Calling this again changes nothing.
    """
    # The imports wait here, so that this module itself needs neither Transformers nor PyTorch.
    from transformers import AttentionInterface, AttentionMaskInterface

    from rapt.transformers._attention import attention_forward
    from rapt.transformers._mask import make_mask
    from rapt.transformers._models import NAMES, patch_transformers

    patch_transformers()
    for name in NAMES:
        # Without a mask function of the same name, Transformers drops the padding with no error.
        AttentionMaskInterface.register(name, make_mask)
        AttentionInterface.register(name, attention_forward)
