"""Everything that training changes, and single steps that change it completely or not at all."""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.training import precision, processes
from dy2st.training.feed import Work
from dy2st.training.metrics import Metric
from dy2st.training.network import Network
from dy2st.training.placement import Placement, is_key
from dy2st.training.position import Position
from dy2st.training.snapshots import Snapshot, Values
from dy2st.training.steps import Record, Steps
from dy2st.training.tally import IN_FLIGHT

_BYTES_IN_FLIGHT = 2**26
"""Of weights and inputs. Each step in flight holds memory, but each wait for one takes time."""


class Engine:
    """Call `begin` before any steps, and again whenever the mode changes."""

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
        self._since_begin = Snapshot(network)
        self._weight_bytes = 0
        self._latest: collections.deque[Any] = collections.deque(maxlen=IN_FLIGHT + 1)
        self._unawaited = 0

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
        self.training = None
        self.place()

    def begin(self, training: bool) -> None:
        """Catch up with whatever the user has done to the network since the last call."""
        self.network.check_unchanged()
        self.place()
        self.network.set_mode(training)
        self.training, self._since_begin = training, Snapshot(self.network)

    def place(self) -> None:
        steps, replicate = self.steps, self.placement.replicate
        moved = {name: (array, replicate(array)) for name, array in self.network.read().items()}
        self._weight_bytes = sum(new.nbytes for _, new in moved.values() if not is_key(new))
        self.network.write({name: new for name, (old, new) in moved.items() if new is not old})
        own = steps.optimizer_arrays, steps.scale, steps.key
        steps.optimizer_arrays, steps.scale, steps.key = jax.tree.map(replicate, own)

    def seed(self, seed: int) -> None:
        if self.steps.key is not None:
            key = jax.random.fold_in(jax.random.key(seed), self.position.step)
            self.steps.key = self.placement.replicate(key)

    @property
    def longest_burst(self) -> int:
        """How many calls `train` may be given, as it waits for none until it has made all."""
        return max(1, _BYTES_IN_FLIGHT // (IN_FLIGHT + 1) // (self._weight_bytes + 1))

    def train(self, works: Sequence[Work], in_epoch: bool) -> Record:
        """Make these calls, or as many as end well, and give the last one's record."""
        steps, start, snapshot = self.steps, self.position, self._since_begin
        calls: list[tuple[Record, Sequence[int]]] = []
        before = self._own_state(), snapshot.values(), 0
        try:
            for inputs, labels, sizes in works:
                if calls:
                    before = self._own_state(), snapshot.values(), len(calls)
                if len(sizes) == 1:
                    record = steps.train(inputs, labels)
                else:
                    record = steps.train_loop(inputs, labels, self.placement.replicate(len(sizes)))
                calls.append((record, sizes))
            self.position = start.after(tuple(calls), in_epoch)
        except BaseException as error:
            own, values, done = before
            self._restore(own, snapshot, values)
            self.position = start.after(tuple(calls[:done]), in_epoch)
            _explain_labels(error, works[done])
            raise
        self._note_inputs(works[-1])
        self._keep_pace(calls[-1][0], works)
        if steps.assigned != self._warned_of and steps.assigned:
            self._warned_of = steps.assigned
            warnings.warn(
                f"the forward pass assigns to {', '.join(steps.assigned)}, which is therefore not "
                "trained. Name such attributes in the class, as in `buffers = ('mean',)`: that "
                "also keeps them in float32 under mixed precision",
                stacklevel=3,
            )
        return calls[-1][0]

    def evaluate(self, work: Work) -> Record:
        try:
            record: Record = self._step(work, self.steps.evaluate, work.inputs, work.labels)
        except Exception as error:
            _explain_labels(error, work)
            raise
        self._keep_pace(record, [work])
        return record

    def predict(self, work: Work) -> Any:
        """Its caller fetches each result, and so keeps the pace."""
        return self._step(work, self.steps.predict, *work.inputs)

    def _step(self, work: Work, action: Callable[..., Any], *args: Any) -> Any:
        """Ctrl-C or an error may come between any two writes, or with tracers in the network."""
        own, values = self._own_state(), self._since_begin.values()
        try:
            result = action(*args)
        except BaseException:
            self._restore(own, self._since_begin, values)
            raise
        self._note_inputs(work)
        return result

    def _note_inputs(self, work: Work) -> None:
        stacked = len(work.sizes) > 1
        self.input_types = [(array.shape[stacked:], array.dtype) for array in work.inputs]

    def _keep_pace(self, result: Any, works: Sequence[Work]) -> None:
        """Once too many steps are in flight, wait until just a few are."""
        size = len(works) * (self._weight_bytes + sum([a.nbytes for a in works[0].inputs]))
        self._latest.append(result)
        self._unawaited += size
        if self._unawaited > _BYTES_IN_FLIGHT and len(self._latest) > IN_FLIGHT:
            jax.block_until_ready(self._latest[0])
            self._unawaited = IN_FLIGHT * size

    def snapshot(self) -> Callable[[], None]:
        """A function that puts all state back as it is now."""
        snapshot = Snapshot(self.network)
        return functools.partial(self._restore, self._own_state(), snapshot, snapshot.values())

    def _own_state(self) -> tuple[Any, Any, Any, Position]:
        steps = self.steps
        return steps.optimizer_arrays, steps.scale, steps.key, self.position

    def _restore(
        self, own: tuple[Any, Any, Any, Position], snapshot: Snapshot, values: Values
    ) -> None:
        self.steps.optimizer_arrays, self.steps.scale, self.steps.key, self.position = own
        snapshot.restore(values)


def _explain_labels(error: BaseException, work: Work) -> None:
    if not work.labels and isinstance(error, Exception):
        error.add_note("The data has no labels, so the loss and metrics get None for them.")
