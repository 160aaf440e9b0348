"""Large NumPy inputs, which a program reads where they lie."""

import mmap
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.host.numpy_inputs import lend
from dy2st.ir import control, jaxprs, passes
from dy2st.ir.graph import Graph
from dy2st.ir.passes import lent_inputs
from dy2st.ir.passes.stoppable import stoppable
from tests.modes import PLATFORM, assert_same, on_the_cpu

ROWS, COLUMNS = 404, 331
RANDOM = np.random.default_rng(0)
whole = dy2st.to_static(full_graph=True)


def placed(values, offset):
    """A copy that starts `offset` bytes into a page, among NaNs."""
    memory = np.frombuffer(mmap.mmap(-1, values.nbytes + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 255
    array = memory[offset : offset + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def matrix(dtype=np.float64):
    return (RANDOM.normal(size=(ROWS, COLUMNS)) * 9).astype(dtype)


def products(a, x, y):
    return a @ x, y @ a, np.dot(a, x) @ a, a.sum(0), a[5, 3:9] * 2, a


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.int32])
def test_one_program_reads_an_array_wherever_it_starts(dtype):
    static = whole(products)
    at_the_end = -matrix(dtype).nbytes % mmap.PAGESIZE
    for offset in (16, 0, 8, 56, 3, at_the_end):
        a = placed(matrix(dtype), offset)
        args = a, a[0].copy(), a[:, 0].copy()
        results = static(*args)
        for result, expected in zip(results, products(*args), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-9, strict=True)
        assert results[-1] is a
    assert static.trace_count == 1


def walk(a, start):
    row, total = start[0], np.zeros(COLUMNS)
    for step in range(40):
        row = (row * 7 + step) % ROWS
        if a[row, -step] > 0:
            total += np.tanh(a[-row]) @ a[:COLUMNS, step] * a[row]
        while a[row, 3] > 9:
            row -= 1
    return total, row


def test_loops_and_branches_read_the_same_items():
    static = whole(walk)
    for offset, start in ((16, 3), (40, 200), (0, -9)):
        args = placed(matrix(), offset), np.array([start])
        assert_same(walk(*args), static(*args))


def test_a_search_that_may_never_end_reads_only_its_items():
    def search(table, wanted):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if table[middle] < wanted[0] else (low, middle)
        return low

    def search_twice(table, wanted):
        return [search(table, wanted) for _ in range(20)][-1] + int(table[:4].sum()) - 6

    table, static = placed(np.arange(100_000.0), 24), whole(search_twice)
    assert [static(table, np.array([x])) for x in (-1, 77.5, 1e9)] == [0, 78, 100_000]
    graph = stoppable(static._cache.jaxprs()[0])
    loans = lent_inputs.with_loans(graph, [var.aval.size == table.size for var in graph.invars])
    made = [e.outvars for e in jaxprs.equations(passes.finished(loans, passes.Use.RUN))]
    assert max(var.aval.size for results in made for var in results) <= 20


def test_a_loop_that_reads_rows_needs_no_copy_of_the_whole():
    def rows(a):
        return control.loop(
            lambda i, _, __, c: (True, [c[0] + a[i]], []), [jnp.zeros(COLUMNS)], jax.typeof(0), 7
        )

    graph = Graph.trace(rows, jax.typeof(matrix(np.float32)))
    finished = passes.finished(lent_inputs.with_loans(graph.jaxpr, [True]), passes.Use.RUN)
    assert max(var.aval.size for e in jaxprs.equations(finished) for var in e.outvars) <= COLUMNS


def test_memory_is_lent_only_from_the_pages_of_the_array():
    values = matrix()
    at_the_end = placed(values, -values.nbytes % mmap.PAGESIZE)
    assert not np.shares_memory(lend(at_the_end).memory, at_the_end)
    inside = placed(values, 16)
    assert np.shares_memory(lend(inside).memory, inside)


@on_the_cpu
def test_a_call_makes_no_copy_on_the_host():
    static, a = whole(lambda a, x: a @ x), placed(matrix(), 16)
    static(a, a[0].copy())
    tracemalloc.start()
    try:
        static(a, a[1].copy())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < a.nbytes / 10


def test_a_write_reaches_the_array_and_not_its_neighbours():
    def smooth(a):
        for _ in range(20):
            a[1:-1] = (a[:-2] + a[2:]) / 2
        return a[0] + 1

    expected = matrix()
    a, static = placed(expected, 16), whole(smooth)
    for _ in range(2):
        np.testing.assert_allclose(static(a), smooth(expected))
        np.testing.assert_allclose(a, expected)
    beside = lend(a).memory
    assert np.isnan(beside[:2]).all() and np.isnan(beside[2 + a.size :]).all()


def test_the_caller_may_refill_its_buffer_at_once():
    def slow(a):
        total = jnp.zeros(COLUMNS)
        for step in range(2000):
            total = total + jnp.sin(total) * 0 + jnp.asarray(a)[step % ROWS]
        return total, jnp.asarray(a)

    static, a = whole(slow), placed(matrix(np.float32), 0)
    results = []
    for value in (1, 2, 3):
        a[...] = value
        results.append(static(a))
        assert results[-1][0].is_ready() or PLATFORM != "cpu"  # Only the CPU borrows it.
    a[...] = 0
    assert [(t.min(), same.min()) for t, same in results] == [(2000, 1), (4000, 2), (6000, 3)]


def test_under_the_callers_jit_it_is_copied():
    static, a = whole(lambda a: (a * 2).sum()), placed(np.ones((ROWS, COLUMNS), np.float32), 16)
    assert static(a) == 2 * a.size
    assert jax.jit(lambda k: k + static(a))(1) == 2 * a.size + 1


@pytest.mark.parametrize(
    "function, gains",
    [(lambda a: a @ a[0], True), (lambda a: a * 2, True), (lambda a: a @ a, False)],
)
def test_a_huge_array_is_lent_only_if_xla_need_not_copy_it(function, gains):
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((4000, 4000), np.float32)).jaxpr
    assert lent_inputs.gains_from_a_loan(jaxpr, jaxpr.invars[0]) == gains
