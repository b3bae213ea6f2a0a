"""Calls that use every option, and their gradients by whatever route PyTorch takes."""

import torch

from support.calls import dense_call, entry_point, packed_call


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


def as_function(call):
    """A function from q, k, v, two biases and sinks to the output and lse; and those inputs."""

    def attend(q, k, v, first_bias, second_bias, sinks):
        learned = {"q": q, "k": k, "v": v, "bias": [first_bias, second_bias], "sinks": sinks}
        return entry(**{**call, **learned}, return_lse=True)

    entry = entry_point(call)
    return attend, [call["q"], call["k"], call["v"], *call["bias"], call["sinks"]]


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
