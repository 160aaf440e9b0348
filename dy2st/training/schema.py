"""Which parts of a batch are inputs and which are labels, and whether they fit their specs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import dy2st

_KINDS = (np.bool_, np.integer, np.floating, np.complexfloating)


class Batch(NamedTuple):
    """One batch, split into the network's inputs and the labels."""

    inputs: list[Any]
    labels: list[Any]
    processes: int = 1
    """More than 1 if these rows are one of that many equal shares of the batch."""

    @property
    def arrays(self) -> list[Any]:
        return self.inputs + self.labels

    @property
    def size(self) -> int:
        return len(self.inputs[0]) * self.processes

    def with_arrays(self, arrays: list[Any]) -> "Batch":
        return Batch(arrays[: len(self.inputs)], arrays[len(self.inputs) :], self.processes)

    def take(self, rows: Any) -> "Batch":
        return self.with_arrays([array[rows] for array in self.arrays])


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def _specs(given: Any, role: str) -> "list[dy2st.InputSpec] | None":
    if given is None:
        return None
    specs = list(given) if isinstance(given, list | tuple) else [given]
    for index, spec in enumerate(specs):
        if not isinstance(spec, dy2st.InputSpec):
            raise TypeError(f"{role} must be a list of InputSpec, but item {index} is {spec!r}")
        if not spec.shape:
            raise ValueError(f"{role}[{index}] needs a first axis for the batch, as in [None]")
        if role == "inputs" and spec.name is None:
            raise ValueError(f"inputs[{index}] needs a name, as in InputSpec(shape, dtype, 'x')")
    return specs


class Schema:
    """Tells which parts of a batch are inputs and which are labels, and checks them."""

    def __init__(self, inputs: Any, labels: Any, arity: int | None) -> None:
        """`arity` is how many inputs the network requires, if its signature tells."""
        self.inputs, self.labels = _specs(inputs, "inputs"), _specs(labels, "labels")
        if self.inputs == []:
            raise ValueError("inputs must hold at least one InputSpec, or be None")
        names = [spec.name for spec in (self.inputs or []) + (self.labels or []) if spec.name]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two specs are both named {min(repeated)!r}")
        self.input_count = len(self.inputs) if self.inputs else arity or None

    def split(self, item: Any, labelled: bool) -> tuple[list[Any], list[Any]]:
        """The inputs and labels in a sample, a batch or a whole data set."""
        if isinstance(item, Mapping):
            return self._split_by_name(item, labelled)
        fields = list(item) if isinstance(item, tuple | list) else [item]
        if len(fields) == 2 and _is_group(fields[0]):
            is_none = isinstance(fields[1], tuple | list) and not fields[1]
            labels = list(fields[1]) if is_none or _is_group(fields[1]) else fields[1:]
            return list(fields[0]), labels if labelled else []
        count = self.input_count
        if self.labels is not None and not self.inputs and labelled:
            count = len(fields) - len(self.labels)
        count = max(1, count or len(fields) - labelled)
        labels = fields[count:] if labelled else []
        if len(labels) == 1 and _is_group(labels[0]):
            labels = list(labels[0])
        return fields[:count], labels

    def _split_by_name(
        self, item: Mapping[str, Any], labelled: bool
    ) -> tuple[list[Any], list[Any]]:
        labels = self.labels if labelled else []
        if self.inputs is None or labels is None or not all(spec.name for spec in labels):
            raise ValueError(
                f"the data is a dict with the keys {list(item)}: give Model specs with these "
                "names as inputs and labels"
            )
        if missing := [spec.name for spec in self.inputs + labels if spec.name not in item]:
            raise ValueError(f"the data lacks {missing[0]!r}; its keys are {list(item)}")
        return [item[str(s.name)] for s in self.inputs], [item[str(s.name)] for s in labels]

    def checked(self, inputs: Sequence[Any], labels: Sequence[Any], labelled: bool) -> Batch:
        """These values as NumPy arrays, if they fit. It copies no array."""
        found: list[tuple[str, Any]] = []
        sizes: dict[str, int] = {}
        label_specs = self.labels if labelled else None
        for role, values, specs in (("input", inputs, self.inputs), ("label", labels, label_specs)):
            if specs is not None and len(values) != len(specs):
                raise ValueError(
                    f"the specs are for {len(specs)} {role}(s), but the data has {len(values)}"
                )
            for index, value in enumerate(values):
                spec = specs[index] if specs else None
                name = f"{role} {spec.name!r}" if spec and spec.name else f"{role} {index}"
                found.append((name, _checked(name, value, spec, sizes)))
        if not inputs:
            raise ValueError("the data has no inputs")
        if len({len(array) for _, array in found}) > 1:
            lengths = ", ".join(f"{name} has {len(array)}" for name, array in found)
            raise ValueError(f"inputs and labels must have the same length, but {lengths}")
        arrays = [array for _, array in found]
        return Batch(arrays[: len(inputs)], arrays[len(inputs) :])

    def converted(self, batch: Batch, copy: bool = False) -> Batch:
        """A checked batch in the dtypes that the step takes."""

        def convert(arrays: list[Any], specs: Any) -> list[Any]:
            return [
                array.astype(_dtype(array, specs[index] if specs else None), copy=copy)
                for index, array in enumerate(arrays)
            ]

        return Batch(convert(batch.inputs, self.inputs), convert(batch.labels, self.labels))


def _is_group(value: Any) -> bool:
    """Whether a field holds several arrays, as against one array written as a list."""
    return isinstance(value, tuple | list) and any(is_array(v) and v.shape for v in value)


def _dtype(array: Any, spec: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(spec.dtype if spec else array.dtype)


def _kind(dtype: Any) -> Any:
    return next((kind for kind in _KINDS if jnp.issubdtype(dtype, kind)), None)


def _checked(name: str, value: Any, spec: Any, sizes: dict[str, int]) -> Any:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if _kind(array.dtype) is None:
        raise TypeError(f"{name} must be numbers, but has dtype {array.dtype}")
    if array.ndim == 0:
        raise ValueError(f"{name} is a single number, but needs a first axis for the batch")
    if spec and array.size:
        # The batch axis is exempt, or the short last batch would never fit.
        fits = array.ndim == len(spec.shape) and all(
            size == (sizes.setdefault(want, size) if isinstance(want, str) else want)
            for want, size in zip(spec.shape[1:], array.shape[1:], strict=True)
            if want is not None
        )
        if not fits:
            raise ValueError(
                f"{name} has shape {list(array.shape)}, which does not fit its spec's "
                f"{list(spec.shape)}" + (f" with {sizes}" if sizes else "")
            )
        if _kind(array.dtype) is not _kind(spec.dtype):
            raise ValueError(f"{name} has dtype {array.dtype}, but its spec says {spec.dtype}")
    dtype = _dtype(array, spec)
    if dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        if int(array.min()) < np.iinfo(dtype).min or int(array.max()) > np.iinfo(dtype).max:
            raise ValueError(f"{name} has values that do not fit in {dtype}")
    return array
