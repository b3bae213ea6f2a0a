"""The call that reaches a case's kernel: on Rapt, on the oracle and on PyTorch's own kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import rapt
from on_gpu.cases import GRADIENTS, Case, Sizes
from on_gpu.machine import Machine, from_tests
from rapt import _native
from rapt._arrays import kind_of
from rapt._calls import ATTEND

PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_INT8_SCALE = 1 / 32  # A power of two, so that bfloat16 holds each value for the oracle.

Results = dict[str, torch.Tensor]  # The output as "out", or gradients as "q", "k" and "v".


class Form(NamedTuple):
    causal: bool = False
    page_size: int | None = None  # None for dense keys and values.
    has_int8_pages: bool = False


class Workload:
    def __init__(
        self, case: Case, sizes: Sizes, machine: Machine, form: Form | None = None
    ) -> None:
        form = form or (Form(page_size=16) if case.is_decoding else Form(causal=True))
        self._case, self._machine, self._form = case, machine, form
        torch.manual_seed(0)
        batch, heads, kv_heads, queries, keys = sizes
        normal = partial(torch.randn, dtype=torch.bfloat16, device=machine.place)
        q, self._grad_out = (normal(batch, queries, heads, case.head_size) for _ in range(2))
        k, v = (normal(batch, keys, kv_heads, case.head_size) for _ in range(2))
        if form.has_int8_pages:
            k, v = ((x / _INT8_SCALE).round().clamp(-127, 127) * _INT8_SCALE for x in (k, v))
        self._call: dict[str, Any] = {"q": q, "k": k, "v": v, "causal": form.causal}
        if "key_mask" in case.options:
            # As with padding on the left, most tiles are whole.
            positions = torch.arange(keys, device=machine.place).repeat(batch, 1)
            self._call["key_mask"] = positions >= 5
        if "alibi" in case.options:
            # With steeper slopes, the distant keys would have no weight for a check to see.
            self._call["alibi"] = torch.linspace(1, 2, heads, device=machine.place) / keys
        call = _paged(self._call, form.page_size, form.has_int8_pages) if form.page_size else None
        self._arguments = _each_tensor(machine.lend, call or self._call)
        if "blocks" in case.options:
            # It hides nothing, so the oracle need not know of it.
            self._arguments["mask"] = rapt.block_mask(lambda b, h, p, j: j >= 0, keys, keys)

    def bind(self) -> tuple[Callable[[], object], Callable[[], Results]]:
        """A function that queues Rapt's kernel, and one that reads its results.

        The results start as NaN, so an element that the kernel leaves out shows.
        """
        run: Callable[[], object]
        if self._case.kernel in GRADIENTS:
            results = {x: self._blank(self._call[x].shape) for x in GRADIENTS[self._case.kernel]}
            run = self._backward(results)
        else:
            results = {"out": self._blank(self._call["q"].shape)}
            attend: Any = rapt.attention_cached if self._form.page_size else rapt.attention
            run = partial(attend, **self._arguments, **results, backend=self._case.backend)

        def read() -> Results:
            rapt.check()
            return {name: self._machine.read(array) for name, array in results.items()}

        return run, read

    def check(self, results: Results) -> None:
        """Raises AssertionError unless the results meet the tests' bound around their oracle."""
        accuracy = from_tests("support.accuracy")
        call, results = (_each_tensor(torch.Tensor.cpu, x) for x in (self._call, results))
        if "out" in results:
            accuracy.Expectation(call).check_output(results["out"])
        else:
            upstream = from_tests("support.calls").Result(self._grad_out.cpu(), None)
            accuracy.GradientExpectation(call, upstream).check(results)

    def peer(self, name: str) -> Callable[[], Results]:
        """SDPA on one of its kernels, for a plain case. A causal one needs equal lengths.

        SDPA takes no pages, so it decodes from a dense cache. It cannot leave out a gradient, so a
        case of gradients gets its whole backward pass. Raises RuntimeError if the kernel refuses.
        """
        is_backward = self._case.kernel in GRADIENTS
        leaves = [self._call[x].detach().requires_grad_(is_backward) for x in "qkv"]
        q, k, v = (leaf.transpose(1, 2) for leaf in leaves)

        def forward() -> Results:
            with sdpa_kernel(PEERS[name]):
                causal = self._call["causal"]
                out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
            return {"out": out.transpose(1, 2)}

        out = forward()["out"]

        def backward() -> Results:
            gradients = torch.autograd.grad(out, leaves, self._grad_out, retain_graph=True)
            return dict(zip("qkv", gradients, strict=True))

        return backward if is_backward else forward

    def _blank(self, shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Any:
        place = self._machine.place
        return self._machine.lend(torch.full(shape, torch.nan, dtype=dtype, device=place))

    def _backward(self, gradients: dict[str, Any]) -> Callable[[], None]:
        """This goes beneath autograd, which the stand-in's arrays do not have."""
        call = {**self._arguments, "backend": self._case.backend}
        arguments = _native.Arguments(kind_of("q", call["q"]).lender, ATTEND, call["q"], call)
        out, _, statistics, *_ = _native.attend(arguments, saves=True)
        grad_out = self._machine.lend(self._grad_out)
        return lambda: _native.differentiate(
            arguments, out, statistics, grad_out, None, lambda key, *_: gradients.get(key),
            self._case.backend, False,
        )  # fmt: skip


def _each_tensor(convert: Callable[[torch.Tensor], Any], items: dict[str, Any]) -> dict[str, Any]:
    return {name: convert(x) if isinstance(x, torch.Tensor) else x for name, x in items.items()}


def _paged(call: dict[str, Any], page_size: int, is_int8: bool) -> dict[str, Any]:
    """The same call over shuffled pages, whose spare slots hold NaN, or 127 in int8."""
    arguments = dict(call)
    batch, keys, *head = call["k"].shape
    spare, place = -keys % page_size, call["k"].device
    order = torch.randperm(batch * (keys + spare) // page_size, device=place)
    for name in "kv":
        padded = torch.nn.functional.pad(
            arguments.pop(name), (0, 0, 0, 0, 0, spare), value=torch.nan
        )
        pages = padded.reshape(-1, page_size, *head)[order]
        if is_int8:
            pages = (pages / _INT8_SCALE).nan_to_num(127).to(torch.int8)
            arguments[f"{name}_scale"] = _INT8_SCALE
        arguments[f"{name}_cache"] = pages
    arguments["page_table"] = order.argsort().reshape(batch, -1).int()
    arguments["kv_lengths"] = torch.full((batch,), keys, dtype=torch.int32, device=place)
    return arguments
