"""The running loss and metrics of one pass over the data."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dy2st.training.metrics import Metric
from dy2st.training.steps import Record

IN_FLIGHT = 2
"""How many of the newest records stay unread, as reading one at once would stall the device."""
_COUNTED_TOGETHER = 16
"""Counting a record alone costs as much as a small step. As many again wait, to keep the device
busy meanwhile."""

Pending = tuple[tuple[Record, Sequence[int]], ...]


class Tally(NamedTuple):
    """Immutable, so that an interrupt cannot leave a step half counted. Sums have 64 bits."""

    examples: int = 0
    batches: int = 0
    loss: float | None = None
    totals: tuple[dict[str, Any], ...] = ()
    first_failure: int | None = None
    """The batch at which a loss or gradient was first not finite."""
    extras: Mapping[str, Sequence[float]] = {}
    """For each of the loss's extras, its sum and the number of examples that had it."""
    pending: Pending = ()

    def add(self, calls: Pending) -> "Tally":
        """Count each call's record, which is stacked if it took several steps."""
        tally = self._replace(pending=self.pending + calls)
        is_due = len(tally.pending) >= 2 * _COUNTED_TOGETHER
        return tally.settled(_COUNTED_TOGETHER) if is_due else tally

    def settled(self, keep: int = 0) -> "Tally":
        """With all but the last `keep` records counted."""
        if (count := len(self.pending) - keep) <= 0:
            return self
        steps = [step for entry in self.pending[:count] for step in _steps(*entry)]
        loss, first_failure, extras = self.loss, self.first_failure, dict(self.extras)
        for index, (record, size) in enumerate(steps):
            if record["outcome"] is not None:
                mean, failed = np.asarray(record["outcome"]).tolist()
                loss = (loss or 0.0) + mean * size
                if first_failure is None and failed:
                    first_failure = self.batches + index
            for name, mean in record["extras"].items():
                total, examples = extras.get(name, (0.0, 0))
                extras[name] = total + float(np.asarray(mean)) * size, examples + size
        by_metric = zip(*(record["totals"] for record, _ in steps), strict=True)
        totals = tuple(
            _summed(self.totals[index] if self.totals else {}, new)
            for index, new in enumerate(by_metric)
        )
        examples, batches = self.examples + sum(n for _, n in steps), self.batches + len(steps)
        return Tally(examples, batches, loss, totals, first_failure, extras, self.pending[count:])

    def logs(self, metrics: Mapping[str, Metric]) -> dict[str, float]:
        """The results of the records that have been counted."""
        logs = {} if self.loss is None else {"loss": self.loss / self.examples}
        for (name, metric), totals in zip(metrics.items(), self.totals, strict=False):
            result = metric.result(dict(totals))
            for key, value in result.items() if isinstance(result, dict) else [(name, result)]:
                if key in logs:
                    raise ValueError(f"two metrics both report {key!r}: rename one of them")
                logs[key] = float(value)
        for name, (total, examples) in sorted(self.extras.items()):
            if name in logs:
                raise ValueError(f"a metric and the loss both report {name!r}: rename one of them")
            logs[name] = total / examples
        return logs

    def to_json(self) -> dict[str, Any]:
        tally = self.settled()
        totals = [{key: value.tolist() for key, value in t.items()} for t in tally.totals]
        fields = {key: value for key, value in tally._asdict().items() if key != "pending"}
        return fields | {"totals": totals}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Tally":
        totals = tuple({key: np.asarray(v)[()] for key, v in t.items()} for t in data["totals"])
        return cls(**data)._replace(totals=totals)


def _steps(record: Record, sizes: Sequence[int]) -> list[tuple[Record, int]]:
    if len(sizes) == 1:
        return [(record, sizes[0])]
    leaves, structure = jax.tree.flatten(record)
    rows = zip(*map(np.asarray, leaves), strict=True)
    return [
        (jax.tree.unflatten(structure, row), size) for row, size in zip(rows, sizes, strict=False)
    ]


def _summed(old: dict[str, Any], new: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """In the order of the steps, so that it does not matter which were counted together."""
    sums, arrays = dict(old), collections.defaultdict(list)
    for totals in new:
        for key, value in totals.items():
            arrays[key].append(np.asarray(value)[()])
    for key, values in arrays.items():
        wide = np.int64 if all(value.dtype.kind in "biu" for value in values) else np.float64
        sums[key] = sum(values, sums.get(key, 0) + wide(0))
    return sums
