"""A paged KV cache for all the layers of a model."""

from rapt._paged.cache import PagedCache
from rapt._paged.step import CacheStep

__all__ = ["CacheStep", "PagedCache"]
