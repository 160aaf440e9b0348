"""A library is one file and its registration."""

import os.path
import time

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.experimental.compilation_cache import compilation_cache

import dy2st
from dy2st.runtime.foreign import sized_calls
from dy2st.state import libraries
from dy2st.state.adapters.base import Adapter
from dy2st.state.provenance import describe
from tests.modes import check_compiles, check_falls_back

TALLIES = """
import weakref

_totals = weakref.WeakKeyDictionary()  # No trace could find these by itself.
options = {"weight": 1.0}
beeps = []

class Tally:
    def __init__(self):
        _totals[self] = 0.0

def add(tally, x):
    _totals[tally] = _totals[tally] + options["weight"] * x
    return _totals[tally]

def beep():
    beeps.append(1)
"""


@pytest.fixture
def tallies(load_module, monkeypatch):
    module = load_module(TALLIES)

    class TallyAdapter(Adapter):
        def read(self, obj):
            return {"total": module._totals[obj]}

        def create(self, layout, contents):
            self.write(tally := layout(), contents)
            return tally

        def write(self, obj, contents):
            module._totals[obj] = contents.get("total")

        def put(self, obj, key, value):
            module._totals[obj] = value

    class Tallies(libraries.ArrayLibrary):
        packages = (module.__name__,)
        impure = ("beep",)

        def adapter(self, cls):
            return TallyAdapter() if issubclass(cls, module.Tally) else None

        def settings(self):
            return lambda: module.options["weight"]

    libraries.register(record := Tallies())
    yield module
    libraries.ALL.remove(record)
    del libraries.BY_PACKAGE[module.__name__]


def test_its_adapter_carries_its_state_through_a_branch(tallies):
    def scenario(static):
        tally = tallies.Tally()

        @static
        def add_if_positive(x):
            if x > 0:
                tallies.add(tally, x)

        for x in (1.0, -5.0, 2.0):
            add_if_positive(jnp.array(x))
        return tallies.add(tally, jnp.array(0.0))

    check_compiles(scenario)


def test_its_settings_are_part_of_the_key(tallies):
    add = dy2st.to_static(lambda tally, x: tallies.add(tally, x), full_graph=True)
    assert add(tallies.Tally(), jnp.array(2.0)) == 2
    tallies.options["weight"] = 3.0
    assert add(tallies.Tally(), jnp.array(2.0)) == 6


def test_its_impure_functions_run_on_each_call(tallies):
    def scenario(static):
        tallies.beeps.clear()
        noisy = static(lambda x: (tallies.beep(), x + 1)[1])
        return noisy(jnp.ones(2)), noisy(jnp.ones(2)), len(tallies.beeps)

    check_falls_back(scenario)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (np.linalg.inv, "numpy.linalg.inv()"),
        (scipy.special.erf, "scipy.special.erf()"),
        (np.ndarray.sort, "numpy.ndarray.sort()"),
        (np.add.outer, "numpy.ufunc.outer()"),
        (jnp.nonzero, "jax.numpy.nonzero()"),
        (os.path.exists, "os.path.exists()"),
        (os.getcwd, "os.getcwd()"),
        (time.time, "time.time()"),
        ([].sort, "list.sort()"),
        (sorted, "sorted()"),
    ],
)
def test_messages_use_the_name_that_a_user_would_write(function, name):
    assert describe(function) == name


def test_the_record_of_jax_finds_its_functions_where_it_expects_them():
    record = libraries.BY_PACKAGE["jax"]
    outside = jax.profiler.start_trace, jax.distributed.initialize, jax.monitoring.record_event
    assert not any(map(record.is_pure, (*outside, compilation_cache.set_cache_dir)))
    assert not any(map(record.computes, (jax.tree.map, jax.tree_util.tree_leaves)))
    assert record.is_pure(jax.lax.scan) and record.computes(jax.lax.scan)
    housekeepers = jax.devices, jax.extend.backend.get_compile_options
    assert all(record.is_housekeeping(function.__module__) for function in housekeepers)


def test_a_slip_of_our_own_is_not_taken_for_the_users_error(monkeypatch):
    slip = eval("lambda value: value.missing", {"__name__": sized_calls.__name__})
    monkeypatch.setattr(sized_calls, "_holds_integer", slip)

    def scenario(static):
        @static
        def ones(count):
            try:
                return jnp.eye(count.sum())
            except AttributeError:
                return None

        return ones(jnp.array([1, 2]))

    check_falls_back(scenario)


def test_a_stub_for_a_missing_package_does_not_stop_the_scan():
    class Missing:
        def __call__(self): ...

        def __getattribute__(self, name):
            raise ModuleNotFoundError(name)

    assert "jax" in {*dy2st.state.unlisted.imported_by({"stub": Missing(), "jax": jax})}
