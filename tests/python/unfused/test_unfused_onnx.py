"""`torch.onnx.export` of a model that calls Rapt, run by ONNX Runtime at other lengths."""

import pytest
import torch
from torch.testing import assert_close

import rapt

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Model(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.table = attend, torch.nn.Parameter(torch.randn(4, 6))

    def forward(self, q, k, v, is_there):
        return self.attend(q, k, v, is_there, self.table)


def inputs(batch, queries, keys):
    k, v = (torch.randn(batch, keys, 2, 8) for _ in "kv")
    return torch.randn(batch, queries, 4, 8), k, v, torch.rand(batch, keys) < 0.7


def export(attend, **options):
    model, free = Model(attend).eval(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    options = options or {"dynamo": True, "dynamic_shapes": [free] * 4, "verbose": False}
    return model, torch.onnx.export(model, inputs(3, 5, 7), **options)


def many_options(q, k, v, is_there, table):
    hidden = ~is_there[..., None, None]
    out, lse = rapt.attention(
        q, k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, torch.inf), causal=True,
        window=(9, None), key_mask=is_there, softcap=3.0, alibi=[0.1, 0.2, 0.3, 0.4],
        mask=lambda b, h, p, j: (p + j) % 5 != 0, return_lse=True,
        score_mod=lambda s, b, h, p, j: s + table[h, (p - j).clamp(0, 5)],
    )  # fmt: skip
    return out, lse, rapt.attention(q, k, v, sinks=table[:, 0])


def test_a_model_runs_at_lengths_other_than_its_examples():
    model, program = export(many_options)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for sizes in ((3, 5, 7), (1, 1, 40), (2, 33, 20)):
        given = inputs(*sizes)
        feeds = {x.name: y.numpy() for x, y in zip(session.get_inputs(), given, strict=True)}
        results = tuple(map(torch.from_numpy, session.run(None, feeds)))
        assert_close(results, model(*given))


@pytest.mark.parametrize(
    ("attend", "words"),
    [
        (lambda q, k, v, *_: rapt.attention(q, k, v, dropout=0.1), "expected 0, as in evaluation"),
        (lambda q, k, v, *_: rapt.attention_cached(q, k, v, [1, 2, 3]), "expected rapt.attention"),
        (lambda q, k, v, *_: rapt.attention(q, k, v, softcap=-1.0), "softcap is -1"),
    ],
    ids=["dropout", "cache", "bad argument"],
)
def test_what_cannot_be_exported_says_what_to_do(attend, words):
    with pytest.raises(torch.onnx.OnnxExporterError, match=words):
        export(attend)


def test_the_older_exporter_points_to_the_newer():
    with pytest.raises(rapt.UnsupportedError, match="dynamo=True"):
        export(lambda q, k, v, *_: rapt.attention(q, k, v), dynamo=False, f="unused.onnx")
