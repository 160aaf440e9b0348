"""NumPy's and Python's random streams that a run may draw from, and their states as JSON."""

import collections
import functools
import json
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

States = dict[str, Any]
"""By the stream's name, which is the path that leads to it."""

_KINDS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_LIBRARIES = sys.stdlib_module_names | {"dy2st", "jax", "numpy", "torch"}
"""Their code is not searched for the streams that it names."""
_LONGEST_CONTAINER = 100
"""A longer one holds samples, and not transformations."""
_MOST_OBJECTS = 5000


def is_stream(value: object) -> bool:
    return isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)


class RandomStreams:
    """The two global streams, and those that `holders` lead to."""

    def __init__(self, holders: Mapping[str, object]) -> None:
        held = _found_in(holders)
        self._streams = {"numpy.random": np.random, "random": random, **held}
        self.first, self._used = self.states(), set(held)

    def states(self) -> States:
        return {name: _state(stream) for name, stream in self._streams.items()}

    def only_used(self, states: States | None) -> States:
        """Of these states, or the present ones. Other streams are not the run's to wind back."""
        now = self.states()
        self._used |= {name for name in now if not _same(now[name], self.first[name])}
        return {name: state for name, state in (states or now).items() if name in self._used}

    def restore(self, states: States) -> None:
        for name in states.keys() & self._streams.keys():
            _set_state(self._streams[name], states[name])
            self._used.add(name)

    def warn_of_missing(self, states: States) -> None:
        if missing := sorted(states.keys() - self._streams.keys()):
            warnings.warn(
                f"the run had the random stream {missing[0]}, which is not there now, so it "
                "may go on with other numbers than an unbroken run",
                stacklevel=4,
            )


def to_text(states: States) -> str:
    return json.dumps(states, default=lambda array: array.tolist(), separators=(",", ":"))


def _state(stream: Any) -> Any:
    if hasattr(stream, "getstate"):
        return stream.getstate()
    if hasattr(stream, "get_state"):
        return stream.get_state(legacy=False)
    return getattr(stream, "bit_generator", stream).state


def _set_state(stream: Any, state: Any) -> None:
    if hasattr(stream, "setstate"):
        stream.setstate(tuple(tuple(part) if type(part) is list else part for part in state))
    elif hasattr(stream, "set_state"):
        stream.set_state(state)
    else:
        getattr(stream, "bit_generator", stream).state = state


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


def _found_in(holders: Mapping[str, object]) -> dict[str, Any]:
    """Nearest first, so that a large data set cannot hide its own attributes."""
    seen: dict[int, object] = {}
    found, waiting = {}, collections.deque(holders.items())
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen or isinstance(value, str | int | float | np.ndarray | ModuleType):
            continue
        seen[id(value)] = value
        if is_stream(value):
            found[path] = value
        else:
            waiting += ((f"{path}.{name}", part) for name, part in _parts(value))
    return found


def _parts(value: Any) -> Iterator[tuple[object, object]]:
    """What `value` holds, and what its code names. None of the user's code is run."""
    if type(value) in (list, tuple, dict):
        if len(value) <= _LONGEST_CONTAINER:
            yield from value.items() if type(value) is dict else enumerate(value)
    elif isinstance(value, functools.partial):
        yield from [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from [("self", getattr(value, "__self__", None)), ("func", value.__func__)]
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, GeneratorType) and value.gi_frame is not None:
        yield from value.gi_frame.f_locals.items()
        yield from _globals_named(value.gi_code, value.gi_frame.f_globals)
    elif isinstance(value, type):
        for base in value.__mro__:
            yield from () if _is_librarys(base.__module__) else vars(base).items()
    else:
        state = object.__getstate__(value) if _has_attributes(value) else None
        for attributes in state if isinstance(state, tuple) else [state]:
            yield from attributes.items() if isinstance(attributes, dict) else ()
        if callable(value) and is_stream(owner := getattr(value, "__self__", None)):
            yield "self", owner  # As for `rng.normal`.
        yield "class", type(value)


def _has_attributes(value: object) -> bool:
    return bool(type(value).__dictoffset__) or hasattr(type(value), "__slots__")


def _function_parts(function: FunctionType) -> Iterator[tuple[object, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has no value yet.
            continue
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    yield from _globals_named(function.__code__, function.__globals__)


def _globals_named(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[object, object]]:
    if _is_librarys(scope.get("__name__")):
        return
    for name in (name for name in code.co_names if name in scope):
        yield name, scope[name]
        if isinstance(module := scope[name], ModuleType) and not _is_librarys(module.__name__):
            members = vars(module)
            yield from ((f"{name}.{n}", members[n]) for n in code.co_names if n in members)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_named(inner, scope)


def _is_librarys(module: object) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in _LIBRARIES
