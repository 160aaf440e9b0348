"""Recipes for the state after several paths have met, in terms of the outputs of a `lax` call."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import lax

from dy2st.ir.jax_compat import ArrayType, cast, zeros
from dy2st.staging.exits import Exit
from dy2st.staging.trace import Trace
from dy2st.state.adapters.base import Adapter, Contents
from dy2st.state.stand_ins import PLAIN, Choice, Symbol, peek


class Computed(NamedTuple):
    """A slot's value that is worked out from others, inside the `lax` call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(eq=False)
class Forced:
    """A value that must cross as an array even if all paths agree. With no `value`, only a type."""

    type: ArrayType
    flavour: Any
    value: Any = None

    @property
    def shape(self) -> Any:
        return self.type.shape


@dataclass(eq=False)
class Slot:
    """One array that crosses a `lax` call. Exits of different kinds can share it."""

    type: ArrayType
    values: dict[Exit, Any] = field(default_factory=dict)

    def pick(self, exits: list[Exit], replayed: Mapping[int, Any], default: Any = None) -> Any:
        """The value for whichever of `exits` is taken."""
        result = chosen = None
        for exit in reversed([exit for exit in exits if exit in self.values]):
            if result is not None and self.values[exit] is chosen:
                continue
            value = resolve(self.values[exit], replayed)
            value = cast(value, self.type.dtype, self.type.weak_type)
            if result is None:
                result, chosen = value, self.values[exit]
            else:
                result, chosen = lax.select(resolve(exit.taken, replayed), value, result), None
        if result is None:
            return zeros(self.type) if default is None else default
        return cast(result, self.type.dtype, self.type.weak_type)


def resolve(value: Any, replayed: Mapping[int, Any]) -> Any:
    if isinstance(value, Computed):
        return value.function(*(resolve(arg, replayed) for arg in value.args))
    return value.staged() if isinstance(value, Symbol) else replayed.get(id(value), value)


class Keep(NamedTuple):
    value: Any


class Take(NamedTuple):
    slot: Hashable
    flavour: Any = None


class OneOf(NamedTuple):
    tag: "Recipe"
    options: list["Recipe"]


@dataclass(eq=False)
class Copy:
    adapter: Adapter
    layout: Hashable
    kept: list[Any]
    replaced: list[Any]
    parts: dict[Any, "Recipe"] = field(default_factory=dict)
    identity: Hashable = None
    """The slot that says which outside object it is, if it may be one."""


Recipe = Keep | Take | OneOf | Copy


@dataclass(eq=False)
class Plan:
    """The state along all exits of one kind."""

    changes: list[tuple[Any, dict[Any, Recipe]]] = field(default_factory=list)
    value: Recipe = Keep(None)
    slots: dict[Hashable, None] = field(default_factory=dict)
    inexact: str | None = None
    """Names a value that had to become an array, or change its dtype, to fit."""

    def build(
        self, trace: Trace, outputs: Mapping[Hashable, Any]
    ) -> tuple[list[tuple[Any, Contents]], Any]:
        """Returns the new contents of each changed object, and the exit's value."""
        made: dict[Copy, Any] = {}
        journal = trace.journal

        def each(parts: dict[Any, Recipe]) -> Contents:
            return {key: one(part) for key, part in parts.items()}

        def one(recipe: Recipe) -> Any:
            if isinstance(recipe, Keep):
                return recipe.value
            if isinstance(recipe, Take):
                trace.merged[id(outputs[recipe.slot])] = outputs[recipe.slot]
                return trace.with_flavour(outputs[recipe.slot], recipe.flavour)
            if isinstance(recipe, OneOf):
                return Choice(one(recipe.tag), [one(option) for option in recipe.options])
            if recipe not in made and not recipe.adapter.mutable:
                return recipe.adapter.create(recipe.layout, each(recipe.parts))
            if recipe not in made:
                obj = made[recipe] = recipe.adapter.create(recipe.layout, {})
                journal.register(obj)
                journal.restore(obj, each(recipe.parts))
                journal.link(obj, recipe.kept, recipe.replaced, self)
                if recipe.identity:
                    trace.identities[id(obj)] = outputs[recipe.identity]
            return made[recipe]

        return [(obj, each(parts)) for obj, parts in self.changes], one(self.value)

    def install(self, trace: Trace, outputs: Mapping[Hashable, Any]) -> Any:
        changes, value = self.build(trace, outputs)
        for obj, contents in changes:
            trace.journal.protect(obj)
            trace.journal.restore(obj, contents)
        return value

    def signatures(self) -> dict[Hashable, Any]:
        """For each location, a value that is equal between plans that treat it alike."""
        numbering: dict[Copy, int] = {}

        def of(recipe: Recipe) -> Any:
            if isinstance(recipe, Keep):
                value = peek(recipe.value)
                return repr(value) if type(value) in PLAIN else type(value)
            if isinstance(recipe, Take):
                return recipe.slot, str(recipe.flavour)
            if isinstance(recipe, OneOf):
                return [of(recipe.tag), *map(of, recipe.options)]
            if recipe in numbering:
                return numbering[recipe]
            numbering[recipe] = len(numbering)
            return (
                recipe.layout,
                recipe.identity,
                [(key, of(part)) for key, part in recipe.parts.items()],
            )

        return {
            id(obj): [(k, of(part)) for k, part in parts.items()] for obj, parts in self.changes
        }
