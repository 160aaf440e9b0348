"""Writing the recipes of `values` for what a trace returns, taps and raises."""

import builtins
import dataclasses
import functools
import operator
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.export import values
from dy2st.export.values import Recipe
from dy2st.ir.jax_compat import Tracer, owner_of
from dy2st.runtime import free_sizes, text
from dy2st.staging.exits import Exit, Raised
from dy2st.staging.tails import tail_of
from dy2st.staging.trace import PYTHON, Trace
from dy2st.state.adapters.base import Attribute, Contents
from dy2st.state.journal import SPOILED, Snapshot
from dy2st.state.provenance import describe, is_users
from dy2st.state.stand_ins import (
    UNBOUND,
    Choice,
    Cut,
    Deferred,
    NumpyBuffer,
    NumpyView,
    TupleTail,
    force,
)

UNKNOWN_TEXT = "<not saved>"

_TEXT_NAMES: dict[Any, str] = {
    text._join: "concatenate",
    operator.add: "+",
    operator.mod: "%",
    **{function: function.__name__ for function in (format, str, repr, ascii, round)},
}


class Unsavable(Exception):
    """No recipe gives this value. The argument says what it is."""


class Describer:
    """Each array that a recipe needs is added to `arrays`, the program's results."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.arrays: list[Any] = []
        self.incomplete_messages: list[str] = []
        self._slots: dict[tuple[int, bool], tuple[int, Any]] = {}
        self._state: Snapshot | None = None
        self._place: str | None = None
        """Where the exception now being described is raised."""
        self._tap = ""

    def result(self, value: Any) -> Recipe:
        try:
            return self._value(value)
        except Unsavable as what:
            raise Refusal(Reason.UNSUPPORTED, f"saving a result that holds {what}") from None

    def tap(self, name: str, value: Any) -> Recipe:
        self._tap = name
        try:
            return self._value(value)
        except Unsavable as what:
            raise Refusal(Reason.UNSUPPORTED, f"the tap {name!r}, which holds {what},") from None

    def error(self, exit: Exit) -> dict[str, Any]:
        assert isinstance(exit.kind, Raised)
        cls, site = exit.kind.type, (exit.kind.traceback or [None])[-1]
        place = f"{os.path.basename(site.file)}:{site.line} in {site.function}" if site else "?"
        base: Any = next(c for c in cls.__mro__ if vars(builtins).get(c.__name__) is c)
        has_own_text = cls.__str__ is not base.__str__
        self._state, self._place = exit.state, place
        try:
            args = self._args(exit.value, has_own_text)
        finally:
            self._state = self._place = None
        fields = {"type": cls.__name__, "base": base.__name__, "place": place}
        return fields | {"args": args, "args_are_text": has_own_text}

    def _args(self, error: Any, has_own_text: bool) -> Recipe:
        if isinstance(error, Choice):
            options = [self._args(option, has_own_text) for option in error.options]
            return {"choice": self.slot(error.tag), "options": options}
        if not has_own_text:
            return self._value(self._contents(error)["args"])
        try:
            message = text.show(self.trace, str, error) if is_users(type(error)) else str(error)
        except (Refusal, Exception):
            message = error
        return {"tuple": [self._text(message)]}

    def slot(self, array: Any) -> int:
        if isinstance(array, Tracer) and owner_of(array) is not self.trace.root.jax_trace:
            raise Unsavable("an array from inside a JAX transformation such as vmap or scan")
        key = id(array), self._place is not None
        if key not in self._slots:
            result = jnp.asarray(array)
            if jnp.issubdtype(result.dtype, jax.dtypes.extended):
                raise Unsavable("a random key (use jax.random.key_data)")
            # A message's arrays get a zero cotangent, which an infinite slope would make NaN.
            self.arrays.append(jax.lax.stop_gradient(result) if self._place else result)
            self._slots[key] = len(self.arrays) - 1, array
        return self._slots[key][0]

    def _contents(self, obj: Any) -> Contents:
        contents = self.trace.journal.read(obj, self._state)
        if SPOILED in contents:
            raise contents[SPOILED]
        return contents

    def _value(self, value: Any, exact: bool = False) -> Recipe:
        """With `exact`, as for text, a Python number or NumPy array comes back as what it was."""
        value, exact = force(value), exact or self._place is not None
        if recipe := values.constant(value):
            return recipe
        try:
            return self._array(value, exact) or self._composite(value, exact)
        except Unsavable:
            if self._place is None:
                raise
            return self._unknown()

    def _unknown(self) -> Recipe:
        self.incomplete_messages.append(str(self._place))
        return {"constant": UNKNOWN_TEXT}

    def _text(self, value: Any) -> Recipe:
        return self._value(value) if text.is_text(value) else self._unknown()

    def _array(self, value: Any, exact: bool) -> Recipe | None:
        flavour = PYTHON if free_sizes.is_free(value) else self.trace.flavour(value)
        if isinstance(value, NumpyBuffer):
            value, flavour = self._contents(value)["data"], value.dtype
        elif isinstance(value, NumpyView):
            value, flavour = value.data, value.dtype
        elif isinstance(value, np.ndarray | np.generic):
            flavour = value.dtype
        elif flavour is None and not isinstance(value, jax.Array):
            return None
        if isinstance(flavour, np.dtype) and flavour.kind in "OSUMm":
            raise Unsavable(f"an array of {flavour}")
        if not exact or flavour is None:
            return {"array": self.slot(value)}
        if flavour is PYTHON:
            return {"number": self.slot(value)}
        return {"numpy": self.slot(value), "dtype": str(flavour)}

    def _composite(self, value: Any, exact: bool) -> Recipe:
        def each(parts: Any) -> list[Recipe]:
            return [self._value(part, exact) for part in parts]

        if value is UNBOUND and self._tap:
            return {"missing": self._tap}
        if isinstance(value, Choice):
            return {"choice": self.slot(value.tag), "options": each(value.options)}
        if isinstance(value, Cut):
            arrays = {"cut": self.slot(value.buffer), "length": self.slot(value.length)}
            return arrays | {
                "axis": value.axis,
                "empty": None if value.empty is None else str(value.empty),
            }
        if isinstance(value, Deferred):
            return self._deferred(value)
        if value is UNBOUND:
            raise Unsavable("an item that only some paths set")
        is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if not (is_dataclass or isinstance(value, tuple | list | dict)):
            raise Unsavable(describe(value))
        contents, name = self._contents(value), type(value).__name__
        items = {key: part for key, part in contents.items() if type(key) is not Attribute}
        if is_dataclass:
            fields = [field.name for field in dataclasses.fields(value)]
            parts = [contents.get(Attribute(field), UNBOUND) for field in fields]
            parts = [
                getattr(value, field) if part is UNBOUND else part
                for field, part in zip(fields, parts, strict=True)
            ]
            return {"dataclass": each(parts), "name": name, "fields": fields}
        if isinstance(value, dict):
            keys = each(items)
            if values.slots_of(keys):
                raise Unsavable("a dict whose keys depend on arrays")
            return {"dict": each(items.values()), "keys": keys}
        if (tail := tail_of([*items.values()])) is not None:
            if isinstance(tail, TupleTail):
                raise Unsavable("a list of tuples whose length depends on an array")
            kind = "weak arrays" if tail.buffer.weak_type else "arrays"
            return {
                "rows": self.slot(tail.buffer),
                "length": self.slot(tail.length),
                "after": each([*items.values()][:-1]),
                "of": "numbers" if tail.flavour is PYTHON else kind,
            }
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"namedtuple": each(value), "name": name, "fields": list(value._fields)}
        return {"tuple" if isinstance(value, tuple) else "list": each(items.values())}

    def _deferred(self, value: Deferred) -> Recipe:
        function, args = value.function, value.args
        name = _TEXT_NAMES.get(function)
        if isinstance(function, functools.partial) and len(function.args) == 2:
            method, keywords = function.args  # A method of `str`, with its keywords' names.
            count = len(args) - len(keywords)
            if method is str.join:
                name = "str.join"
            elif (
                method is str.format and type(args[0]) is str and values.is_plain_template(args[0])
            ):
                named = dict(zip(keywords, args[count:], strict=True))
                name, args = "str.format", (args[0], args[1:count], named)
        if name is None:
            raise Unsavable("text that is computed from arrays")
        before = len(self.incomplete_messages)
        parts = [self._value(arg, exact=True) for arg in args]
        if len(self.incomplete_messages) > before and name not in ("concatenate", "+", "str.join"):
            return self._unknown()  # The placeholder may not fit a format such as `.2f`.
        return {"text": parts, "function": name}
