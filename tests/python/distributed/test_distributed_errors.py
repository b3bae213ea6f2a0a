"""Ranks that disagree, fail or die. Each function that takes a `group` runs on every rank."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import distributed
from support.errors import assert_names
from support.ranks import GROUPS, Raised, Ranks, outcome

TOKENS = 8  # On each rank.


def ones(tokens=TOKENS, heads=2, dim=4, **options):
    return torch.ones(1, tokens, heads, dim, **options)


@torch.inference_mode()
def for_inference():
    return ones()


def documents(first):
    return rapt.masks.documents(lengths=[first, 3 * TOKENS - first])


def reads_past_the_end(score, b, h, p, j):
    return score + torch.zeros(3 * TOKENS - 1)[p]


# What all the ranks pass, what rank 1 passes instead, the error, and words of its message.
WRONG = rapt.ArgumentError
DISAGREEMENTS = {
    "heads": lambda: ({}, {"q": ones(heads=4)}, WRONG, ["q", "rank 0", "rank 1"]),
    "value size": lambda: ({}, {"v": ones(dim=5)}, WRONG, ["v", 4, 5]),
    "type": lambda: ({}, dict.fromkeys("qkv", ones().half()), WRONG, ["torch.float16"]),
    "lengths": lambda: ({}, {"q": ones(TOKENS + 3)}, WRONG, ["[8, 11, 8]", "[9, 9, 9]"]),
    "causal": lambda: ({}, {"causal": True}, WRONG, ["causal", "False", "True"]),
    "window": lambda: ({"window": (3, 0)}, {"window": (4, 0)}, WRONG, ["window", "(4, 0)"]),
    "seed": lambda: ({"dropout": 0.1, "seed": 1}, {"seed": 2}, WRONG, ["seed", 1, 2]),
    "no seed": lambda: ({"dropout": 0.1}, {"seed": 2}, WRONG, ["seed", "absent"]),
    "sinks": lambda: ({"sinks": [0.0, 1.0]}, {"sinks": [0.0, 2.0]}, WRONG, ["sinks"]),
    "function": lambda: ({"mask": documents(5)}, {"mask": rapt.masks.causal()}, WRONG, ["mask"]),
    "table": lambda: ({"mask": documents(5)}, {"mask": documents(6)}, WRONG, ["table 0 of mask"]),
    "block mask": lambda: (
        {"mask": rapt.block_mask(documents(5), 24, 24)},
        {"mask": rapt.block_mask(documents(6), 24, 24)},
        WRONG,
        ["mask", "checksum"],
    ),
    "gradient": lambda: ({}, {"k": ones(requires_grad=True)}, WRONG, ["gradient", "k"]),
    "one bad shape": lambda: ({}, {"k": ones(dim=5)}, WRONG, ["rank 1", "k"]),
    "one bad type": lambda: ({}, {"q": ones().numpy()}, rapt.ArgumentTypeError, ["rank 1", "q"]),
    "one bad out": lambda: ({}, {"out": ones(3)}, WRONG, ["rank 1", "out"]),
    "one broadcast out": lambda: ({}, {"out": ones(1).expand_as(ones())}, WRONG, ["rank 1", "out"]),
    "one frozen out": lambda: ({}, {"out": for_inference()}, WRONG, ["rank 1", "out"]),
    "one bad function": lambda: ({}, {"mask": lambda *_: 1 // 0}, rapt.Error, ["rank 1"]),
    "part of a key mask": lambda: ({"key_mask": torch.ones(1, 8) > 0}, {}, WRONG, ["key_mask", 24]),
    "small block mask": lambda: (
        {"mask": rapt.block_mask(rapt.masks.causal(), 8, 8)},
        {},
        WRONG,
        ["q_len=24"],
    ),
    "back end": lambda: ({"backend": "abacus"}, {}, rapt.BackendError, ["abacus"]),
    "mask's table": lambda: (
        {"mask": rapt.masks.documents([0] * (3 * TOKENS - 1))},
        {},
        rapt.TableIndexError,
        ["mask"],
    ),
    "fault in one rank's kernel": lambda: (
        {"score_mod": reads_past_the_end},
        {},
        rapt.TableIndexError,
        ["rank 0", "score_mod"],
    ),
}


def attend(group, **changes):
    return distributed.attention(**dict.fromkeys("qkv", ones()) | changes, group=group)


def assert_still_usable(group):
    assert torch.equal(attend(group), ones())


def disagree(group, name):
    common, odd, *_ = DISAGREEMENTS[name]()
    raised = outcome(attend, group, **common | (odd if dist.get_rank(group) == 1 else {}))
    assert_still_usable(group)
    return raised


def assert_same_error(outcomes, kind, *words):
    assert all(isinstance(each, Raised) for each in outcomes)
    assert len(set(outcomes)) == 1
    assert outcomes[0].kind is kind
    assert_names(outcomes[0].message, *words)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_every_rank_gets_the_same_error_and_can_go_on(ranks, name):
    *_, kind, words = DISAGREEMENTS[name]()
    assert_same_error(ranks.run(disagree, name, members=GROUPS[3]), kind, *words)


def gather_other_shapes(group):
    return outcome(distributed.gather, ones(dim=4 + dist.get_rank(group)), group)


def test_gather_refuses_parts_of_different_shapes(ranks):
    assert_same_error(ranks.run(gather_other_shapes), WRONG, "x", "rank 1")


def gather_without_memory(group):
    def no_memory(*_):
        raise MemoryError("it is all gone")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank(group) == 1:
            patch.setattr(torch.Tensor, "new_empty", no_memory)
        raised = outcome(distributed.gather, ones(), group)
    assert_still_usable(group)
    return raised


def test_a_whole_that_does_not_fit_on_one_rank_is_an_error_on_all(ranks):
    assert_same_error(ranks.run(gather_without_memory), rapt.Error, "rank 1", "gone")


def largest_collected(group):
    sizes, all_gather = [], dist.all_gather

    def noted(parts, own, **options):
        sizes.append(own.nbytes)
        all_gather(parts, own, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather", noted)
        distributed.gather(ones(tokens=1000), group)
    return max(sizes)


def test_the_whole_is_not_sent_by_a_collective_that_allocates(ranks):
    """all_gather makes a copy of its own, where a failure would reach no other rank."""
    assert max(ranks.run(largest_collected)) < 100


def make_other_calls(group):
    out = attend(group, q=ones(requires_grad=True))
    if dist.get_rank(group) == 0:
        return outcome(out.sum().backward)
    return outcome(distributed.gather, out, group)


def test_ranks_in_different_calls_are_told_so(ranks):
    assert_same_error(ranks.run(make_other_calls), WRONG, "backward", "gather")


def differentiate_other_calls(group):
    outs = [attend(group, k=ones(requires_grad=True)) for _ in range(2)]
    return outcome(outs[dist.get_rank(group) % 2].sum().backward)


def test_the_backward_passes_of_two_calls_are_not_mixed(ranks):
    assert_same_error(ranks.run(differentiate_other_calls), WRONG, "differentiated", "rank 1")


def lose_saved_tensors(group, how):
    is_odd, k, runs = dist.get_rank(group) == 1, ones(requires_grad=True), []

    def layer(k):
        if is_odd and runs:
            raise MemoryError("it is all gone")
        runs.append(k)
        return attend(group, k=k)

    if how == "recomputation fails":
        out = checkpoint(layer, k, use_reentrant=False)
    else:
        out = layer(k).mul_(2) if is_odd else layer(k)
    raised = outcome(out.sum().backward)
    assert_still_usable(group)
    return raised


@pytest.mark.parametrize("how", ["changed in place", "recomputation fails"])
def test_saved_tensors_that_one_rank_has_lost_are_an_error_on_all(ranks, how):
    assert_same_error(ranks.run(lose_saved_tensors, how, members=GROUPS[3]), rapt.Error, "rank 1")


def differentiate_twice(group):
    q = ones(requires_grad=True)
    (gradient,) = torch.autograd.grad(attend(group, q=q).sum(), q, create_graph=True)
    return outcome((gradient.square().sum() + q.sum()).backward)


def test_a_second_derivative_is_refused(ranks):
    raised = ranks.run(differentiate_twice, members=GROUPS[2])
    assert_same_error(raised, rapt.UnsupportedError, "second derivative")


def fail_in_the_backward_ring(group):
    from rapt._torch import passes

    def no_memory(*_):
        raise rapt.OutOfMemoryError("it is all gone")

    out = attend(group, k=ones(requires_grad=True))
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank(group) == 2:
            patch.setattr(passes, "differentiate", no_memory)
        raised = outcome(out.sum().backward)
    assert_still_usable(group)
    return raised


def test_an_error_in_the_middle_of_the_backward_pass_reaches_all(ranks):
    assert_same_error(ranks.run(fail_in_the_backward_ring), rapt.OutOfMemoryError, "rank 2", "gone")


def refusals_of_one_rank(group):
    outside = dist.GroupMember.NON_GROUP_MEMBER
    return [
        outcome(distributed.shard, [1, 2]),
        outcome(distributed.shard, ones(), dim=4),
        outcome(distributed.shard, ones(), "world"),
        outcome(distributed.shard, ones(), ones()),
        outcome(distributed.shard, ones(), outside),
        outcome(distributed.positions, -1),
        outcome(distributed.gather, ones(device="meta"), group),
    ]


def test_bad_arguments_are_named(ranks):
    (raised,) = ranks.run(refusals_of_one_rank, members=GROUPS[1])
    for each, name in zip(raised, ["x", "dim", *["group"] * 3, "length", "meta"], strict=True):
        assert issubclass(each.kind, rapt.Error)
        assert_names(each.message, name)


def test_a_process_group_is_needed():
    with pytest.raises(rapt.ArgumentError, match="init_process_group"):
        distributed.shard(ones())


def lose_rank_1(group, how, where):
    from rapt.distributed import _sums

    def stop(*_):
        os.kill(os.getpid(), how)

    dist.barrier()
    if dist.get_rank(group) == 1:
        if where is None:
            stop()
        getattr(_sums, where).add = stop
    return outcome(lambda: attend(group, k=ones(requires_grad=True)).sum().backward())


@pytest.mark.parametrize(
    ("how", "where"),
    [
        (signal.SIGKILL, None),
        (signal.SIGKILL, "State"),
        (signal.SIGKILL, "Gradients"),
        (signal.SIGSTOP, "State"),
    ],
    ids=["dies before", "dies in forward", "dies in backward", "freezes"],
)
def test_a_lost_rank_gives_the_others_an_error(tmp_path, how, where):
    members = (0, 1, 2, 3)
    with Ranks(4, tmp_path, [members], timeout=2) as own:
        outcomes = own.run(lose_rank_1, how, where, members=members, silent=[1])
    assert [each.kind for each in outcomes] == [distributed.CommunicationError] * 3
