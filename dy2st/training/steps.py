"""The static functions. With translation off, this very code runs eagerly."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]

import dy2st
from dy2st.training.failures import all_finite, unless_failed
from dy2st.training.metrics import Metric, totals_of
from dy2st.training.network import Arrays, Network
from dy2st.training.precision import cast, next_scale, widened

Record = dict[str, Any]
"""One step's `outcome` (its loss and whether it failed), the loss's `extras`, and each metric's
`totals`."""


class Steps:
    """One model's steps, and the state that they keep beside the network's."""

    def __init__(
        self,
        network: Network,
        optimizer: Any = None,
        loss: Callable[[Any, Any], Any] | None = None,
        metrics: Sequence[Metric] = (),
        dtype: Any = None,
        replicated: Any = None,
    ) -> None:
        self.network, self.loss, self.metrics = network, loss, list(metrics)
        self.optimizer = optimizer and optax.with_extra_args_support(optimizer)
        self.dtype, self.replicated = dtype, replicated
        self.optimizer_state = None
        self.scale: Any = None
        self.key: Any = None
        self.assigned: tuple[str, ...] = ()
        """Arrays that were taken for weights, but that the forward pass assigns to."""
        # Decorated here, so that a model's programs go when it does.
        self.train = dy2st.to_static(self._train)
        self.train_loop = dy2st.to_static(self._train_loop)
        self.evaluate = dy2st.to_static(self._evaluate)
        self.predict = dy2st.to_static(self.infer)

    @property
    def optimizer_state(self) -> Any:
        return jax.tree.unflatten(self._optimizer_structure, self.optimizer_arrays)

    @optimizer_state.setter
    def optimizer_state(self, state: Any) -> None:
        """It is kept flat, which is quicker for a warm step to check and to replace."""
        self.optimizer_arrays, self._optimizer_structure = jax.tree.flatten(state)

    def _train(self, inputs: list[Any], labels: list[Any]) -> Record:
        network, key = self.network, None
        inputs, labels = _in_jax(inputs), _in_jax(labels)
        before = network.read()
        weights = {name: before[name] for name in network.survey.weights}
        if self.key is not None:
            next_key, key = jax.random.split(self.key)
            self.key = self._replicate(next_key)

        def objective(weights: Arrays) -> tuple[Any, Any]:
            saved = network.lend()
            try:
                outputs, penalty, written = self._forward(weights, inputs, key, True)
                loss, extras = self._mean_loss(outputs, penalty, labels)
                scratch = network.scratch()
            finally:
                network.take_back(saved)
            scaled = loss if self.scale is None else loss * self.scale["factor"]
            return scaled, (loss, extras, outputs, written, scratch)

        gradients, results = jax.grad(objective, has_aux=True)(weights)
        loss, extras, outputs, written, scratch = results
        network.write_scratch(scratch)
        record = self._record(extras, outputs, labels)
        record["outcome"] = _outcome(loss, self._update(before, written, gradients, loss))
        return self._replicate(record)  # type: ignore[no-any-return]

    def _update(self, before: Arrays, written: Arrays, gradients: Arrays, loss: Any) -> Any:
        """Apply the gradients if all is finite. Returns whether the user must be told otherwise."""
        network, scale = self.network, self.scale
        if scale is not None:
            gradients = {name: value / scale["factor"] for name, value in gradients.items()}
        assigned = [n for n in gradients if n in written and n not in network.survey.params]
        if assigned:
            self.assigned = tuple(assigned)
            gradients = gradients | {name: jnp.zeros_like(before[name]) for name in assigned}
        is_finite = all_finite([loss, *gradients.values()], may_multiply=self.dtype is None)

        weights = {n: (before if n in assigned else before | written)[n] for n in gradients}
        updates, state = self.optimizer.update(gradients, self.optimizer_state, weights, value=loss)
        after = network.constrained(optax.apply_updates(weights, updates))
        after.update({n: value for n, value in written.items() if n in assigned or n not in after})
        # Random streams move on even after a failed step.
        floats = [
            name
            for name, value in after.items()
            if jnp.issubdtype(value.dtype, jnp.inexact) and value.shape == before[name].shape
        ]
        values, state = unless_failed(
            ~is_finite,
            ([after[name] for name in floats], state),
            ([before[name] for name in floats], self.optimizer_state),
        )
        network.write(self._replicate(after | dict(zip(floats, values, strict=True))))
        self.optimizer_arrays = self._replicate(jax.tree.leaves(state))
        if scale is None:
            return ~is_finite
        overflowed = jnp.isfinite(loss) & ~is_finite
        self.scale = self._replicate(next_scale(scale, overflowed))
        return ~is_finite & ~(overflowed & (scale["factor"] > 1))

    def _train_loop(self, inputs: list[Any], labels: list[Any], count: Any) -> Record:
        """Train on the first `count` of some stacked batches. An array, it makes this one loop."""

        inputs, labels = _in_jax(inputs), _in_jax(labels)

        def step(index: Any) -> Record:
            return self._train([x[index] for x in inputs], [y[index] for y in labels])

        # The first step shows what a record holds, and lets the network create its attributes.
        length = len(inputs[0])
        records: Record = jax.tree.map(lambda x: jnp.full((length, *jnp.shape(x)), x), step(0))
        for index in range(1, count):
            records = _with_row(records, index, step(index))
        return self._replicate(records)  # type: ignore[no-any-return]

    def _evaluate(self, inputs: list[Any], labels: list[Any]) -> Record:
        (outputs, penalty), labels = self._run_for_evaluation(inputs), _in_jax(labels)
        loss, extras = (
            (None, {}) if self.loss is None else self._mean_loss(outputs, penalty, labels)
        )
        record = self._record(extras, outputs, labels)
        record["outcome"] = None if loss is None else _outcome(loss, ~jnp.isfinite(loss))
        return self._replicate(record)  # type: ignore[no-any-return]

    def infer(self, *inputs: Any) -> Any:
        return self._run_for_evaluation(inputs)[0]

    def _run_for_evaluation(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        if self.dtype is None:
            return self.network.call(_in_jax(inputs), self.key, False)
        weights = self.network.weights()
        saved = self.network.lend()
        try:
            outputs, penalty, written = self._forward(weights, _in_jax(inputs), self.key, False)
        finally:
            self.network.take_back(saved)
        self.network.write(written)
        return outputs, penalty

    def _forward(
        self, weights: Arrays, inputs: Sequence[Any], key: Any, training: bool
    ) -> tuple[Any, Any, Arrays]:
        """The lent network's outputs and penalty, and the arrays that it assigned to."""
        network, dtype = self.network, self.dtype
        network.write(cast(weights, dtype))
        given = network.read()
        # Left to infer their dtype, Flax layers go back to float32 after the first BatchNorm.
        layers = [] if dtype is None else network.survey.dtypes
        try:
            for place in layers:
                place.set(dtype)
            outputs, penalty = network.call(cast(inputs, dtype), key, training)
        finally:
            for place in layers:
                place.set(None)
        written = _replaced(given, network.read())
        if dtype is None:
            return outputs, penalty, written
        for name, value in written.items():
            written[name] = widened(value, given[name], weights.get(name, given[name]))
        network.write(weights | written)  # For a loss that looks at the weights.
        return cast(outputs, jnp.float32), penalty, written

    def _mean_loss(self, outputs: Any, penalty: Any, labels: list[Any]) -> tuple[Any, Arrays]:
        """The means of the loss and of its extras."""
        assert self.loss is not None
        loss, extras = self.loss(outputs, _unpacked(labels)), {}
        if isinstance(loss, tuple | list) and len(loss) == 2 and isinstance(loss[1], dict):
            loss, extras = loss[0], _named_means(loss[1], "")
        if isinstance(loss, tuple | list | dict) or loss is None:
            raise TypeError(
                "the loss must return one array, a scalar or a value for each example, "
                f"or that and a dict of extras to log, not {type(loss).__name__}"
            )
        return _mean(loss) if penalty is None else _mean(loss) + penalty, extras

    def _record(self, extras: Arrays, outputs: Any, labels: list[Any]) -> Record:
        totals = [totals_of(metric, outputs, _unpacked(labels)) for metric in self.metrics]
        return {"extras": extras, "totals": totals}

    def _replicate(self, tree: Any) -> Any:
        """Left to itself the compiler may shard what it returns, and compile the next step anew."""
        if self.replicated is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.replicated)


@dy2st.not_to_static
def _replaced(before: Arrays, after: Arrays) -> Arrays:
    """Not converted, so that an array which only some branch replaces counts as replaced."""
    return {name: array for name, array in after.items() if array is not before[name]}


def _outcome(loss: jax.Array, failed: jax.Array) -> jax.Array:
    """One array, as the host pays for each that a step returns."""
    return jnp.stack([loss, failed.astype(loss.dtype)])


def _mean(values: Any) -> jax.Array:
    return jnp.mean(values, dtype=jnp.promote_types(jnp.result_type(values), jnp.float32))


def _named_means(extras: dict[Any, Any], prefix: str) -> Arrays:
    means: Arrays = {}
    for key, value in extras.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            means.update(_named_means(value, f"{name}."))
        elif value is None or isinstance(value, str):
            raise TypeError(
                f"the loss's extra {name!r} must be a number or an array, not {value!r}"
            )
        elif name == "loss":
            raise ValueError("the loss has an extra named 'loss', which is taken: rename it")
        else:
            means[name] = _mean(jnp.asarray(value))
    return means


def _in_jax(arrays: Sequence[Any]) -> list[Any]:
    return [jnp.asarray(array) for array in arrays]


def _unpacked(labels: list[Any]) -> Any:
    if len(labels) > 1:
        return tuple(labels)
    return labels[0] if labels else None


def _with_row(records: Record, index: Any, record: Record) -> Any:
    return jax.tree.map(lambda rows, row: rows.at[index].set(row), records, record)
