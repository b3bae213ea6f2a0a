"""A few small calls that reach each kind of GPU kernel, for compute-sanitizer to watch.

Each result is compared with the CPU's reference, so that no tool passes on kernels that did
nothing. The sizes leave partial tiles, which is where a kernel strays.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import rapt

BACKENDS = {"cpu": ["cpu-generic"], "cuda": ["cuda-sm80", "cuda-generic"]}
# Of the largest value. This only has to tell attention from garbage; the tests judge accuracy.
TOLERANCE = 0.02

Results = list[torch.Tensor]
Case = Callable[[str], Results]


def normal(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape).half().to(device)


def indices(device: str, values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32).to(device)


def train(attend: Callable[..., torch.Tensor], *leaves: torch.Tensor) -> Results:
    out = attend(*(leaf.requires_grad_() for leaf in leaves))
    if not torch.is_grad_enabled():
        return [out]
    return [out, *torch.autograd.grad(out, leaves, normal(str(out.device), *out.shape))]


def grouped(device: str) -> Results:
    q, k, v = (normal(device, 1, *sizes, 128) for sizes in ((131, 4), (197, 2), (197, 2)))
    return train(partial(rapt.attention, causal=True), q, k, v)


def biased_with_dropout(device: str) -> Results:
    return train(
        lambda q, k, v, bias: rapt.attention(q, k, v, bias=bias, dropout=0.25, seed=1),
        *(normal(device, 2, 70, 1, 40) for _ in range(3)),
        normal(device, 70, 70),
    )


def biased_deterministically(device: str) -> Results:
    """The bias's gradient then takes two other kernels, and a workspace."""
    torch.use_deterministic_algorithms(True)
    try:
        return biased_with_dropout(device)
    finally:
        torch.use_deterministic_algorithms(False)


def second_order(device: str) -> Results:
    """A gradient penalty runs both tangent passes."""
    leaves = [normal(device, 1, *sizes, 64) for sizes in ((83, 2), (101, 1), (101, 1))]
    out = rapt.attention(*(leaf.requires_grad_() for leaf in leaves), causal=True)
    if not torch.is_grad_enabled():
        return [out]
    gradients = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
    return list(torch.autograd.grad(gradients, leaves, [normal(device, *x.shape) for x in leaves]))


def with_functions(device: str) -> Results:
    slopes = torch.tensor([0.01, 0.02]).to(device)
    attend = partial(
        rapt.attention,
        mask=rapt.block_mask(lambda b, h, p, j: abs(p - j) < 50, 200, 200).to(device),
        score_mod=lambda score, b, h, p, j: score + slopes[h] * (j - p),
    )
    return train(attend, *(normal(device, 1, 200, 2, 64) for _ in range(3)))


def packed(device: str) -> Results:
    offsets = indices(device, [0, 1, 1, 68, 101])
    return train(
        lambda q, k, v: rapt.attention_packed(q, k, v, offsets, offsets, window=(20, 0)),
        *(normal(device, 101, 2, 64) for _ in range(3)),
    )


def paged_decoding(device: str) -> Results:
    """The first sequence is long enough for its keys to be split."""
    pages, page_size = 300, 16
    order = torch.randperm(pages).tolist()
    table = [order[1:], order[:1] + [-1] * (pages - 2)]
    lengths = [(pages - 1) * page_size - 3, 5]
    slots = [[order[-1] * page_size + page_size - 4], [order[0] * page_size + 4]]
    k_cache, v_cache = (normal(device, pages, page_size, 1, 128) for _ in range(2))
    k, v = (normal(device, 2, 1, 1, 128) for _ in range(2))
    rapt.write_cache(k_cache, v_cache, k, v, indices(device, slots))
    q, page_table = normal(device, 2, 1, 4, 128), indices(device, table)
    out = rapt.attention_cached(
        q, k_cache, v_cache, indices(device, lengths), page_table=page_table
    )
    return [out, k_cache, v_cache]


def drafts(device: str) -> Results:
    """Several new tokens of a large group meet split keys, which are widened from float8."""
    k_cache, v_cache = (normal("cpu", 1, 2100, 1, 128).to(torch.float8_e4m3fn) for _ in range(2))
    cache = k_cache.to(device), v_cache.to(device), indices(device, [2077])
    options: dict[str, Any] = {"k_scale": 1.0, "v_scale": 1.0, "causal": True}
    return [rapt.attention_cached(normal(device, 1, n, 8, 128), *cache, **options) for n in (3, 13)]


def wide_with_sinks(device: str) -> Results:
    ids = indices(device, [0] * 30 + [1] * 45)
    return train(
        lambda q, k, v, sinks: rapt.attention(
            q, k, v, mask=lambda b, h, p, j: ids[p] == ids[j], sinks=sinks
        ),
        *(normal(device, 1, 75, 1, 256).bfloat16() for _ in range(3)),
        normal(device, 1).float(),
    )


def quantised(device: str) -> Results:
    """Its tiles are widened in shared memory, between barriers of their own."""
    k_cache, v_cache = ((normal(device, 2, 300, 1, 64) * 20).to(torch.int8) for _ in range(2))
    q, offsets = normal(device, 71, 1, 64), indices(device, [0, 70, 71])
    lengths = indices(device, [130, 300])
    scales: dict[str, Any] = {"k_scale": 0.05, "v_scale": 0.05}
    return [rapt.attention_cached(q, k_cache, v_cache, lengths, cu_seqlens_q=offsets, **scales)]


def bad_indices(device: str) -> Results:
    """Each call points far outside its arrays, and must raise. The result says which did."""
    far = 1 << 30
    q, cache, table = normal(device, 1, 1, 1, 64), normal(device, 2, 16, 1, 64), normal(device, 3)
    offsets, pages = indices(device, [0, far]), indices(device, [[0, far]])
    calls: list[Callable[[], object]] = [
        lambda: rapt.attention_packed(cache[0], cache[0], cache[0], offsets, offsets),
        lambda: rapt.attention_cached(q, cache, cache, indices(device, [20]), page_table=pages),
        lambda: rapt.attention_cached(q, cache, cache, indices(device, [far]), page_table=pages),
        lambda: rapt.write_cache(cache, cache.clone(), q, q, indices(device, [[far]])),
        lambda: rapt.attention(q, q, q, score_mod=lambda s, b, h, p, j: s + table[j + far]),
    ]
    raised = torch.zeros(len(calls))
    for number, call in enumerate(calls):
        try:
            call()
            rapt.check()
        except (rapt.ArgumentError, IndexError):
            raised[number] = 1
    return [raised]


def merged(device: str) -> Results:
    outputs = [normal(device, 1, 9, 2, 40) for _ in range(3)]
    return list(rapt.merge(outputs, [torch.randn(1, 2, 9).to(device) for _ in outputs]))


def weighed(device: str) -> Results:
    q, k = normal(device, 1, 131, 4, 64), normal(device, 1, 197, 2, 64)
    return [
        rapt.weights(q, k, rows=slice(None, None, -2), heads=[3, 0], window=(40, 0)),
        rapt.key_weights(q, k, window=(40, 0)),
    ]


CASES = (
    grouped,
    biased_with_dropout,
    biased_deterministically,
    second_order,
    with_functions,
    packed,
    paged_decoding,
    drafts,
    wide_with_sinks,
    quantised,
    bad_indices,
    merged,
    weighed,
)


def run(case: Case, device: str, backend: str) -> Results:
    torch.default_generator.manual_seed(0)
    with rapt.use_backend(backend):
        return [result.detach().cpu().float() for result in case(device)]


def faults(device: str, backends: list[str], cases: Sequence[Case]) -> Iterator[str]:
    for case in cases:
        expected = run(case, "cpu", "reference")
        for backend in backends:
            print(f"{case.__name__} on {backend}", flush=True)
            pairs = zip(run(case, device, backend), expected, strict=True)
            for number, (actual, exact) in enumerate(pairs):
                error = (actual - exact).abs().max()
                if not error <= TOLERANCE * exact.abs().max():
                    yield f"{case.__name__} on {backend}: result {number} is off by {error:.2g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=BACKENDS, default="cuda")
    parser.add_argument("--backend", action="append", help="in place of the device's usual ones")
    parser.add_argument("--no-grad", action="store_true", help="leave out the backward pass")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    arguments = parser.parse_args()
    index, count = arguments.shard
    if not 0 <= index < count:
        parser.error(f"--shard is {index} of {count}; expected an index from 0, below the count")
    backends = arguments.backend or BACKENDS[arguments.device]
    with torch.set_grad_enabled(not arguments.no_grad):
        found = list(faults(arguments.device, backends, CASES[index::count]))
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
