"""The part of a program's key that is JAX's: its settings, the mesh, named axes and devices."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend import linear_util

from dy2st.host.expressions import Aspect, Code, Guard
from dy2st.ir import widths
from dy2st.ir.graph import Graph
from dy2st.ir.jax_compat import Tracer, runs_now
from dy2st.ir.jaxprs import ArrayType, equations

_token = linear_util.cache(lambda function: object())
_ANY_FUNCTION = linear_util.wrap_init(
    runs_now, debug_info=jax.api_util.debug_info("context", runs_now, (), {})
)
_NANS, _INFS = jax.debug_nans, jax.debug_infs


def context() -> tuple[object, bool]:
    """Equal for two calls that `jax.jit` would give one trace.

    JAX does not tell what it keys its caches on. So it is asked to cache a new object.
    """
    return _token(_ANY_FUNCTION), widths.user_is_wide()


def context_guard() -> Guard:
    return Guard(Code("{}() == {}", context, context()), "JAX's configuration", Aspect.VALUE)


class Contexts:
    """Those in which `jax.jit` may trace one program. It does so only in a context new to it.

    So a warm call checks nothing. But `jit` changes the context before it traces, and only the
    guards can tell whether the caller's own has changed.
    """

    def __init__(self) -> None:
        self._admitted: set[object] = set()
        self._last: object = None

    def admits(self, arrays: Iterable[object]) -> bool:
        """Forms of one program may differ in their number of inputs, which is no other context."""
        types = [(n, t) for n, t in enumerate(map(jax.typeof, arrays)) if not t.sharding.mesh.empty]
        key = context(), *((place, kind.sharding.mesh, _varying(kind)) for place, kind in types)
        if not self._admitted:  # The call for which the program was built.
            self._admitted.add(key)
        if key not in self._admitted:
            self._last = key
        return key in self._admitted

    def admit_the_last(self) -> bool:
        """For when all guards hold. Returns whether there was one to admit."""
        is_new = self._last is not None and self._last not in self._admitted
        self._admitted.add(self._last)
        return is_new


def checks_each_operation() -> bool:
    """Whether `jax.debug_nans` or `debug_infs` is on, which a program applies only at its end."""
    return bool(_NANS.value or _INFS.value) and runs_now()


def unkeyed_guards(graph: Graph) -> Iterator[Guard]:
    """For the settings that `jax.jit` itself does not notice."""
    code = Code("not (({}.value or {}.value) and {}())", _NANS, _INFS, runs_now)
    yield Guard(code, "jax.debug_nans", Aspect.VALUE)
    if any(e.primitive.name in ("random_seed", "random_wrap") for e in equations(graph.jaxpr)):
        setting = jax.default_prng_impl
        yield Guard(Code("{}.value == {}", setting, setting.value), setting.name, Aspect.VALUE)


def has_type(value: object, expected: ArrayType) -> bool:
    found = jax.typeof(value)
    fields = ("shape", "dtype", "weak_type")
    is_alike = all(getattr(found, name) == getattr(expected, name) for name in fields)
    return is_alike and tuple(found.sharding.spec) == tuple(expected.sharding.spec)


def has_type_and_mesh(value: object, expected: ArrayType) -> bool:
    """A graph that names no mesh runs on any, as `in_shardings` needs it to."""
    found = jax.typeof(value)
    meshes = found.sharding.mesh, expected.sharding.mesh
    is_same_mesh = meshes[0] == meshes[1] or meshes[0].empty or meshes[1].empty
    return has_type(value, expected) and is_same_mesh and _varying(found) == _varying(expected)


def _varying(array_type: ArrayType) -> object:
    """Under `shard_map`, the axes along which it differs."""
    return getattr(array_type, "manual_axis_type", None)


def on_one_device(*arrays: object) -> bool:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return all(mesh.size <= 1 for mesh in meshes)


def share_devices(*arrays: object) -> bool:
    """Whether one program can take them all. Eagerly, each runs where it is."""
    return len({tuple(_devices(array)) for array in arrays if _is_committed(array)}) <= 1


def _is_committed(array: object) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, Tracer) and array.committed


def _devices(array: Any) -> Iterable[object]:
    sharding = array.sharding
    is_named = isinstance(sharding, jax.sharding.NamedSharding)
    return sharding.mesh.devices.flat if is_named else sorted(array.devices(), key=id)
