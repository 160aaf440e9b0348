"""A manifest's recipes for Python values, and how they are built from a program's arrays.

A recipe is JSON: `{"array": 2}` is the program's third result, `{"tuple": [...]}` a tuple of other
recipes, and so on. Recipes name no code: text is made by the fixed functions of `TEXT_FUNCTIONS`.
"""

import builtins
import collections
import dataclasses
import functools
import operator
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from dy2st.errors import ConversionError
from dy2st.export import keys
from dy2st.host.conversions import known, numpy_scalars, python_number, rows
from dy2st.host.padded_inputs import trimmed
from dy2st.input_spec import InputSpec
from dy2st.ir.arrays import cast
from dy2st.ir.jax_compat import Tracer

Recipe = dict[str, Any]
Builder = Callable[[Sequence[Any]], Any]

_READERS = ("array", "number", "numpy", "key", "trimmed", "choice", "rows", "cut", "length")
ADDED_IN_FORMAT_2 = {"key", "as_numpy", "trimmed"}


class NotComputed(LookupError):
    """The path that the program took gave a tap no value."""


def is_plain_template(template: str) -> bool:
    """Whether `str.format` would only show its arguments, and not reach into them."""
    return all(
        not {".", "["} & set(field or "") and is_plain_template(spec or "")
        for _, field, spec, _ in string.Formatter().parse(template)
    )


def _fill(template: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    return template.format(*args, **kwargs) if is_plain_template(template) else template


TEXT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "concatenate": lambda *parts: "".join(parts),
    "format": format,
    "str": str,
    "repr": repr,
    "ascii": ascii,
    "round": round,
    "+": operator.add,
    "%": operator.mod,
    "str.format": _fill,
    "str.join": str.join,
}


def constant(value: Any) -> Recipe | None:
    """The recipe for a plain value. Numbers that JSON tools might round are kept as text."""
    if value is None or type(value) in (bool, str) or (type(value) is int and abs(value) < 2**53):
        return {"constant": value}
    if type(value) in (int, float, complex):
        return {type(value).__name__: repr(value)}
    return None


def builder(recipe: Recipe) -> Builder:
    """Read a recipe once, so that each call only runs closures."""
    match recipe:
        case {"array": int(slot)}:
            return operator.itemgetter(slot)
        case {"number": int(slot)}:
            return lambda arrays: python_number(arrays[slot], "is_large" not in recipe)
        case {"numpy": int(slot), "dtype": str(name)}:
            dtype = np.dtype(name)
            return lambda arrays: _numpy_value(arrays[slot], dtype)
        case {"key": int(slot), "dtype": str(name)}:
            like = jax.ShapeDtypeStruct((), InputSpec([], name).dtype)
            return lambda arrays: keys.restored(arrays[slot], like)
        case {"constant": None | bool() | int() | str() as value}:
            return lambda _: value
        case {"int": str()} | {"float": str()} | {"complex": str()}:
            ((kind, digits),) = recipe.items()
            number = {"int": int, "float": float, "complex": complex}[kind](digits)
            return lambda _: number
        case {"tuple": list(items)}:
            return _applying(lambda *parts: parts, items)
        case {"cut": int(slot), "length": int(length), "axis": int(axis), "empty": name}:
            empty = None if name is None else np.dtype(name)
            return lambda arrays: _cut(arrays[slot], arrays[length], axis, empty)
        case {"trimmed": int(slot), "sizes": list(items), "dtype": None | str() as numpy_dtype}:
            sizes = builder({"list": items})
            as_eager = functools.partial(np.array, dtype=numpy_dtype) if numpy_dtype else _as_it_is
            return lambda arrays: as_eager(trimmed(arrays[slot], *sizes(arrays)))
        case {"rows": int(slot), "length": int(length), "after": list(items), "as_numpy": True}:
            before = builder({"list": items})
            return lambda arrays: (
                before(arrays) + numpy_scalars(arrays[slot], arrays[length], arrays[slot].dtype)
            )
        case {"rows": int(slot), "length": int(length), "after": list(items), "of": str(kind)}:
            first, types = builder({"list": items}), (kind == "numbers", kind == "weak arrays")
            return lambda arrays: first(arrays) + rows(arrays[slot], arrays[length], *types)
        case {"list": list(items)}:
            return _applying(lambda *parts: list(parts), items)
        case {"dict": list(items), "keys": list(key_recipes)}:
            names = [builder(key)(()) for key in key_recipes]
            return _applying(lambda *parts: dict(zip(names, parts, strict=True)), items)
        case {"namedtuple": list(items), "name": str(name), "fields": list(fields)}:
            return _applying(record_class("namedtuple", name, tuple(fields)), items)
        case {"dataclass": list(items), "name": str(name), "fields": list(fields)}:
            return _applying(record_class("dataclass", name, tuple(fields)), items)
        case {"choice": int(slot), "options": list(items)}:
            options = [builder(item) for item in items]
            return lambda arrays: options[int(np.asarray(known(arrays[slot])))](arrays)
        case {"text": list(items), "function": str(name)} if name in TEXT_FUNCTIONS:
            return _applying(TEXT_FUNCTIONS[name], items)
        case {"missing": str(name)}:
            return functools.partial(_missing, name)
    raise ValueError(f"{str(recipe)[:80]} describes no value")


def _applying(function: Callable[..., Any], items: list[Recipe]) -> Builder:
    parts = [builder(item) for item in items]
    return lambda arrays: function(*[part(arrays) for part in parts])


def _numpy_value(array: jax.Array, dtype: np.dtype[Any]) -> object:
    """Under a caller's transformation it is what JAX makes of the NumPy value."""
    if isinstance(array, Tracer):
        return cast(array, jax.dtypes.canonicalize_dtype(dtype), weak=False)
    return np.array(array, dtype)[()]


def _as_it_is(array: object) -> object:
    return array


def _missing(name: str, _: Sequence[Any]) -> Any:
    raise NotComputed(f"{name!r} is on a path that these inputs did not take")


@functools.cache
def record_class(kind: str, name: str, fields: tuple[str, ...]) -> type:
    """A stand-in for a class of the model's source, with its name and fields."""
    if not all(text.isidentifier() for text in (name, *fields)):
        raise ValueError(f"the names of {name} and its fields are not all identifiers")
    if kind == "namedtuple":
        return collections.namedtuple(name, fields, rename=True)
    return jax.tree_util.register_dataclass(dataclasses.make_dataclass(name, fields), fields, ())


def nodes(recipe: Any) -> Iterator[Recipe]:
    """A recipe and all those inside it."""
    if isinstance(recipe, dict):
        yield recipe
    if isinstance(recipe, dict | list):
        for part in recipe.values() if isinstance(recipe, dict) else recipe:
            yield from nodes(part)


def only_slot(recipe: Recipe) -> int | None:
    """The result that a recipe gives as it is, or as a number or a NumPy value."""
    return next((recipe[kind] for kind in ("array", "number", "numpy") if kind in recipe), None)


def _cut(buffer: jax.Array, length: jax.Array, axis: int, empty: np.dtype[Any] | None) -> object:
    """If it has an `empty` dtype, then with no items it is `array([], empty)`."""
    array = trimmed(buffer, *[None] * axis, length)
    if empty is None or array.shape[axis]:
        return array
    return jax.numpy.zeros(0, jax.dtypes.canonicalize_dtype(empty))


def slots_of(recipe: Any) -> set[int]:
    """Which of the program's results a recipe reads."""
    slots = (node.get(kind) for node in nodes(recipe) for kind in _READERS)
    return {slot for slot in slots if type(slot) is int}  # An output may have a reader's name.


def error_builder(error: dict[str, Any]) -> Callable[[Sequence[Any]], BaseException]:
    """An exception of the model's own class is rebuilt as one of that name and built-in base."""
    base = getattr(builtins, error["base"])
    if not (isinstance(base, type) and issubclass(base, BaseException)):
        raise ValueError(f"{error['base']} is not a built-in exception")
    members = {"__str__": lambda self: self.args[0]} if error["args_are_text"] else {}
    is_builtin = error["type"] == error["base"] and not members
    cls = base if is_builtin else type(error["type"], (base,), members | {"__module__": "dy2st"})
    cls = ConversionError if error.get("is_refusal") else cls
    args, note = builder(error["args"]), f"Raised by the saved model, at {error['place']}."

    def build(arrays: Sequence[Any]) -> BaseException:
        made: BaseException = cls(*args(arrays))
        made.add_note(note)
        return made

    return build
