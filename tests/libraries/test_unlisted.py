"""An installed package for JAX runs as it is, and nothing that it does is frozen."""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dy2st
from dy2st import errors
from tests.modes import check_agrees, check_compiles, check_falls_back

X = jnp.array([1.0, -2.0, 4.0])
SOURCE = """
import contextlib, inspect, itertools, os, random, sys, threading, time
import jax, jax.numpy as jnp, numpy

scale, options, calls, cache = 2.0, {"shift": 0.0}, 0, {}
serials, local = itertools.count(), threading.local()

def unconvertible():
    return sys._getframe().f_code.co_name

def apply(f, x):
    unconvertible()
    return f(x) * scale + options["shift"] + float(os.environ.get("PACKAGE_BIAS", 0))

def halve(x):
    while x.max() > 1:
        x = x / 2
    return x

def count(x):
    global calls
    unconvertible()
    calls += 1
    return x * calls

def seeded(x):
    return x + next(serials)

def named(x):
    with jax.named_scope(unconvertible()):
        next(serials)
        return x + 1

def ones(x):
    unconvertible()
    return x + cache.setdefault("ones", jnp.ones(3))

def shape_of(x):
    unconvertible()
    return x.reshape(cache.setdefault("shape", (3, 1)))

def noisy(x):
    unconvertible()
    return x + random.random()

def clock(x):
    return x * 0 + (time.perf_counter_ns() % 1000003)

def shout(x):
    unconvertible()
    print("shouting")
    return x

def read(x):
    with open(options["path"]) as file:
        return x * float(file.read())

class Tag:
    def __init__(self, weight):
        self.weight = weight

NEGATED, WITH_PARTS = Tag(1.0), Tag([1.0])

def tagged(x, tag):
    unconvertible()
    return -x * tag.weight if tag is NEGATED else x * NEGATED.weight

def tagged_with_parts(x, tag):
    return -x if tag is WITH_PARTS else x

class Positive:
    def __init__(self, value):
        unconvertible()
        self.value = (jnp if isinstance(value, jax.Array) else numpy).abs(value)

class Mean:
    rate = 0.5
    def __init__(self):
        self.value, self.ids = jnp.zeros(3), {id(self): 1.0}
    def __call__(self, x):
        unconvertible()
        self.value = self.value + self.rate * self.ids[id(self)] * (x - self.value)
        return self.value

def collecting(f, x):
    unconvertible()
    local.total = [jnp.zeros(3)]
    try:
        return f(x), local.total[0]
    finally:
        del local.total

def collect(x):
    local.total[0] = local.total[0] + x
"""


@pytest.fixture
def install(install):
    return lambda source=SOURCE, **modules: install(source, **modules)


def test_callbacks_are_converted_and_its_globals_are_guarded(install, monkeypatch):
    def scenario(static):
        package = install()
        monkeypatch.delenv("PACKAGE_BIAS", raising=False)
        f = static(lambda x: package.apply(lambda x: x if x.sum() > 0 else -x * 3, x))
        results = [f(X), f(-X)]
        package.scale = 3.0
        results.append(f(X))
        package.options["shift"] = 1.0
        results.append(f(X))
        monkeypatch.setenv("PACKAGE_BIAS", "7")
        return [*results, f(X)]

    check_compiles(scenario)


def test_its_objects_change_in_a_branch_and_keep_their_ids(install):
    def scenario(static):
        package = install()
        mean = package.Mean()
        f = static(lambda x: mean(x) if x.sum() > 0 else x)
        results = [f(X), f(-X), f(X)]
        package.Mean.rate = 0.25
        return [*results, f(X), mean.value, "id" in vars(package)]

    check_compiles(scenario)


def test_the_users_code_reads_its_class_attributes(install):
    package = install()
    mean = package.Mean()
    readers = [lambda x: x * package.Mean.rate, lambda x: x * mean.rate]
    readers = [dy2st.to_static(reader, full_graph=True) for reader in readers]
    for package.Mean.rate in (0.5, 3.0):
        assert [reader(X)[0] for reader in readers] == [package.Mean.rate] * 2


def test_its_stack_of_contexts_changes_only_on_the_path_taken(install):
    def scenario(static):
        package = install()

        def model(x):
            if x.sum() > 0:
                package.collect(x)
            while x.max() < 20:
                package.collect(x := abs(x) * 2)
            return x

        f = static(lambda x: package.collecting(model, x))
        return f(X), f(-X)

    check_compiles(scenario)


@pytest.mark.parametrize("name", ["halve", "named", "shape_of"])
def test_it_may_branch_take_serial_numbers_and_fill_caches(install, name):
    function = getattr(install(), name)
    static = dy2st.to_static(lambda x: function(x), full_graph=True)
    for x in (X, X / 8, X * 2):
        np.testing.assert_allclose(static(x), function(x))
    assert static.trace_count == 1


@pytest.mark.parametrize("name", ["count", "seeded", "ones", "noisy", "shout"])
def test_what_it_does_to_the_world_is_not_frozen(install, name):
    def scenario(static):
        random.seed(0)
        package = install()
        f = static(lambda x: getattr(package, name)(x))
        return [f(X) for _ in range(3)], package.calls, getattr(package, name)(X)

    check_falls_back(scenario)


def test_it_is_watched_under_a_transformation(install):
    def scenario(static):
        shout = install().shout
        f = static(lambda x: jax.vmap(shout)(x))
        return f(X), f(X)

    check_falls_back(scenario)


def test_files_and_clocks_are_read_on_each_call(install, tmp_path):
    package = install()
    path = package.options["path"] = tmp_path / "factor"
    read, clock = dy2st.to_static(lambda x: package.read(x)), dy2st.to_static(package.clock)
    with pytest.warns(dy2st.FallbackWarning):
        for factor in (2, 3, 4):
            path.write_text(str(factor))
            np.testing.assert_allclose(read(X), X * factor)
        assert len({float(clock(X)[0]) for _ in range(4)}) > 1


@pytest.mark.parametrize("line", ["package.options['shift'] = 5.0", "package.scale = 5.0"])
def test_it_sees_what_the_function_itself_writes_to_it(install, load_module, line):
    def scenario(static):
        module = load_module(f"def f(x):\n    {line}\n    return package.apply(abs, x)\n")
        module.package = install()
        f = static(module.f)
        return f(X), f(X)

    check_agrees(scenario)


def test_numpy_code_beside_a_part_for_jax_is_converted(install):
    package = install("from . import extra\ndef tenth(x):\n    return x / 10\n", extra="import jax")
    result = dy2st.to_static(lambda x: package.tenth(x), full_graph=True)(np.ones(2))
    assert type(result) is np.ndarray and result.tolist() == [0.1, 0.1]


def test_a_refusal_in_a_package_shows_the_users_line_too(install):
    package = install("import time\ndef stamp(x):\n    return x + time.time()\n")
    with pytest.raises(dy2st.ConversionError) as caught:
        dy2st.to_static(lambda x: package.stamp(x), full_graph=True)(X)
    assert "package.stamp(x)" in str(caught.value) and "x + time.time()" in str(caught.value)


def test_a_profiler_is_put_back(install):
    package, before = install(), sys.getprofile()
    sys.setprofile(profiler := lambda *_: None)
    try:
        jax.grad(dy2st.to_static(lambda x: package.apply(abs, x).sum(), full_graph=True))(X)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(before)


def test_its_tags_keep_their_identity(install):
    def scenario(static):
        package = install()
        f = static(lambda x, tag: (package.tagged(x, package.NEGATED), package.tagged(x, tag)))
        results = [f(X, package.NEGATED), f(X, package.Tag(5.0))]
        package.NEGATED.weight = 3.0
        results += [f(X, package.NEGATED), f(X, None)]
        return results, static(lambda x: package.tagged_with_parts(x, package.WITH_PARTS))(X)

    check_compiles(scenario)


def test_a_constructor_computes_with_a_number_that_an_array_decides(install):
    def scenario(static):
        package = install()
        f = static(lambda x: x * package.Positive(-2.0 if x[0] > 0 else 3.0).value)
        return f(X), f(-X)

    check_compiles(scenario)


@pytest.mark.parametrize(
    "listing, is_installed", [("a-1.dist-info/RECORD", True), ("a.egg-info/SOURCES.txt", False)]
)
def test_a_package_in_any_folder_is_installed_if_pip_recorded_it(
    tmp_path, monkeypatch, listing, is_installed
):
    files = {"a/__init__.py": "", "mine.py": "", listing: "a/__init__.py,,\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert errors.is_installed(str(tmp_path / "a/__init__.py")) == is_installed
    assert not errors.is_installed(str(tmp_path / "mine.py"))
