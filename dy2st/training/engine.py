"""Everything that training changes, and single steps that change it completely or not at all."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.training import precision, processes
from dy2st.training.feed import Work
from dy2st.training.metrics import Metric
from dy2st.training.network import Network
from dy2st.training.placement import Placement
from dy2st.training.position import Position
from dy2st.training.steps import Record, Steps


class Engine:
    def __init__(self, network: Network) -> None:
        self.network, self.placement, self.position = network, Placement(), Position()
        self.metrics: dict[str, Metric] = {}
        self.steps = Steps(network)
        self.steps.key = jax.random.key(0) if "key" in network.supplied else None
        self.callback_states: dict[str, dict[str, Any]] = {}
        """By the callback's name, for a run that resumes."""
        self.training: bool | None = None
        self.input_types: list[Any] | None = None
        """The latest inputs' shapes and dtypes, which stand in for missing specs."""
        self._warned_of: tuple[str, ...] = ()

    def configure(
        self,
        optimizer: Any,
        loss: Any,
        metrics: dict[str, Metric],
        dtype: Any,
        placement: Placement,
    ) -> None:
        network = self.network
        network.resurvey()
        if optimizer is not None and not network.survey.weights:
            raise ValueError(
                "the network has no weights to train: no floating-point array or nnx.Param was "
                "found in its attributes"
            )
        arrays = network.read()
        processes.check_same("their networks", [(n, a.shape) for n, a in arrays.items()])
        arrays = {n: placement.replicate(processes.from_first(a)) for n, a in arrays.items()}
        weights = {name: arrays[name] for name in network.survey.weights}
        weights = precision.cast(weights, None if dtype is None else jnp.float32)
        steps = Steps(network, optimizer, loss, [*metrics.values()], dtype, placement.replicated)
        steps.optimizer_state = optimizer and optimizer.init(weights)
        steps.scale = precision.first_scale() if dtype == jnp.float16 else None
        steps.key = self.steps.key
        network.write(arrays | weights)
        self.steps, self.metrics, self.placement = steps, metrics, placement
        self.place()

    def begin(self, training: bool) -> None:
        """Catch up with whatever the user has done to the network since the last call."""
        self.network.check_unchanged()
        self.place()
        self.network.set_mode(training)
        self.training = training

    def place(self) -> None:
        steps, replicate = self.steps, self.placement.replicate
        moved = {name: (array, replicate(array)) for name, array in self.network.read().items()}
        self.network.write({name: new for name, (old, new) in moved.items() if new is not old})
        own = steps.optimizer_state, steps.scale, steps.key
        steps.optimizer_state, steps.scale, steps.key = jax.tree.map(replicate, own)

    def seed(self, seed: int) -> None:
        if self.steps.key is not None:
            key = jax.random.fold_in(jax.random.key(seed), self.position.step)
            self.steps.key = self.placement.replicate(key)

    def train(self, work: Work, in_epoch: bool) -> Record:
        steps, count = self.steps, len(work.sizes)

        def step() -> Record:
            position = self.position
            if count == 1:
                record: Record = steps.train(work.inputs, work.labels)
            else:
                record = steps.train_loop(work.inputs, work.labels, self.placement.replicate(count))
            position = position._replace(step=position.step + count)
            if in_epoch:
                tally = position.tally.add(record, work.sizes)
                position = position._replace(batch=position.batch + count, tally=tally)
            self.position = position
            return record

        record: Record = self.atomically(step, work)
        if steps.assigned != self._warned_of and steps.assigned:
            self._warned_of = steps.assigned
            warnings.warn(
                f"the forward pass assigns to {', '.join(steps.assigned)}, which is therefore not "
                "trained. Name such attributes in the class, as in `buffers = ('mean',)`: that "
                "also keeps them in float32 under mixed precision",
                stacklevel=3,
            )
        return record

    def evaluate(self, work: Work) -> Record:
        return self.atomically(lambda: self.steps.evaluate(work.inputs, work.labels), work)  # type: ignore[no-any-return]

    def predict(self, work: Work) -> Any:
        return self.atomically(lambda: self.steps.predict(*work.inputs), work, labelled=False)

    def atomically(
        self, action: Callable[[], Any], work: Work | None = None, labelled: bool = True
    ) -> Any:
        """Ctrl-C or an error may come between any two writes, or with tracers in the network."""
        undo = self.snapshot()
        try:
            result = action()
        except BaseException as error:
            undo()
            if work and not work.labels and labelled and isinstance(error, Exception):
                error.add_note("The data has no labels, so the loss and metrics get None for them.")
            raise
        if work:
            stacked = len(work.sizes) > 1
            self.input_types = [(array.shape[stacked:], array.dtype) for array in work.inputs]
        return result

    def snapshot(self) -> Callable[[], None]:
        """A function that puts all state back as it is now."""
        steps, survey = self.steps, self.network.survey
        places = [*self.network.guarded, *survey.dtypes, *survey.numbers.values()]
        saved = [place.save() for place in places]
        own = steps.optimizer_state, steps.scale, steps.key, self.position
        attributes = [(vars(obj), vars(obj).copy()) for _, obj, _ in survey.objects]

        def undo() -> None:
            steps.optimizer_state, steps.scale, steps.key, self.position = own
            for live, before in attributes:
                live.update(before)
                for key in live.keys() - before.keys():
                    del live[key]
            for place, value in zip(places, saved, strict=True):
                place.restore(value)

        return undo
