"""The places in which a network keeps a value, and how each is read and written."""

import sys
from typing import Any

import jax


def is_nnx(value: Any, name: str) -> bool:
    """Flax is optional, and whoever holds one of its objects has imported it."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, getattr(nnx, name))


def is_keras(value: Any, name: str) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, getattr(keras, name))


class Place:
    """An attribute. It is written past `__setattr__`, which frozen and NNX classes restrict."""

    __slots__ = ("holder", "key")  # A warm step then has less to check.

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    def get(self) -> Any:
        return getattr(self.holder, self.key)

    def set(self, value: Any) -> None:
        object.__setattr__(self.holder, self.key, value)

    def save(self) -> Any:
        return self.get()

    def restore(self, saved: Any) -> None:
        self.set(saved)

    def open(self) -> None:
        """Let the network itself write here under the current JAX transformation."""


class Item(Place):
    """A place in a list or a dict."""

    __slots__ = ()

    def get(self) -> Any:
        return self.holder[self.key]

    def set(self, value: Any) -> None:
        self.holder[self.key] = value


class VariableValue(Place):
    """An NNX variable. It only changes under the transformation it was made or unpickled in."""

    __slots__ = ()

    def get(self) -> Any:
        return self.holder.get_raw_value()

    def set(self, value: Any) -> None:
        self.holder.set_raw_value(value)

    def save(self) -> Any:
        return self.holder.__getstate__()

    def restore(self, saved: Any) -> None:
        self.holder.__setstate__(saved)

    def open(self) -> None:
        self.restore(self.holder.copy().__getstate__())


class ModuleLock(Place):
    """What ties an NNX module's own attributes to one transformation, in the same way."""

    __slots__ = ()
    KEY = "_pytree__state"

    def save(self) -> Any:
        return self.holder.__getstate__()[self.KEY]

    def restore(self, saved: Any) -> None:
        self.holder.__setstate__({self.KEY: saved})

    def open(self) -> None:
        self.restore(type(self.save())())


def is_mutable_node(value: Any) -> bool:
    return is_nnx(value, "Variable") or is_nnx(value, "Pytree")


class Leaves:
    """Some named leaves of the value in a place. A tuple or an Equinox module is rebuilt whole."""

    __slots__ = ("place", "positions")

    def __init__(self, place: Place, positions: dict[str, int]) -> None:
        self.place, self.positions = place, positions

    def read(self) -> dict[str, Any]:
        leaves = jax.tree.leaves(self.place.get(), is_leaf=is_mutable_node)
        return {name: leaves[position] for name, position in self.positions.items()}

    def write(self, values: dict[str, Any]) -> None:
        if given := [name for name in self.positions if name in values]:
            leaves, structure = jax.tree.flatten(self.place.get(), is_leaf=is_mutable_node)
            for name in given:
                leaves[self.positions[name]] = values[name]
            self.place.set(jax.tree.unflatten(structure, leaves))


class Whole(Leaves):
    """The value in a place, when that is the only leaf."""

    __slots__ = ("name",)

    def __init__(self, place: Place, name: str) -> None:
        super().__init__(place, {name: 0})
        self.name = name

    def read(self) -> dict[str, Any]:
        return {self.name: self.place.get()}

    def write(self, values: dict[str, Any]) -> None:
        if self.name in values:
            self.place.set(values[self.name])
