"""One draw whose parameters and result are numbers or arrays, and the best way to make it."""

import contextlib
import functools
import inspect
import math
import random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.ir.jax_compat import Tracer
from dy2st.libraries.numpy.operands import rounded
from dy2st.libraries.streams.samplers import MAX_BELOW, samplers_of, several
from dy2st.runtime.kinds.histories import Length
from dy2st.runtime.objects import tracking
from dy2st.staging.streams import Stream
from dy2st.state.call_values import ExactPerCall
from dy2st.values import operations
from dy2st.values.bounds import Bounds
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray, NumpyBuffer
from dy2st.values.operations import Kwargs
from dy2st.values.plain import NUMBERS, PLAIN
from dy2st.values.scalars import NumpyScalar, Scalar, as_number, as_scalar

_LONGEST_BY_GRAPH = 512
"""For more numbers than this, a call to the host is faster."""
_NUMPYS = np.random.Generator, np.random.RandomState


class _Parameter:
    """Marks a parameter that the program computes. `convert` makes its eager value of an array."""

    def __init__(self, array: jax.Array, convert: Callable[[Any], Any]) -> None:
        self.array, self.convert = array, convert


class Draw:
    """`method(stream, **parameters)`."""

    def __init__(self, stream: Stream, method: Any, parameters: Kwargs, name: str) -> None:
        self.stream, self.trace, self.method, self.name = stream, stream.trace, method, name
        self.changing: dict[int, ExactPerCall] = {}
        """The parameters that the host knows before the program runs, by the id of their array."""
        self.parameters = {key: self._taken(value) for key, value in parameters.items()}
        leaves, tree = jax.tree.flatten(self.parameters)
        self.traced = [leaf.array for leaf in leaves if type(leaf) is _Parameter]
        parts = [_Parameter(None, v.convert) if type(v) is _Parameter else v for v in leaves]  # type: ignore[arg-type]
        self.run = functools.partial(_run, method, tree, parts)

    def _taken(self, value: Any) -> Any:
        given = force(value)
        if isinstance(value := as_scalar(given), Scalar) and isinstance(given, ExactPerCall):
            self.changing[id(value.array)] = given
        if type(value) in PLAIN or isinstance(value, np.generic | np.dtype | type):
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self._taken, operations.iterate(value)))
        if isinstance(value, Scalar):
            return _Parameter(value.array, value.eager_type)
        if isinstance(value, NumpyArray):
            self.trace.journal.check(value)
            data = value.data
            return _Parameter(data, np.array) if isinstance(data, Tracer) else data
        # Python's own methods would compute with an array in JAX, and give one back.
        if isinstance(value, Tracer) and isinstance(self.stream.real, _NUMPYS):
            return _Parameter(value, np.array)
        raise Refusal(Reason.NEEDS_VALUE, self.name)

    def result(self, example: Any = None) -> Any:
        """`example` is a result like eager mode's, if made-up parameters may not give one."""
        stream = self.stream
        known = [self.changing[id(a)] for a in self.traced if id(a) in self.changing]
        is_known = len(known) == len(self.traced)
        if is_known and (stream.can_draw_ahead or not known):
            example = self.run(stream.engine.spare.stream, *(value.sample for value in known))
        elif example is None:
            example = self._example()
        if example is not None and np.asarray(example).dtype.kind not in "biufc":
            raise Refusal(Reason.IMPURE_CALL, self.name)
        if stream.can_draw_ahead and is_known:
            self.trace.note("random draw made by the host, ahead of the program")
            sources = [value.source for value in known]
            data = stream.draw_ahead(self.run, example, *sources)
            is_position = np.asarray(example).dtype.kind == "i" and Length in map(type, known)
            if is_position and not np.ndim(example):
                return stream.last_on_host(example)
            result = _like(example, data)
            if is_position and np.ndim(example) == 1:
                items = [stream.last_on_host(item, place) for place, item in enumerate(example)]
                stream.positions[id(data)] = items
            return result
        if formula := _FORMULAS.get(self.method):
            with_defaults = _defaults(self.method) | self.parameters
            basics = _Basics(self, np.shape(example))
            if basics.are_there and (data := formula(basics, **with_defaults)) is not None:
                self.trace.note("random draw computed by the program")
                return _like(example, data, basics.bounds)
        self.trace.note("random draw staged: the program calls the host here")
        return _like(example, stream.draw_on_host(self.run, self.traced, example, self.name))

    def _example(self) -> object:
        """Tries parameters that rise from each to the next, and then some that fall."""
        count, scratch = len(self.traced), self.stream.engine.spare.stream
        for ranks in (range(count), range(count)[::-1], [1] * count):
            values = map(_made_up, self.traced, ranks)
            with contextlib.suppress(Exception):
                return self.run(scratch, *values)
        raise Refusal(Reason.NEEDS_VALUE, self.name)


def _run(method: Any, tree: Any, parts: list[Any], stream: object, *arrays: Any) -> object:
    given = iter(arrays)
    leaves = [part.convert(next(given)) if type(part) is _Parameter else part for part in parts]
    return method(stream, **tree.unflatten(leaves))


def _made_up(array: jax.Array, rank: int) -> Any:
    """A vector of floats sums to 1, as probabilities must."""
    if array.dtype.kind != "f":
        return np.full(array.shape, 1 + 100 * rank, array.dtype)
    return np.full(array.shape, 1 / max(array.shape[-1], 1) if array.ndim else (1 + rank) / 4)


def _like(example: object, data: Any, bounds: Bounds | None = None) -> Any:
    if example is None:
        return None
    if type(example) in NUMBERS:
        return as_number(data, type(example), bounds)
    if isinstance(example, np.generic):
        return NumpyScalar(cast(data, example.dtype, weak=False), example.dtype)
    array = np.asarray(example)
    return tracking.new(NumpyBuffer(cast(data, array.dtype, weak=False), array.dtype))


@functools.cache
def _defaults(method: Any) -> Kwargs:
    parameters = inspect.signature(method).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _doubles(stream: Any, shape: tuple[int, ...]) -> object:
    return stream.random(shape) if isinstance(stream, _NUMPYS) else stream.random()


def _normals(stream: Any, shape: tuple[int, ...]) -> object:
    return stream.standard_normal(shape) if isinstance(stream, _NUMPYS) else stream.gauss(-0.0)


class _Basics:
    """Draws of one shape that need no parameters of the program's, or only a bound."""

    def __init__(self, draw: Draw, shape: tuple[int, ...]) -> None:
        self.stream, self.name, self.shape = draw.stream, draw.name, shape
        self.samplers = samplers_of(self.stream.engine)
        self.by_graph = bool(self.samplers) and 0 < math.prod(shape) <= _LONGEST_BY_GRAPH
        self.are_there = self.by_graph or self.stream.can_draw_ahead
        self.bounds: Bounds | None = None

    def floats(self, on_host: Callable[..., object]) -> jax.Array:
        if self.stream.can_draw_ahead:
            draw = functools.partial(on_host, shape=self.shape)
            return self.stream.draw_ahead(draw, np.zeros(self.shape))  # type: ignore[no-any-return]
        assert self.samplers
        sampler = self.samplers.double if on_host is _doubles else self.samplers.normal
        return self.stream.draw_by_graph(functools.partial(several, sampler, self.shape))

    def scaled(self, on_host: Callable[..., object], start: Any, width: Any, is_bad: Any) -> Any:
        """`is_bad` tells the widths that the stream would not take."""
        if isinstance(width, Tracer):
            self.stream.fail_if(widths.compute(lambda: is_bad(width).any()), self.name)
        drawn = self.floats(on_host)
        return widths.compute(lambda: start + rounded(width * rounded(drawn)))

    def below(self, start: Any, bound: Any) -> Any:
        assert self.samplers
        if isinstance(bound, Tracer):
            self.stream.fail_if(widths.compute(lambda: bound < 1), self.name)
        graph = functools.partial(several, self.samplers.below, self.shape)
        bound = widths.compute(lambda: jnp.clip(bound, 1, MAX_BELOW).astype(np.uint64))
        drawn = self.stream.draw_by_graph(graph, bound)
        return widths.compute(lambda: start + drawn.astype(np.int64))


def _as(dtype: type, *values: Any) -> list[Any] | None:
    """The parameters at NumPy's width, unless one is a sequence of traced numbers."""
    if any(type(value) in (list, tuple) for value in values):
        return None
    return [
        cast(v.array, np.dtype(dtype), weak=False) if type(v) is _Parameter else np.array(v, dtype)
        for v in values
    ]


def _standard(on_host: Callable[..., object]) -> Callable[..., jax.Array | None]:
    def formula(basics: _Basics, dtype: Any = float, **_: Any) -> jax.Array | None:
        return basics.floats(on_host) if np.dtype(dtype) == np.float64 else None

    return formula


def _is_negative(width: jax.Array) -> jax.Array:
    return jnp.signbit(width) & ~jnp.isnan(width)


def _normal(basics: _Basics, loc: Any, scale: Any, size: Any) -> jax.Array | None:
    found = _as(np.float64, loc, scale)
    return basics.scaled(_normals, found[0], found[1], _is_negative) if found else None


def _uniform(basics: _Basics, low: Any, high: Any, size: Any) -> jax.Array | None:
    if not (found := _as(np.float64, low, high)):
        return None
    low, high = found
    must_rise = isinstance(basics.stream.real, np.random.Generator)
    width = widths.compute(lambda: high - low)
    return basics.scaled(  # type: ignore[no-any-return]
        _doubles, low, width, lambda width: ~jnp.isfinite(width) | _is_negative(width) & must_rise
    )


def _is_whole(value: Any) -> bool:
    if type(value) is _Parameter:
        return not value.array.shape and value.array.dtype.kind == "i"
    return isinstance(value, int | np.signedinteger) and abs(int(value)) < 2**62


def _integers(
    basics: _Basics, low: Any, high: Any, size: Any = None, dtype: Any = int, endpoint: Any = False
) -> Any:
    ends = [0, low] if high is None else [low, high]
    is_usual = np.dtype(dtype) == np.int64 and type(endpoint) is bool and all(map(_is_whole, ends))
    if not (basics.by_graph and is_usual and (found := _as(np.int64, *ends))):
        return None
    start, stop = found
    bound = widths.compute(lambda: stop - start + endpoint)
    if isinstance(bound, Tracer):
        basics.stream.fail_if(widths.compute(lambda: bound > MAX_BELOW), basics.name)
    elif bound > MAX_BELOW:
        return None
    else:
        basics.bounds = Bounds(int(start), int(start + bound - 1))
    return basics.below(start, bound)


def random_double(stream: random.Random) -> float:
    return stream.random()


def random_normal(stream: random.Random) -> float:
    return stream.gauss(-0.0)


def random_range(stream: random.Random, low: int, high: int | None = None) -> int:
    return stream.randrange(low, high)


_NEW, _OLD = _NUMPYS
_FORMULAS: dict[object, Callable[..., jax.Array | None]] = {
    **dict.fromkeys([_NEW.random, _OLD.random_sample, _OLD.random], _standard(_doubles)),
    **dict.fromkeys([_NEW.standard_normal, _OLD.standard_normal], _standard(_normals)),
    **dict.fromkeys([_NEW.normal, _OLD.normal], _normal),
    **dict.fromkeys([_NEW.uniform, _OLD.uniform], _uniform),
    **dict.fromkeys([_NEW.integers, _OLD.randint, random_range], _integers),
    random_double: _standard(_doubles),
    random_normal: _standard(_normals),
}
