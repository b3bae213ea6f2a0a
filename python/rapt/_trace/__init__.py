"""Turns Python mask and score functions into expressions, by calling them on stand-ins.

- `stand_in` is what a function is given. It holds a cell of `memory`, and that a `value`.
- `tape` is the list of operations that values write to.
- `arithmetic`, `formulas`, `indexing`, `shapes`, `reductions` and `writes` say what each operation
  writes, and `aten` does for those in which PyTorch's decompositions end.
- `eager` calls the function, and `traced` is what comes of it.
- `trace` reuses a trace under a guard, which `guards` writes from what `bytecode` finds.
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
from rapt._trace.guards import trust
from rapt._trace.table import Table, table
from rapt._trace.trace import trace_mask, trace_score
from rapt._trace.traced import Traced, has_been_traced

__all__ = ["Table", "Traced", "has_been_traced", "table", "trace_mask", "trace_score", "trust"]
