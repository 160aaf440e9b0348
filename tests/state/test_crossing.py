"""Values keep their identities and all their state on the way into and out of a compiled call."""

import collections
import copy
import dataclasses
import functools
import operator
import pathlib
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.modes import Box, check_agrees, check_compiles, compiles, falls_back

X = jnp.array(1.0)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: OSError(2, "missing", "a.txt"), "errno"),
        (lambda: OSError("plain"), "errno"),
        (lambda: ImportError("m", name="n"), "name"),
        (lambda: AttributeError("m", name="n"), "name"),
        (lambda: UnicodeDecodeError("utf-8", b"ab", 0, 1, "bad"), "end"),
    ],
)
def test_a_returned_exception_has_its_fields(make, field):
    def scenario(static):
        error = static(lambda x: (x * 2, make()))(X)[1]
        return getattr(error, field), str(error)

    check_compiles(scenario)


@compiles
def test_a_raised_exception_has_its_fields(static):
    @static
    def f(x):
        if x > 0:
            raise FileNotFoundError(2, "missing", "a.txt")
        return x

    with pytest.raises(OSError, match="missing") as caught:
        f(X)
    return caught.value.errno, str(caught.value)


@compiles
def test_a_field_that_was_none_is_guarded(static):
    f = static(lambda x, error: (x * 2, error.errno))
    return f(X, OSError("plain")), f(X, OSError(2, "missing"))


@falls_back
def test_a_raised_group(static):
    @static
    def f(x):
        if x > 0:
            raise ExceptionGroup("bad", [ValueError("v")])
        return x

    with pytest.raises(ExceptionGroup) as caught:
        f(X)
    return str(caught.value), repr(caught.value.exceptions)


@compiles
def test_a_group_as_an_argument(static):
    f = static(lambda x, group: (x * len(group.exceptions), group.message))
    return f(X, ExceptionGroup("bad", [ValueError(), KeyError()]))


@compiles
def test_a_function_that_is_both_stored_and_returned(static):
    hooks = []

    @static
    def f(x):
        hooks.append(hook := lambda: x)
        return hook

    hooks.remove(f(X))
    return hooks


@compiles
def test_two_references_to_what_cannot_change(static):
    @static
    def f(x):
        values = [lambda: x, (x, 1), functools.partial(jnp.add, x)]
        return values, [*values], {values[0]: 1}

    first, second, table = f(X)
    return [*map(operator.is_, first, second)], first[0] in table


@compiles
def test_a_cycle_through_what_cannot_change(static):
    @static
    def f(x):
        def g():
            return g

        pair = ([x],)
        pair[0].append(pair)
        return g, pair

    g, pair = f(X)
    return g() is g, pair[0][1] is pair


@compiles
def test_an_object_and_its_dict_are_returned(static):
    @static
    def f(x, given):
        attributes = vars(made := Box(v=x))
        if x > 0:
            attributes["v"] = x + 1
        return made, attributes, vars(given)

    made, attributes, givens = f(X, given := Box(v=1))
    return made, attributes is vars(made), givens is vars(given)


@falls_back
def test_an_object_and_its_dict_are_read_apart(static):
    attributes = vars(box := Box(v=1))

    @static
    def f(x):
        attributes["v"] += 1
        return x * box.v

    return f(X), f(X)


@falls_back
def test_the_callers_dict_becomes_an_objects(static):
    @static
    def f(x, attributes):
        box = Box()
        box.__dict__ = attributes
        box.v = 7
        return x * attributes["v"]

    return f(X, attributes := {"v": 1}), attributes


def test_a_dict_that_is_shared_only_on_a_later_call():
    def scenario(static):
        @static
        def f(box, other, table):
            box.v += 1
            return other.v, table["v"]

        box, other = Box(v=X), Box(v=X)
        seen = [f(box, other, {"v": X}), f(box, other, vars(box))]
        other.__dict__ = vars(box)
        return *seen, f(box, other, {"v": X})

    check_agrees(scenario)


@compiles
def test_a_new_dict_becomes_an_objects(static):
    class Record:
        def __init__(self, **fields):
            self.__dict__ = fields

        def __setstate__(self, state):
            self.__dict__ = state

    @static
    def f(x):
        record = Record(a=x)
        if x > 0:
            record.a += 1
        return vars(record), copy.deepcopy(record).a

    return f(X), f(-X)


@compiles
def test_a_loop_keeps_the_dicts_of_its_objects(static):
    @static
    def f(x):
        rows = []
        for _ in range(40):
            x = x + 1
            rows.append(vars(Box(v=x)))
        return rows

    return f(X)[-2:]


@falls_back
def test_a_branch_keeps_the_dict_of_its_object(static):
    return static(lambda x: vars(Box(v=x + 1)) if x > 0 else vars(Box(v=x - 1)))(X)


@falls_back
def test_a_key_that_a_branch_made(static):
    @static
    def f(x):
        if x > 0:
            table = {(node := Box(v=1)): x}
        else:
            table = {(node := Box(v=2)): -x}
        return node in table

    return f(X)


@compiles
def test_keys_that_a_loop_made(static):
    @static
    def f(x):
        tables = []
        for _ in range(40):
            x = x + 1
            tables.append({(Box(), 1): x})
        return tables

    return len({key for table in f(X) for key in table})


@compiles
def test_equal_keys_on_two_paths(static):
    f = static(lambda x: {1: "a"} if x > 0 else {True: "a"})
    return repr([f(X), f(-X)])


@compiles
def test_a_key_is_replaced_by_an_equal_one(static):
    @static
    def f(x, table):
        table[1.0] = table.pop(1)
        return x * 2

    f(X, table := {1: "a"})
    return repr(table)


@pytest.mark.parametrize(
    "values", [[*map(pathlib.PureWindowsPath, "Aa")], [int | str, str | int]], ids=["path", "union"]
)
def test_equal_arguments_that_show_a_difference(values):
    def scenario(static):
        f = static(lambda x, value: (x * 2, str(value)))
        return [f(X, value) for value in values]

    check_compiles(scenario)


@falls_back
def test_a_class_with_data_is_made_by_each_call(static):
    @static
    def f(x):
        class Stats:
            n = 0

        return x * 2, Stats

    f(X)[1].n += 1
    return f(X)[1].n


@falls_back
def test_a_method_that_closes_over_an_array(static):
    @static
    def f(x):
        class Scale:
            def get(self):
                return x * 2

        return Scale()

    return f(X).get()


@compiles
def test_instances_of_plain_classes_from_inside(static):
    @static
    def f(x):
        @dataclasses.dataclass
        class Result:
            loss: object
            count: int = 2

        return Result(x), collections.namedtuple("Pair", "a b")(x, 1)

    return f(X)


@pytest.mark.parametrize("make", [lambda: object(), lambda: np.poly1d([1.0, 2.0])])
def test_an_atom_is_made_by_each_call(make):
    def scenario(static):
        f = static(lambda x: (x * 2, make()))
        return f(X)[1] is f(X)[1]

    check_agrees(scenario)


@compiles
def test_atoms_that_may_be_shared_or_are_only_shown(static):
    @static
    def f(x):
        print(x, np.poly1d([1, 2]))
        return x * 2, np.dtype("f4"), jax.sharding.PartitionSpec("a"), pathlib.PurePath("a")

    return f(X)


@compiles
def test_a_method_of_a_stream_from_inside(static):
    @static
    def f(x):
        stream = random.Random(0)
        stream.random()
        return x * 2, stream.random, stream

    return [(draw(), draw.__self__ is stream) for _, draw, stream in (f(X), f(X))]


@falls_back
def test_a_view_of_a_dict_that_changes(static):
    view = types.MappingProxyType(table := {"a": 1})
    f = static(lambda x: x * dict(view)["a"])
    first, table["a"] = f(X), 4
    return first, f(X)


@falls_back
def test_a_wrapper_that_holds_a_list(static):
    class Source:
        def dump(self, log):
            log.append(1)

    dump = operator.methodcaller("dump", log := [])
    f = static(lambda x: (dump(Source()), x * 2))
    return f(X), f(X), log


@compiles
def test_the_attributes_of_a_partial(static):
    given = functools.partial(jnp.add, 1)
    given.calls = 0

    @static
    def f(x):
        given.calls += 1
        made = functools.partial(jnp.add, x)
        made.__name__ = "add_x"
        return made

    return f(X).__name__, f(X)(X), given.calls


@compiles
def test_the_attributes_of_an_ordered_dict(static):
    @static
    def f(x, given):
        given.step = 3
        made = collections.OrderedDict(w=x * given.scale)
        made.version = 1
        return made

    given = collections.OrderedDict()
    given.scale = 5
    return (made := f(X, given)), vars(made), vars(given)
