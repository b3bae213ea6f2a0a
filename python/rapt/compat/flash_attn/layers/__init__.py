"""The layers of flash-attn that Rapt provides."""
