"""A library is one file and its registration."""

import os.path
import time

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import dy2st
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
