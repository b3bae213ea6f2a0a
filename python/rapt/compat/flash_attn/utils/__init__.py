"""The utilities of flash-attn that Rapt provides."""
