"""Putting branches and loops into the graph, whatever their widths and the trace around them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from dy2st.ir import jaxprs, passes, paths
from dy2st.ir.arrays import cast, is_free, spec
from dy2st.ir.graph import Graph
from dy2st.ir.passes.loop_lowering import run_loop
from dy2st.ir.passes.selects import LONGEST_CHAIN
from dy2st.ir.primitives.loop import Loop

Trip = Callable[[Any, Any, Any, list[Any]], tuple[Any, Sequence[Any], Sequence[Any]]]
"""From the index, `going`, `first_run` and the carries, to whether another trip may follow, the
new carries and the rows. See `primitives/loop.py`."""

_BOOL = np.dtype(bool)


def switch(index: Any, arms: Sequence[Callable[[], list[Any]]], repeats: int = 1) -> list[Any]:
    """Run one of `arms`, whose results have the same types. `index` may be a boolean.

    `repeats` is how many like it follow one another. Under the user's own `grad` or `vmap`, the
    passes see each one alone.
    """
    if jaxprs.is_recording():
        recorded = [functools.partial(jaxprs.call_recording, arm) for arm in arms]
        return _cond(paths.marked(index), recorded)
    graph = Graph.trace(lambda: switch(index, arms))
    return graph() if repeats < LONGEST_CHAIN else graph(use=passes.Use.REPEATED)


def _cond(index: Any, functions: Sequence[Callable[[], list[Any]]]) -> list[Any]:
    if index.dtype == bool:
        return list(lax.cond(index, functions[1], functions[0]))
    return list(lax.switch(cast(index, np.int32, False), functions))


def loop(
    trip: Trip,
    carries: Sequence[Any],
    index_type: jaxprs.ArrayType,
    count: Any = None,
    enters: Any = True,
) -> list[Any]:
    """Give the last carries, and then each row stacked over the trips.

    `count` is a Python integer, a free size, a traced integer or None. Rows need one of the first
    two. `trip` is traced once, and must keep the types of the carries.
    """
    if not jaxprs.is_recording():
        return Graph.trace(lambda: loop(trip, carries, index_type, count, enters))()

    def flat(index: Any, going: Any, first_run: Any, *values: Any) -> list[Any]:
        again, new, rows = trip(index, going, first_run, list(values))
        return [again, *new, *rows]

    flag = spec((), _BOOL)
    body = Graph.trace(flat, index_type, flag, flag, *map(jax.typeof, carries))
    length = count if type(count) is int or is_free(count) else None
    count = None if count is None else cast(count, index_type.dtype, index_type.weak_type)
    enters = enters if enters is True else cast(enters, _BOOL, False)
    node = Loop(body.jaxpr, enters, count, body.constants, carries, length)
    if any(map(jaxprs.is_ref, body.jaxpr.invars)):  # A node cannot hold a mutable array.
        finished = passes.finished(body.jaxpr)
        node = Loop(finished, enters, count, body.constants, carries, length)
        return run_loop(node, enters is True)
    return node.bind()
