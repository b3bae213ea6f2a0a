"""The dropout that is timed, and the check of gradients under it."""

import numpy as np

import rapt
from rapt._cli.bench.check import sampled_queries
from rapt._cli.bench.check_gradients import ExpectedGradients, Gradients
from rapt._cli.bench.dtypes import Array
from rapt._cli.bench.inputs import Inputs
from rapt._cli.bench.shapes import Shape

PROBABILITY = 0.1
SEED = 0

# One probe reads this many keys, each as one bit of an output channel.
_PROBED_KEYS = 1024
# How far the count of dropped pairs may stray from its mean, in standard deviations.
_SIGMAS = 6


class ExpectedWithDropout:
    """Gradients under the mask that Rapt's forward pass shows, if that drops a fair share."""

    def __init__(self, inputs: Inputs) -> None:
        shape = inputs.shape
        kept = np.stack([_kept_keys(shape, int(i)) for i in sampled_queries(shape)], axis=2)
        self._pairs, self._dropped_share = kept.size, 1 - kept.mean()
        self._gradients = ExpectedGradients(inputs, kept / (1 - PROBABILITY))

    def fault_in(self, gradients: Gradients) -> str | None:
        deviation = np.sqrt(PROBABILITY * (1 - PROBABILITY) / self._pairs)
        if abs(self._dropped_share - PROBABILITY) > _SIGMAS * deviation:
            return f"it drops {self._dropped_share:.1%} of the pairs"
        return self._gradients.fault_in(gradients)


def _kept_keys(shape: Shape, query: int) -> Array:
    """For each sequence and head, the keys that this query keeps, read off equal weights."""
    q = np.zeros((shape.batch, shape.heads, 1, 1), np.float32)
    bits = np.packbits(np.eye(_PROBED_KEYS, dtype=bool), axis=-1).astype(np.float32)
    keys = np.arange(shape.kv_len)
    v = np.broadcast_to(bits[keys % _PROBED_KEYS], (shape.batch, 1, shape.kv_len, bits.shape[1]))
    parts = []
    for first in range(0, shape.kv_len, _PROBED_KEYS):
        probed = (keys >= first) & (keys < first + _PROBED_KEYS)
        output = rapt.attention(
            q,
            v[..., :1],
            v,
            layout="bhsd",
            q_start=query + shape.kv_len - shape.q_len,
            mask=probed[None],
            dropout=PROBABILITY,
            seed=SEED,
        )
        sums = np.rint(output[:, :, 0] * probed.sum() * (1 - PROBABILITY))
        parts.append(np.unpackbits(sums.astype(np.uint8), axis=-1))
    return np.concatenate(parts, axis=-1)[..., : shape.kv_len]
