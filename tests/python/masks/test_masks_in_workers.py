"""Block masks that a DataLoader's workers build, and the example that does so."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks
from torch.utils.data import DataLoader

import rapt
from support import accuracy
from support.calls import dense_call, run
from support.errors import assert_names

EXAMPLE = Path(__file__).parents[3] / "examples" / "masks_in_workers.py"

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*pin_memory.*accelerator"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]


def causal(b, h, p, j):
    return j <= p


class NotPadding:
    def __init__(self, tokens):
        self.tokens = tokens

    def __call__(self, b, h, p, j):
        return self.tokens[b, j] != 0


class InInterval:
    def __init__(self, intervals):
        self.intervals = intervals

    def __call__(self, b, h, p, j):
        return (j >= self.intervals[b, p, 0]) & (j < self.intervals[b, p, 1])


def tables_for(length):
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(5, (2, length), generator=generator)
    starts = torch.arange(length) // torch.tensor([[30], [75]]) * torch.tensor([[30], [75]])
    return tokens, torch.stack([starts, starts + 60], -1)


def function_for(length):
    tokens, intervals = tables_for(length)
    return and_masks(causal, NotPadding(tokens), InInterval(intervals))


def collate(lengths):
    """The mask is for the last length, and its tables for the first."""
    return {"mask": rapt.block_mask(function_for(lengths[0]), lengths[-1], lengths[-1], batch=2)}


def loader_of(batches, start):
    options = {"num_workers": 2, "multiprocessing_context": start, "pin_memory": True}
    return DataLoader(batches, batch_size=None, collate_fn=collate, **options)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_masks_of_callable_objects_come_from_workers_and_equal_the_oracle(start):
    run(dense_call((1, 4, 128, 32)))  # A fork then follows the use of threads.
    lengths = [40, 130, 77, 200]
    for length, batch in zip(lengths, loader_of([[n] for n in lengths], start), strict=True):
        call = dense_call((2, 2, length, 8))
        result = run(call | {"mask": batch["mask"].to("cpu")})
        accuracy.Expectation(call | {"mask": function_for(length)}).check(result)


def test_a_short_table_in_a_worker_is_an_index_error_with_the_index_and_the_shape():
    with pytest.raises(IndexError) as raised:
        list(loader_of([[100, 101]], "fork"))
    assert isinstance(raised.value, rapt.TableIndexError)
    message = str(raised.value).rpartition("TableIndexError")[2]
    assert_names(message, 100)
    assert re.search(r"\(2, 100(, 2)?\)", message)


def test_objects_give_the_very_mask_that_plain_functions_do():
    tokens, intervals = tables_for(130)
    plain = and_masks(
        lambda b, h, p, j: j <= p,
        lambda b, h, p, j: tokens[b, j] != 0,
        lambda b, h, p, j: (j >= intervals[b, p, 0]) & (j < intervals[b, p, 1]),
    )
    assert collate([130])["mask"] == rapt.block_mask(plain, 130, 130, batch=2)


def test_the_example_draws_each_mask_and_attends_with_it(monkeypatch, capsys):
    arguments = ["--batches=2", "--longest=120", "--start=fork"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert len(set(re.findall(r"^BlockMask\(q_len=(\d+)", output, re.MULTILINE))) == 2
    assert "░░" in output
    assert output.count("Largest difference from dense attention") == 2
