"""PyTorch as an array library. Nothing here is imported until a tensor has been met."""
