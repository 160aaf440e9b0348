"""How far a training run has come."""

from typing import Any, NamedTuple

from dy2st.training.tally import Tally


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

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"tally": self.tally.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Position":
        tally, history = Tally.from_json(data["tally"]), tuple(data["history"])
        return cls(**data)._replace(tally=tally, history=history)
