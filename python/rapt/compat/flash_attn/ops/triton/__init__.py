"""The operations that flash-attn writes in Triton. These need no Triton."""
