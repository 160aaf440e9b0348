"""The built-in methods of lists, dicts, deques and sets."""

from collections import deque
from typing import Any

from dy2st.errors import Reason, Refusal
from dy2st.runtime.foreign import library
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.items import dict_item, missing_item, plain_index, store
from dy2st.staging.trace import Trace
from dy2st.values import operations
from dy2st.values.lazy import force

_REORDERING = {"pop", "popleft", "popitem", "insert", "clear", "reverse", "rotate", "move_to_end"}
EXTENDING = {"extend", "extendleft", "__iadd__"}


def call_method(
    trace: Trace, function: Any, obj: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A built-in method of a container. It reads only as much as the method does."""
    name, holder = function.__name__, trace.journal.owners.get(id(obj), obj)
    if isinstance(obj, dict) and args and not kwargs:
        if name == "get":
            return dict_item(trace, obj, args[0], lambda _: args[1] if args[1:] else None)
        if name == "__getitem__":
            return dict_item(trace, obj, args[0], lambda key: missing_item(trace, obj, key))
        if name in ("pop", "setdefault", "move_to_end"):
            args = (tracking.key(args[0]), *args[1:])
    if name == "pop" and isinstance(obj, set):  # Where it goes on next time cannot be undone.
        may_be_undone = trace.region.parent and trace.journal.birth(obj) < trace.region.start.time
        if may_be_undone or (id(obj) in trace.shadows.origins and len(obj) > 1):
            raise Refusal(Reason.UNKNOWN_CONTENTS, "the order of a set")
    if name in ("__setitem__", "__delitem__") and not isinstance(obj, tuple):
        return store(trace, obj, *args)
    if name in ("keys", "values", "items", "copy"):
        (tracking.touch if name == "keys" else tracking.opened)(trace, obj)
        return tracking.new(function(obj, *args, **kwargs))
    if name in EXTENDING and len(args) == 1:
        args = (list(operations.iterate(args[0])),)
    elif name == "update" and isinstance(obj, dict) and all(isinstance(a, dict) for a in args):
        args = tuple(tracking.opened(trace, arg) for arg in args)
    elif name in _REORDERING and isinstance(obj, list | deque):
        args = (*map(plain_index, args[:1]), *args[1:])
    elif name not in (*_REORDERING, "append", "appendleft", "setdefault") or isinstance(obj, set):
        args = tuple(map(tracking.key, args)) if name in ("add", "discard") else args
        return library.call_library(trace, function, (obj, *args), kwargs, numeric=False)
    if type(obj) is list and name == "insert" and args and type(args[0]) is int and not args[0]:
        _note_prepend(trace, obj)
    elif not (isinstance(obj, list) and name in ("append", *EXTENDING)):
        tracking.touch(trace, obj)
    trace.journal.before_write(holder)
    result = function(obj, *args, **kwargs)
    return tuple(map(force, result)) if name == "popitem" else force(result)


def _note_prepend(trace: Trace, items: list[Any]) -> None:
    """Like an append it reads nothing, so a rolled loop can collect the items."""
    journal = trace.journal
    last_read = journal.last_read.get(id(items), 0)
    tracking.touch(trace, items)
    journal.last_read[id(items)] = last_read
    journal.prepends.setdefault(id(items), []).append((journal.now(), trace.region))
