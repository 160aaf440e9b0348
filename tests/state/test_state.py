import argparse
import collections
import dataclasses
import enum
import functools
import sys
import types

import jax.numpy as jnp

import dy2st
from tests.modes import Box, compiles, each, falls_back

COUNT = 0
ONE = jnp.array(1.0)


def test_new_arrays_and_unread_values_cause_no_retrace():
    box = Box(w=jnp.ones(2), unread=1, big=list(range(1_000_000)), table={"a": ONE, "b": "x"})
    box.cycle = box
    f = dy2st.to_static(lambda x: x * box.cycle.w + box.table["a"])
    for step in range(3):
        box.w, box.unread, box.table["b"] = jnp.full(2, float(step), "f4"), str(step), step
        assert f(ONE).tolist() == [step + 1] * 2
    assert f.trace_count == 1


def test_appending_to_an_outside_list_causes_no_retrace():
    history = []
    f = dy2st.to_static(lambda x: history.append(x * 2))
    for value in range(5):
        f(jnp.array(value))
    assert (history, f.trace_count) == ([0, 2, 4, 6, 8], 1)


def test_a_warm_call_runs_none_of_the_users_python():
    class Model(Box):
        @property
        def gain(self):
            return self.w * 2

        @dy2st.to_static
        def forward(self, x):
            return x * self.gain if x > 0 else x

    model, files = Model(w=ONE), []
    model.forward(ONE)
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    model.forward(ONE)
    sys.setprofile(None)
    assert files and __file__ not in files


@compiles
def test_global_and_class_attribute_writes(static):
    global COUNT
    COUNT = 0

    class Stats:
        peak, made = jnp.array(0.0), 0

        def __init__(self):
            type(self).made += 1

    @static
    def f(x):
        global COUNT
        COUNT += 1
        f.calls += 1
        if x > Stats().peak:
            Stats.peak = x
        return COUNT * x

    inner = getattr(f, "__wrapped__", f)
    inner.calls, f = 0, static(inner)
    run, f = f, inner
    return each(run, 2.0, 1.0, 5.0), COUNT, Stats.peak, Stats.made, inner.calls


@compiles
def test_replaced_methods_functions_and_defaults_are_seen(static):
    class Base:
        scale = 2

        def apply(self, x, by=1):
            return x * self.scale + by

    class Child(Base):
        pass

    model = Child()
    f, seen = static(lambda x: model.apply(x)), []
    for change in (
        lambda: None,
        lambda: setattr(Base, "scale", 3),
        lambda: setattr(Child, "scale", 4),
        lambda: setattr(model, "scale", 5),
        lambda: setattr(Base.apply, "__defaults__", (100,)),
        lambda: setattr(Child, "apply", lambda self, x: -x),
        lambda: setattr(model, "apply", jnp.exp),
    ):
        change()
        seen.append(f(ONE))
    return seen


@compiles
def test_equal_values_of_other_types_and_signs(static):
    f = static(lambda x, v: (repr(v), x / v))
    return [f(ONE, value) for value in (1, True, 1.0, 0.0, -0.0, float("nan"), 2)]


@compiles
def test_kinds_of_container(static):
    class Config(dict):
        __getattr__ = dict.__getitem__

    @dataclasses.dataclass(slots=True)
    class Slotted:
        value: object

    counts, order = collections.defaultdict(int), collections.OrderedDict(a=ONE, b=ONE * 2)
    window, tags = collections.deque([ONE, ONE], maxlen=2), {"x"}
    config, slotted = Config(rate=0.5), Slotted(ONE)
    spaces = types.SimpleNamespace(v=ONE), argparse.Namespace(v=3)

    @static
    def f(x, name):
        counts[name] += x
        order.move_to_end(next(iter(order)))
        window.append(x)
        tags.add(name)
        slotted.value = slotted.value * config.rate + sum(space.v for space in spaces)
        return list(order), sum(window), sorted(tags), {**order, **counts}

    seen = []
    for value, name in [(1.0, "p"), (2.0, "q"), (3.0, "p"), (4.0, "p")]:
        seen.append(f(jnp.array(value), name))
        config["rate"] += 1
    return seen, dict(counts), list(order), list(window), sorted(tags), slotted


@compiles
def test_deleting_popping_and_identity(static):
    @static
    def f(box, items, table):
        del box.gone, items[0], table["a"]
        box.kept = items
        vars(box).update(extra=items.pop() + table.pop("b"))
        return items, box

    box, items, table = Box(gone=1), [ONE, ONE * 2, ONE * 3], {"a": 1, "b": ONE, "c": 2}
    result = f(box, items, table)
    return result[0] is items, result[1] is box, box.kept is items, box, table


@compiles
def test_users_protocols_and_descriptors(static):
    class Vector:
        def __init__(self, *parts):
            self._parts = list(parts)

        def __len__(self):
            return len(self._parts)

        def __getitem__(self, i):
            return self._parts[i]

        def __add__(self, other):
            return Vector(*[a + b if a > 0 else b for a, b in zip(self, other)])

        def __rmul__(self, k):
            return Vector(*(k * p for p in self))

        def __bool__(self):
            return bool(self.first > 0)

        @property
        def first(self):
            return self[0]

        @first.setter
        def first(self, value):
            self._parts[0] = value

        @functools.cached_property
        def total(self):
            return sum(self)

    base = Vector(ONE, -ONE)

    @static
    def f(x):
        v = 2 * Vector(x, x) + base
        if v:
            base.first = v.first
        return [*v], base.total

    return each(f, 1.0, -1.0, 2.0), base._parts


@compiles
def test_enums_and_objects_as_local_keys(static):
    class Mode(enum.Enum):
        ADD = 1
        MUL = 2

        def apply(self, x):
            return x + 2 if self is Mode.ADD else x * 5

    a, b = Box(v=ONE), Box(v=ONE * 2)

    @static
    def f(x, mode, p, q):
        return mode.apply(x) + len({p: 1, q: 2}) + Mode(mode.value).value

    return [f(ONE, mode, *pair) for mode in Mode for pair in ((a, b), (a, a))]


@falls_back
def test_outside_dict_keyed_by_objects(static):
    layer = Box()
    table = {layer: ONE}
    return static(lambda x: x + table[layer])(ONE)


def test_shadows_are_never_finalized():
    closed = []

    class Resource(Box):
        def __del__(self):
            closed.append(True)

    resource = Resource(w=ONE)
    dy2st.to_static(lambda x: x * resource.w)(ONE)
    import gc

    gc.collect()
    assert not closed


def test_keys_and_names_that_look_like_code_stay_text():
    hostile = "x']; raise SystemExit #\n{} v0"
    box, table = Box(**{hostile: ONE}), {hostile: ONE}

    @dy2st.to_static(full_graph=True)
    def f(**named):
        table[hostile] += named[hostile]
        setattr(box, hostile, getattr(box, hostile) * 3)
        return {hostile: hostile}

    assert f(**{hostile: ONE}) == {hostile: hostile}
    assert (table[hostile], getattr(box, hostile)) == (2, 3)


@compiles
def test_an_outside_tuple_keeps_its_identity(static):
    default, box = (1, 2), Box()

    @static
    def f(x, sizes):
        box.sizes = sizes
        return x * 2 if sizes is default else x, sizes

    results = [f(jnp.ones(2), sizes) for sizes in (default, tuple([1, 2]), default)]
    return results, results[0][1] is default, box.sizes is default


@compiles
def test_a_merged_object_is_the_callers_own_on_the_paths_that_kept_it(static):
    @static
    def f(x, given, other):
        if x > 5:
            given = {"w": x, "inner": other["inner"]}
        while x > 7:
            given, other, x = other, {"w": x, "inner": [x]}, x - 1
        return given, other

    outcomes = []
    for x in map(jnp.array, (1.0, 6.0, 8.0, 9.0)):
        pair = [{"w": x * n, "inner": [x * n]} for n in (2, 3)]
        results = f(x, *pair)
        outcomes.append([(a is b, a["inner"] is b["inner"]) for a in results for b in pair])
    return outcomes
