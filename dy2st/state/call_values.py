"""Python numbers that keep changing between calls, such as a learning rate or a call counter.

Their arithmetic is recorded as steps of the call's host code, so it stays exact, and only what the
trace came to depend on becomes a guard: the outcome of a test, say, but not the number tested.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from jax.dtypes import canonicalize_dtype

from dy2st.errors import Escape
from dy2st.host.expressions import Aspect, Code, Form, Source, calling
from dy2st.host.numbers import plain
from dy2st.ir import widths
from dy2st.ir.arrays import cast
from dy2st.state.reads import Reads
from dy2st.values.bounds import INT32, INT64, SMALL
from dy2st.values.plain import NUMBERS, PLAIN
from dy2st.values.protocol import Forms
from dy2st.values.scalars import Exact, ScalarType


class Pin(Escape):
    """Trace again with these numbers as plain values: a library would not take them as arrays."""

    def __init__(self, labels: set[str]) -> None:
        self.labels = labels


class Recorder(Protocol):
    """What a changing number needs of its trace's `Shadows`."""

    reads: Reads

    def input(self, source: Source, real: Any) -> Any: ...


class _HeldWeakly:
    """Sizes hold their numbers, and JAX's caches hold sizes. They must not keep the whole trace."""

    def __init__(self, shadows: Recorder) -> None:
        self.reads, self._shadows = shadows.reads, weakref.proxy(shadows)

    def input(self, source: Source, real: Any) -> Any:
        return self._shadows.input(source, real)


class ExactPerCall(Exact):
    """A number that the host reads, or computes, anew for each call. `sample` is this call's."""

    def __init__(self, shadows: Recorder, source: Source, sample: Any) -> None:
        self.shadows = shadows if type(shadows) is _HeldWeakly else _HeldWeakly(shadows)
        self.source, self.sample = source, sample
        self.function: Callable[..., Any] | None = None
        self.args: Sequence[Any] = ()
        """With `function`, how it is computed, unless it is read from outside."""
        self.labels = {source.label}
        """The outside numbers that it is computed from."""
        shadows.reads.guard_type(source, type(sample))

    def concrete(self) -> Any:
        self.shadows.reads.guard_value(self.source, self.sample)
        return self.sample

    def on_host(self, forms: Forms) -> Form:
        return self.source

    @functools.cached_property
    def scalar_type(self) -> ScalarType | None:
        kind = self.eager_type
        if kind is not int:
            return ScalarType(kind) if issubclass(kind, (*NUMBERS, np.number, np.bool_)) else None
        for bounds in (SMALL._replace(low=0), SMALL, INT32, INT64):
            if bounds.may_be(self.sample):
                code = Code("{} <= {} <= {}", bounds.low, self.source, bounds.high)
                self.shadows.reads.guard(code, self.source.label, Aspect.VALUE)
                return ScalarType(int, bounds)
        return None

    def array(self, dtype: np.dtype[Any], weak: bool) -> Any:
        source, real = self.source, self.sample
        if canonicalize_dtype(type(real)) != dtype:
            source = self.shadows.reads.define(calling(_at_width, source, dtype), source.label)
            real = _at_width(real, dtype)
        return cast(self.shadows.input(source, real), dtype, weak)


def _at_width(number: object, dtype: np.dtype[Any]) -> object:
    return widths.exact(np.asarray(number, dtype))


def outside_number(shadows: Recorder, real: object, source: Source, is_changing: bool) -> object:
    """What a trace uses for a number that may be a result which an earlier call stored."""
    if not isinstance(real, np.number):
        real, source = plain(real), shadows.reads.define(calling(plain, source), source.label)
    if is_changing:
        return ExactPerCall(shadows, source, real)
    shadows.reads.guard_value(source, real)
    return real


def apply_to_call_values(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Apply a pure function to plain values and at least one `ExactPerCall`."""
    first = next(arg for arg in args if isinstance(arg, ExactPerCall))
    try:
        sample = function(*(arg.sample if isinstance(arg, ExactPerCall) else arg for arg in args))
        is_plain = type(sample) in PLAIN or isinstance(sample, np.generic)
    except Exception:
        is_plain = False
    if not is_plain:
        return function(*(arg.concrete() if isinstance(arg, ExactPerCall) else arg for arg in args))
    operands = [arg.source if isinstance(arg, ExactPerCall) else arg for arg in args]
    source = first.shadows.reads.define(calling(function, *operands), first.source.label)
    result = ExactPerCall(first.shadows, source, sample)
    result.function, result.args = function, args
    result.labels = {label for arg in args if isinstance(arg, ExactPerCall) for label in arg.labels}
    return result
