"""The stand-in for a NumPy array of the caller's, and the guards that it rests on."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dy2st.host.expressions import Aspect, Code, Source, calling
from dy2st.host.memory_order import in_native_order, order_of
from dy2st.ir import widths
from dy2st.state.provenance import describe, is_users
from dy2st.state.reads import Reads
from dy2st.state.walk import reachable
from dy2st.values.numpy_arrays import NumpyBuffer, UntrackedArray, fits_a_graph
from dy2st.values.numpy_subclasses import NumpySubclass

_PROTOCOLS = frozenset(
    f"__{name}__"
    for name in """array array_function array_priority array_ufunc array_wrap bool complex contains
    copy deepcopy del delattr float getattr getattribute getitem index int iter len setattr setitem
    slots""".split()
)


def own_classes(cls: type) -> tuple[type, ...]:
    return tuple(base for base in cls.__mro__ if base not in (np.ndarray, object))


def is_simple_subclass(cls: type) -> bool:
    """Whether it is the user's, and leaves indexing, attributes and dispatch to `ndarray`."""
    for base in own_classes(cls):
        methods = [entry for entry in vars(base).values() if type(entry) is FunctionType]
        calls_up = any("super" in method.__code__.co_names for method in methods)
        if not is_users(base) or calls_up or not _PROTOCOLS.isdisjoint(vars(base)):
            return False
    return True


def numpy_shadow(
    real: NDArray[Any],
    source: Source,
    reads: Reads,
    new_input: Callable[[Source, Any], Any],
    shadow_of: Callable[[Any, Source], Any],
) -> NumpyBuffer | NumpySubclass | UntrackedArray:
    reads.guard_type(source, type(real))
    if type(real) is not np.ndarray and _has_simple_parts(real):
        return _instance(real, source, reads, shadow_of)
    if type(real) is not np.ndarray:
        return UntrackedArray(type(real), f"{source.label}, {describe(real)},")
    if not fits_a_graph(real.dtype):
        reads.guard(Code("{}.dtype == {}", source, real.dtype), source.label, Aspect.TYPE)
        return UntrackedArray(np.ndarray, f"{source.label}, an array of {real.dtype},")
    for code in _guards(real, source):
        reads.guard(code, source.label, Aspect.SHAPE)
    if not real.dtype.isnative:
        source = reads.define(calling(in_native_order, source), source.label)
    with widths.wide():
        return NumpyBuffer.like(real, new_input(source, in_native_order(real)))


def _has_simple_parts(real: NDArray[Any]) -> bool:
    """An attribute that is an instance too might lead back to this one."""
    return is_simple_subclass(type(real)) and not any(
        isinstance(part, type(real)) for part in reachable(vars(real).values())
    )


def _instance(
    real: NDArray[Any], source: Source, reads: Reads, shadow_of: Callable[[Any, Source], Any]
) -> NumpySubclass:
    names = tuple(vars(real))
    reads.guard(Code("tuple(vars({})) == {}", source, names), source.label, Aspect.SIZE)
    plain = reads.define(calling(np.asarray, source), source.label)
    instance = NumpySubclass.around(type(real), shadow_of(np.asarray(real), plain))
    for name in names:
        place = reads.define(Code("vars({})[{}]", source, name), f"{source.label}.{name}")
        instance.contents[name] = shadow_of(vars(real)[name], place)
    return instance


def _guards(real: NDArray[Any], source: Source) -> list[Code]:
    """That an array is writable is checked only if it is written to."""
    guards = [Code("{}.dtype == {}", source, real.dtype)]
    if order := order_of(real):
        guards.append(Code("{}({}) == {}", order_of, source, order))
    else:
        guards.append(Code("{}.flags.c_contiguous", source))
    return guards if real.flags.writeable else [*guards, Code("not {}.flags.writeable", source)]
