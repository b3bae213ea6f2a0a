"""The fused operations that programs import beside flash-attn's attention, in plain PyTorch."""
