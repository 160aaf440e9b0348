"""The kinds of data that a model takes, each as a source of checked NumPy batches."""

import ctypes
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np

from dy2st.training.arguments import whole_number
from dy2st.training.sampler import DistributedBatchSampler, epoch_order, is_columns
from dy2st.training.schema import Batch, Schema, is_array

EMPTY = "the data set is empty"
_ALIGNMENT = 64
"""XLA copies an array that does not start at a multiple of this."""


class Source:
    """Where batches come from. Each subclass serves one kind of data set."""

    is_share = False
    """Whether each process reads only its own part of each batch."""
    is_slow = True
    """Whether loading is worth a thread."""
    is_one_shot = False
    user_code: Any = None
    """The user's object, if reading from it may draw random numbers."""
    size: int | None = None
    """In examples."""
    length: int | None = None
    """In batches."""

    def batches(self, epoch: int = 0, skip: int = 0) -> Iterator[Batch]:
        raise NotImplementedError

    def stacks(self, epoch: int, skip: int, count: int) -> Iterator[Batch]:
        """The same batches in stacks of `count`, as far as that is quicker than stacking them."""
        return iter(())

    def peek(self) -> Batch:
        """The first batch, to find bad data before training starts."""
        if (first := next(self.batches(), None)) is None:
            raise ValueError(EMPTY)
        return first

    def known_batches(self) -> Iterator[Batch]:
        """Those that can be checked before training, as they are in memory already."""
        return iter(())


class _FinalMemory(np.ndarray[Any, Any]):
    """Owns a batch that nothing else refers to, which a static function then need not copy."""

    __dy2st_is_final__ = True


def final_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """An empty array to fill once, which neither a static function nor XLA will copy."""
    memory = _FinalMemory(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)


def _taken(
    column: np.ndarray[Any, Any], dtype: np.dtype[Any], parts: Iterable[Any]
) -> Iterator[Any]:
    """The column's rows for each batch's indices, which must be in range."""
    if column.ndim == 1 or column.dtype != dtype or not column.flags.c_contiguous:
        yield from (column[indices].astype(dtype, copy=False) for indices in parts)
        return
    for indices in parts:
        rows = final_array((*indices.shape, *column.shape[1:]), dtype)
        yield column.take(indices, 0, rows, "wrap")  # The default mode would copy them twice.


class Table(Source):
    """Data that can be read by index, which the model cuts into batches."""

    size: int

    def __init__(self, data: Any, schema: Schema, labelled: bool) -> None:
        self._data, self._schema, self._labelled = data, schema, labelled
        self.columns = None
        if is_columns(data):
            self.columns = schema.checked(*schema.split(data, labelled), labelled)
            empty = schema.converted(self.columns.take(slice(0)))
            self._dtypes = [array.dtype for array in empty.arrays]
            self.is_slow = any(isinstance(part, np.memmap) for part in jax.tree.leaves(data))
        else:
            self.user_code = data
        self.size = len(data) if self.columns is None else self.columns.size
        if not self.size:
            raise ValueError(EMPTY)

    def cut(self, batch_size: int, shuffle: bool, seed: int) -> "Table":
        self._batch_size, self._shuffle, self._seed = batch_size, shuffle, seed
        self.length = -(-self.size // batch_size)
        return self

    def batches(self, epoch: int = 0, skip: int = 0) -> Iterator[Batch]:
        order, step = epoch_order(self.size, self._shuffle, self._seed, epoch), self._batch_size
        parts = (order[start : start + step] for start in range(skip * step, self.size, step))
        if self.columns is None:
            yield from map(self.rows, parts)
            return
        copies = itertools.tee(parts, len(self._dtypes))
        columns = map(_taken, self.columns.arrays, self._dtypes, copies)
        yield from map(self.columns.with_arrays, map(list, zip(*columns, strict=True)))

    def stacks(self, epoch: int, skip: int, count: int) -> Iterator[Batch]:
        if self.columns is None or self.is_slow:
            return
        order, step = epoch_order(self.size, self._shuffle, self._seed, epoch), self._batch_size
        whole = max(self.size // step - skip, 0) // count
        parts = order[skip * step :][: whole * count * step].reshape(whole, count, step)
        columns = map(_taken, self.columns.arrays, self._dtypes, itertools.repeat(parts))
        yield from map(self.columns.with_arrays, map(list, zip(*columns, strict=True)))

    def known_batches(self) -> Iterator[Batch]:
        is_listed = self.columns is None and isinstance(self._data, list | tuple)
        return self.batches() if is_listed else iter(())

    def rows(self, indices: Any) -> Batch:
        schema, labelled = self._schema, self._labelled
        if self.columns is not None:
            columns = zip(self.columns.arrays, self._dtypes, strict=True)
            return self.columns.with_arrays([a[indices].astype(t, copy=False) for a, t in columns])
        samples = []
        for index in map(int, indices):
            inputs, labels = schema.split(self._data[index], labelled)
            # Copied, as a data set may hand out the same buffer each time.
            samples.append([np.array(field) for field in inputs + labels])
            shapes, expected = ([field.shape for field in samples[i]] for i in (-1, 0))
            if shapes != expected:
                raise ValueError(
                    f"sample {index} has the shapes {shapes}, and cannot be in one batch with "
                    f"sample {indices[0]}, which has {expected}"
                )
        fields = [np.stack(column) for column in zip(*samples, strict=True)]
        count = len(inputs)
        return schema.converted(schema.checked(fields[:count], fields[count:], labelled))


class Stream(Source):
    """Data that comes in batches."""

    is_share = True

    def __init__(self, data: Any, schema: Schema, labelled: bool) -> None:
        self._data, self._schema, self._labelled = data, schema, labelled
        self._table, self.user_code = None, data
        self._sampler = getattr(data, "batch_sampler", None)
        if isinstance(data, DistributedBatchSampler):
            self._sampler, self._table = data, Table(data.dataset, schema, labelled)
        if isinstance(self._sampler, DistributedBatchSampler):
            self._sampler.padding_is_dropped = True
        self.is_one_shot = isinstance(data, Iterator)
        try:
            self.length = len(data)
        except TypeError:  # A loader has `__len__` even if its data set has none.
            pass

    def peek(self) -> Batch:
        if not self.is_one_shot:
            return super().peek()
        rest, self._data = self._data, list(itertools.islice(self._data, 1))
        first = super().peek()
        self._data = itertools.chain(self._data, rest)
        return first

    def known_batches(self) -> Iterator[Batch]:
        # Processes must fail together, which they only do for a batch that they are to join.
        if isinstance(self._data, list | tuple) and jax.process_count() == 1:
            for item in self._data:
                yield self._checked(item)

    def _checked(self, item: Any) -> Batch:
        return self._schema.checked(*self._schema.split(item, self._labelled), self._labelled)

    def batches(self, epoch: int = 0, skip: int = 0) -> Iterator[Batch]:
        return itertools.islice(self._all_batches(epoch), skip, None)

    def _all_batches(self, epoch: int) -> Iterator[Batch]:
        data, schema = self._data, self._schema
        for owner in (data, self._sampler, getattr(data, "sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)  # type: ignore[union-attr]
        is_padded = isinstance(self._sampler, DistributedBatchSampler)
        counts = iter(self._sampler.real_counts() if is_padded else ())  # type: ignore[union-attr]
        for item in data if isinstance(data, Iterable) else (data[i] for i in range(len(data))):
            if self._table:
                batch = self._table.rows(item)
            else:
                batch = schema.converted(self._checked(item), copy=True)  # Loaders reuse buffers.
            batch = batch.take(slice(next(counts, None)))
            if batch.size or jax.process_count() > 1:  # Processes must stay in step.
                yield batch


def open_data(
    data: Any, schema: Schema, labelled: bool, batch_size: int, shuffle: bool = False, seed: int = 0
) -> Source:
    batch_size = whole_number("batch_size", batch_size)
    if isinstance(data, list) and _lists_columns(data, schema, labelled):
        data = tuple(data)
    if is_columns(data):
        return Table(data, schema, labelled).cut(batch_size, shuffle, seed)
    is_indexable = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not (is_indexable or isinstance(data, Iterable)):
        raise TypeError(
            "data must be a tuple of arrays, an indexable data set or an iterable of batches, "
            f"not {type(data).__name__}"
        )
    if is_indexable and not len(data):
        raise ValueError(EMPTY)
    if is_indexable and _holds_samples(data, schema, labelled, batch_size):
        return Table(data, schema, labelled).cut(batch_size, shuffle, seed)
    return Stream(data, schema, labelled)


def _lists_columns(data: list[Any], schema: Schema, labelled: bool) -> bool:
    """Whether a list is `[x, y]`, and not samples or batches of one array each."""
    if not data or not all(is_array(part) and part.shape for part in data):
        return False
    labels = 1 if schema.labels is None else len(schema.labels)
    fields = (schema.input_count or 1) + labels * labelled
    return len(data) == fields or len({len(part.shape) for part in data}) > 1


def _holds_samples(data: Any, schema: Schema, labelled: bool, batch_size: int) -> bool:
    """A list may hold samples or batches. The spec's rank tells which, or else the shapes do."""
    try:
        first = data[0]
    except NotImplementedError:  # PyTorch's IterableDataset inherits a `__getitem__`.
        if not isinstance(data, Iterable):
            raise
        return False
    inputs, labels = schema.split(first, labelled)
    if schema.inputs and inputs:
        rank, expected = np.ndim(inputs[0]), len(schema.inputs[0].shape)
        if rank in (expected, expected - 1):
            return rank < expected
    if not isinstance(data, Iterable):
        return True
    if not labelled and isinstance(first, tuple | list):
        inputs, labels = schema.split(first, True)
    lengths = {np.shape(field)[:1] for field in inputs + labels}
    if len(lengths) != 1 or lengths == {()}:
        return True
    ((length,),) = lengths
    if batch_size not in (1, length):
        raise ValueError(
            f"the items of this {type(data).__name__} look like batches of {length}, but "
            f"batch_size is {batch_size}. If they are samples, give Model its input specs"
        )
    return False
