"""The losses of flash-attn, in plain PyTorch."""
