"""A saved model's parameters: from the specs given to `save`, and from a call's arguments."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from dy2st.export import values
from dy2st.export.values import Recipe
from dy2st.host.numbers import plain
from dy2st.host.numpy_inputs import private_copy
from dy2st.input_spec import Argument, InputSpec, check_container, has_specs, shape_text
from dy2st.ir import widths

_SIZE_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\s*\()")
_ON_HOST = (np.ndarray, np.generic, int, float, complex)


class Signature:
    """The named arrays in a function's arguments. An argument without specs is fixed."""

    def __init__(self, arguments: list[Argument], by_keyword: bool) -> None:
        self._arguments, self._by_keyword = arguments, by_keyword
        self.inputs: list[InputSpec] = []
        in_order = sorted(arguments, key=lambda a: (a.position is None, a.position or 0))
        self.parameters = [
            {"name": argument.name, "value": self._recipe(argument.spec, argument.name)}
            for argument in in_order
            if has_specs(argument.spec)
        ]
        for name, count in collections.Counter(spec.name for spec in self.inputs).items():
            if count > 1:
                raise ValueError(f"input_spec gives {count} inputs the name {name!r}")

    def _recipe(self, spec: Any, label: str) -> Recipe:
        if isinstance(spec, InputSpec):
            self.inputs.append(InputSpec(spec.shape, spec.dtype, spec.name or label))
            return {"array": len(self.inputs) - 1}
        if isinstance(spec, dict):
            parts = [self._recipe(part, f"{label}.{key}") for key, part in spec.items()]
            return {"dict": parts, "keys": [self._recipe(key, label) for key in spec]}
        if isinstance(spec, list | tuple):
            parts = [self._recipe(part, f"{label}.{index}") for index, part in enumerate(spec)]
            return {"list" if isinstance(spec, list) else "tuple": parts}
        if recipe := values.constant(spec):
            return recipe
        raise TypeError(
            f"input_spec has a {type(spec).__name__} at {label!r}, where a saved model can take "
            "only an InputSpec, a number, a string or None"
        )

    def parameter_labels(self, positional: Sequence[str]) -> set[str]:
        """What a trace calls the arguments with specs, given its names for the positional ones."""
        names = [argument.name for argument in self._arguments] if self._by_keyword else positional
        return {n for n, given in zip(names, self._arguments, strict=True) if has_specs(given.spec)}

    def call_with(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for the original function, with `arrays` in place of the specs."""
        recipes = {parameter["name"]: parameter["value"] for parameter in self.parameters}
        given = {}
        for argument in self._arguments:
            slots = iter(sorted(values.slots_of(recipes.get(argument.name))))
            given[argument.name] = _filled(argument.spec, (arrays[slot] for slot in slots))
        return ((), given) if self._by_keyword else (tuple(given.values()), {})


def _filled(spec: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(spec, InputSpec):
        return next(arrays)
    if not has_specs(spec):
        return spec
    if isinstance(spec, dict):
        return {key: _filled(part, arrays) for key, part in spec.items()}
    parts = [_filled(part, arrays) for part in spec]
    return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)


@dataclass(frozen=True)
class Sizes:
    """One reading of the specs' `None`s."""

    inputs: list[InputSpec]
    shared: tuple[str, ...] = ()
    """The names given to `None`s that were taken to be one size."""

    def types(self, constraints: Sequence[str]) -> list[jax.ShapeDtypeStruct]:
        """Each free size becomes one of JAX's symbols."""
        named = _names(self.inputs)
        fresh = (name for n in itertools.count() if (name := f"any{n}") not in named)
        try:
            scope = jax.export.SymbolicScope(tuple(constraints))
        except Exception as error:
            raise ValueError(f"cannot read the constraints {[*constraints]}: {error}") from None

        def size(given: Any) -> Any:
            if type(given) is int:
                return given
            return jax.export.symbolic_shape(given or next(fresh), scope=scope)[0]

        return [jax.ShapeDtypeStruct(tuple(map(size, s.shape)), s.dtype) for s in self.inputs]


def _names(inputs: list[InputSpec]) -> set[str]:
    return {size for spec in inputs for size in spec.shape if isinstance(size, str)}


def narrowed(spec: InputSpec) -> InputSpec:
    """As JAX takes such an array: with 32 bits, unless `jax_enable_x64` is set."""
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype, allow_extended_dtype=True)
    return InputSpec(spec.shape, dtype, spec.name)


def readings(inputs: list[InputSpec]) -> Iterator[Sizes]:
    """`None`s are independent if the model allows; else equal on axis 0, or on each axis."""
    yield Sizes(inputs)
    counts = collections.Counter(
        axis for spec in inputs for axis, size in enumerate(spec.shape) if size is None
    )
    axes = sorted(axis for axis, count in counts.items() if count > 1)
    for shared in dict.fromkeys([tuple(axes[:1]), tuple(axes)]) if axes else ():
        names = {axis: f"axis{axis}" for axis in shared}
        while _names(inputs) & set(names.values()):
            names = {axis: name + "_" for axis, name in names.items()}
        shapes = [
            [names.get(axis) if size is None else size for axis, size in enumerate(spec.shape)]
            for spec in inputs
        ]
        renamed = [InputSpec(h, s.dtype, s.name) for h, s in zip(shapes, inputs, strict=True)]
        yield Sizes(renamed, tuple(names.values()))


@dataclass(frozen=True)
class Inputs:
    """What a loaded model accepts."""

    specs: list[InputSpec]
    constraints: list[str]

    def taken(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs as the program's dtypes, in memory that the caller cannot change.

        XLA may read a NumPy array in place, after the call has returned.
        """
        arrays = list(inputs)
        for index, value in enumerate(arrays):
            if isinstance(value, _ON_HOST) and not isinstance(value, np.ma.MaskedArray):
                spec, value = self.specs[index], plain(value)
                if getattr(value, "dtype", None) is not spec.dtype:
                    spec.check(value, "", {})
                is_exact = type(value) is np.ndarray and value.dtype == spec.dtype
                copy = private_copy(value) if is_exact else np.array(value, spec.dtype)
                arrays[index] = widths.exact(copy) if widths.is_wide(spec.dtype) else copy
        return arrays

    def check(self, inputs: Sequence[Any]) -> None:
        sizes: dict[str, tuple[Any, str]] = {}
        for spec, value in zip(self.specs, inputs, strict=True):
            spec.check(value, "", sizes)
            pairs = zip(spec.shape, getattr(value, "shape", ()), strict=True)
            if any(type(wanted) is not int and size == 0 for wanted, size in pairs):
                raise ValueError(
                    f"input {spec.name!r} has shape {shape_text(value.shape)}, "
                    "but a free size must be at least 1"
                )
        known = {name: size for name, (size, _) in sizes.items() if type(size) is int}
        for constraint in self.constraints:
            names = sizes_in(constraint)
            if known.keys() >= set(names) and not _holds(constraint, known):
                given = " and ".join(f"{n} is {known[n]} in input {sizes[n][1]!r}" for n in names)
                raise ValueError(f"the model was saved for {constraint}, but {given}")


def sizes_in(constraint: str) -> list[str]:
    return [*dict.fromkeys(_SIZE_NAME.findall(constraint))]


def _holds(constraint: str, sizes: dict[str, int]) -> bool:
    """JAX checks it too, but only as a failure of the compiler."""
    numeric = _SIZE_NAME.sub(lambda name: str(sizes[name[0]]), constraint)
    left, relation, right = re.split("(<=|>=|==)", numeric)
    (a,), (b,) = (jax.export.symbolic_shape(side.strip()) for side in (left, right))
    return bool({"<=": a <= b, ">=": a >= b, "==": a == b}[relation])


Collector = Callable[[Any, list[Any]], None]


def collector(recipe: Recipe, label: str) -> Collector:
    """A function that appends the arrays in one argument of a loaded model to a list."""
    if "array" in recipe:
        return lambda value, arrays: arrays.append(value)
    items = recipe.get("dict", recipe.get("list", recipe.get("tuple")))
    if items is None:
        fixed = values.builder(recipe)(())

        def check(value: Any, _: list[Any]) -> None:
            if type(value) is not type(fixed) or repr(value) != repr(fixed):
                raise ValueError(f"input {label!r} was saved as {fixed!r}, but got {value!r}")

        return check
    keys = [values.builder(key)(()) for key in recipe.get("keys", [])] or range(len(items))
    parts = {k: collector(item, f"{label}.{k}") for k, item in zip(keys, items, strict=True)}
    expected = parts if "dict" in recipe else items

    def collect(value: Any, arrays: list[Any]) -> None:
        check_container(expected, value, label)
        for key, part in parts.items():
            part(value[key], arrays)

    return collect
