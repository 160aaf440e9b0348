"""One pass over some data that changes no weights."""

import contextlib
import warnings
from typing import Any

import jax
import numpy as np

from dy2st.training.data import EMPTY, Source
from dy2st.training.engine import Engine
from dy2st.training.feed import feed
from dy2st.training.placement import to_host
from dy2st.training.progress import Progress
from dy2st.training.tally import IN_FLIGHT, Tally


def evaluate(engine: Engine, source: Source, verbose: int) -> dict[str, float]:
    engine.begin(training=False)
    tally = Tally()
    with (
        Progress("evaluate", source.length, verbose) as progress,
        contextlib.closing(feed(source, engine.placement)) as works,
    ):
        for work in works:
            tally = tally.add(((engine.evaluate(work), work.sizes),))
            progress.advance(1, lambda: tally.settled(IN_FLIGHT).logs(engine.metrics))  # noqa: B023
        tally = tally.settled()
        if not tally.batches:
            raise ValueError(EMPTY)
        progress.finish(logs := tally.logs(engine.metrics))
    if tally.first_failure is not None:
        text = f"the loss is non-finite (NaN or inf), first at batch {tally.first_failure + 1}"
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return logs


def predict(engine: Engine, source: Source, stack: bool, verbose: int) -> list[Any]:
    engine.begin(training=False)
    batches: list[list[Any]] = []
    with (
        Progress("predict", source.length, verbose) as progress,
        contextlib.closing(feed(source, engine.placement)) as works,
    ):
        for work in works:
            batches.append(_flat(engine.predict(work)))
            if len(batches) > 1:  # One batch late, so that the device has work meanwhile.
                batches[-2] = [to_host(output) for output in batches[-2]]
            progress.advance(1)
        if not batches:
            raise ValueError(EMPTY)
        batches[-1] = [to_host(output) for output in batches[-1]]
        progress.finish({})
    outputs = [list(parts) for parts in zip(*batches, strict=True)]
    if not stack:
        return outputs
    return [np.concatenate(parts) if parts[0].ndim else np.stack(parts) for parts in outputs]


def _flat(outputs: Any) -> list[Any]:
    """Like `jax.tree.leaves`, but a dict stays in the order that the network wrote it in."""
    if isinstance(outputs, dict | list | tuple):
        parts = outputs.values() if isinstance(outputs, dict) else outputs
        return [leaf for part in parts for leaf in _flat(part)]
    return jax.tree.leaves(outputs)
