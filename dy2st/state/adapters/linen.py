"""Flax Linen's scopes, and its hidden argument: the module whose method is running.

A new layer takes its name and its variables from that module, and changes it.
"""

import sys
from typing import Any

from dy2st.state.adapters.base import Attribute
from dy2st.state.adapters.instances import InstanceAdapter
from dy2st.state.provenance import module_of
from dy2st.values.protocol import Contents

_CONTEXTS = {"flax.linen.module": "_context", "flax.nnx.bridge.module": "MODULE_CONTEXT"}
_PACKAGES = ("flax.linen", "flax.nnx.bridge")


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


def linen_adapter(cls: type) -> InstanceAdapter | None:
    scopes = sys.modules.get("flax.core.scope")
    return ScopeAdapter() if scopes and issubclass(cls, scopes.Scope) else None


def running_modules() -> list[Any]:
    contexts = [getattr(sys.modules.get(module), name, None) for module, name in _CONTEXTS.items()]
    tops = [context.module_stack[-1] for context in contexts if context]
    return [top for top in tops if top is not None]


def may_use_running_module(function: Any, args: tuple[Any, ...]) -> bool:
    kinds = [part if isinstance(part, type) else type(part) for part in (function, *args[:1])]
    owners = [function, *(base for kind in kinds for base in kind.__mro__)]
    return any(module_of(owner).startswith(_PACKAGES) for owner in owners)
