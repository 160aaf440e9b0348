"""Turning a graph on bounded arrays into one on buffers of fixed shapes.

A bounded array has a `Size` in its shape. Its buffer has the most *room* that each such axis can
need, and what lies past its run-time length is *padding*, which may hold anything, NaN included.
There is one rule for each primitive, and each keeps two promises:

- Where items meet (a sum, a product of matrices), the padding is first *filled* with a value that
  does not count.
- Where real items flow into padding (a broadcast, a gather), the result is *sealed*: no derivative
  passes through its padding. XLA removes the seal from the forward computation.

The items of `x[mask]` stay *scattered* where they were in `x`, with the mask to say which count,
until an operation depends on their positions. So a masked loss moves no data.
"""

from dy2st.ir.graph import Graph
from dy2st.ir.passes.padding import (
    arithmetic,
    derivative_rules,
    indexing,
    layout,
    nested,
    sources,
    windows,
)
from dy2st.ir.passes.padding.interpreter import pad_graph
from dy2st.ir.passes.padding.lengths import Undefined
from dy2st.ir.passes.padding.step import NoRule

__all__ = ["NoRule", "Undefined", "padded"]

_RULES = {
    name: rule
    for family in (arithmetic, derivative_rules, indexing, layout, nested, sources, windows)
    for name, rule in family.rules.items()
}


def padded(graph: Graph, is_root: bool = True) -> Graph:
    """The graph with a buffer for each bounded output. Its inputs must have fixed shapes.

    Unless `is_root`, it may use arrays and sizes of the current trace, and then closes over their
    buffers and values instead.
    """
    return pad_graph(graph, _RULES, is_root)
