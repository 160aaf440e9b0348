"""A large array that a loop writes to after a possible jump is not selected whole on each trip."""

from collections import deque
from typing import Any, NamedTuple

import jax.numpy as jnp
import pytest

import dy2st
from dy2st.ir import jaxprs
from dy2st.ir.passes import Use, finished
from tests.modes import Box, check_compiles

ROWS, WIDTH = 40, 2048


class Memory(NamedTuple):
    rows: Any
    count: Any


def in_a_list(xs):
    kept = []
    for x in xs:
        if x[0] < 0:
            continue
        kept.append(jnp.sin(x))
        if x[1] > 0.9:
            break
    return kept


def in_an_attribute(xs):
    box = Box(rows=jnp.zeros_like(xs), name="rows")
    for place, x in enumerate(xs):
        if x[0] < 0:
            continue
        box.rows = box.rows.at[place].set(jnp.sin(x))
    return vars(box)


def in_a_tuple(xs):
    memory = Memory(jnp.zeros_like(xs), jnp.int32(0))
    for x in xs:
        if x[0] < 0:
            continue
        memory = Memory(memory.rows.at[memory.count].set(jnp.sin(x)), memory.count + 1)
    return memory


def in_a_window(xs):
    window, total = deque(maxlen=3), 0
    for x in xs:
        if x[0] > 0:
            window.append(jnp.sin(x))
        total = total + len(window)
    return list(window), total


def inputs(shift):
    return jnp.sin(jnp.arange(ROWS * WIDTH, dtype="float32") + shift).reshape(ROWS, WIDTH)


@pytest.mark.parametrize("function", [in_a_list, in_an_attribute, in_a_tuple, in_a_window])
def test_no_select_is_of_all_the_rows(function):
    given = [inputs(0), inputs(1), -abs(inputs(2)), abs(inputs(3)) / 2]
    check_compiles(lambda static: [*map(static(function), given)])
    static = dy2st.to_static(function, full_graph=True)
    static(given[0])
    direct = finished(static._cache.entries[0].graph.jaxpr, Use.RUN_ON_CPU)
    selects = [e for e in jaxprs.equations(direct) if e.primitive.name == "select_n"]
    assert max((jaxprs.size_of(e.outvars[0]) for e in selects), default=0) <= 4 * WIDTH
