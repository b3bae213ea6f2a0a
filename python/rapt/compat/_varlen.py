"""The functions of `torch.nn.attention.varlen`, which are flash-attn 2's under other names.

They take what any release of PyTorch does: 2.10 has `is_causal`, and 2.11 groups heads unasked.
"""

from typing import Any

from torch import Tensor

from rapt._calls import Call
from rapt.compat.flash_attn._attend import attend
from rapt.compat.flash_attn._storage import Storage
from rapt.compat.flash_attn._translate import add_scoring, mark_empty_rows, write_into

Result = Tensor | tuple[Tensor, Tensor]


def varlen_attn(
    query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None,
    max_q: int, max_k: int, is_causal: bool = False, return_aux: Any = None,
    *, scale: float | None = None, window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False, seqused_k: Tensor | None = None, block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Result:  # fmt: skip
    """The output or, if `return_aux.lse`, that and the lse, (H, query tokens)."""
    wants_lse = return_aux is not None and bool(return_aux.lse)
    call: Call = {"q": query, "k": key, "v": value, "return_lse": wants_lse}
    add_scoring(call, scale, is_causal, window_size, None)
    storage = Storage(cu_seq_q, cu_seq_k, None, seqused_k, None, block_table)
    out, lse = attend(call, storage, drop_in="varlen")
    return (out, mark_empty_rows(lse)) if wants_lse else out


def varlen_attn_out(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, cu_seq_q: Tensor,
    cu_seq_k: Tensor | None, max_q: int, max_k: int,
    *, return_aux: Any = None, scale: float | None = None, window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False, seqused_k: Tensor | None = None, block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Result:  # fmt: skip
    """`varlen_attn`, into `out`."""
    results = varlen_attn(
        query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, return_aux=return_aux, scale=scale,
        window_size=window_size, seqused_k=seqused_k, block_table=block_table,
    )  # fmt: skip
    if isinstance(results, Tensor):
        return write_into("out", out, results)
    return write_into("out", out, results[0]), results[1]
