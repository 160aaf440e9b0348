"""The methods of `np.random.Generator`, `np.random.RandomState` and `random.Random`.

A method that picks from a sequence, or reorders one, draws only positions.
"""

import functools
import inspect
import operator
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import calling
from dy2st.host.streams import STREAM_TYPES
from dy2st.ir.arrays import cast
from dy2st.ir.jax_compat import Tracer
from dy2st.runtime.kinds.draws import Draw, random_double, random_normal, random_range
from dy2st.runtime.kinds.histories import History
from dy2st.runtime.kinds.picking import picked
from dy2st.runtime.objects import probes, tracking
from dy2st.runtime.objects.direct import callee, with_keywords
from dy2st.staging.branches import for_each_option, raise_if
from dy2st.staging.streams import Stream, check_can_draw, stream_for
from dy2st.staging.trace import Trace
from dy2st.state.call_values import ExactPerCall
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.operations import DECLINED, Args, Kwargs, Rank, binary
from dy2st.values.protocol import StandIn
from dy2st.values.scalars import is_exact, is_python_number

_NOT_DRAWS = frozenset("get_state set_state getstate setstate spawn permuted".split())
_NAMES = {
    np.random.Generator: "numpy.random.Generator.{}()",
    np.random.RandomState: "numpy.random.{}()",
    random.Random: "random.{}()",
}


def _fixed(value: Any) -> Any:
    """A size, which the program's shapes depend on."""
    if type(value := force(value)) in (list, tuple):
        return tuple(map(_fixed, operations.iterate(value)))
    if isinstance(value, Tracer):
        raise Refusal(Reason.NEEDS_VALUE, "the size of a random draw")
    return value.concrete() if isinstance(value, StandIn) else value


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return operations.call(function, args, kwargs)


def _positions_in(array: NumpyArray) -> Any:
    return cast(array.data, np.dtype(np.int32), weak=False)


def _is_count(value: Any) -> bool:
    if isinstance(value, Tracer | NumpyArray):
        return not operations.get_attribute(value, "ndim")
    kind = value.eager_type if isinstance(value, StandIn) else type(value)
    return issubclass(kind, int | np.integer)


class _Methods:
    """Stages one call. A public method here stands in for the stream's of that name."""

    def __init__(self, stream: Stream, name: str) -> None:
        self.stream, self.trace, self.name = stream, stream.trace, name
        self.kind: Any = type(stream.real)

    def _draw(self, method: Any, /, example: object = None, **parameters: Any) -> Any:
        if "size" in parameters:
            parameters["size"] = _fixed(parameters["size"])
        return Draw(self.stream, method, parameters, self.name).result(example)

    def _shuffle_sequence(self, items: Any, method: Any) -> None:
        if type(items) is not list:
            raise Refusal(Reason.UNSUPPORTED, f"{self.name} on anything but a list or an array")
        order = self._draw(method, x=_fixed(operations.length(items)))
        operations.set_item(items, slice(None), picked(self.trace, items, _positions_in(order)))

    def _seed(self, **parameters: Any) -> None:
        is_fresh = next(iter(parameters.values()), None) is None
        if is_fresh and not self.stream.can_draw_ahead:
            raise Refusal(Reason.IMPURE_CALL, self.name)
        self._draw(self.kind.seed, **parameters)


class _NumpyMethods(_Methods):
    """Those of NumPy's two kinds of stream."""

    def rand(self, args: Args = ()) -> Any:
        return self._draw(self.kind.random_sample, size=args or None)

    def randn(self, args: Args = ()) -> Any:
        return self._draw(self.kind.standard_normal, size=args or None)

    def seed(self, **parameters: Any) -> None:
        self._seed(**parameters)

    def permutation(self, x: Any, axis: Any = 0) -> Any:
        if _is_count(x):
            return self._draw(self.kind.permutation, x=_fixed(x))
        array = _call(np.asarray, x)
        size = operations.get_attribute(array, "shape")[axis := _fixed(axis)]
        return _call(np.take, array, self.permutation(size), axis)

    def shuffle(self, x: Any, axis: Any = 0) -> None:
        if isinstance(x, NumpyArray):
            operations.set_item(x, ..., self.permutation(x, axis))
        else:
            self._shuffle_sequence(x, self.kind.permutation)

    def choice(self, a: Any, size: Any = None, axis: Any = 0, **options: Any) -> Any:
        if _is_count(a):
            return self._positions(a, _fixed(size), options)
        array = _call(np.asarray, a)
        count = operations.get_attribute(array, "shape")[axis := _fixed(axis)]
        if self.kind is np.random.RandomState and operations.get_attribute(array, "ndim") != 1:
            self.stream.engine.spare.stream.choice(probes.example(self.trace, array))  # It raises.
        positions = self._positions(count, _fixed(size), options)
        if not isinstance(array, np.ndarray):
            return _call(np.take, array, positions, axis)
        if size is not None or array.ndim != 1:
            raise Refusal(Reason.NEEDS_VALUE, f"{self.name} of several that are no numbers")
        return operations.get_item(tuple(array), positions)

    def _positions(self, count: Any, size: Any, options: Kwargs) -> Any:
        is_plain = options.get("p") is None and options.get("replace", True) is True
        if is_plain and (type(count) is not int or count > 0):
            method = getattr(self.kind, "integers", None) or self.kind.randint
            drawn = self._draw(method, low=0, high=count, size=size)
            return operations.convert(int, drawn) if size is None else drawn
        example = 0 if size is None else np.zeros(size, int)
        return self._draw(self.kind.choice, example, a=count, size=size, **options)


def _shuffled(stream: random.Random, x: int) -> Any:
    stream.shuffle(order := list(range(x)))
    return np.array(order, int)


def _sample(stream: random.Random, count: int, k: int, **options: Any) -> Any:
    return np.array(stream.sample(range(count), k, **options), int)


def _one_position(stream: random.Random, count: int) -> list[int]:
    return [stream.randrange(count)]


def _choices(stream: random.Random, count: int, k: int, **options: Any) -> Any:
    return np.array(stream.choices(range(count), k=k, **options), int)


class _PythonMethods(_Methods):
    """Those of `random.Random`, which compute with whatever numbers or arrays they are given."""

    def random(self) -> Any:
        return self._draw(random_double)

    def seed(self, **parameters: Any) -> None:
        self._seed(**parameters)

    def getrandbits(self, k: Any) -> Any:
        if _fixed(k) > 63:
            raise Refusal(Reason.UNSUPPORTED, "a random integer of more than 63 bits")
        return self._draw(lambda stream, k: stream.getrandbits(k), k=_fixed(k))

    def uniform(self, a: Any, b: Any) -> Any:
        return binary("+", a, binary("*", binary("-", b, a), self.random()))

    def gauss(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return binary("+", mu, binary("*", self._draw(random_normal), sigma))

    def normalvariate(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return binary("+", mu, binary("*", self._draw(self.kind.normalvariate), sigma))

    def randrange(self, start: Any, stop: Any = None, **step: Any) -> Any:
        low, high = (
            v if v is None or is_python_number(v) else operations.convert(operator.index, v)
            for v in (start, stop)
        )
        if any(type(end) is int and abs(end) >= 2**63 for end in (low, high)):
            raise Refusal(Reason.UNSUPPORTED, "a random integer of more than 63 bits")
        if step:
            return self._draw(self.kind.randrange, 0, start=low, stop=high, **step)
        return self._draw(random_range, 0, low=low, high=high)

    def randint(self, a: Any, b: Any) -> Any:
        return self.randrange(a, binary("+", b, 1))

    def choice(self, seq: Any) -> Any:
        count = operations.length(seq)
        is_empty = operations.truth(binary("==", count, 0))
        if is_empty is True:
            random.choice(())
        if is_empty is not False:
            raise_if(self.trace, is_empty, lambda: random.choice(()))
        if self.stream.can_draw_ahead and (history := History.of(self.trace, seq)):
            return history.at(*self.stream.positions_ahead(_one_position, count))
        return operations.get_item(seq, self.randrange(count))

    def shuffle(self, x: Any) -> None:
        self._shuffle_sequence(x, _shuffled)

    def sample(self, population: Any, k: Any, **options: Any) -> Any:
        if isinstance(population, Tracer | NumpyArray | dict | set):
            random.sample(set(), 0)  # type: ignore[arg-type]
        return self._some(_sample, population, k, options)

    def choices(self, population: Any, k: Any = 1, **options: Any) -> Any:
        return self._some(_choices, population, k, options)

    def _some(self, method: Any, items: Any, k: Any, options: Kwargs) -> Any:
        count, k = operations.length(items), _fixed(k)
        if (
            self.stream.can_draw_ahead
            and not options
            and (history := History.of(self.trace, items))
        ):
            draw = functools.partial(method, k=k)
            return tracking.new([*map(history.at, self.stream.positions_ahead(draw, count))])
        positions = self._draw(method, np.zeros(max(k, 0), int), count=count, k=k, **options)
        return tracking.new(picked(self.trace, items, _positions_in(positions)))


_SIGNATURES: dict[object, Any] = {
    random.Random.random: lambda self: None,
    random.Random.getrandbits: lambda self, k, /: None,
}


@operations.call.rule(STREAM_TYPES, Rank.USERS + 1, lambda args: args[1][:1])
def _call_method(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    real, name = args[0], getattr(function, "__name__", "_")
    if type(real) not in _NAMES or getattr(type(real), name, None) is not function:
        return DECLINED
    title = _NAMES[type(real)].format(name)
    if name in _NOT_DRAWS or name.startswith("_") or kwargs.get("out") is not None:
        raise Refusal(Reason.IMPURE_CALL, title)
    if any(isinstance(value, Choice) for value in (*args, *kwargs.values())):
        again = functools.partial(with_keywords, callee(function), tuple(kwargs))
        return for_each_option(trace, [*args, *kwargs.values()], again)
    described: Any = _SIGNATURES.get(function, function)
    try:
        bound = inspect.signature(described).bind(*args, **kwargs)
    except (TypeError, ValueError):
        raise Refusal(Reason.IMPURE_CALL, title) from None
    parameters = dict(list(bound.arguments.items())[1:])
    stream = stream_for(trace, real, title)
    methods = (_PythonMethods if type(real) is random.Random else _NumpyMethods)(stream, title)
    if name in vars(type(methods)):
        return getattr(methods, name)(**parameters)
    return methods._draw(function, **parameters)


@operations.get_attribute.rule(np.random.BitGenerator, Rank.USERS)
def _bit_generators_state(trace: Trace, bits: object, name: str) -> Any:
    """What the host would read is the state before the call's draws."""
    raise Refusal(Reason.OPAQUE_OBJECT, "a random stream's bit generator")


_MAKERS = {id(f): f for f in (np.random.default_rng, np.random.RandomState, random.Random)}
_OF_THE_GLOBAL_STREAM = {
    id(np.random.seed): "seed",
    id(np.random.sample): "random_sample",
    id(np.random.ranf): "random_sample",
}


@operations.call.rule((type, type(np.random.seed)), Rank.USERS + 1)
def _call_function(trace: Trace, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if name := _OF_THE_GLOBAL_STREAM.get(id(function)):
        return operations.call(getattr(np.random.rand.__self__, name), args, kwargs)  # type: ignore[attr-defined]
    if id(function) not in _MAKERS:
        return DECLINED
    seeds = [*args, *kwargs.values()]
    if function is np.random.default_rng and [*map(type, seeds)] == [np.random.Generator]:
        return seeds[0]
    return _new_stream(trace, functools.partial(with_keywords, function, tuple(kwargs)), seeds)


def _new_stream(trace: Trace, make: Callable[..., object], seeds: list[Any]) -> object:
    """The host makes it anew for each call, so from then on it is like one of the caller's."""
    check_can_draw(trace, "making a random stream")
    seeds = [seed if isinstance(seed, ExactPerCall) else _fixed(seed) for seed in seeds]
    are_plain = all(is_exact(seed) for seed in seeds)
    if trace.region is not trace.root or not are_plain:
        raise Refusal(Reason.UNSUPPORTED, "making a random stream here")
    real = make(*(s.sample if isinstance(s, ExactPerCall) else s for s in seeds))
    code = calling(make, *(s.source if isinstance(s, ExactPerCall) else s for s in seeds))
    trace.shadows.atoms[id(real)] = real, trace.shadows.reads.define(code, "a new random stream")
    return real
