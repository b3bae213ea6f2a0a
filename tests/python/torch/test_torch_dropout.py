"""Where dropout's seed comes from, and that recomputation finds the same one."""

import functools

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rapt
from support.training import assert_identical, train

attend = functools.partial(rapt.attention, layout="bhsd", dropout=0.5)


@pytest.fixture
def inputs():
    """V is the identity, so the output is the weights that dropout left."""
    return [*torch.randn(2, 1, 2, 32, 16), torch.eye(32).repeat(1, 2, 1, 1)]


def assert_gradients_follow_the_mask(function, inputs):
    """Returns the mask that the forward pass used."""
    results = train(function, inputs)
    kept = results[0] != 0
    assert 0.4 < kept.float().mean() < 0.6
    expected = train(lambda q, k, v: ((q @ k.mT / 4).softmax(-1) * kept * 2) @ v, inputs)
    torch.testing.assert_close(results, expected)
    return kept


def test_manual_seed_repeats_a_sequence_of_different_masks(inputs):
    def two_calls():
        torch.manual_seed(3)
        return attend(*inputs), attend(*inputs)

    first, second = two_calls()
    assert not torch.equal(first, second)
    assert_identical(two_calls(), (first, second))


def test_the_mask_does_not_depend_on_grad_mode(inputs):
    torch.manual_seed(3)
    expected = attend(*inputs)
    torch.manual_seed(3)
    assert_identical(train(attend, inputs)[0], expected)


@pytest.mark.parametrize("options", [{"dropout": 0.0}, {"seed": 1}], ids=str)
def test_the_generator_is_left_alone_unless_a_seed_is_needed(inputs, options):
    state = torch.get_rng_state()
    train(functools.partial(attend, **options), inputs)
    assert_identical(torch.get_rng_state(), state)


def test_numpy_calls_draw_fresh_seeds_and_share_given_ones_with_tensors(inputs):
    arrays = [tensor.numpy() for tensor in inputs]
    assert not np.array_equal(attend(*arrays), attend(*arrays))
    assert np.array_equal(attend(*arrays, seed=9), attend(*inputs, seed=9))


def test_all_64_bits_of_a_seed_count(inputs):
    seeds = [0, 1, 2**32, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1]
    outs = [train(functools.partial(attend, seed=seed), inputs)[0] for seed in seeds]
    assert len({out.numpy().tobytes() for out in outs}) == len(seeds)
    assert_identical(attend(*inputs, seed=-1), outs[-1])
    with pytest.raises(rapt.ArgumentError, match="seed is 18446744073709551616"):
        attend(*inputs, seed=2**64)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_replays_the_mask(inputs, reentrant):
    checkpointed = functools.partial(checkpoint, attend, use_reentrant=reentrant)
    assert_gradients_follow_the_mask(checkpointed, inputs)
    torch.manual_seed(3)
    expected = train(attend, inputs)
    torch.manual_seed(3)
    assert_identical(train(checkpointed, inputs), expected)


@pytest.mark.parametrize(
    ("compiler", "budget", "is_checkpointed"),
    [
        ("aot_eager", 1.0, False),
        ("aot_eager", 1.0, True),
        ("aot_eager", 0.1, False),
        ("aot_eager", 0.0, False),
        ("inductor", 0.0, False),
    ],
)
def test_compiled_code_draws_afresh_and_replays(inputs, compiler, budget, is_checkpointed):
    def function(*qkv):
        return checkpoint(attend, *qkv, use_reentrant=False) if is_checkpointed else attend(*qkv)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=compiler, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        masks = [assert_gradients_follow_the_mask(compiled, inputs) for _ in range(2)]
    assert not torch.equal(*masks)


def under_no_memory_budget(function, inputs):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_gradients_follow_the_mask(compiled, inputs)


def test_a_rerouted_call_replays_its_mask_under_a_memory_budget(inputs):
    def sdpa(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    with rapt.compat.install():
        under_no_memory_budget(sdpa, inputs)


def test_an_exported_call_replays_its_mask_under_a_memory_budget(inputs):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v)

    under_no_memory_budget(torch.export.export(Attend(), tuple(inputs)).module(), inputs)


def test_a_mapped_call_is_refused_under_a_memory_budget(inputs):
    mapped = torch.vmap(attend, randomness="different")
    with pytest.raises(Exception, match="activation_memory_budget below 1"):
        under_no_memory_budget(lambda *qkv: mapped(*qkv), inputs)


def test_two_calls_in_one_graph_draw_two_masks(inputs):
    torch.compiler.reset()
    twice = torch.compile(lambda *qkv: (attend(*qkv), attend(*qkv)), backend="aot_eager")
    first, second, *_ = train(twice, inputs)
    assert not torch.equal(first, second)


def test_vmap_follows_its_randomness_flag(inputs):
    def mapped(randomness):
        function = torch.vmap(lambda _: attend(*inputs), randomness=randomness)
        return function(torch.empty(2))

    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")
