"""Attention on JAX's arrays, under jit, vmap, checkpoint and first and second derivatives."""

from rapt.jax._attention import attention, attention_packed
from rapt.jax._drop_in import dot_product_attention

__all__ = ["attention", "attention_packed", "dot_product_attention"]
