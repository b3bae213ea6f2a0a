"""The names of the implementation."""

# Some releases want the prefix for continuous batching, and others drop it.
NAMES = ("rapt", "paged|rapt")
