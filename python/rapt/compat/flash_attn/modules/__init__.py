"""The modules of flash-attn that Rapt provides."""
