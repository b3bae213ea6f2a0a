"""Attention over a sequence that is spread over the ranks of a `torch.distributed` group.

>>> q, k, v = (rapt.distributed.shard(x) for x in (q, k, v))
>>> out = rapt.distributed.gather(rapt.distributed.attention(q, k, v, causal=True))
"""

from rapt.distributed._attention import attention
from rapt.distributed._group import CommunicationError
from rapt.distributed._shards import gather, positions, shard

__all__ = ["CommunicationError", "attention", "gather", "positions", "shard"]
