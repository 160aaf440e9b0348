"""Reductions and thin products of large inputs, which go by blocks of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dy2st.ir import jaxprs
from dy2st.ir.passes import row_blocks
from dy2st.ir.primitives.loop import loop_p
from tests.generated import row_blocks as generated
from tests.modes import on_the_cpu

COLUMNS = 500


def blocked(function, rows):
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((rows, COLUMNS), (COLUMNS,))]
    jaxpr, _ = jaxprs.record(lambda *args: jax.tree.leaves(function(*args)), types)
    return jaxprs.without_dead_code(row_blocks.in_row_blocks(jaxpr, jaxpr.invars[:1]))


def passes_in(jaxpr):
    return sum(equation.primitive is loop_p for equation in jaxpr.eqns)


@pytest.mark.parametrize("rows", [2000, 2003])
@pytest.mark.parametrize(
    "function, passes",
    [
        (lambda a, x: 2 * a @ x, 1),
        (lambda a, x: a.T @ jnp.tanh(a @ x), 1),
        (lambda a, x: (a @ x) @ a, 1),
        (lambda a, x: (a.sum(0), a.max(1), a.argmin(1), (a > 0).any()), 1),
        (lambda a, x: jnp.where(a > x, a, 0).mean(1), 1),
        (lambda a, x: ((a - a.mean()) ** 2).sum(), 2),
    ],
)
def test_nothing_as_large_as_the_input_is_made(function, passes, rows):
    jaxpr = blocked(function, rows)
    assert passes_in(jaxpr) == passes
    assert max(v.aval.size for e in jaxprs.equations(jaxpr) for v in e.outvars) < rows * COLUMNS / 4


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: a * 2,
        lambda a, x: a @ a.T,
        lambda a, x: jnp.sin(a).sum(),
        lambda a, x: a.astype(jnp.float16).argmax(0),
        lambda a, x: a @ (a @ (a @ (a @ x)[:COLUMNS])[:COLUMNS])[:COLUMNS],
    ],
)
def test_what_would_not_gain_is_left_to_xla(function):
    assert passes_in(blocked(function, 2000)) == 0


def test_a_value_that_is_used_again_is_not_computed_twice():
    def peaks(a, x):
        heights = jnp.exp(a * x)
        return heights == heights.max()

    names = [e.primitive.name for e in jaxprs.equations(blocked(peaks, 2000))]
    assert "dy2st_loop" in names and names.count("exp") == 1


@pytest.mark.parametrize("seed", range(8))
def test_generated_programs_agree(seed):
    assert not generated.difference(seed)


@on_the_cpu
def test_the_generated_programs_catch_a_wrong_total(monkeypatch):
    start = row_blocks._start
    monkeypatch.setattr(row_blocks, "_start", lambda result, _: start(result, "max"))
    assert any(map(generated.difference, range(40)))
