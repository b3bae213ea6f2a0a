"""Turns Python mask and score functions into expressions, by calling them on stand-ins.

- `value` is the stand-in, and `tape` the list of operations that it writes to.
- `arithmetic`, `formulas`, `indexing`, `shapes` and `reductions` say what each operation writes.
- `trace` calls the function, and `traced` is what comes of it.
"""

from rapt._trace import arithmetic, formulas, indexing, reductions, shapes  # noqa: F401 (rules)
from rapt._trace.table import Table, table
from rapt._trace.trace import trace_mask, trace_score
from rapt._trace.traced import Traced, has_been_traced

__all__ = ["Table", "Traced", "has_been_traced", "table", "trace_mask", "trace_score"]
