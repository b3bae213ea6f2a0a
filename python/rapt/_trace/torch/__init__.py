"""Tracing under PyTorch, whose stand-ins are tensors without memory."""
