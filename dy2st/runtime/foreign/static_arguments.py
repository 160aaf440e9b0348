"""The caller's objects as static arguments of the caller's own `jax.jit`.

JAX knows such an object by its identity, and reads it only if it has no program for it yet. So it
gets the real object. Should it read an attribute that the trace has changed, it gets the new value.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.staging.merge import same_contents
from dy2st.staging.trace import Trace
from dy2st.state.adapters.base import Attribute
from dy2st.state.provenance import describe
from dy2st.state.walk import parts_of, reachable
from dy2st.values.lazy import peek, same
from dy2st.values.plain import PLAIN, UNBOUND


@dataclass
class StaticArgument:
    """An object of the caller's, and the attributes to which the trace has given other values."""

    real: Any
    changes: dict[str, object]

    def _changed(self, name: str) -> object:
        if (value := self.changes.get(name, UNBOUND)) is UNBOUND or type(value) not in PLAIN:
            subject = f"changing .{name} of {describe(self.real)} before jax.jit reads it"
            raise Refusal(Reason.UNSUPPORTED, subject)
        return value

    @contextlib.contextmanager
    def showing_changes(self) -> Iterator[None]:
        """Other objects of its class, and other threads, see no difference."""
        cls, thread = type(self.real), threading.get_ident()
        own = vars(cls).get("__getattribute__")
        original: Any = cls.__getattribute__

        def read(obj: Any, name: str) -> object:
            is_changed = obj is self.real and (name in self.changes or name == "__dict__")
            is_shown = is_changed and threading.get_ident() == thread
            return self._changed(name) if is_shown else original(obj, name)

        try:
            type.__setattr__(cls, "__getattribute__", read)
        except TypeError:
            subject = f"changing {describe(self.real)} before it is given to jax.jit"
            raise Refusal(Reason.UNSUPPORTED, subject) from None
        try:
            yield
        finally:
            type.__delattr__(cls, "__getattribute__")
            if own:
                type.__setattr__(cls, "__getattribute__", own)


def static_arguments(trace: Trace, values: Iterable[object]) -> dict[int, StaticArgument]:
    """By the `id` of their shadows. Any other leaf that is no array would be an error of JAX's."""
    found = {}
    for value in values:
        origin = trace.shadows.origins.get(id(value))
        if origin and type(value) is not FunctionType and _is_hashed_by_identity(value):
            if jax.tree_util.all_leaves([origin.real]):
                trace.shadows.reads.guard_identity(origin.source, origin.real)
                found[id(value)] = StaticArgument(origin.real, _changes(trace, value))
    return found


def _is_hashed_by_identity(value: object) -> bool:
    return not any("__hash__" in vars(base) for base in type(value).__mro__[:-1])


def _changes(trace: Trace, shadow: object) -> dict[str, object]:
    journal, start = trace.journal, trace.root.start

    def parts(value: object) -> dict[Any, object]:
        return {key: peek(part) for key, part in (parts_of(value) or {}).items()}

    def is_written(value: object) -> bool:
        is_saved = id(value) in start.saved
        return is_saved and not same_contents(journal.read(value, start), journal.read(value))

    before, now = journal.read(shadow, start), parts(shadow)
    return {
        key.name: value
        for key in before | now
        if type(key) is Attribute
        if not same(before.get(key, UNBOUND), value := now.get(key, UNBOUND))
        or any(map(is_written, reachable([value], parts)))
    }
