"""Spellings that flash-attn takes, and the signatures of its earlier releases."""

import collections
import inspect

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat import flash_attn, install
from support.graphs import compiled

X = torch.randn(2, 9, 2, 8, generator=torch.Generator().manual_seed(0))
SLOPES = torch.tensor([0.5, 0.25])


@pytest.mark.parametrize("kind", [torch.tensor, np.array, collections.deque, collections.UserList])
def test_a_window_is_any_indexable_pair(kind):
    expected = rapt.attention(X, X, X, window=(3, None))
    assert_close(flash_attn.flash_attn_func(X, X, X, window_size=kind([3, -1])), expected)
    assert_close(rapt.attention(X, X, X, window=kind([3, 9])), expected)


@pytest.mark.parametrize("window", ["31", {0: 3, 1: 1}, torch.tensor(3), torch.ones(2)], ids=repr)
def test_what_is_no_pair_of_integers_is_refused(window):
    with pytest.raises(rapt.ArgumentTypeError, match="window_size"):
        flash_attn.flash_attn_func(X, X, X, window_size=window)


@pytest.mark.parametrize("causal", [None, torch.tensor(True), torch.tensor(False), 1], ids=repr)
def test_causal_is_taken_by_its_truth(causal):
    expected = rapt.attention(X, X, X, causal=bool(causal))
    assert_close(flash_attn.flash_attn_func(X, X, X, causal=causal), expected)
    assert_close(flash_attn.flash_attn_with_kvcache(X, X, X, causal=causal), expected)


@pytest.mark.parametrize(
    "attend", [rapt.attention, flash_attn.flash_attn_func, flash_attn.flash_attn_with_kvcache]
)
def test_causal_may_follow_from_a_dynamic_length(attend):
    def run(x):
        return attend(x, x, x, causal=x.shape[1] > 5)

    graph = torch.compile(run, backend="aot_eager", dynamic=True, fullgraph=True)
    for x in (X, X[:, :4].contiguous()):
        assert_close(graph(x), run(x))


# As in each release's flash_attn_interface.py, after the arrays that it requires.
@pytest.mark.parametrize(
    ("version", "name", "options"),
    [
        ("2.0.9", "flash_attn_func", "dropout_p softmax_scale causal return_attn_probs"),
        (
            "2.4.0.post1",
            "flash_attn_qkvpacked_func",
            "dropout_p softmax_scale causal window_size alibi_slopes return_attn_probs",
        ),
        (
            "2.5.6",
            "flash_attn_varlen_func",
            "dropout_p softmax_scale causal window_size alibi_slopes deterministic "
            "return_attn_probs",
        ),
        ("2.2.2", "flash_attn_with_kvcache", "k v cache_seqlens softmax_scale causal num_splits"),
        (
            "2.5",
            "flash_attn_with_kvcache",
            "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx block_table softmax_scale "
            "causal window_size rotary_interleaved alibi_slopes num_splits",
        ),
    ],
)
def test_an_older_release_has_its_own_signatures(version, name, options):
    present = getattr(flash_attn, name)
    with install(flash_attn_version=version):
        older = getattr(flash_attn, name)
        assert getattr(flash_attn.flash_attn_interface, name) is older
        parameters = inspect.signature(older).parameters.values()
        assert [p.name for p in parameters if p.default is not p.empty] == options.split()
        with install(flash_attn_version="2.7.0"):
            assert getattr(flash_attn, name) is present
    assert getattr(flash_attn, name) is present


def test_positions_mean_what_they_did_in_the_presented_release():
    expected = rapt.attention(X, X, X, causal=True, alibi=SLOPES, softcap=2.0)
    with install(flash_attn_version="2.5.9"):

        def run(x):
            return flash_attn.flash_attn_func(x, x, x, 0.0, None, True, (-1, -1), SLOPES, softcap=2)

        assert_close(run(X), expected)
        assert_close(compiled(run)(X), expected)
        with pytest.raises(TypeError, match=r"2\.5\.9 takes at most 10 positional"):
            flash_attn.flash_attn_func(*[None] * 11)
