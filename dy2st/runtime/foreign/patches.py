"""Letting library code call the user's methods in their converted form.

A library finds a method on the real class. So while a trace runs, the methods of the classes that
it hands over are replaced by dispatchers, which act as the originals in any other thread.
"""

from types import FunctionType
from typing import Any

from dy2st.runtime.objects.lookups import note_class_data
from dy2st.staging.trace import Trace, current
from dy2st.state.adapters.callables import cell_value
from dy2st.state.provenance import is_users, library_of
from dy2st.state.shadows import Patch
from dy2st.state.wrappers import leads_to_user, unwrapped
from dy2st.values.lazy import force
from dy2st.values.plain import PLAIN

_LEFT_ALONE = (
    "__del__",
    "__init_subclass__",
    "__class_getitem__",
    "__subclasshook__",
    "__annotate__",
    "__annotate_func__",
)


class _Dispatcher(Patch):
    """Stands in a class for one method, and gives the trace its converted form."""

    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name, self.original = cls, name, vars(cls)[name]

    def entry(self) -> Any:
        trace = current()
        if trace is None:
            return self.original
        return force(cell_value(trace.shadows.variable(self.cls, self.name)))

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        return self.entry().__get__(obj, cls)


class _PropertyDispatcher(_Dispatcher):
    """The same for a property, which also has to catch writes."""

    def __set__(self, obj: Any, value: Any) -> None:
        self.entry().__set__(obj, value)

    def __delete__(self, obj: Any) -> None:
        self.entry().__delete__(obj)


def _outside_classes(trace: Trace, obj: Any) -> list[type]:
    classes = [*type(obj).__mro__, *(obj.__mro__ if isinstance(obj, type) else ())]
    return [cls for cls in classes if is_users(cls) and not trace.journal.birth(cls)]


def read_class_data(trace: Trace, obj: Any) -> None:
    """A library finds these on the real class too, so they must be as they are now."""
    for cls in _outside_classes(trace, obj):
        for name, entry in vars(cls).items():
            if type(entry) in PLAIN and not name.startswith("_"):
                if (id(cls), name) not in trace.shadows.variables:
                    force(cell_value(trace.shadows.variable(cls, name)))


def note_unlisted_class_data(trace: Trace, obj: object) -> None:
    for cls in type(obj).__mro__ if library_of(type(obj)).is_watched else ():
        for name, entry in vars(cls).items():
            if type(entry) in PLAIN:
                note_class_data(trace, cls, name)


def convert_methods(trace: Trace, obj: Any) -> bool:
    """Returns whether the object or class has methods of the user's."""
    classes = _outside_classes(trace, obj)
    for cls in classes:
        if cls not in trace.calls.patched:
            originals = trace.calls.patched[cls] = {}
            for name, entry in list(vars(cls).items()):
                if name not in _LEFT_ALONE and _is_users_method(entry):
                    originals[name] = entry
                    kind = _PropertyDispatcher if type(entry) is property else _Dispatcher
                    type.__setattr__(cls, name, kind(cls, name))
    return any(trace.calls.patched[cls] for cls in classes)


def _is_users_method(entry: Any) -> bool:
    if type(entry) is property:
        return any(map(_is_users_method, (entry.fget, entry.fset)))
    if type(entry) in (staticmethod, classmethod):
        entry = entry.__func__
    entry = unwrapped(entry)
    return type(entry) is FunctionType and leads_to_user(entry)


def restore_methods(trace: Trace) -> None:
    for cls, originals in trace.calls.patched.items():
        for name, entry in originals.items():
            type.__setattr__(cls, name, entry)
