"""Seeded calls that range over shapes, types, options and the ways of storing arrays."""

import math
import random

import torch

from support import oracle
from support.arrays import map_arrays, scatter, to_numpy
from support.calls import Result, offsets_of
from support.gradients import differentiable_inputs, normal_upstream

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGER_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# The types of q, and of k and v.
INPUT_TYPES = (
    *[(torch.float32, torch.float32)] * 4,
    *[(dtype, dtype) for dtype in FLOAT_TYPES[1:]],
    (torch.float32, torch.bfloat16),
    (torch.float32, torch.float16),
)
TILE_EDGES = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
COMMON_HEAD_SIZES = (8, 16, 32, 40, 64, 80, 96, 128)
LARGE_HEAD_SIZES = (192, 255, 256, 257, 512, 576, 1023, 1024)
# Calls are redrawn above these counts of scores and of input elements, to keep the oracle quick.
MOST_SCORES = 250_000
MOST_ELEMENTS = 500_000


def draw_call(seed, packed=None):
    """A valid call, the same for the same seed. It is dense or packed at random unless told."""
    torch.default_generator.manual_seed(seed)
    return _Draw(random.Random(seed), packed).call()


def draw_dropout(rng):
    """The options of a call with dropout."""
    seed = rng.choice([0, rng.randrange(100), rng.randrange(-(2**63) + 1, 2**63)])
    return {"dropout": rng.choice([0.1, 0.1, 0.5, 0.9, rng.random()]), "seed": seed}


def draw_upstream(call, rng):
    """Gradients of out, of lse or of both; scattered in memory, or broadcast as a sum's are."""

    def store(gradient):
        if rng.random() < 0.15 and gradient.numel() > 0:
            gradient = gradient.narrow(rng.randrange(gradient.ndim), 0, 1).expand_as(gradient)
        return scatter(gradient, rng, as_numpy=False).array if rng.random() < 0.6 else gradient

    out, lse = rng.choices([(True, False), (True, True), (False, True)], weights=[5, 4, 1])[0]
    upstream = normal_upstream(call, out=out, lse=lse)
    return Result(*(None if gradient is None else store(gradient) for gradient in upstream))


def draw_wanted(call, rng):
    """The names of the inputs that require a gradient: all of them, or any few."""
    names = list(differentiable_inputs(call))
    return names if rng.random() < 0.5 else rng.sample(names, rng.randint(1, len(names) - 1))


def with_garbage(call, value):
    """`call` with `value` in every key and value that no query can see."""
    unseen = oracle.unseen_keys(call)
    return call | {name: call[name].masked_fill(unseen, value) for name in "kv"}


def store_at_random(call, rng, as_numpy, numpy_options=0.5):
    """`call` with each array scattered in memory or left as it is.

    `as_numpy` sets the kind of q, k and v; `numpy_options` is the share of NumPy among the rest.
    """

    def store(tensor, as_numpy):
        if rng.random() < 0.6:
            return scatter(tensor, rng, as_numpy).array
        return to_numpy(tensor) if as_numpy else tensor

    inputs = {name: store(call[name], as_numpy) for name in "qkv"}
    options = {name: value for name, value in call.items() if name not in inputs}
    return inputs | map_arrays(lambda tensor: store(tensor, rng.random() < numpy_options), options)


def describe(call):
    """One line for a failure report."""

    def summary(tensor):
        small = tensor.ndim == 1 and len(tensor) <= 8
        return f"{tensor.dtype}{tensor.tolist() if small else tuple(tensor.shape)}"

    return str(map_arrays(summary, call))


class _Draw:
    def __init__(self, rng, packed):
        self.rng = rng
        self.packed = self.chance(0.3) if packed is None else packed
        self.layout = rng.choice(["bshd", "bhsd"])
        while not self.draw_sizes():
            pass

    def chance(self, probability):
        return self.rng.random() < probability

    def draw_sizes(self):
        """Draws every size, and says whether the call is small enough."""
        rng = self.rng
        self.kv_heads = rng.choice([1, 1, 2, 3])
        self.heads = self.kv_heads * rng.choice([1, 1, 1, 2, 3, 4, 8, 17])
        self.dim = self.head_size()
        self.value_dim = self.head_size() if self.chance(0.3) else self.dim
        if self.packed:
            self.batch = (rng.randint(1, 5),)
        else:
            axes = rng.choice([0, 1, 1, 1, 1, 2, 3])
            self.batch = tuple(0 if self.chance(0.01) else rng.randint(1, 3) for _ in range(axes))
        self.q_lengths = [self.length() for _ in range(self.batch[0] if self.packed else 1)]
        self.k_lengths = [
            n if self.chance(0.25) else self.length(long=self.chance(0.1)) for n in self.q_lengths
        ]
        self.q_length, self.k_length = max(self.q_lengths), max(self.k_lengths)
        sequences = math.prod(self.batch)
        scores = sequences * self.heads * self.q_length * self.k_length
        rows = sequences * self.heads * (self.q_length + self.k_length)
        return scores <= MOST_SCORES and rows * max(self.dim, self.value_dim) <= MOST_ELEMENTS

    def length(self, long=False):
        rng = self.rng
        if long:
            return rng.choice([512, 1024, 2048, 4096]) + rng.choice([-1, 0, 1, 77])
        edge = rng.choice(TILE_EDGES) + rng.randint(-1, 1)
        choices = [0, 1, rng.randint(2, 9), rng.randint(10, 300), edge]
        return rng.choices(choices, weights=[1, 3, 5, 6, 18])[0]

    def head_size(self):
        rng = self.rng
        choices = [
            rng.choice(COMMON_HEAD_SIZES),
            rng.randint(1, 7),
            rng.randint(9, 130),
            rng.choice(LARGE_HEAD_SIZES),
        ]
        return rng.choices(choices, weights=[3, 1, 3, 2])[0]

    def call(self):
        options = {
            "causal": lambda: True,
            "window": self.window,
            "q_start": self.q_start,
            "key_mask": self.key_mask,
            "mask": lambda: self.pattern(self.grid_shape()),
            "bias": self.biases,
            "scale": lambda: self.rng.choice([0.0, -1.0, 0.3, 1.0, 2.5]) / math.sqrt(self.dim),
            "softcap": lambda: self.rng.choice([0.5, 5.0, 30, 50.0]),
            "alibi": self.alibi,
            "sinks": lambda: self.floats_or_list(3 * torch.randn(self.heads)),
        }
        # Calls with few options take the fastest paths, and those with many test their interplay.
        share = self.rng.choice([0.05, 0.25, 0.25, 0.5, 0.8])
        chosen = {name: draw() for name, draw in options.items() if self.chance(share)}
        return (self.packed_inputs() if self.packed else self.dense_inputs()) | chosen

    def inputs(self, batch, q_tokens, k_tokens):
        def rows(heads, tokens):
            return (*batch, *((tokens, heads) if self.layout == "bshd" else (heads, tokens)))

        q_rows, k_rows = rows(self.heads, q_tokens), rows(self.kv_heads, k_tokens)
        q_type, kv_type = self.rng.choice(INPUT_TYPES)
        spread = self.rng.choice([0.1, 1, 1, 1, 4, 30])
        return {
            "q": self.values((*q_rows, self.dim), q_type, spread),
            "k": self.values((*k_rows, self.dim), kv_type),
            "v": self.values((*k_rows, self.value_dim), kv_type),
            "layout": self.layout,
        }

    def values(self, shape, dtype, spread=1):
        """Normal values, now and then broadcast along one axis."""
        stored = list(shape)
        if self.chance(0.1):
            stored[self.rng.randrange(len(shape))] = 1
        drawn = torch.randn(stored, dtype=torch.promote_types(dtype, torch.float32))
        return (spread * drawn).to(dtype).expand(shape)

    def dense_inputs(self):
        return self.inputs(self.batch, self.q_length, self.k_length)

    def packed_inputs(self):
        def margin():
            return self.rng.randint(1, 5) if self.chance(0.2) else 0

        cu_q, cu_k = (offsets_of(n, first=margin()) for n in (self.q_lengths, self.k_lengths))
        return self.inputs((), int(cu_q[-1]) + margin(), int(cu_k[-1]) + margin()) | {
            "cu_seqlens_q": self.integers_or_list(cu_q),
            "cu_seqlens_k": self.integers_or_list(cu_k),
        }

    def window(self):
        def side():
            return self.rng.choice([None, 0, self.length(), self.rng.randint(0, self.k_length)])

        return side(), side()

    def q_start(self):
        # From before the first key, where causal rows are empty, to past the last.
        low, high = -self.q_length // 2 - 2, self.k_length + 2
        if self.batch and self.chance(0.5) and 0 not in self.batch:
            return self.integers_or_list(torch.randint(low, high, self.batch))
        return 0 if self.chance(0.3) else self.rng.randint(low, high)

    def key_mask(self):
        kept = self.pattern((*self.batch, self.option_length(self.k_length)))
        return kept if self.chance(0.5) else kept.to(self.rng.choice(INTEGER_TYPES))

    def biases(self):
        arrays = [self.bias() for _ in range(self.rng.choice([1, 1, 2, 3]))]
        if len(arrays) == 1 and self.chance(0.8):
            return arrays[0]
        return self.rng.choice([list, tuple])(arrays)

    def bias(self):
        shape = self.grid_shape()
        values = self.values(shape, self.rng.choice(FLOAT_TYPES), self.rng.choice([1, 1, 8]))
        return values.masked_fill(~self.pattern(shape), -math.inf) if self.chance(0.3) else values

    def alibi(self):
        shape = (*self.batch, self.heads) if self.chance(0.4) else (self.heads,)
        return self.floats_or_list(2 ** (-8 * torch.rand(shape)))

    def option_length(self, length):
        """Packed sequences share arrays that may be longer than the longest of them."""
        return length + self.rng.choice([0, 0, 3]) if self.packed else length

    def grid_shape(self):
        tokens = (self.option_length(self.q_length), self.option_length(self.k_length))
        if self.chance(0.3):
            return tokens
        return tuple(1 if self.chance(0.3) else n for n in (*self.batch, self.heads, *tokens))

    def pattern(self, shape):
        """What a mask keeps: noise, or blocks that leave whole tiles hidden or full."""
        if self.chance(0.4) or 0 in shape:
            return torch.rand(shape) < self.rng.choice([0.05, 0.5, 0.9, 0.999])
        block = self.rng.choice([7, 32, 64, 100])
        kept = torch.rand(shape) < 0.7
        for axis in range(max(len(shape) - 2, 0), len(shape)):
            kept = kept.index_select(axis, torch.arange(shape[axis]) // block)
        return kept

    def floats_or_list(self, values):
        if self.chance(0.2) and values.numel() > 0:
            return values.tolist()
        return values.to(self.rng.choice(FLOAT_TYPES))

    def integers_or_list(self, values):
        if self.chance(0.2):
            return values.tolist()
        fitting = [t for t in INTEGER_TYPES if torch.equal(values.to(t).long(), values.long())]
        return values.to(self.rng.choice(fitting))
