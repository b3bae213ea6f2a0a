"""Rapt under PyTorch: gradients, autocast, compiling and function transforms.

A call takes the cheapest of three routes that serves it, chosen in `route`:

- straight to C++, if it is eager and needs no gradient;
- through a plain autograd function (`autograd`), if it is eager and needs one;
- through the private operators (`operators`), if PyTorch is tracing or transforming it.
"""
