"""What several processes must agree on. All of them call each function, in the same order."""

import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from dy2st.training.placement import Placement, like, to_host
from dy2st.training.schema import Batch

_ENDED, _FAILED = -1, -2


def is_first() -> bool:
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def from_first(value: Any) -> Any:
    """The first process's value of an array."""
    if jax.process_count() == 1:
        return value
    host = to_host(value)
    # As bytes, since a broadcast is a sum, which does not keep every dtype.
    data = multihost_utils.broadcast_one_to_all(np.frombuffer(host.tobytes(), np.uint8))
    return like(np.asarray(data, np.uint8).view(host.dtype).reshape(host.shape), value)


def check_same(what: str, *parts: Any) -> None:
    if jax.process_count() > 1 and len(set(_gather(_digest(parts)).flat)) > 1:
        raise ValueError(f"the processes differ in {what}")


def gathered_text(text: str) -> list[str]:
    """Each process's text."""
    if jax.process_count() == 1:
        return [text]
    data = np.frombuffer(text.encode(), np.uint8)
    counts = _gather(len(data))[:, 0]
    parts = np.split(_concatenated(data, counts), np.cumsum(counts)[:-1])
    return [part.tobytes().decode() for part in parts]


def _digest(parts: Any) -> int:
    data = b"".join(p.tobytes() if hasattr(p, "tobytes") else repr(p).encode() for p in parts)
    return zlib.crc32(data) >> 1


def _gather(*numbers: int) -> Any:
    return np.asarray(multihost_utils.process_allgather(np.array(numbers, np.int32)))


def joined(shares: Iterator[Batch], placement: Placement) -> Iterator[Batch]:
    """One batch from each process's share, until the last of them has run out."""
    share = None
    while True:
        try:
            latest = next(shares, None)
        except Exception:
            _gather(_FAILED, 0)  # Or the others would wait for ever.
            raise
        share = latest or (share and share.take(slice(0)))
        form = _digest([(a.shape[1:], a.dtype) for a in share.arrays] if share else [])
        counts, forms = _gather(_ENDED if latest is None else latest.size, form).T
        if _FAILED in counts:
            raise RuntimeError(f"process {counts.argmin()} could not load its batch")
        if (counts == _ENDED).all():
            return
        if len(set(forms)) > 1 or share is None:
            raise ValueError("the processes' batches differ in shape or dtype, or one has no data")
        counts = np.maximum(counts, 0)
        total = int(counts.sum())
        if total and len(set(counts)) == 1 and placement.takes_shares:
            if total % placement.batch_ways == 0:
                yield share._replace(processes=len(counts))
                continue
        if total:
            yield share.with_arrays([_concatenated(array, counts) for array in share.arrays])


def _concatenated(array: Any, counts: Any) -> Any:
    padded = np.zeros((counts.max(), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    parts = multihost_utils.process_allgather(padded)
    return np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)])
