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
    # Imported here, so that looking at this module needs neither Transformers nor PyTorch.
    from torch.nn.attention.flex_attention import BlockMask
    from transformers import AttentionInterface, AttentionMaskInterface

    from rapt.transformers._attention import attention_forward
    from rapt.transformers._batching import admit_to_continuous_batching
    from rapt.transformers._eager import pass_eager_functions
    from rapt.transformers._mask import make_mask
    from rapt.transformers._models import guard_model_classes
    from rapt.transformers._names import NAMES

    guard_model_classes()
    pass_eager_functions()
    admit_to_continuous_batching()
    # GPT-2 asks this of any mask, before Transformers' test for a Flex mask.
    BlockMask.ndim = property(lambda mask: len(mask.shape))  # type: ignore[attr-defined]
    for name in NAMES:
        # Without a mask function of the same name, Transformers drops the padding with no error.
        AttentionMaskInterface.register(name, make_mask)
        AttentionInterface.register(name, attention_forward)
