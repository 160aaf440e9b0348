"""Which device holds what: the weights are on all of them, and each batch is split among them."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dy2st.training.arguments import whole_number
from dy2st.training.schema import Batch

Partition = tuple[int, ...] | None

OVERCOUNTS_GRADIENTS = jax.__version_info__ < (0, 12, 1)
"""If a convolution's input is split in space over some devices and repeated over others, the XLA of
JAX 0.10.2 multiplies its kernel's gradient by the number of repeats. That of 0.12.1 does not."""


class Placement:
    """The mesh has one axis for the batch, and one for each prime factor of the spatial splits.

    Any input can then take the factors it needs, whichever of its axes they are for.
    """

    def __init__(self, mesh: Any = None, partition_dims: Any = None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}")
        self._for_each_input, self._partitions = _partitions(partition_dims)
        self.replicated: NamedSharding | None = None
        self.batch_ways, self._shardings = 1, dict[Any, list[NamedSharding]]()
        self._factors: dict[str, int] = {}
        self.takes_shares = False
        """Whether each process's devices hold one stretch of whole examples."""
        if mesh is None and partition_dims is None and jax.process_count() == 1:
            return
        devices = jax.devices() if mesh is None else list(mesh.devices.flat)
        splits = [dims for dims in self._partitions if dims]
        ways = math.lcm(*(math.prod(dims[1:]) for dims in splits))
        if any(len(devices) % (ways * dims[0]) for dims in splits):
            needed = max(ways * dims[0] for dims in splits)
            raise ValueError(
                f"input_partition_dims={partition_dims} needs a multiple of {needed} devices, "
                f"but there {'is' if len(devices) == 1 else 'are'} {len(devices)}"
            )
        owners, processes = [device.process_index for device in devices], jax.process_count()
        if len(set(owners)) != processes:
            raise ValueError(f"the mesh must have devices of all {processes} processes")
        self.batch_ways = len(devices) // ways
        self._factors = {f"space{index}": prime for index, prime in enumerate(_primes(ways))}
        grid = np.array(devices).reshape(self.batch_ways, *self._factors.values())
        # Under Explicit axes, the branches of a `cond` would have to agree on their shardings.
        self._mesh = Mesh(grid, ("batch", *self._factors), (AxisType.Auto,) * grid.ndim)
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        in_order = [index * processes // len(owners) for index in range(len(owners))]
        self.takes_shares = owners == in_order and self.batch_ways % processes == 0

    def check_shapes(self, shapes: Sequence[Sequence[Any]]) -> None:
        """Refuse inputs that the partition does not fit. Sizes that are not numbers pass."""
        for index, (shape, dims) in enumerate(
            zip(shapes, self._of_inputs(len(shapes)), strict=True)
        ):
            if dims and len(dims) != len(shape):
                raise ValueError(
                    f"input_partition_dims {list(dims)} has {len(dims)} axes, but input {index} "
                    f"has shape {list(shape)}"
                )
            for axis, ways in enumerate(dims or ()):
                if axis and isinstance(shape[axis], int) and shape[axis] % ways:
                    raise ValueError(
                        f"input_partition_dims splits axis {axis} of input {index} {ways} ways, "
                        f"which does not divide its size in the shape {list(shape)}"
                    )

    def _of_inputs(self, count: int) -> list[Partition]:
        if self._for_each_input and len(self._partitions) != count:
            raise ValueError(
                f"input_partition_dims is for {len(self._partitions)} inputs, but there are {count}"
            )
        return self._partitions if self._for_each_input else self._partitions * count

    def warn_if_uneven(self, size: int) -> None:
        if size % self.batch_ways:
            warnings.warn(
                f"a batch of {size} cannot be split {self.batch_ways} ways, so devices repeat each "
                f"other's work. Use a batch size that is a multiple of {self.batch_ways}",
                stacklevel=5,
            )

    def warn_if_unsafe_to_train(self) -> None:
        """The inputs are never partly split, but what the compiler does further in is its own."""
        if OVERCOUNTS_GRADIENTS and len(self._factors) > 1:
            warnings.warn(
                f"with JAX {jax.__version__}, a convolution's gradient comes out too large where a "
                "feature map has become too small to be split as input_partition_dims says. Keep "
                "each split axis divisible in every layer, or upgrade to JAX 0.12.1",
                stacklevel=3,
            )

    def replicate(self, value: Any) -> Any:
        """A strongly typed array on every device. All processes must have the same value."""
        sharding = self.replicated
        if isinstance(value, jax.Array) and not jax.typeof(value).weak_type:
            if value.sharding == sharding if sharding else len(value.sharding.device_set) == 1:
                return value
        host = to_host(value)
        host = host.astype(jax.dtypes.canonicalize_dtype(host.dtype))
        if sharding is None:
            return like(jax.device_put(host), value)
        return like(jax.make_array_from_callback(host.shape, sharding, host.__getitem__), value)

    def put(
        self, batch: Batch, training: bool, stacked: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """The inputs and labels on the devices. If `stacked`, axis 0 counts several batches."""
        if self.replicated is None:
            return batch.inputs, batch.labels  # A compiled call moves them fastest itself.
        shapes = [
            (array.shape[stacked] * batch.processes, *array.shape[stacked + 1 :])
            for array in batch.arrays
        ]
        if (key := (training, stacked, len(batch.inputs), *shapes)) not in self._shardings:
            self._shardings[key] = self._choose(shapes, len(batch.inputs), training, stacked)
        placed = batch.with_arrays(
            [
                _put(array, sharding, (*array.shape[:stacked], *shape))
                for array, sharding, shape in zip(
                    batch.arrays, self._shardings[key], shapes, strict=True
                )
            ]
        )
        return placed.inputs, placed.labels

    def _choose(
        self, shapes: list[Any], inputs: int, training: bool, stacked: bool
    ) -> list[NamedSharding]:
        self.check_shapes(shapes[:inputs])
        partitions = self._of_inputs(inputs)
        for shape in shapes[inputs:]:  # A label follows the first input on axes of the same size.
            sizes = zip(partitions[0] or (), shapes[0], shape, strict=False)
            partitions = [*partitions, tuple(ways if a == b else 1 for ways, a, b in sizes)]
        # Padding an uneven batch would change BatchNorm and any loss over the whole batch.
        rows = None if shapes[0][0] % self.batch_ways else "batch"
        if training and OVERCOUNTS_GRADIENTS:  # Split in space over all devices, or not at all.
            ways = math.prod(self._factors.values())
            partitions = [
                d if rows and d and math.prod(d[1:]) == ways else None for d in partitions
            ]
        return [
            NamedSharding(self._mesh, PartitionSpec(*[None] * stacked, rows, *self._axes(dims)))
            for dims in partitions
        ]

    def _axes(self, dims: Partition) -> list[tuple[str, ...] | None]:
        free, axes = dict(self._factors), []
        for ways in (dims or ())[1:]:
            taken = []
            for prime in _primes(ways):
                taken.append(next(name for name, size in free.items() if size == prime))
                del free[taken[-1]]
            axes.append(tuple(taken) or None)
        return axes


def _put(array: Any, sharding: NamedSharding, shape: tuple[int, ...]) -> Any:
    if array.shape != shape:
        return jax.make_array_from_process_local_data(sharding, array, shape)
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(shape, sharding, array.__getitem__)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def to_host(value: Any) -> Any:
    """The whole of an array in NumPy, wherever it is. Of a random key, its bits."""
    value = jax.random.key_data(value) if is_key(value) else value
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        if not value.is_fully_replicated:
            value = multihost_utils.process_allgather(value, tiled=True)
    return np.asarray(value)


def like(data: Any, original: Any) -> Any:
    """Undo what `to_host` does to a random key."""
    if not is_key(original):
        return data
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(original))


def _partitions(given: Any) -> tuple[bool, list[Partition]]:
    """Whether there is one partition for each input or one for all, and the partitions."""
    if given is None:
        return False, [None]
    if not isinstance(given, list | tuple) or not given:
        raise TypeError(
            f"input_partition_dims must be a list such as [1, 2, 1, 1, 1], not {given!r}"
        )
    for_each = all(isinstance(part, list | tuple | None) for part in given)
    return for_each, [
        tuple(whole_number("each of input_partition_dims", ways) for ways in dims) if dims else None
        for dims in (given if for_each else [given])
    ]


def _primes(number: int) -> list[int]:
    prime = next((p for p in range(2, number + 1) if number % p == 0), None)
    return [] if prime is None else [prime, *_primes(number // prime)]
