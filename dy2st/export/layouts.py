"""The layout of a model's state between two calls: its Python structure, and its arrays' types.

A program is traced for one layout. For `self.cache = None` in `__init__` and `self.cache = (k, v)`
in a call, the first call starts from `AS_SAVED`, and ends in a layout with one `Holder`, `self`,
whose `cache` is a `Node` with two leaves.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from dy2st.export.signature import sizes_in
from dy2st.state.adapters.base import Adapter

_OWN_SIZE = "carried_"


@dataclass(frozen=True)
class Fixed:
    """The same value after each call, such as None."""

    identity: Hashable
    value: object = field(compare=False)


@dataclass(frozen=True)
class Outside:
    """An object that was there before saving."""

    identity: int
    real: object = field(compare=False)
    label: str = field(compare=False)


@dataclass(frozen=True)
class Slot:
    """The leaf at this index."""

    index: int


@dataclass(frozen=True)
class Again:
    """A second way to the mutable `Node` with this number."""

    number: int


@dataclass(frozen=True)
class Node:
    """An object that a call has made. Mutable ones are numbered in the order that they are met."""

    adapter: Adapter = field(compare=False)
    layout: object
    parts: tuple[tuple[Hashable, "Part"], ...]


Part = Fixed | Outside | Slot | Again | Node


@dataclass(frozen=True)
class Holder:
    """An outside object that calls have written to, or with a `variable`, a global of `place`."""

    place: Outside
    variable: str | None
    keys: tuple[Hashable, ...]
    parts: tuple[tuple[Hashable, Part], ...]
    """For those of `keys` that no longer have the value that they were saved with."""


@dataclass(frozen=True)
class Leaf:
    """One array of the state."""

    name: str = field(compare=False)
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    is_weak: bool
    number_type: type | None = None
    """If it stands for a Python number or a NumPy scalar, that type."""
    pinned: Fixed | None = None
    """The number, if the program is traced for just this one and does not take it."""

    def array_type(self, scope: jax.export.SymbolicScope) -> jax.ShapeDtypeStruct:
        shape = jax.export.symbolic_shape(",".join(map(str, self.shape)), scope=scope)
        return jax.ShapeDtypeStruct(shape, self.dtype, weak_type=self.is_weak)

    @property
    def kind(self) -> Hashable:
        return len(self.shape), self.dtype, self.is_weak, self.number_type


@dataclass(frozen=True)
class Layout:
    """All that calls have changed since saving."""

    holders: tuple[Holder, ...] = ()
    leaves: tuple[Leaf, ...] = ()
    replaced: frozenset[Outside] = frozenset()
    """Outside objects that a `Node` may be, or may be a view of. It is a copy, so they are gone."""

    @property
    def taken(self) -> list[int]:
        """The indices of the leaves that its program takes."""
        return [index for index, leaf in enumerate(self.leaves) if leaf.pinned is None]

    def is_like(self, other: "Layout") -> bool:
        """Whether the two differ only in sizes and numbers."""
        same_kinds = [a.kind for a in self.leaves] == [b.kind for b in other.leaves]
        return same_kinds and (self.holders, self.replaced) == (other.holders, other.replaced)

    def fits(self, general: "Layout") -> bool:
        """Whether the program for `general` can go on from this state."""
        if not self.is_like(general):
            return False
        sizes: dict[str, int | str] = {}
        return all(
            wanted.pinned in (None, leaf.pinned)
            and all(
                size == wanted_size
                if not _is_own(wanted_size)
                else size != 0 and sizes.setdefault(str(wanted_size), size) == size
                for size, wanted_size in zip(leaf.shape, wanted.shape, strict=True)
            )
            for leaf, wanted in zip(self.leaves, general.leaves, strict=True)
        )

    def generalizations(self, earlier: Iterable["Layout"]) -> Iterator["Layout"]:
        """Layouts that this one fits, the most general first.

        What differs from an earlier layout will probably go on changing.
        """
        alike = [layout for layout in earlier if self.is_like(layout)]
        tried = []
        for others, pins_numbers in ((alike, False), (alike, True), ([], True)):
            for follows_inputs in (False, True):
                layout = self._loosened(others, pins_numbers, follows_inputs)
                if layout not in tried:
                    tried.append(layout)
                    yield layout

    def _loosened(
        self, others: Sequence["Layout"], pins_numbers: bool, follows_inputs: bool
    ) -> "Layout":
        names: dict[tuple[int | str, ...], str] = {}

        def loose_size(size: int | str, *before: int | str) -> int | str:
            is_steady = all(other in (size, 0) for other in before)
            if size == 0 or (type(size) is int and is_steady):
                return size
            if follows_inputs and type(size) is str and not any(map(_is_own, sizes_in(size))):
                return size
            return names.setdefault((size, *before), f"{_OWN_SIZE}{len(names)}")

        def loose_leaf(leaf: Leaf, *before: Leaf) -> Leaf:
            shape = tuple(map(loose_size, leaf.shape, *(other.shape for other in before)))
            is_steady = all(other.pinned == leaf.pinned for other in before)
            stays = leaf.number_type is bool or (pins_numbers and is_steady)  # A flag picks code.
            return replace(leaf, shape=shape, pinned=leaf.pinned if stays else None)

        return replace(
            self, leaves=tuple(map(loose_leaf, self.leaves, *(o.leaves for o in others)))
        )

    def difference(self, other: "Layout") -> str:
        """The name of something that differs between the two."""
        for holder in self.holders:
            if holder not in other.holders:
                old = next((h.parts for h in other.holders if h.place == holder.place), ())
                keys = [key for key, part in holder.parts if (key, part) not in old]
                names = [getattr(key, "name", None) for key in keys[:1]]
                is_attribute = names and names[0] and holder.variable is None
                return holder.place.label + (f".{names[0]}" if is_attribute else "")
        leaves = zip(self.leaves, other.leaves, strict=False)
        return next((a.name for a, b in leaves if a != b), "its state")


AS_SAVED = Layout()


def _is_own(size: int | str) -> bool:
    """Whether it is a size of the state's own, and not one of the inputs'."""
    return type(size) is str and size.startswith(_OWN_SIZE)
