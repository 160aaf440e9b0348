"""Calling code that is not converted.

All that it is handed is read whole beforehand and compared afterwards, which finds its writes. The
user's functions and methods that it calls back are converted.
"""

import enum
import operator
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.graph.jax_compat import TRACER_ERRORS, Tracer
from dy2st.runtime import calls, objects, patches, probes, purity, reporting
from dy2st.staging.merge import same_contents
from dy2st.staging.regions import advance
from dy2st.staging.rows import stretches
from dy2st.staging.trace import PYTHON, Trace, active, check_genuine
from dy2st.staging.trips import TripValue
from dy2st.state import provenance
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Adapter, Contents
from dy2st.state.adapters.callables import cell_value
from dy2st.state.call_values import CallValue, Pin
from dy2st.state.provenance import describe, is_users, package_of
from dy2st.state.reads import compares_by_value
from dy2st.state.stand_ins import PLAIN, NumpyArray, StandIn, Symbol, Tail, force

MAX_OPERATIONS = 200_000
_INERT_PACKAGES = provenance.ARRAY_LIBRARIES | {"typing", "re", "dy2st", "types", "dataclasses"}
_JITTED = type(jax.jit(abs))


class Place(enum.Enum):
    """What holds a value, which tells how likely the library is to use it."""

    ARGUMENT = enum.auto()
    USERS_OBJECT = enum.auto()
    LIBRARY_OBJECT = enum.auto()


class Handover:
    """One call's arguments, made fit for a library. If `numeric`, stand-ins become arrays."""

    def __init__(self, trace: Trace, numeric: bool) -> None:
        self.trace, self.numeric = trace, numeric
        self.symbols: list[Symbol] = []
        self.numbers: set[int] = set()
        self.tracers: set[int] = set()
        self.has_tracers = self.has_callbacks = False
        self.sees_sharing = True
        self.callback_error: BaseException | None = None
        self._seen: set[int] = set()
        self._lent: list[tuple[Any, Adapter, Contents, Contents]] = []
        # Code after a `raise` that a handler catches is computed anyway, and must give no NaN.
        self._mask = trace.alive() if numeric and (trace.handlers or trace.speculating) else None

    def give(self, value: Any, place: Place = Place.ARGUMENT) -> Any:
        if type(value := force(value)) in PLAIN:
            return value
        if isinstance(value, Tracer):
            return self._tracer(value)
        if isinstance(value, StandIn):
            return self._stand_in(value, place)
        adapter = adapter_for(value)
        if is_users(type(value)) or isinstance(value, type):
            self.has_callbacks |= patches.convert_methods(self.trace, value)
        if not adapter:
            return self._atom(value, place)
        if isinstance(value, FunctionType):  # Converted code tracks its own reads.
            self.has_callbacks = True
            self.give((value.__kwdefaults__, vars(value)), Place.USERS_OBJECT)
            return value
        if not isinstance(value, list | tuple | dict | slice | CellType) and adapter.mutable:
            place = Place.USERS_OBJECT if is_users(type(value)) else Place.LIBRARY_OBJECT
        if adapter.mutable:
            return self._lend(value, adapter, place)
        parts = adapter.read(value)
        given = {key: self.give(part, place) for key, part in parts.items()}
        is_same = all(map(operator.is_, parts.values(), given.values()))
        return value if is_same else adapter.create(adapter.layout(value), given)

    def _tracer(self, tracer: Any) -> Any:
        self.has_tracers = True
        self.tracers.add(id(tracer))
        if self.trace.flavour(tracer) is not None:
            self.numbers.add(id(tracer))
        if self._mask is not None and jnp.issubdtype(tracer.dtype, jnp.inexact):
            return lax.select(self._mask, tracer, lax.stop_gradient(tracer))
        return tracer

    def _stand_in(self, value: StandIn, place: Place) -> Any:
        if isinstance(value, Symbol):
            if place is Place.LIBRARY_OBJECT:
                return value.concrete()
            self.symbols.append(value)
            return value.staged() if self.numeric and place is Place.ARGUMENT else value
        self.has_tracers = True
        if not self.numeric and not isinstance(value, Tail):
            return value
        if isinstance(value, NumpyArray):
            self.trace.journal.check(value)
            return value.data
        return value if place is Place.USERS_OBJECT else value.concrete()

    def _atom(self, value: Any, place: Place) -> Any:
        trace = self.trace
        if isinstance(value, FunctionType) and is_users(value):
            return self.give(objects.outside(trace, value, value.__name__), place)
        if isinstance(value, FunctionType) and trace.journal.is_known(value):
            self._give_closure(value)
            return value
        if place is not Place.ARGUMENT or isinstance(value, type | ModuleType | enum.Enum):
            return value
        if isinstance(value, Iterator | bytearray):
            advance(trace, value, describe(value))
        elif callable(value):
            if not self.numeric and not isinstance(value, provenance.Wrapper):
                return self._callback(value)
            if not purity.is_pure(value):
                raise Refusal(Reason.IMPURE_CALL, describe(value))
        elif trace.shadows.is_outside(value) and not compares_by_value(value):
            if package_of(value) not in _INERT_PACKAGES and type(value) is not object:
                raise Refusal(Reason.OPAQUE_OBJECT, describe(value))
        return value

    def _give_closure(self, function: FunctionType) -> None:
        """A library's closure, such as `jax.grad(loss)`, may hold the user's objects."""
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        for cell in function.__closure__ or ():
            held = force(cell_value(cell))
            if type(held) is FunctionType and not adapter_for(held) and not is_users(held):
                self._give_closure(held)
            elif adapter_for(held):
                self.give(held, Place.LIBRARY_OBJECT)

    def _callback(self, function: Any) -> Any:
        """For `map(float, xs)` and the like."""
        if purity.takes_arrays(function) or package_of(function) == "dy2st":
            return function
        self.has_callbacks = True
        return Routed(function)

    def _lend(self, obj: Any, adapter: Adapter, place: Place) -> Any:
        trace = self.trace
        if id(obj) in self._seen:
            return obj
        self._seen.add(id(obj))
        objects.opened(trace, obj)
        if not isinstance(obj, list | dict | CellType) and self.sees_sharing:
            trace.shadows.observe_identity(obj)
        trace.journal.protect(obj)
        adapter.prepare_for_library(obj)
        contents = adapter.read(obj)
        given = {key: self.give(part, place) for key, part in contents.items()}
        if not same_contents(contents, given):
            adapter.write(obj, given)
        self._lent.append((obj, adapter, contents, given))
        return obj

    def take_back(self) -> None:
        """Put the stand-ins back, and log what the library changed."""
        for obj, adapter, contents, given in self._lent:
            now = adapter.read(obj)
            if not same_contents(now, given):
                self.trace.journal.before_write(obj)
                for part in now.values():
                    objects.adopt(self.trace, part, boxes=False)
            originals = {id(given[k]): part for k, part in contents.items() if given[k] is not part}
            if originals:
                adapter.write(obj, {k: originals.get(id(part), part) for k, part in now.items()})

    def take_result(self, value: Any) -> Any:
        """What a converted callback returns."""
        self._seen.clear()
        return self.give(value) if self.numeric else value


class Routed(provenance.Wrapper):
    """A library function that library code calls as converted code would."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return calls.callee(self.__wrapped__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def call_library(
    trace: Trace,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    numeric: bool = True,
) -> Any:
    handover, outer = Handover(trace, numeric), trace.handover
    try:
        handover.sees_sharing = not _is_layer_code(function)
        target = handover.give(function, Place.LIBRARY_OBJECT)
        given = [handover.give(arg) for arg in args]
        keywords = {name: handover.give(arg) for name, arg in kwargs.items()}
        trace.operations += handover.has_tracers or numeric
        if trace.operations > MAX_OPERATIONS:
            raise Refusal(Reason.TOO_LARGE, "the number of operations in the unrolled program")
        trace.handover = handover
        try:
            result = _invoke(trace, target, given, keywords)
        finally:
            trace.handover = outer
            handover.take_back()
    except Exception as error:
        raise _explain(handover, error, function, args, kwargs) from None
    if type(result) is str and handover.has_tracers and reporting.is_tracer_text(result):
        raise Refusal(Reason.NEEDS_VALUE, describe(function))
    if id(result) in handover.numbers and numeric:
        result = result & True if result.dtype == bool else result * 1  # Now it is an array.
    return objects.adopt(trace, result)


def _is_layer_code(function: Any) -> bool:
    """A layer or its method computes the same for shared parts as for equal ones."""
    name = function.__qualname__ if type(function) is FunctionType else "Layer.__call__"
    return package_of(function) in ("flax", "equinox") and "." in name and "<locals>" not in name


def _invoke(trace: Trace, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if type(function) is not _JITTED or not trace.shadows.is_outside(function):
        return function(*args, **kwargs)
    # JAX keeps what it traces here for calls to come, so nothing of this trace may get in.
    reset = active.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        active.reset(reset)


def _explain(
    handover: Handover, error: Exception, function: Any, args: Any, kwargs: Any
) -> BaseException:
    """Tell the user's own error from one that only tracing caused."""
    trace = handover.trace
    if error is handover.callback_error:
        return error  # It comes from a converted callback, which has looked at it already.
    for symbol in handover.symbols:
        if isinstance(symbol, TripValue):
            return symbol.unroll(f"{describe(function)} needs its index as a Python value")
    if labels := {n for s in handover.symbols if isinstance(s, CallValue) for n in s.labels}:
        return Pin(labels)
    if not isinstance(error, TRACER_ERRORS):
        check_genuine(error)
        # A transformation gives tracers to its function in eager mode too.
        if not handover.has_tracers or (handover.has_callbacks and handover.numeric):
            return error
        if not handover.has_callbacks:
            if certain := probes.certain_error(trace, function, args, kwargs):
                return certain
    name = "indexing" if function is operator.getitem else describe(function)
    refusal = Refusal(Reason.NEEDS_VALUE, name)
    if not isinstance(error, TRACER_ERRORS):
        first_line = str(error).strip().partition("\n")[0]
        refusal = Refusal(
            Reason.LIBRARY_ERROR, f"{name} raised {type(error).__name__}: {first_line}"
        )
    refusal.__context__ = error
    return refusal


def stack_rows(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`jnp.stack` and its like on what a rolled loop appended, or None for any other list."""
    if not args or type(args[0]) is not list or not (parts := stretches(args[0])):
        return None
    joins = function in (jnp.stack, jnp.concatenate)
    options = dict(zip(["axis" if joins else "dtype"], args[1:], strict=False)) | kwargs
    axis = options.pop("axis", 0)
    if len(args) > 2 or type(axis) is not int or set(options) - {"dtype"}:
        return None
    objects.touch(trace, args[0])
    is_array = (jax.Array,)
    parts = [
        p if isinstance(p, is_array) else call_library(trace, jnp.array, (p,), {}) for p in parts
    ]
    if len({part.shape[1:] for part in parts}) > 1:
        return None
    stacked = jnp.concatenate(parts, **options) if parts[1:] or options else parts[0]
    if stacked.weak_type and trace.flavour(stacked) is not PYTHON and not joins:
        stacked = stacked.astype(stacked.dtype)
    rank = stacked.ndim - (function is jnp.concatenate)
    if not -rank <= axis < rank:
        return None
    stacked = jnp.moveaxis(stacked, 0, axis := axis % rank)
    return lax.collapse(stacked, axis, axis + 2) if function is jnp.concatenate else stacked
