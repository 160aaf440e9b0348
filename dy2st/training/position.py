"""How far a training run has come."""

import json
from typing import Any, NamedTuple

import jax

from dy2st.training import processes
from dy2st.training.random_streams import States, to_text
from dy2st.training.tally import Pending, Tally


class Position(NamedTuple):
    """Immutable, so that it moves on in one assignment."""

    step: int = 0
    """Steps taken by the model, over all runs."""
    epoch: int = 0
    batch: int = 0
    """Batches done in this epoch."""
    tally: Tally = Tally()
    history: tuple[dict[str, float], ...] = ()
    stopped: bool = False
    """Whether a callback has ended the run."""
    plan: dict[str, Any] | None = None
    """What decides the batches and the tally. An epoch can only go on under the same plan."""
    streams: States | None = None
    """The random streams that this process's run drew from, as they must be for it to go on."""

    def after(self, calls: Pending, in_epoch: bool) -> "Position":
        """After a step on each batch of these calls."""
        step, epoch, batch, tally, *rest = self
        count = sum([len(sizes) for _, sizes in calls])
        if in_epoch:
            batch, tally = batch + count, tally.add(calls)
        return Position._make((step + count, epoch, batch, tally, *rest))

    def to_json(self) -> dict[str, Any]:
        """All processes must call it together."""
        streams = processes.gathered_text(to_text(self.streams or {}))
        return self._asdict() | {"tally": self.tally.to_json(), "streams": streams}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Position":
        tally, history = Tally.from_json(data["tally"]), tuple(data["history"])
        texts = data.get("streams", ())
        is_same_job = len(texts) == jax.process_count()
        streams = json.loads(texts[jax.process_index()]) if is_same_job else None
        return cls(**data)._replace(tally=tally, history=history, streams=streams)
