"""One call of `Model.fit`: its epochs, and the callbacks between them."""

import contextlib
import warnings
from typing import Any

from dy2st.training import passes
from dy2st.training.callbacks import Callback, ModelCheckpoint, Trainer
from dy2st.training.data import EMPTY, Source
from dy2st.training.engine import Engine
from dy2st.training.feed import feed, in_bursts
from dy2st.training.position import Position
from dy2st.training.progress import Progress
from dy2st.training.random_streams import RandomStreams, States
from dy2st.training.tally import IN_FLIGHT, Tally


def checked_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"a callback must be an instance of dy2st.Callback, not {callback!r}")
    return callbacks


class Run:
    """Goes on from the engine's position, which it keeps ready for a checkpoint.

    A data set is read ahead, so within an epoch its random streams are further on than the weights.
    A checkpoint therefore holds their states from before the epoch was read, and a run that resumes
    reads the finished batches again.
    """

    def __init__(
        self,
        model: Trainer,
        engine: Engine,
        callbacks: list[Callback],
        steps_per_loop: int,
        verbose: int,
    ) -> None:
        self._model, self._engine = model, engine
        self._steps_per_loop, self._verbose = steps_per_loop, verbose
        # Checkpoints come last, and the best of them first, to hold what the others have done.
        self._savers = sorted(
            (c for c in callbacks if isinstance(c, ModelCheckpoint)), key=lambda c: not c.monitor
        )
        self._callbacks = [c for c in callbacks if c not in self._savers] + self._savers
        self._watchers = [
            callback
            for callback in self._callbacks
            if getattr(callback.on_batch_end, "__func__", None) is not Callback.on_batch_end
        ]
        kinds = [type(callback).__name__ for callback in self._callbacks]
        self._names = [f"{kind} {kinds[:index].count(kind)}" for index, kind in enumerate(kinds)]

    def callback_states(self) -> dict[str, dict[str, Any]]:
        return {name: c.get_state() for name, c in zip(self._names, self._callbacks, strict=True)}

    def stream_states(self) -> States:
        """From which the random streams must start, for a run to go on from here."""
        position, states = self._engine.position, None
        if position.epoch == self._epoch:
            states = self._before_reading if position.batch else self._before_epoch
        return self._streams.only_used(states)

    def start(
        self, plan: dict[str, Any], seed: int, resume: bool, sources: dict[str, Source | None]
    ) -> None:
        engine = self._engine
        position = engine.position if resume else Position(step=engine.position.step)
        if position.batch and position.plan != plan:
            was = position.plan or {}
            name = next(name for name in plan if was.get(name) != plan[name])
            raise ValueError(
                f"the run stopped within an epoch, and can only resume with the same {name}: "
                f"it was {was.get(name)!r}, and is now {plan[name]!r}"
            )
        engine.position = position._replace(plan=plan)
        if not (position.epoch or position.batch):
            engine.seed(seed)
        self._model.stop_training = position.stopped
        for name, callback in zip(self._names, self._callbacks, strict=True):
            callback.model = self._model
            callback.on_train_begin()
            if resume and name in engine.callback_states:
                callback.set_state(engine.callback_states[name])
        holders = {f"network.{path}": s for path, s in engine.network.survey.streams.items()}
        holders |= {
            name: s.user_code for name, s in sources.items() if s and s.user_code is not None
        }
        self._streams, self._resumed_streams = RandomStreams(holders), position.streams or {}
        self._streams.warn_of_missing(self._resumed_streams)
        self._streams.restore(self._resumed_streams)
        self._epoch, self._before_epoch = position.epoch, self._resumed_streams
        self._before_reading: States | None = self._resumed_streams

    def fit(self, train_data: Source, eval_data: Source | None, epochs: int) -> None:
        engine = self._engine
        unmoved = None if self._resumed_streams else self._streams.first
        for epoch in range(engine.position.epoch, epochs):
            if self._model.stop_training:
                break
            self._epoch, self._before_epoch = epoch, unmoved or self._streams.states()
            unmoved = None
            for callback in self._callbacks:
                callback.on_epoch_begin(epoch)
            title, done = f"epoch {epoch + 1}/{epochs}", engine.position.batch
            with Progress(title, train_data.length, self._verbose, done) as progress:
                logs = self._train_epoch(train_data, progress)
                if eval_data:
                    self._before_reading = self._before_reading or self._streams.states()
                    results = passes.evaluate(engine, eval_data, verbose=0)
                    logs |= {f"eval_{name}": value for name, value in results.items()}
                progress.finish(logs)
            history = (*engine.position.history, logs)
            engine.position = engine.position._replace(
                epoch=epoch + 1, batch=0, tally=Tally(), history=history
            )
            for callback in self._callbacks:
                callback.on_epoch_end(epoch, dict(logs))
        for callback in self._callbacks:
            callback.on_train_end()

    def _train_epoch(self, source: Source, progress: Progress) -> dict[str, float]:
        engine, start = self._engine, self._engine.position
        self._has_warned = False
        engine.begin(training=True)
        if start.batch:  # `on_epoch_begin` has drawn for a second time.
            self._streams.restore(self._resumed_streams)
        self._before_reading = None if source.user_code is None else self._streams.states()
        rereads = bool(self._before_reading and self._resumed_streams)
        works = feed(
            source, engine.placement, True, start.epoch, start.batch, self._steps_per_loop, rereads
        )
        with contextlib.closing(works):
            # The user's code must not run early, nor find its changes to the data ignored.
            is_plain = source.user_code is None and not self._watchers
            is_plain &= not any(saver.every_steps for saver in self._savers)
            for burst in in_bursts(works, engine.longest_burst if is_plain else 1):
                before = engine.position
                if not (before.epoch or before.batch):
                    engine.placement.warn_if_uneven(burst[0].sizes[0])
                if not engine.training:  # A callback has evaluated.
                    engine.begin(training=True)
                engine.train(burst, in_epoch=True)
                self._warn_of_failure()
                for callback in self._watchers:
                    callback.on_batch_end(engine.position.step, self._logs())
                for saver in self._savers:
                    saver.after_steps(before.step, engine.position.step)
                progress.advance(engine.position.step - before.step, self._shown_logs)
                if self._model.stop_training:
                    break
        if not engine.position.batch:
            raise ValueError(f"{EMPTY} in epoch {start.epoch + 1}" if start.epoch else EMPTY)
        return self._logs()

    def _shown_logs(self) -> dict[str, float]:
        return self._engine.position.tally.settled(IN_FLIGHT).logs(self._engine.metrics)

    def _logs(self) -> dict[str, float]:
        engine = self._engine
        for keep in (IN_FLIGHT, 0):  # The older ones are counted and freed while the device works.
            engine.position = engine.position._replace(tally=engine.position.tally.settled(keep))
        self._warn_of_failure()
        return self._shown_logs()

    def _warn_of_failure(self) -> None:
        position = self._engine.position
        if position.tally.first_failure is not None and not self._has_warned:
            self._has_warned = True
            warn_of_failure(
                f" in epoch {position.epoch + 1}, first at batch {position.tally.first_failure + 1}"
            )


def warn_of_failure(where: str = "") -> None:
    warnings.warn(
        f"the loss or a gradient is non-finite (NaN or inf){where}. Such a step changes no weights",
        RuntimeWarning,
        stacklevel=3,
    )
