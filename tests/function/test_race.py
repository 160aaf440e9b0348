"""With default options, the original runs where it is faster. The clock here is made up."""

import functools
import heapq
import itertools
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st.function import race, retracing, shortcut
from dy2st.function.splitting import Splitter
from tests.modes import Box, assert_same


def product(a, x):
    x += 1
    return a @ x


def timed(monkeypatch, ours, original):
    """The seconds that each way takes: a number, or one for each heat with the last repeated."""
    ours, original = (
        itertools.chain(heats, itertools.repeat(heats[-1]))
        for heats in map(np.atleast_1d, (ours, original))
    )
    turns, run, now = [], race._run, [0.0]

    def run_original(*args):
        turns[-1] = "original"
        return run(*args)

    def clock():
        if sys._getframe(1).f_locals["self"].is_warm:
            if "result" not in sys._getframe(1).f_locals:
                turns.append("program")
            else:
                now[0] += next(ours if turns[-1] == "program" else original)
        return now[0]

    monkeypatch.setattr(race, "_run", run_original)
    monkeypatch.setattr(race, "clock", clock)
    return turns


@pytest.mark.parametrize(("ours", "loses"), [(5.0, True), (1.1, True), (0.9, False), (0.1, False)])
def test_the_faster_way_is_kept(monkeypatch, ours, loses):
    timed(monkeypatch, ours, 1.0)
    f, a, x = dy2st.to_static(product), np.eye(2), np.zeros(2)
    assert [f(a, x)[0] for _ in range(12)] == list(range(1, 13))
    assert ("NumPy is faster" in f.explain()) == loses
    assert f(np.eye(3), np.zeros(3)).shape == (3,) and f.trace_count == 2


def test_one_unlucky_run_of_the_original_does_not_decide(monkeypatch):
    timed(monkeypatch, 3.0, [30.0, 1.0])
    f, a, x = dy2st.to_static(product), np.eye(2), np.zeros(2)
    assert [f(a, x)[0] for _ in range(12)] == list(range(1, 13))
    assert "NumPy is faster" in f.explain()


def test_the_original_gets_time_to_warm_its_memory(monkeypatch):
    timed(monkeypatch, 0.01, [0.09, 0.07, 0.08, 0.07, 0.08, 0.07, 0.002])
    f, a = dy2st.to_static(lambda a: a[0] * 2), np.ones((2**11, 2**11))
    assert [f(a)[0] for _ in range(14)] == [2] * 14
    assert "NumPy is faster" in f.explain()


def test_each_way_has_several_turns_in_a_row(monkeypatch):
    turns = timed(monkeypatch, 1.2, 1.0)
    f = dy2st.to_static(product)
    for _ in range(20):
        f(np.eye(2), np.zeros(2))
    assert [len([*run]) for _, run in itertools.groupby(turns)] == [2, 3, 2, 2]


def root(a):
    x = a
    for _ in range(30):
        x = (x + a / x) / 2
    return x


def test_a_program_on_pythons_numbers_alone_can_lose(monkeypatch):
    timed(monkeypatch, 5.0, 1.0)
    f, numbers = dy2st.to_static(root), [n + 0.5 for n in range(9)]
    assert [*map(f, numbers)] == [*map(root, numbers)] and "Python is faster" in f.explain()


@pytest.mark.parametrize(
    ("function", "loses"),
    [
        (lambda x: np.sort(np.asarray(x)), True),
        (lambda x: jnp.tanh(np.sort(np.asarray(x))) * 2, True),
        (lambda x: jnp.tanh(np.sort(np.asarray(x))) * 2 + jnp.cos(x) - 1, False),
        (lambda x: jax.nn.softmax(np.sort(np.asarray(x))), False),
        (lambda x: jnp.sort(x), False),
    ],
)
def test_a_program_that_takes_jax_arrays_can_lose_to_numpy(monkeypatch, function, loses):
    timed(monkeypatch, 5.0, 1.0)
    f, x = dy2st.to_static(function), jnp.array([3.0, 1.0, 2.0])
    for _ in range(9):
        assert_same(function(x), f(x))
    assert ("NumPy is faster" in f.explain()) == loses


def test_a_loser_still_serves_transformations_and_other_shapes(monkeypatch):
    timed(monkeypatch, 5.0, 1.0)
    f, flag = dy2st.to_static(lambda flag, x, y: x if flag else y), jnp.array(True)
    assert [f(flag, flag, ~flag) for _ in range(9)] == [True] * 9 and "is faster" in f.explain()
    assert not jax.jit(f)(~flag, flag, ~flag)
    assert f(flag, flag[None], flag[None]).shape == (1,) and f.trace_count == 2


def test_a_loser_with_many_guards_is_seldom_checked(monkeypatch):
    timed(monkeypatch, 5.0, 1.0)
    monkeypatch.setattr(shortcut, "clock", functools.partial(next, itertools.count(0, 0.001)))
    f = dy2st.to_static(lambda items: sum(item * item for item in items))
    assert [f([n + 0.5] * 100) for n in range(40)] == [100 * (n + 0.5) ** 2 for n in range(40)]
    assert f._cache.eager_calls >= 25 and f([jnp.ones(2)]).tolist() == [1, 1]


def long_loop(a, x):
    for _ in range(1000):
        x = a @ x
    return x


def until_small(a, x):
    x = x + 9
    while x[0] > 1:
        x = a @ x / 2
    return x


def sorting_until_small(a, x):
    x = x + 9
    for _ in range(10**9):
        if x[0] <= 1:
            break
        x = x[np.argsort(x)] / 2
    return x


@pytest.mark.parametrize(("function", "size"), [(until_small, 400), (sorting_until_small, 40)])
def test_a_while_can_lose_by_large_products_or_calls_to_the_host(monkeypatch, function, size):
    timed(monkeypatch, 5.0, 1.0)
    f = dy2st.to_static(function)
    assert [f(np.eye(size), np.zeros(size))[0] for _ in range(9)] == [9 / 16] * 9
    assert "NumPy is faster" in f.explain()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda n: n,
        lambda n: (n, 1),
        lambda n: [n, n],
        lambda n: [(n, "a", [n])] * 2,
        lambda n: [(n,), (n, n)],
        lambda n: {"all": [(None, n)], "one": n},
    ],
)
def test_numbers_have_the_same_type_whichever_way_wins(monkeypatch, wrap):
    timed(monkeypatch, 5.0, 1.0)
    f = dy2st.to_static(lambda x: wrap(float(x @ x)))
    results = [f(np.full(2, float(n))) for n in range(9)]
    assert results == [wrap(2.0 * n * n) for n in range(9)] and "NumPy is faster" in f.explain()
    assert len({tuple(map(type, jax.tree.leaves(result))) for result in results}) == 1


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (product, {"full_graph": True}),
        (lambda a, x: jnp.dot(a, x), {}),
        (long_loop, {}),
        (until_small, {}),
    ],
)
def test_some_programs_never_give_way(monkeypatch, function, options):
    timed(monkeypatch, 1e-5, 1e-8)
    f = dy2st.to_static(function, **options)
    for _ in range(9):
        f(np.eye(2), np.zeros(2))
    assert "NumPy is faster" not in f.explain()


def test_a_list_of_the_callers_is_not_given_other_numbers(monkeypatch):
    def logged(x, log):
        log[0] = float(x @ x)
        return log

    timed(monkeypatch, 5.0, 1.0)
    f, log = dy2st.to_static(logged), [0.0, 0.5]
    assert [f(np.ones(2), log)[0] for _ in range(9)] == [2] * 9 and type(log[1]) is float


def test_tuples_and_constants_in_a_result_stay_as_they_are(monkeypatch):
    def best(x, state):
        state.best = float(x[0]), 1
        return state.best

    timed(monkeypatch, 5.0, 1.0)
    f, state, started = dy2st.to_static(best), Box(best=None), time.gmtime(0)
    assert all(f(np.ones(2), state) is state.best for _ in range(9))
    g = dy2st.to_static(lambda x: {"loss": (float(x[0]), 1), "steps": 3, "started": started})
    reports = [g(np.ones(2)) for _ in range(9)]
    assert all(type(r["steps"]) is int and r["started"] is started for r in reports)


def distinct(x):
    seen = set()
    for item in x:
        seen.add(int(item))
    return len(seen)


def smallest(x):
    heap = []
    for item in x:
        heapq.heappush(heap, float(item))
    return heapq.heappop(heap)


@pytest.mark.parametrize("function", [distinct, smallest])
def test_a_program_with_its_own_form_of_a_container_is_timed(monkeypatch, function):
    timed(monkeypatch, 1e-4, 1e-5)
    f, x = dy2st.to_static(function), np.arange(3.0, 300) % 50
    assert [f(x) for _ in range(9)] == [function(x)] * 9 and "NumPy is faster" in f.explain()


@pytest.mark.parametrize(("rows", "goes_first"), [(2, False), (2**11, True)])
def test_the_original_goes_first_where_the_inputs_are_long_to_copy(rows, goes_first):
    f, a = dy2st.to_static(lambda a: a[0] * 2), np.ones((rows, 2**10))
    with mock.patch.object(race, "_run", wraps=race._run) as original:
        assert [f(a)[0], f(a)[0]] == [2, 2] and original.call_count == goes_first
        assert f(a)[0] == 2 and (original.call_count == 2) == goes_first


def test_large_products_are_timed_twice_before_blas_has_run():
    f, a = dy2st.to_static(lambda a: a @ a[:, :64]), np.ones((1200, 1200))
    with mock.patch.object(race, "_run", wraps=race._run) as original:
        assert [f(a)[0, 0] for _ in range(3)] == [1200] * 3 and not original.called
        assert f(a)[0, 0] == 1200 and original.called


def test_a_result_that_is_no_pytree_is_timed_too(monkeypatch):
    def described(x):
        found = {0: x * 2, "all": []}
        found["all"].append(found)
        return found

    timed(monkeypatch, 5.0, 1.0)
    f = dy2st.to_static(described)
    results = [f(np.full(2, n)) for n in range(9)]
    assert [(r[0][0], r["all"][0] is r) for r in results] == [(2 * n, True) for n in range(9)]
    assert "NumPy is faster" in f.explain()


def test_a_program_that_only_gives_numpy_arrays_can_lose(monkeypatch):
    timed(monkeypatch, 5.0, 1.0)
    f = dy2st.to_static(lambda size: np.ones(size) * 2)
    assert [f(3).sum() for _ in range(9)] == [6] * 9 and "NumPy is faster" in f.explain()


def smoothed(x, state):
    state.stamps.append(time.time())
    for _ in range(50):
        x = x * 0.5 + state.level
    state.level = state.level + x
    return x


@pytest.fixture
def clock_of_calls(monkeypatch):
    """Each call of a Python function takes a second, and nothing else takes any time."""
    calls, profiler = [0], sys.getprofile()

    def count(frame, event, arg):
        calls[0] += event == "call"

    monkeypatch.setattr(race, "clock", lambda: calls[0])
    yield lambda: sys.setprofile(count)
    sys.setprofile(profiler)


def test_a_piece_is_timed_against_the_code_that_would_replace_it(clock_of_calls):
    f, x = dy2st.to_static(smoothed), np.ones(2)
    ours, eager = (Box(stamps=[], level=np.ones(2)) for _ in range(2))
    with pytest.warns(dy2st.FallbackWarning):
        np.testing.assert_allclose(f(x, ours), smoothed(x, eager))
    clock_of_calls()
    for _ in range(9):
        np.testing.assert_allclose(f(x, ours), smoothed(x, eager))
    np.testing.assert_allclose(ours.level, eager.level)
    assert len(ours.stamps) == 10 and "NumPy is faster" in f.explain()


def test_a_piece_that_is_being_timed_leaves_other_shapes_to_another_program(monkeypatch):
    timed(monkeypatch, 5.0, 1.0)
    f, state = dy2st.to_static(smoothed), Box(stamps=[], level=np.ones(2))
    with pytest.warns(dy2st.FallbackWarning):
        f(np.ones(2), state), f(np.ones(2), state)
    traces = f.trace_count
    assert f(np.ones((3, 2)), state).shape == (3, 2) and f.trace_count == traces + 1


def stamped(x, settings):
    if settings.is_timed:
        settings.stamps.append(time.time())
    return x * 2


@pytest.fixture
def refused(monkeypatch):
    """A function whose calls have compiled nothing, and its settings. Each takes 1 ms."""
    monkeypatch.setattr(shortcut, "clock", functools.partial(next, itertools.count(0, 0.001)))
    f, settings = dy2st.to_static(stamped), Box(is_timed=True, stamps=[])
    with pytest.warns(dy2st.FallbackWarning):
        for _ in range(shortcut.FIRST_STREAK):
            f(np.ones(2), settings)
    return f, settings


def test_calls_that_compile_nothing_are_seldom_checked(refused):
    f, settings = refused
    with mock.patch.object(Splitter, "call", autospec=True, side_effect=Splitter.call) as split:
        results = [f(np.full(2, float(n)), settings)[0] for n in range(32)]
    assert results == list(range(0, 64, 2)) and split.call_count == 2
    assert len(settings.stamps) == 32 + shortcut.FIRST_STREAK


def test_calls_whose_checks_are_slow_are_checked_more_seldom(refused, monkeypatch):
    f, settings = refused
    with mock.patch.object(Splitter, "call", autospec=True, side_effect=Splitter.call) as split:
        ticks = itertools.count(0, 0.0001)
        monkeypatch.setattr(shortcut, "clock", lambda: next(ticks) + split.call_count * 0.001)
        assert [f(np.ones(2), settings)[0] for _ in range(100)] == [2] * 100
    assert split.call_count == 1


def test_a_path_that_compiles_is_still_found(refused):
    f, settings = refused
    settings.is_timed = False
    assert [f(np.ones(2), settings)[0] for _ in range(16)] == [2] * 16 and f.trace_count == 1


def test_other_arguments_are_noticed_at_once(refused):
    f, settings = refused
    settings.is_timed = False
    assert f(jnp.ones(2), settings)[0] == 2 and f.trace_count == 1


def test_a_much_longer_call_ends_the_shortcut(refused, monkeypatch):
    f, settings = refused
    settings.is_timed = False
    monkeypatch.setattr(shortcut, "clock", functools.partial(next, itertools.count()))
    assert [f(np.ones(2), settings)[0] for _ in range(2)] == [2, 2] and f.trace_count == 1


def test_a_trace_leaves_the_attributes_of_an_object_as_fast_as_they_were():
    class Filter:
        def __init__(self):
            self.gain, self.level, self.name = 2.0, 1.0, "low"

    traced, looked_at = Filter(), Filter()
    assert dy2st.to_static(lambda f, x: x * f.gain)(traced, jnp.ones(())) == 2
    assert [*vars(traced).items()] == [*vars(looked_at).items()]
    own_keys = vars(Filter())
    own_keys.update([own_keys.popitem()])
    assert sys.getsizeof(vars(traced)) == sys.getsizeof(own_keys) != sys.getsizeof(vars(looked_at))


@pytest.mark.parametrize(("seconds", "traces"), [(0, 2), (5, 1)])
def test_a_slow_refusal_is_not_repeated_for_other_shapes(monkeypatch, seconds, traces):
    monkeypatch.setattr(retracing, "clock", functools.partial(next, itertools.count(0, seconds)))
    f, settings = dy2st.to_static(stamped), Box(is_timed=True, stamps=[])
    with pytest.warns(dy2st.FallbackWarning):
        assert [f(np.ones(size), settings).sum() for size in (2, 3, 4)] == [4, 6, 8]
    assert f.explain().count("runs in Python, with compiled pieces") == traces
