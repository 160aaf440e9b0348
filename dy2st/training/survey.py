"""One walk over a network, which finds its arrays, its mode switches and its Flax layers."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.training.places import (
    Item,
    Leaves,
    ModuleLock,
    Place,
    VariableValue,
    Whole,
    is_keras,
    is_mutable_node,
    is_nnx,
)
from dy2st.training.random_streams import is_stream

_OPAQUE = (type, ModuleType, FunctionType, np.ndarray, np.generic, int, float, str, type(None))


def is_inexact(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.inexact)


def _is_state(value: Any) -> bool:
    """NumPy integers are left alone: they may be shapes or indices that must stay known."""
    return isinstance(value, jax.Array) or is_inexact(value)


class Survey:
    """What one walk has found."""

    def __init__(self, roots: Iterable[tuple[Place, str, bool]]) -> None:
        """Each root is a place, its name, and whether what it holds may be trained."""
        self.arrays: list[Leaves] = []
        self.weights: list[str] = []
        """The names of the arrays to train."""
        self.params: list[str] = []
        """Those of them that an `nnx.Param` declares to be weights."""
        self.numbers: dict[str, Place] = {}
        self.flags: list[tuple[Leaves, bool]] = []
        """Mode flags, each with its value in training."""
        self.switches: list[Any] = []
        """The objects to call `train()` and `eval()` on."""
        self.dtypes: list[Place] = []
        """The `dtype` of each Flax layer that would infer it."""
        self.locks: list[Place] = []
        self.constraints: dict[str, Any] = {}
        """By a Keras weight's name, the function that it must pass through after an update."""
        self.streams: dict[str, Any] = {}
        """NumPy's and Python's random generators."""
        self.objects: list[tuple[str, Any, tuple[str, ...]]] = []
        """The user's own objects, each with its path and the attributes known to hold arrays."""
        self._seen: dict[int, Any] = {}
        self._trees: list[Place] = []
        self._holders: list[Any] = []
        self._names: set[str] = set()
        self._in_module = False
        for root in roots:
            self._visit(*root)

    def sketch(self) -> list[Any]:
        """Much quicker than a new survey, and it changes when a part, a shape or a flag does."""
        trees = [jax.tree.leaves(place.get(), is_mutable_node) for place in self._trees]
        groups = [*trees, *map(_parts, self._holders)]
        return [[self._mark(part) for part in parts] for parts in groups]

    def _mark(self, part: Any) -> Any:
        if type(part) is bool:
            return part
        if isinstance(part, jax.Array | np.ndarray):
            return part.shape
        return id(part) if id(part) in self._seen else type(part)

    def _visit(self, place: Place, path: str, trainable: bool) -> None:
        value = place.get()
        if _is_state(value):
            self.arrays.append(Whole(place, self._add(path, value, trainable)))
        elif _is_immutable_tree(value):
            self._visit_tree(place, path, trainable)
        else:
            self._enter(value, path, trainable)

    def _add(self, path: str, value: Any, trainable: bool) -> str:
        while path in self._names:  # The keys 1 and "1" print alike.
            path += "'"
        self._names.add(path)
        if trainable and is_inexact(value):
            self.weights.append(path)
        return path

    def _visit_tree(self, place: Place, path: str, trainable: bool) -> None:
        tree, positions = place.get(), {}
        self._trees.append(place)
        for index, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree, is_mutable_node)):
            name = join(path, jax.tree_util.keystr(keys, simple=True, separator="."))
            last = getattr(keys[-1], "name", None)
            if _is_state(leaf):
                positions[self._add(name, leaf, trainable and not _in_buffer(tree, keys))] = index
            elif type(leaf) is bool and last in ("training", "inference"):
                self.flags.append((Leaves(place, {"": index}), last == "training"))
            else:
                self._enter(leaf, name, trainable and not _in_buffer(tree, keys))
        if positions:
            self.arrays.append(Leaves(place, positions))

    def _enter(self, obj: Any, path: str, trainable: bool) -> None:
        if id(obj) in self._seen or isinstance(obj, _OPAQUE):
            return
        self._seen[id(obj)] = obj
        if is_stream(obj):
            self.streams[path] = obj
        elif is_keras(obj, "Layer"):
            self._enter_keras(obj, path, trainable and obj.trainable)
        elif is_nnx(obj, "Variable"):
            known = len(self.weights)
            self._holders.append(obj)
            self._visit(VariableValue(obj, None), path, is_nnx(obj, "Param"))
            self.params += self.weights[known:]
        elif isinstance(obj, list | dict):
            self._holders.append(obj)
            for key in obj if isinstance(obj, dict) else range(len(obj)):
                if not isinstance(obj[key], str | int | float):
                    self._visit(Item(obj, key), join(path, str(key)), trainable)
        elif isinstance(obj, MethodType):
            self._enter(obj.__self__, path, trainable)
        elif _package(obj) == "dy2st":  # What `to_static` made of a layer.
            self._enter(getattr(obj, "__wrapped__", None), path, trainable)
        elif _package(obj) not in sys.stdlib_module_names or type(obj) is SimpleNamespace:
            self._enter_object(obj, path, trainable)

    def _enter_keras(self, layer: Any, path: str, trainable: bool) -> None:
        """Variables are numbered, as a layer's name depends on how many were made before it."""
        for index, variable in enumerate(layer.variables):
            if id(variable) not in self._seen:
                self._seen[id(variable)], name = variable, join(path, f"{index}.{variable.name}")
                self._holders.append(variable)
                self._visit(Place(variable, "_value"), name, trainable and variable.trainable)
                if variable.constraint is not None:
                    self.constraints[name] = variable.constraint

    def _enter_object(self, obj: Any, path: str, trainable: bool) -> None:
        outer, is_module = self._in_module, is_nnx(obj, "Module")
        if not (is_module and outer) and _has_modes(obj):  # An NNX module switches its parts.
            self.switches.append(obj)
        self._in_module = is_module or (outer and is_nnx(obj, "Pytree"))
        # In NNX only a `Param` is a weight.
        trainable = trainable and not is_nnx(obj, "Pytree")
        is_own = _package(obj) not in ("flax", "jax", "jaxlib", "numpy", "optax")
        if attributes := dict(_attributes(obj)):
            self._holders.append(obj)
        for key, value in attributes.items():
            place, name = Place(obj, key), join(path, key)
            if key == "training" and type(value) is bool:
                self.flags.append((Whole(place, ""), True))
            elif type(value) in (int, float):
                if is_own:
                    self.numbers[name] = place
            elif not (isinstance(value, tuple) and _package(obj) in ("jax", "jaxlib")):  # Settings.
                self._visit(place, name, trainable and key not in _buffers(obj))
        if is_module and "param_dtype" in attributes and attributes.get("dtype", False) is None:
            self.dtypes.append(Place(obj, "dtype"))
        if is_own and hasattr(obj, "__dict__"):
            known = tuple(key for key, value in attributes.items() if _is_state(value))
            self.objects.append((path, obj, known))
        if is_nnx(obj, "Pytree"):  # Flax's own too, which `nnx.scan` and the like check.
            self.locks.append(ModuleLock(obj, None))
        self._in_module = outer


def join(path: str, part: str) -> str:
    return f"{path}.{part}" if path else part


def _package(obj: Any) -> str:
    return str(type(obj).__module__).partition(".")[0]


def _attributes(obj: Any) -> Iterator[tuple[str, Any]]:
    for key, value in getattr(obj, "__dict__", {}).items():
        if not key.startswith("_pytree__"):
            yield key, value
    for cls in type(obj).__mro__:
        for key, entry in vars(cls).items() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(entry) and hasattr(obj, key):
                yield key, getattr(obj, key)


def _parts(holder: Any) -> Iterable[Any]:
    if isinstance(holder, list | dict):
        return holder.values() if isinstance(holder, dict) else holder
    if hasattr(holder, "__dict__"):
        return list(vars(holder).values())
    if is_nnx(holder, "Variable"):
        return [holder.get_raw_value()]
    return [value for _, value in _attributes(holder)]


def _is_immutable_tree(value: Any) -> bool:
    if isinstance(value, list | dict) or is_mutable_node(value):
        return False
    is_frozen = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    is_closed = isinstance(value, tuple | Mapping | functools.partial)
    if not (is_frozen or is_closed or _package(value) == "equinox"):
        return False
    return not jax.tree_util.all_leaves([value])


def _buffers(obj: Any) -> tuple[str, ...]:
    """The attributes that an object declares not to be weights."""
    names = getattr(obj, "buffers", ())
    if isinstance(names, str):
        return (names,)
    is_names = isinstance(names, tuple | list | set) and all(type(n) is str for n in names)
    return tuple(names) if is_names else ()


def _in_buffer(node: Any, keys: tuple[Any, ...]) -> bool:
    for key in keys:
        if isinstance(key, jax.tree_util.GetAttrKey):
            if key.name in _buffers(node):
                return True
            node = getattr(node, key.name, None)
        elif isinstance(node, tuple | list | dict):
            node = node[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]
    return False


def _has_modes(obj: Any) -> bool:
    if is_nnx(obj, "Module"):
        return True
    try:
        for name in ("train", "eval"):
            inspect.signature(getattr(obj, name)).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True
