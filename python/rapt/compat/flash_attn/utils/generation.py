"""The state that `MHA` keeps between the steps of generation."""

from dataclasses import dataclass, field

from torch import Tensor

__all__ = ["InferenceParams"]


@dataclass
class InferenceParams:
    """Each layer's cache, by its `layer_idx`, and where a step's tokens go in them.

    The caller advances `seqlen_offset`. `lengths_per_sample` gives each sequence its own.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Tensor] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Starts again, in the same caches."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()
