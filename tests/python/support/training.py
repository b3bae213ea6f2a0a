"""Calls that use every option, and their gradients by whatever route PyTorch takes."""

import torch

import rapt
from support.calls import dense_call, entry_point, packed_call
from support.functions import ScoreMod


def full_call(storage, dtype=torch.float32, **changes):
    """A small "dense" or "packed" call with grouped heads, in which every option has an effect."""
    options = {
        "causal": True,
        "window": (3, None),
        "q_start": torch.tensor([1, 0]),
        "key_mask": torch.tensor([[1, 1, 0, 1, 1], [1, 1, 1, 1, 0]]),
        "mask": ~torch.eye(4, 5, dtype=torch.bool).roll(1, 0),
        "bias": [torch.randn(4, 5, dtype=dtype), torch.randn(2, 2, 1, 5, dtype=dtype)],
        "scale": 0.7,
        "softcap": 4.0,
        "alibi": torch.rand(2),
        "sinks": torch.randn(2, dtype=dtype),
        "dropout": 0.25,
        "seed": 5,
    } | changes
    if storage == "dense":
        return dense_call((2, 2, 4, 3), (2, 1, 5, 3), value_dim=2, dtype=dtype, **options)
    return packed_call([4, 2], [5, 3], heads=(2, 1), dim=3, dtype=dtype, **options)


def functions_for(form, dtype=torch.float32):
    """Changes that give a full call a score function, and a "function" or a "block mask"."""
    skipped = torch.tensor([[3, 0, 1, 2, 4], [1, 2, 0, 1, 3]])

    def mask(b, h, p, j):
        return (j != skipped[b, p]) | (h > p)

    def score_mod(score, b, h, p, j, relative, gain):
        return score * (1 + gain * gain) + relative[h, p - j]

    tables = torch.randn(2, 5, dtype=dtype), torch.tensor(0.5, dtype=dtype)
    return {
        "mask": mask if form == "function" else rapt.block_mask(mask, 5, 5, batch=2, heads=2),
        "score_mod": ScoreMod(score_mod, *tables),
    }


def as_function(call):
    """A function from q, k, v, two biases, sinks and any tables to out and lse; and its inputs."""

    def attend(q, k, v, first_bias, second_bias, sinks, *tables):
        learned = {"q": q, "k": k, "v": v, "bias": [first_bias, second_bias], "sinks": sinks}
        if tables:
            learned["score_mod"] = call["score_mod"].with_tables(tables)
        return entry(**{**call, **learned}, return_lse=True)

    entry = entry_point(call)
    tables = call["score_mod"].tables if "score_mod" in call else ()
    return attend, [call["q"], call["k"], call["v"], *call["bias"], call["sinks"], *tables]


def loss_of(results):
    """A number that depends on every result, and weighs their elements differently."""
    results = results if isinstance(results, tuple) else (results,)
    return sum(result.square().sum() for result in results)


def leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def train(function, inputs):
    """The results of `function`, and then the gradient of their loss for each input."""
    inputs = leaves(inputs)
    results = function(*inputs)
    loss_of(results).backward()
    results = results if isinstance(results, tuple) else (results,)
    return [*(result.detach() for result in results), *(tensor.grad for tensor in inputs)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
