"""`Model`: it checks what the user passes, and hands the work on."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jax

import dy2st
from dy2st.training import checkpoints, passes, processes, storage
from dy2st.training.arguments import whole_number
from dy2st.training.callbacks import Callback, ModelCheckpoint, Trainer
from dy2st.training.data import EMPTY, Source, Stream, open_data
from dy2st.training.engine import Engine
from dy2st.training.feed import Work, check_shared, feed
from dy2st.training.frameworks import network_of
from dy2st.training.keras_network import in_our_order
from dy2st.training.metrics import named_metrics
from dy2st.training.placement import Placement, is_key, like, to_host
from dy2st.training.precision import compute_dtype
from dy2st.training.progress import check_verbose
from dy2st.training.run import Run, checked_callbacks, warn_of_failure
from dy2st.training.schema import Schema
from dy2st.training.summary import summarize

PathLike = str | os.PathLike[str]


class Model:
    """Trains, evaluates and runs a network. Each step is one static function.

    >>> model = Model(network, [InputSpec([None, 784], "float32", "x")])
    >>> model.prepare(optax.adam(1e-3), optax.softmax_cross_entropy_with_integer_labels, Accuracy())
    >>> model.fit((images, digits), batch_size=64, epochs=3)

    The network is a module of Flax (NNX or Linen), Equinox or Keras, or a plain object that holds
    arrays, with `__call__` or `forward`. With translation switched off, the same code runs eagerly.
    """

    def __init__(
        self,
        network: Any,
        inputs: "Sequence[dy2st.InputSpec] | dy2st.InputSpec | None" = None,
        labels: "Sequence[dy2st.InputSpec] | dy2st.InputSpec | None" = None,
    ) -> None:
        self._engine = Engine(network_of(network, Schema(inputs, labels, None).inputs))
        self._schema = Schema(inputs, labels, self._engine.network.arity)
        self._run: Run | None = None
        self._loaded_early: checkpoints.Checkpoint | None = None
        self.stop_training = False
        """Set it in a callback to end `fit`."""

    @property
    def network(self) -> Any:
        """The network as trained so far. An Equinox or Linen module is a new one."""
        return self._engine.network.module

    @property
    def history(self) -> dict[str, list[float]]:
        """What the latest `fit` has logged, one item an epoch."""
        epochs = self._engine.position.history
        names = dict.fromkeys(name for logs in epochs for name in logs)
        return {name: [logs.get(name, math.nan) for logs in epochs] for name in names}

    def prepare(
        self,
        optimizer: Any = None,
        loss: Callable[[Any, Any], Any] | None = None,
        metrics: Any = None,
        precision: str | None = None,
        mesh: jax.sharding.Mesh | None = None,
        input_partition_dims: Sequence[Any] | None = None,
    ) -> None:
        """Set how to train, and start the optimizer afresh."""
        if optimizer is not None and not all(hasattr(optimizer, n) for n in ("init", "update")):
            raise TypeError(
                "optimizer must be an Optax transformation, such as optax.adam(1e-3), "
                f"not {optimizer!r}"
            )
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function of (outputs, labels), not {loss!r}")
        if optimizer is not None and loss is None:
            raise ValueError("an optimizer needs a loss to minimize")
        named, dtype = named_metrics(metrics), compute_dtype(precision)
        self._engine.network.check_precision(dtype)
        loss = None if loss is None else in_our_order(loss)
        placement = Placement(mesh, input_partition_dims)
        if self._schema.inputs:
            placement.check_shapes([spec.shape for spec in self._schema.inputs])
        if optimizer is not None:
            placement.warn_if_unsafe_to_train()
        self._engine.configure(optimizer, loss, named, dtype, placement)
        if self._loaded_early and optimizer is not None:
            checkpoint, self._loaded_early = self._loaded_early, None
            try:
                checkpoint.restore_optimizer(self._engine)
            except dy2st.LoadError as error:
                warnings.warn(f"the optimizer starts afresh, as {error}", stacklevel=2)

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        batch_size: int = 1,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        steps_per_loop: int = 1,
        save_dir: PathLike | None = None,
        resume: bool = False,
        callbacks: Sequence[Callback] | Callback | None = None,
        verbose: int = 1,
    ) -> dict[str, list[float]]:
        """Train until `epochs` epochs are done, and return the history.

        With `resume`, it goes on from the newest checkpoint in `save_dir`, if there is one. With no
        folder, it goes on from where this model was interrupted, or from what it has loaded.
        """
        self._require("fit", optimizer=True)
        epochs, seed = whole_number("epochs", epochs, 0), whole_number("seed", seed, 0)
        steps_per_loop = whole_number("steps_per_loop", steps_per_loop)
        check_verbose(verbose)
        callbacks = checked_callbacks(callbacks)
        train = self._open(train_data, True, batch_size, bool(shuffle), seed)
        held_out = None if eval_data is None else self._open(eval_data, True, batch_size)
        if epochs > 1 and any(source and source.is_one_shot for source in (train, held_out)):
            raise ValueError(
                f"an iterator or generator is used up after one epoch, but epochs is {epochs}: "
                "pass something that can be iterated again"
            )
        known = [held_out.known_batches(), [held_out.peek()]] if held_out else []
        for batch in itertools.chain(train.known_batches(), *known):
            self._engine.placement.check_shapes([x.shape for x in batch.inputs])
        folders = {c.save_dir: c for c in callbacks if isinstance(c, ModelCheckpoint)}
        if save_dir is not None and Path(save_dir) not in folders:
            callbacks.append(ModelCheckpoint(save_dir))
        if resume and (save_dir is not None or folders):
            folder = save_dir or min(folders, key=lambda path: bool(folders[path].monitor))
            newest = storage.newest(Path(folder))
            resume = newest is not None
            if newest:
                self.load(newest)
        plan: dict[str, Any] = {"metrics": list(self._engine.metrics), "data size": train.size}
        if train.size:
            plan |= {"batch_size": int(batch_size), "shuffle": bool(shuffle), "seed": seed}
        processes.check_same("fit's arguments", plan, epochs, steps_per_loop, bool(resume))
        run = Run(cast(Trainer, self), self._engine, callbacks, steps_per_loop, verbose)
        run.start(plan, seed, resume, {"train_data": train, "eval_data": held_out})
        self._run = run
        try:
            run.fit(train, held_out, epochs)
        finally:
            self._note_run()
            self._run = None
        return self.history

    def evaluate(self, data: Any, batch_size: int = 1, verbose: int = 1) -> dict[str, float]:
        """The mean loss and each metric, over all examples."""
        self._require("evaluate")
        check_verbose(verbose)
        return passes.evaluate(self._engine, self._open(data, True, batch_size), verbose)

    def predict(
        self, data: Any, batch_size: int = 1, stack_outputs: bool = False, verbose: int = 1
    ) -> list[Any]:
        """One item for each output: its NumPy array for each batch, or all of them joined."""
        check_verbose(verbose)
        source = self._open(data, False, batch_size)
        return passes.predict(self._engine, source, stack_outputs, verbose)

    def train_batch(self, inputs: Any, labels: Any = None) -> float:
        """Take one step, and return the loss before it."""
        self._require("train_batch", optimizer=True)
        record = self._engine.train([self._work(inputs, labels)], in_epoch=False)
        loss, failed = record["outcome"].tolist()
        if failed:
            warn_of_failure()
        return float(loss)

    def eval_batch(self, inputs: Any, labels: Any = None) -> float:
        """The loss on one batch."""
        if self._engine.steps.loss is None:
            raise RuntimeError("call prepare() with a loss before eval_batch()")
        return passes.evaluate(self._engine, self._single(inputs, labels, True), 0)["loss"]

    def predict_batch(self, inputs: Any) -> list[Any]:
        """One NumPy array for each output."""
        outputs = passes.predict(self._engine, self._single(inputs, None, False), False, 0)
        return [output for (output,) in outputs]

    test_batch = predict_batch

    def parameters(self) -> list[Any]:
        """The arrays that are trained, in the order of `summary`."""
        self._engine.network.check_unchanged()
        return list(self._engine.network.weights().values())

    def state_dict(self) -> dict[str, Any]:
        """NumPy copies of all the network's arrays by name. A random key is given as its bits."""
        self._engine.network.check_unchanged()
        return {name: to_host(a).copy() for name, a in self._engine.network.read().items()}

    def set_state_dict(self, arrays: Mapping[str, Any]) -> None:
        """Replace some or all of those arrays."""
        network, given = self._engine.network, {}
        network.check_unchanged()
        own = network.read()
        for name, value in ((network.current_name(n), v) for n, v in arrays.items()):
            if name not in own:
                raise ValueError(f"the network has no array {name!r}, only {list(own)}")
            value = to_host(value).copy()
            given[name] = like(
                value if is_key(own[name]) else value.astype(own[name].dtype), own[name]
            )
            if given[name].shape != own[name].shape:
                raise ValueError(f"{name!r} has shape {own[name].shape}, not {given[name].shape}")
        network.write(given)
        self._engine.place()

    def summary(self) -> dict[str, int]:
        """Print a table of the network's arrays, and return how many values they hold."""
        self._engine.network.check_unchanged()
        text, counts = summarize(self._engine.network)
        print(text)
        return counts

    def save(self, path: PathLike, training: bool = True) -> None:
        """Write a checkpoint, or with `training=False` the folder that `dy2st.load` reads."""
        if training:
            self._engine.network.check_unchanged()
            self._note_run()
            checkpoints.save(self._engine, Path(path))
        else:
            self._export(path)

    def load(self, path: PathLike, reset_optimizer: bool = False) -> None:
        """Read a checkpoint, or the newest one in a `save_dir`.

        With `reset_optimizer` it takes only the network's arrays, as for fine-tuning.
        """
        self._engine.network.check_unchanged()
        checkpoint = checkpoints.Checkpoint(Path(path), self._engine.network)
        checkpoint.restore(self._engine, reset_optimizer)
        is_early = self._engine.steps.optimizer is None and checkpoint.has_optimizer
        self._loaded_early = checkpoint if is_early and not reset_optimizer else None

    def jaxpr(self, inputs: Any, labels: Any = None) -> Any:
        """The graph of a training step on this batch. No weight changes."""
        self._require("jaxpr", optimizer=True)
        return self._engine.steps.train.jaxpr(*self._work(inputs, labels)[:2])

    def lower(self, inputs: Any, labels: Any = None) -> jax.stages.Lowered:
        """JAX's lowering of that graph, which can tell its cost in time and memory."""
        self._require("lower", optimizer=True)
        work = self._work(inputs, labels)
        lowered: jax.stages.Lowered = self._engine.steps.train.lower(work.inputs, work.labels)
        return lowered

    def explain(self) -> str:
        """What became of the control flow in each kind of step, and why each was compiled."""
        steps = self._engine.steps
        functions = steps.train, steps.train_loop, steps.evaluate, steps.predict
        return "\n\n".join(function.explain() for function in functions)

    def _require(self, action: str, optimizer: bool = False) -> None:
        steps = self._engine.steps
        if optimizer and steps.optimizer is None:
            raise RuntimeError(f"call prepare() with an optimizer and a loss before {action}()")
        if steps.loss is None and not steps.metrics:
            raise RuntimeError(f"call prepare() with a loss or a metric before {action}()")

    def _open(
        self, data: Any, labelled: bool, batch_size: int, shuffle: bool = False, seed: int = 0
    ) -> Source:
        source = open_data(data, self._schema, labelled, batch_size, shuffle, seed)
        check_shared(source)
        return source

    def _single(self, inputs: Any, labels: Any, labelled: bool) -> Source:
        def listed(arrays: Any) -> list[Any]:
            return list(arrays) if isinstance(arrays, list | tuple) else [arrays]

        given = listed(inputs), [] if labels is None else listed(labels)
        batch = self._schema.checked(*given, labelled)
        source = Stream([(batch.inputs, batch.labels)], self._schema, labelled)
        source.is_slow = False
        return source

    def _work(self, inputs: Any, labels: Any) -> Work:
        works = list(feed(self._single(inputs, labels, True), self._engine.placement, True))
        if not works:
            raise ValueError(EMPTY)
        self._engine.begin(training=True)
        return works[0]

    def _note_run(self) -> None:
        if self._run:
            engine = self._engine
            engine.callback_states = self._run.callback_states()
            engine.position = engine.position._replace(
                stopped=bool(self.stop_training), streams=self._run.stream_states()
            )

    def _export(self, path: PathLike) -> None:
        engine, specs = self._engine, self._schema.inputs
        if specs is None and engine.input_types is None:
            raise ValueError("to save for inference, give Model its input specs or run it first")
        specs = specs or [
            dy2st.InputSpec([None, *shape[1:]], dtype, f"x{index}")
            for index, (shape, dtype) in enumerate(engine.input_types or ())
        ]
        engine.begin(training=False)
        undo, local = engine.snapshot(), Placement().replicate
        try:  # The saved program must not need the mesh.
            engine.network.write(jax.tree.map(local, engine.network.read()))
            engine.steps.key = jax.tree.map(local, engine.steps.key)
            if processes.is_first():
                dy2st.save(engine.steps.infer, path, specs)
        finally:
            undo()
        processes.wait_for_all("dy2st: the model is saved")
