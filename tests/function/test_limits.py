"""Past each limit, a refusal comes quickly. Up to sizes that real programs have, none does."""

import subprocess
import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.staging import regions as staged_regions
from tests.modes import Box, primitives

HEADER = """
import resource
resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
import jax.numpy as jnp, dy2st

visits = [0]

def deep(x, n):
    if x > n and n < 10_000:
        visits[0] += 1  # This keeps it from becoming a loop.
        return deep(x, n + 1) + 1
    return x

def endless_recursion(x):
    visits[0] += 1
    return 1 + endless_recursion(x - 1) if x > 0 else x

def branching_recursion(x):
    visits[0] += 1
    return x if x < 2 else branching_recursion(x - 1) + branching_recursion(x - 2)

def nesting(x):
    return deep(x, 0)

def python_trips(x):
    for _ in iter(lambda: 1, 0):
        pass

def stoppable_unrolled_loop(x):
    for step in ["1"] * 100_000:
        if x > float(step):
            break
        x = x + float(step)
    return x

MANY = [str(n) for n in range(1_000_000)]

def captured_state(x):
    return x * sum(len(text) for text in MANY)

def growing_list(x):
    rows = []
    while x > 0:
        rows.append(jnp.zeros((10_000, 10_000)) + x)
    return rows
"""
CASES = {
    "endless_recursion": "recursion",
    "branching_recursion": "recursion",
    "nesting": "recursion",
    "python_trips": "too-large",
    "stoppable_unrolled_loop": "too-large",
    "captured_state": "too-large",
    "growing_list": "too-large",
}
FOOTER = f"""
for name in {list(CASES)}:
    try:
        dy2st.to_static(globals()[name], full_graph=True)(jnp.array(1.0))
    except dy2st.ConversionError as error:
        print(str(error).partition("]")[0].rpartition("[")[2], flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_each_limit_is_refused_under_a_cap_on_time_and_memory(tmp_path):
    (tmp_path / "limits.py").write_text(HEADER + FOOTER)
    run = subprocess.run(
        [sys.executable, "limits.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout.split() == list(CASES.values()), run.stderr


def test_too_many_operations_are_refused(monkeypatch):
    monkeypatch.setattr(dy2st.runtime.foreign.library, "MAX_OPERATIONS", 100)

    def f(x):
        for name in "a" * 101:
            x = jnp.sin(x)
        return x

    with pytest.raises(dy2st.ConversionError, match="number of operations"):
        dy2st.to_static(f, full_graph=True)(jnp.array(1.0))


def test_deep_python_recursion_and_nested_branches_compile():
    def python_depth(x, n):
        return python_depth(x, n - 1) + 1 if n else x

    def staged_depth(x, n):
        return staged_depth(x, n - 1) + 1 if n and x > n else x

    for function, depth in ((python_depth, 300), (staged_depth, 40)):
        x = jnp.array(100.0)
        assert dy2st.to_static(function, full_graph=True)(x, depth) == function(x, depth)


def test_cycles_and_a_long_list_that_is_not_read_add_no_guards():
    @dy2st.to_static(full_graph=True)
    def f(model, x):
        model.parent.child.calls = x
        return x * model.w

    def guards(**extra):
        model = Box(w=jnp.array(2.0), **extra)
        model.parent = Box(child=model)
        static = dy2st.to_static(f.__wrapped__, full_graph=True)
        assert static(model, jnp.array(3.0)) == 6 and model.calls == 3
        return len(static._cache.entries[0].steps)

    assert guards(log=list(range(1_000_000))) == guards(log=[]) < 50


def test_too_many_branches_are_left_to_python_unless_the_graph_must_be_whole(monkeypatch):
    monkeypatch.setattr("dy2st.function.fallback.MOST_REGIONS", 12)
    monkeypatch.setattr("dy2st.function.pieces.MOST_REGIONS", 12)

    def clipped(x):
        for limit in "987654321":
            if x > int(limit):
                x = x - 2
        return x

    x = jnp.array(10)
    with pytest.warns(dy2st.FallbackWarning, match="number of branches and loops"):
        assert dy2st.to_static(clipped)(x) == clipped(x)
    assert dy2st.to_static(clipped, full_graph=True)(x) == clipped(x)


def test_an_unrolled_loop_that_is_heading_past_the_limit_is_given_up_early(monkeypatch):
    monkeypatch.setattr("dy2st.function.fallback.MOST_REGIONS", 400)
    monkeypatch.setattr("dy2st.function.pieces.MOST_REGIONS", 4)
    regions, count = [], staged_regions._count_region
    monkeypatch.setattr(staged_regions, "_count_region", lambda t: regions.append(1) or count(t))

    def strided(x, trips):
        for step in range(1, trips):
            if x[::step].sum() > 0:
                x = x - 1
        return x

    x = jnp.arange(4)
    with pytest.warns(dy2st.FallbackWarning, match="number of branches and loops"):
        assert dy2st.to_static(strided)(x, 300).tolist() == strided(x, 300).tolist()
    assert len(regions) < 100
    with warnings.catch_warnings(action="error"):
        assert dy2st.to_static(strided)(x, 60).tolist() == strided(x, 60).tolist()


def test_long_lists_of_numbers_are_compared_without_a_branch_for_each():
    static = dy2st.to_static(lambda x: (3.5 in list(x), list(x) == list(x + 0)), full_graph=True)
    assert static(np.arange(120.0)) == (False, True)
    assert "cond" not in primitives(static, np.arange(120.0))


def test_branches_that_are_nested_deeply_get_through_the_passes():
    def all_below(x, place=0):
        return place == len(x) or (jnp.sort(x)[place] < 200 and all_below(x, place + 1))

    limit = sys.getrecursionlimit()
    assert dy2st.to_static(all_below, full_graph=True)(jnp.arange(110.0))
    assert sys.getrecursionlimit() == limit
