"""Turns Python mask and score functions into expressions, by calling them on stand-ins.

- `stand_in` is what a function is given. It holds a cell of `memory`, and that a `value`.
- `tape` is the list of operations that values write to.
- `arithmetic`, `formulas`, `indexing`, `shapes`, `reductions` and `writes` say what each operation
  writes, and `aten` does for those in which PyTorch's decompositions end.
- `source` reads the function's code, `trace` calls it, and `traced` is what comes of it.
"""

from rapt._trace import (  # noqa: F401 (rules)
    arithmetic,
    aten,
    formulas,
    indexing,
    reductions,
    shapes,
    writes,
)
from rapt._trace.table import Table, table
from rapt._trace.trace import trace_mask, trace_score
from rapt._trace.traced import Traced, has_been_traced

__all__ = ["Table", "Traced", "has_been_traced", "table", "trace_mask", "trace_score"]
