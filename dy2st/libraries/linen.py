"""What the first call of a Linen layer leaves behind, which later calls do not need.

It marks the layer as set up, fills its scope's cache of variables, and starts counts of random keys
at zero. In a `while` on an array, the layer's state would then depend on the number of trips.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dy2st.state.adapters.base import Attribute
from dy2st.values.protocol import Contents

Before = Mapping[int, tuple[Any, Contents]]


def bookkeeping(function: object, args: Sequence[object], before: Before) -> list[object]:
    """The objects that hold it. There are none if the call did more, such as drawing a key."""
    linen = sys.modules.get("flax.linen.module")
    if linen is None or getattr(function, "__name__", "") in _NO_CALLS:
        return []
    layer = next((v for v in (function, *args[:1]) if isinstance(v, linen.Module)), None)
    stack = linen._context.module_stack
    if layer is None or any(layer is module for module in stack):
        return []
    modules = [obj for obj, _ in before.values() if isinstance(obj, linen.Module)]
    idle = [m for m in modules if m.scope is not None and not any(m is other for other in stack)]
    scopes = [obj for obj, _ in before.values() if isinstance(obj, linen.Scope)]
    if any(scope.is_mutable_collection("params") for scope in scopes):
        return []
    if not all(_has_same_fields(module, before) for module in idle):
        return []
    if not all(_has_drawn_nothing(scope.rng_counters, before) for scope in scopes):
        return []
    caches = [scope._variables for scope in scopes if scope.parent is not None]
    return [*caches, *(obj for module in idle for obj in _of_module(module, before))]


_NAMED_SCOPES = "_compact_name_scope_modules"
_NO_CALLS = ("__init__", "__post_init__", "__setattr__", "__getattr__")


def _has_same_fields(module: Any, before: Before) -> bool:
    """They change when `setup` makes submodules, which are more than bookkeeping."""
    old = {key.name: value for key, value in before[id(module)][1].items()}
    now = {k: v for k, v in vars(module).items() if k in old or k != _NAMED_SCOPES or v}
    return old.keys() == now.keys() and all(now[k] is old[k] for k in now if k != "scope")


def _has_drawn_nothing(counters: dict[object, Any], before: Before) -> bool:
    old = before[id(counters)][1] if id(counters) in before else {}
    return all(
        _has_drawn_nothing(count, before)
        if isinstance(count, dict)
        else type(count) is int and count == old.get(key, 0)
        for key, count in counters.items()
    )


def _of_module(module: Any, before: Before) -> Iterator[object]:
    fields = before[id(module)][1]
    state, scope = fields[Attribute("_state")], fields[Attribute("scope")]
    yield from (module, state, scope, scope.rng_counters, scope.reservations)
    yield from scope.reservations.values()
    yield from (part for part in before[id(state)][1].values() if isinstance(part, dict))
