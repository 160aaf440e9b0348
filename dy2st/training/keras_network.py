"""A Keras 3 model on JAX, run through its stateless interface."""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.training.network import Arrays, Network, read_signature
from dy2st.training.places import is_keras


class KerasNetwork(Network):
    """Its variables are trained in place, with its regularizers and constraints."""

    def __init__(self, model: Any, names: Sequence[str], examples: Sequence[Any] | None) -> None:
        keras = sys.modules["keras"]
        if (backend := keras.backend.backend()) != "jax":
            raise ValueError(f"Keras runs on {backend}: set KERAS_BACKEND=jax before importing it")
        self.supplied, self.arity = (), read_signature(model.call, ("training",))[1]
        self._keys: list[str] | None = None
        self._takes_list = False
        if isinstance(model, keras.Function):  # Built from `keras.Input`s: one nested argument.
            self.arity, self._takes_list = len(model.inputs), isinstance(model.input, list | tuple)
            if isinstance(model.input, dict):
                self._keys = list(names) if set(names) == set(model.input) else sorted(model.input)
        self._takes_list |= self.arity == 1 and len(names) > 1
        if not model.built:
            if examples is None:
                raise ValueError(
                    f"the Keras model {model.name!r} has no weights yet: call it on a batch first, "
                    "or give Model input specs to build it with"
                )
            model(*self._arguments(examples))
        self._hold(SimpleNamespace(module=model, state=None))

    def _arguments(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._keys is not None:
            return [dict(zip(self._keys, inputs, strict=True))]
        return [list(inputs)] if self._takes_list else inputs

    def check_precision(self, dtype: Any) -> None:
        if dtype is not None and (own := self.module.compute_dtype) != dtype.name:
            raise ValueError(
                f"this Keras model computes in {own}, whatever it is given: call "
                f"keras.mixed_precision.set_global_policy('mixed_{dtype}') before building it"
            )

    def call(self, inputs: Sequence[Any], key: Any, training: bool) -> tuple[Any, Any]:
        model = self.held.module
        trained, others = model.trainable_variables, model.non_trainable_variables
        outputs, values, losses = model.stateless_call(
            [variable.value for variable in trained],
            [variable.value for variable in others],
            *self._arguments(inputs),
            training=training,
            return_losses=True,
        )
        if training:
            for variable, value in zip(others, values, strict=True):
                variable._value = value
        return outputs, sum(jnp.sum(loss, dtype=jnp.float32) for loss in losses) if losses else None

    def constrained(self, weights: Arrays) -> Arrays:
        limits = self.survey.constraints
        return {name: limits[name](w) if name in limits else w for name, w in weights.items()}


def in_our_order(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], jax.Array]:
    """Keras's losses and metrics take the labels first."""
    if is_keras(function, "Metric"):
        raise TypeError(
            f"the Keras metric {function.name!r} keeps its own state: pass a function such as "  # type: ignore[attr-defined]
            "keras.metrics.sparse_categorical_accuracy, or a dy2st.Metric"
        )
    keras = sys.modules.get("keras")
    members = [*vars(keras.losses).values(), *vars(keras.metrics).values()] if keras else []
    if not is_keras(function, "Loss") and not any(function is member for member in members):
        return function

    def swapped(outputs: Any, labels: Any) -> jax.Array:
        return function(labels, outputs)  # type: ignore[no-any-return]

    swapped.__name__ = getattr(function, "name", None) or function.__name__
    return swapped
