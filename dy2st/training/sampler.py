"""Cutting a data set into batches for several processes."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from dy2st.training.arguments import whole_number
from dy2st.training.schema import is_array


def epoch_order(size: int, shuffle: bool, seed: int, epoch: int) -> Any:
    """It depends on nothing else, so every process and every resumed run finds the same."""
    return np.random.default_rng([seed, epoch]).permutation(size) if shuffle else np.arange(size)


class DistributedBatchSampler:
    """Yields one rank's batches as lists of indices, `batch_size` at a time.

    The k-th batches of all ranks together are the k-th batch that one device would see at
    `batch_size * num_replicas`. The last is padded with repeated indices to be as long on every
    rank. `Model` drops those again when it is given this sampler, or a loader that has it as its
    `batch_sampler`. With `pad=False` the last batches are uneven, and a rank may have one fewer.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        *,
        seed: int = 0,
        pad: bool = True,
    ) -> None:
        self.dataset, self.shuffle, self.pad = dataset, shuffle, pad
        self.batch_size = whole_number("batch_size", batch_size)
        self.num_replicas = whole_number(
            "num_replicas", jax.process_count() if num_replicas is None else num_replicas
        )
        self.rank = whole_number("rank", jax.process_index() if rank is None else rank, 0)
        self.seed, self.epoch = whole_number("seed", seed, 0), 0
        self.padding_is_dropped = False
        """Set by whoever takes care to leave the padding out."""
        if self.rank >= self.num_replicas:
            raise ValueError(f"rank {self.rank} does not exist among {self.num_replicas} replicas")
        self._size = _size_of(dataset)
        if not self._size:
            raise ValueError("the data set is empty")

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. `Model.fit` does it for each epoch."""
        self.epoch = whole_number("epoch", epoch, 0)

    def real_counts(self) -> list[int]:
        """For each batch, how many of its first indices are not padding."""
        return [max(0, min(share.stop, self._size) - share.start) for share in self._shares()]

    def _shares(self) -> Iterator[range]:
        whole = self.batch_size * self.num_replicas
        for first in range(0, self._size, whole):
            length = -(-min(whole, self._size - first) // self.num_replicas)
            start = first + self.rank * length
            if share := range(
                start, start + length if self.pad else min(start + length, self._size)
            ):
                yield share

    def __iter__(self) -> Iterator[list[int]]:
        order = epoch_order(self._size, self.shuffle, self.seed, self.epoch)
        for share in self._shares():
            if share.stop > self._size and jax.process_count() > 1 and not self.padding_is_dropped:
                warnings.warn(
                    "this batch is padded with repeated examples, which would be counted twice. "
                    "Give Model the sampler itself or a loader with it as batch_sampler, pass "
                    "pad=False, or drop the padding by real_counts() and set padding_is_dropped",
                    stacklevel=2,
                )
            yield order.take(share, mode="wrap").tolist()

    def __len__(self) -> int:
        return sum(1 for _ in self._shares())


def _size_of(dataset: Any) -> int:
    if not hasattr(dataset, "__len__"):
        raise TypeError(f"the data set needs a length, and {type(dataset).__name__} has none")
    if isinstance(dataset, Mapping) or (isinstance(dataset, tuple) and is_columns(dataset)):
        columns = dataset.values() if isinstance(dataset, Mapping) else dataset
        return len(jax.tree.leaves(list(columns))[0]) if columns else 0
    return len(dataset)


def is_columns(data: Any) -> bool:
    """Whether the data is whole arrays: one, a dict, a tuple, or a pair (inputs, labels)."""
    if isinstance(data, tuple) and data:
        if all(map(is_array, data)):
            return True
        return len(data) == 2 and any(map(is_array, data)) or _is_pair_of_groups(data)
    return is_array(data) or isinstance(data, dict)


def _is_pair_of_groups(data: tuple[Any, ...]) -> bool:
    is_nested = len(data) == 2 and all(isinstance(part, list | tuple) for part in data)
    return is_nested and all(is_array(array) and array.shape for part in data for array in part)
