"""Reading and assigning local, free and global variables."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.staging.branches import split
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters.callables import cell_value, set_cell
from dy2st.state.shadows import Unread, builtins_of
from dy2st.values import operations
from dy2st.values.choices import Choice
from dy2st.values.lazy import force
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import StandIn

Thunk = Callable[[], Any]
"""`lambda: name`, through which the runtime reaches the variable's cell."""


def bound(trace: Trace | None, value: Any, missing: Callable[[], Any]) -> Any:
    """`value`, or on the paths where it is not there, the outcome of `missing()`."""
    if trace is None:  # A derivative rule can run after the trace that it closes over.
        value = value.real if isinstance(value, Unread) else value
    elif isinstance(value := force(value), Choice) and any(v is UNBOUND for v in value.options):
        return split(trace, value, lambda option: missing() if option is UNBOUND else option)
    elif lent := trace.calls.lent.get(id(value)):  # Read from an object that a library has.
        return lent[1]
    return missing() if value is UNBOUND else value


def _load(thunk: Any, kind: type[NameError], message: str) -> Any:
    try:
        value = thunk()
        if not issubclass(type(value), StandIn):
            return value
    except NameError:
        value = UNBOUND

    def missing() -> Any:
        name = thunk.__code__.co_freevars[0]
        if trace := current():
            trace.notes.read_unbound.add(id(thunk.__closure__[0]))
        raise kind(message.format(name), name=name)

    return bound(current(), value, missing)


def load_local(thunk: Thunk) -> Any:
    message = "cannot access local variable {!r} where it is not associated with a value"
    return _load(thunk, UnboundLocalError, message)


def load_free(thunk: Thunk) -> Any:
    message = "cannot access free variable {!r} where it is not associated with a value"
    return _load(thunk, NameError, message + " in enclosing scope")


def assign(thunk: Any, value: Any) -> Any:
    """The walrus operator, and any other assignment that the runtime makes."""
    if not thunk.__closure__:
        set_global(thunk.__globals__, thunk.__code__.co_names[0], value)
        return value
    if trace := current():
        trace.journal.protect(thunk.__closure__[0])
    set_cell(thunk.__closure__[0], value)
    return value


def get_global(namespace: dict[str, Any], name: str) -> Any:
    trace = current()

    def builtin() -> Any:
        if name not in builtins_of(namespace):
            raise NameError(f"name {name!r} is not defined", name=name)
        return builtins_of(namespace)[name]

    if trace is None:
        return namespace[name] if name in namespace else builtin()
    return bound(trace, cell_value(trace.shadows.variable(namespace, name)), builtin)


def set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    trace = current()
    if value is UNBOUND:
        get_global(namespace, name)
    if trace:
        cell = trace.shadows.variable(namespace, name)
        trace.journal.protect(cell)
        set_cell(cell, value)
    elif value is not UNBOUND:
        namespace[name] = value
    elif namespace.pop(name, UNBOUND) is UNBOUND:
        raise NameError(f"name {name!r} is not defined", name=name)


class _Globals(tuple[dict[str, Any]]):
    """A module's namespace, whose names rewritten code reads and writes as attributes."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return get_global(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        set_global(self[0], name, value)

    def __delattr__(self, name: str) -> None:
        set_global(self[0], name, UNBOUND)


def module() -> Any:
    """The caller's globals, as attributes."""
    return _Globals((sys._getframe(1).f_globals,))


def define_global() -> None:
    if current():
        raise Refusal(Reason.UNSUPPORTED, "a `def`, `class` or `import` of a global name")


def imported(value: Any, module_name: str, name: str) -> Any:
    """After `from module import name`, read the value again as the outside value that it is."""
    trace = current()
    if trace is None:
        return value
    package = sys._getframe(1).f_globals.get("__package__")
    source = sys.modules[importlib.util.resolve_name(module_name, package)]
    return operations.get_attribute(source, name)
