"""The running loss and metrics of one pass over the data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dy2st.training.metrics import Metric
from dy2st.training.steps import Record

_LAG = 2
"""How many steps may be in flight. Reading a step's record at once would stall the device."""


class Tally(NamedTuple):
    """Immutable, so that an interrupt cannot leave a step half counted. Sums have 64 bits."""

    examples: int = 0
    batches: int = 0
    loss: float | None = None
    totals: tuple[dict[str, Any], ...] = ()
    first_failure: int | None = None
    """The batch at which a loss or gradient was first not finite."""
    pending: tuple[tuple[Record, Sequence[int]], ...] = ()

    def add(self, record: Record, sizes: Sequence[int]) -> "Tally":
        """Count one step's record, or the stacked records of several."""
        return self._replace(pending=(*self.pending, (record, sizes))).settled(_LAG)

    def settled(self, keep: int = 0) -> "Tally":
        tally = self
        while len(tally.pending) > keep:
            (record, sizes), *pending = tally.pending
            tally = tally._count(record, sizes, tuple(pending))
        return tally

    def _count(self, record: Record, sizes: Sequence[int], pending: Any) -> "Tally":
        def rows(array: Any) -> Any:
            array = np.asarray(array)
            array = array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)
            return array[: len(sizes)] if len(sizes) > 1 else [array]

        loss, first_failure = self.loss, self.first_failure
        if record["loss"] is not None:
            steps = zip(rows(record["loss"]), rows(record["failed"]), sizes, strict=True)
            for index, (mean, failed, size) in enumerate(steps):
                loss = (loss or 0.0) + float(mean) * size
                if failed and first_failure is None:
                    first_failure = self.batches + index
        totals = tuple(
            {key: sum(rows(value), old.get(key, 0)) for key, value in new.items()}
            for old, new in zip(
                self.totals or [{}] * len(record["totals"]), record["totals"], strict=True
            )
        )
        examples, batches = self.examples + sum(sizes), self.batches + len(sizes)
        return Tally(examples, batches, loss, totals, first_failure, pending)

    def logs(self, metrics: Mapping[str, Metric]) -> dict[str, float]:
        """The results so far, without the steps in flight."""
        logs = {} if self.loss is None else {"loss": self.loss / self.examples}
        for (name, metric), totals in zip(metrics.items(), self.totals, strict=False):
            result = metric.result(dict(totals))
            for key, value in result.items() if isinstance(result, dict) else [(name, result)]:
                if key in logs:
                    raise ValueError(f"two metrics both report {key!r}: rename one of them")
                logs[key] = float(value)
        return logs

    def to_json(self) -> dict[str, Any]:
        tally = self.settled()
        totals = [{key: value.tolist() for key, value in t.items()} for t in tally.totals]
        return {key: v for key, v in tally._asdict().items() if key != "pending"} | {
            "totals": totals
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Tally":
        totals = tuple({key: np.asarray(v)[()] for key, v in t.items()} for t in data["totals"])
        return cls(**data)._replace(totals=totals)
