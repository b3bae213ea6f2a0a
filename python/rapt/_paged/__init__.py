"""A paged KV cache for all the layers of a model."""

from rapt._paged.cache import CacheStep, PagedCache

__all__ = ["CacheStep", "PagedCache"]
