"""Flax NNX modules and variables, which refuse to change outside the trace that made them."""

import functools
import sys
from typing import Any

from dy2st.host.expressions import Code, Source
from dy2st.state.adapters.base import Attribute
from dy2st.state.adapters.instances import InstanceAdapter
from dy2st.values.protocol import Contents


@functools.cache
def _any_trace() -> Any:
    """A trace's own objects are changed from each of its branches and loops."""

    class AnyTrace(sys.modules["flax.nnx.tracers"].TraceState):  # type: ignore[misc]
        def is_valid(self) -> bool:
            return True

    return AnyTrace()


class VariableAdapter(InstanceAdapter):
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
    _STATE = Attribute("_pytree__state")

    def _new_state(self) -> Any:
        return sys.modules["flax.nnx.pytreelib"].PytreeState()

    def _state_holder(self, obj: Any) -> Any:
        return vars(obj).get(self._STATE.name) or self._new_state()

    def keys_guard(self, obj: Any, holder: Source) -> Code | None:
        return Code("len({}.__dict__) == {}", holder, len(vars(obj)))


def nnx_adapter(cls: type) -> InstanceAdapter | None:
    nnx = sys.modules.get("flax.nnx")
    if nnx and issubclass(cls, nnx.Variable):
        return VariableAdapter()
    return ModuleAdapter() if nnx and issubclass(cls, nnx.Pytree) else None
