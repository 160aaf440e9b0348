"""Flax, whose objects refuse to change outside the trace that made them.

Linen also has a hidden argument: the module whose method is running. A new layer takes its name and
its variables from that module, and changes it.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from dy2st.host.expressions import Code, Source
from dy2st.libraries.jax import JITTED
from dy2st.libraries.linen import bookkeeping
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Adapter, Attribute
from dy2st.state.adapters.instances import InstanceAdapter
from dy2st.state.libraries import ArrayLibrary, Versions
from dy2st.state.provenance import is_method_or_object, module_of
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.protocol import Contents
from dy2st.values.scalars import Scalar

_CONTEXTS = {"flax.linen.module": "_context", "flax.nnx.bridge.module": "MODULE_CONTEXT"}
# Converted like the user's code, so that taking one layer from a container reads no other.
_ACCESSORS = "List.__getitem__ List.__iter__ List.__len__ List._get_elem Dict.__getitem__".split()
_COUNTING = ("TrainState.apply_gradients",)  # And so that a Python count stays one.
# A sentinel, a constant, and what `nnx.jit` gives, which knows itself by identity.
_ATOMS = ("Missing", "HashableMapping", "JitWrapped")
_BY_NAME = ("flax.linen", "flax.training.train_state", "flax.struct")
"""The modules that only look up the items of the user's dicts, and copy them."""
_MOVING_STATE = ("flax.nnx.graph", "flax.nnx.graphlib", "flax.nnx.statelib", "flax.traverse_util")


class Flax(ArrayLibrary):
    """NNX and Linen. Neither is imported here: what is not loaded cannot be met."""

    packages = ("flax",)
    impure = ("display",)
    tested = Versions("0.12.1", "0.13")

    def converts(self, function: FunctionType) -> bool:
        return function.__code__.co_qualname in (*_ACCESSORS, *_COUNTING)

    def is_layer_code(self, function: object) -> bool:
        return is_method_or_object(function)

    def ignores_key_order(self, function: object, is_option_table: bool) -> bool:
        if is_option_table:  # That method gives one table the order of another, in place.
            return getattr(function, "__name__", "") != "copy_from"
        return module_of(function).startswith(_BY_NAME)

    def computes(self, function: object) -> bool:
        is_mark = module_of(function) == "flax.nnx.pytreelib" and not is_method_or_object(function)
        return super().computes(function) and not is_mark  # Such as `nnx.data(value)`.

    def hands_through(self, function: object) -> bool:
        moves = is_method_or_object(function) or module_of(function) in _MOVING_STATE
        return moves and not self.keeps_its_trace(function)

    def wraps_stand_in(self, obj: object) -> bool:
        adapter = adapter_for(obj)
        parts = adapter.read(obj) if adapter and type(adapter) is VariableAdapter else {}
        return any(isinstance(force(part), NumpyArray | Scalar) for part in parts.values())

    def adapter(self, cls: type) -> Adapter | None:
        nnx, scopes = sys.modules.get("flax.nnx"), sys.modules.get("flax.core.scope")
        if nnx and issubclass(cls, nnx.Variable):
            return VariableAdapter()
        if nnx and issubclass(cls, nnx.Pytree):
            return ModuleAdapter()
        return ScopeAdapter() if scopes and issubclass(cls, scopes.Scope) else None

    def is_plain(self, cls: type) -> bool:
        return cls.__name__ not in _ATOMS

    def is_record(self, cls: type) -> bool:
        return cls.__name__ == "TrainState"

    def is_untrackable(self, cls: type) -> bool:
        return cls.__name__ == "HijaxVariable"  # JAX itself writes to it, when a program ends.

    def compared_by(self, cls: type) -> str | None:
        return "_mapping" if cls.__name__ == "HashableMapping" else None

    def option_tables(self, cls: type) -> Sequence[str]:
        return ("_var_metadata",)

    def settings(self) -> Callable[[], Hashable] | None:
        linen = sys.modules.get("flax.linen.module")
        variables = getattr(sys.modules.get("flax.nnx.variablelib"), "VARIABLE_CONTEXT", None)
        if linen is None:
            return None
        stack = linen._global_interceptor_stack
        if not hasattr(variables, "variable_hijax_stack"):
            return lambda: tuple(stack._storage)
        return lambda: (*stack._storage, *variables.variable_hijax_stack)  # type: ignore[union-attr]

    def keeps_its_trace(self, function: object) -> bool:
        return type(getattr(function, "jitted_fn", None)) is JITTED

    def set_up_lazily(
        self,
        function: object,
        args: Sequence[object],
        before: Mapping[int, tuple[object, Contents]],
    ) -> Iterable[object]:
        return bookkeeping(function, args, before)

    def running(self) -> list[object]:
        contexts = [getattr(sys.modules.get(at), name, None) for at, name in _CONTEXTS.items()]
        tops = [context.module_stack[-1] for context in contexts if context]
        linen = sys.modules.get("flax.linen.module")
        interceptors = linen._global_interceptor_stack if linen else ()
        return [top for top in (*tops, *interceptors) if top is not None]

    def uses_running(self, function: object, args: Sequence[object]) -> bool:
        kinds = [part if isinstance(part, type) else type(part) for part in (function, *args[:1])]
        owners = [function, *(base for kind in kinds for base in kind.__mro__)]
        return any(module_of(one).startswith(("flax.linen", "flax.nnx.bridge")) for one in owners)


@functools.cache
def _any_trace() -> Any:
    """A trace's own objects are changed from each of its branches and loops."""

    class AnyTrace(sys.modules["flax.nnx.tracers"].TraceState):  # type: ignore[misc]
        def is_valid(self) -> bool:
            return True

    return AnyTrace()


class VariableAdapter(InstanceAdapter):
    """An `nnx.Variable`, without the mark of the trace that it belongs to."""

    is_model = True
    _STATE = Attribute("_trace_state")

    def read(self, obj: Any) -> Contents:
        contents = super().read(obj)
        contents.pop(self._STATE, None)
        return contents

    def write(self, obj: Any, contents: Contents) -> None:
        state = super().read(obj).get(self._STATE)
        super().write(obj, {self._STATE: state or self._new_state(), **contents})

    def _new_state(self) -> Any:
        return sys.modules["flax.nnx.tracers"].TraceState()

    def _state_holder(self, obj: Any) -> Any:
        return obj

    def keys_guard(self, obj: Any, holder: Source) -> Code | None:
        return None

    def prepare_for_library(self, obj: Any) -> None:
        object.__setattr__(self._state_holder(obj), "_trace_state", _any_trace())

    def accepts_tracers(self, obj: Any) -> bool:
        return bool(self._state_holder(obj)._trace_state.is_valid())


class ModuleAdapter(VariableAdapter):
    """An `nnx.Module` or other `nnx.Pytree`, which keeps that mark in an object of its own."""

    _STATE = Attribute("_pytree__state")

    def _new_state(self) -> Any:
        return sys.modules["flax.nnx.pytreelib"].PytreeState()

    def _state_holder(self, obj: Any) -> Any:
        return vars(obj).get(self._STATE.name) or self._new_state()

    def keys_guard(self, obj: Any, holder: Source) -> Code | None:
        return Code("len({}.__dict__) == {}", holder, len(vars(obj)))


class ScopeAdapter(InstanceAdapter):
    """A scope refuses to change outside the trace that made it, but each branch is one."""

    _LEVEL = Attribute("trace_level")

    def read(self, obj: Any) -> Contents:
        contents = super().read(obj)
        contents.pop(self._LEVEL, None)
        return contents

    def write(self, obj: Any, contents: Contents) -> None:
        super().write(obj, contents)
        self.prepare_for_library(obj)

    def prepare_for_library(self, obj: Any) -> None:
        obj.trace_level = sys.modules["flax.core.tracers"].current_trace()
