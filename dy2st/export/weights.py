"""A model's arrays by name, and their form in a safetensors file."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from dy2st.ir import widths

# Arrays of any other dtype are stored as their bytes.
_NATIVE = frozenset(
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64".split()
)


def name_of(label: str) -> str:
    """A value's path in the model, without the slot in which Flax keeps a variable's array."""
    return label.removeprefix("self.").removesuffix("._raw_value")


class Weights:
    """The arrays that a model reads from outside, each under a name of its own."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray[Any, Any]] = {}
        self._names: dict[tuple[int, np.dtype[Any]], tuple[str, Any]] = {}
        self._key_kinds: dict[str, Any] = {}

    def add(self, label: str | None, real: Any, dtype: np.dtype[Any]) -> str:
        """Give the name of an array, which is stored once however many ways lead to it."""
        if (id(real), dtype) in self._names:
            return self._names[id(real), dtype][0]
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        with jax.core.eval_context():
            data = jax.random.key_data(real) if is_key else real
        array = np.asarray(data).astype(np.uint32 if is_key else dtype, order="C", copy=False)
        if label is None:
            contents = f"{dtype}{array.shape}".encode() + array.tobytes()
            name = f"constant.{hashlib.sha256(contents).hexdigest()[:16]}"
        else:
            name = base = name_of(label)
            count = 1
            while name in self.arrays or name == "__metadata__":
                name = f"{base}.{(count := count + 1)}"
        self.arrays[name], self._names[id(real), dtype] = array, (name, real)
        if is_key:
            self._key_kinds[name] = jax.random.key_impl(real)
        return name

    def restore(self, name: str, stored: Any) -> Any:
        """What the model had, given the array that was stored for it."""
        if name in self._key_kinds:
            return jax.random.wrap_key_data(stored, impl=self._key_kinds[name])
        # This keeps weights out of the saved derivative.
        return widths.compute_as([stored.dtype], jax.lax.stop_gradient, widths.exact(stored))

    def keep_only(self, names: set[str]) -> None:
        """A trace that was given up may have read others."""
        self.arrays = {name: array for name, array in self.arrays.items() if name in names}

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(
            {
                name: array if array.dtype.name in _NATIVE else array.reshape(-1).view(np.uint8)
                for name, array in self.arrays.items()
            }
        )


def from_bytes(data: bytes, listed: list[dict[str, Any]]) -> dict[str, np.ndarray[Any, Any]]:
    """Read the arrays that a manifest lists."""
    tensors = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    return {
        entry["name"]: np.frombuffer(tensors[entry["name"]]["data"], entry["dtype"]).reshape(
            entry["shape"]
        )
        for entry in listed
    }
