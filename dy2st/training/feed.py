"""From a source of batches to arrays on the devices."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dy2st.training import processes
from dy2st.training.data import Source, Table, final_array
from dy2st.training.placement import Placement
from dy2st.training.prefetch import prefetched
from dy2st.training.schema import Batch

_BURST, _BURST_BYTES = 15, 2**21


class Work(NamedTuple):
    """The arguments of one compiled call."""

    inputs: list[Any]
    labels: list[Any]
    sizes: list[int]
    """Of each batch. If there are several, the arrays are stacked."""


def check_shared(source: Source) -> None:
    """Each process takes its rows from a table, which is right only if all have the same one."""
    if isinstance(source, Table) and jax.process_count() > 1:
        rows = [] if source.columns is None else source.columns.take(slice(8)).arrays
        processes.check_same(
            "their data or batch size. Give all the same data set, or each its own batches",
            source.size,
            source.length,
            *rows,
        )


def feed(
    source: Source,
    placement: Placement,
    training: bool = False,
    epoch: int = 0,
    skip: int = 0,
    steps: int = 1,
    rereads: bool = False,
) -> Generator[Work, None, None]:
    """With `rereads`, the skipped batches are read, so that they draw their random numbers."""
    for stacked in source.stacks(epoch, skip, steps) if steps > 1 else ():
        skip += steps
        sizes = [stacked.arrays[0].shape[1]] * steps
        yield Work(*placement.put(stacked, training, stacked=True), sizes)
    with contextlib.ExitStack() as stack:
        batches = source.batches(epoch, 0 if rereads else skip)
        batches = itertools.islice(batches, skip, None) if rereads else batches
        if source.is_slow:
            batches = stack.enter_context(contextlib.closing(prefetched(batches)))
        if source.is_share and jax.process_count() > 1:
            batches = processes.joined(batches, placement)
        if steps == 1:
            for batch in batches:
                yield Work(*placement.put(batch, training), [batch.size])
            return
        for group in _groups(batches, steps):
            sizes = [batch.size for batch in group]
            if len(group) == 1:
                yield Work(*placement.put(group[0], training), sizes)
                continue
            # A short group is filled up with batches that are not run, to use the same program.
            filled = [batch.arrays for batch in group + group[:1] * (steps - len(group))]
            stacked = group[0].with_arrays([*map(_stacked, zip(*filled, strict=True))])
            yield Work(*placement.put(stacked, training, stacked=True), sizes)


def in_bursts(works: Iterator[Work], longest: int) -> Iterator[list[Work]]:
    """Small ones go several at a time, as the host's work around each call would outweigh it."""
    for first in works:
        size = sum(array.nbytes for array in (*first.inputs, *first.labels))
        count = min(_BURST_BYTES // (size + 1), _BURST, longest - 1)
        yield [first, *itertools.islice(works, count)]


def _stacked(arrays: tuple[Any, ...]) -> Any:
    return np.stack(arrays, out=final_array((len(arrays), *arrays[0].shape), arrays[0].dtype))


def _groups(batches: Iterator[Batch], steps: int) -> Iterator[list[Batch]]:
    def form(batch: Batch) -> Any:
        return batch.processes, [(array.shape, array.dtype) for array in batch.arrays]

    for _, alike in itertools.groupby(batches, form):
        while group := list(itertools.islice(alike, steps)):  # noqa: B031
            yield group
