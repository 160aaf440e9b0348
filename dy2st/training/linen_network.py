"""A Flax Linen module, which keeps no arrays itself, together with its variables."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax

from dy2st.training.network import Network, read_signature
from dy2st.training.places import Item
from dy2st.training.survey import Survey

_MODES = {"train": True, "training": True, "is_training": True, "deterministic": False}
"""The usual names of a mode switch, each with its value in training."""
_PATH_TO_VARIABLES = re.compile(r"[^/ ]*\._variables\.")
"""dy2st 0.1.0 named the arrays of a bound module by the way through its scope."""


def is_linen(module: object) -> bool:
    linen = sys.modules.get("flax.linen")
    return linen is not None and isinstance(module, linen.Module)


class LinenNetwork(Network):
    """The `params` collection is trained, in place. The other collections are its state."""

    def __init__(self, module: Any, examples: Sequence[jax.Array] | None) -> None:
        self._keywords, self.arity = read_signature(module.__call__, (*_MODES, "key"))
        self.supplied = ("key",)
        is_bound = module.scope is not None
        self._module = module.unbind()[0] if is_bound else module
        self._in_mode = {training: _switched(self._module, training) for training in (False, True)}
        variables = module.variables if is_bound else self._first_variables(examples)
        variables = variables if isinstance(variables, dict) else variables.unfreeze()
        self._hold(SimpleNamespace(variables=variables))

    def _survey(self) -> Survey:
        variables = self.held.variables
        return Survey([(Item(variables, name), name, name == "params") for name in variables])

    def current_name(self, name: str) -> str:
        return _PATH_TO_VARIABLES.sub("", name)

    def _first_variables(self, examples: Sequence[jax.Array] | None) -> Any:
        if examples is None:
            raise ValueError(
                f"the Linen module {type(self._module).__name__} has no variables: pass "
                "module.bind(variables), or give Model input specs to initialize it with"
            )
        key = jax.random.key(0)
        streams = {"params": key, "dropout": jax.random.fold_in(key, 1)}
        return self._in_mode[True].init(streams, *examples, **self._arguments(key, True))

    @property
    def module(self) -> Any:
        return self._module.bind(self.held.variables)

    def _arguments(self, key: jax.Array, training: bool) -> dict[str, Any]:
        return {n: key if n == "key" else _MODES[n] == training for n in self._keywords}

    def call(self, inputs: Sequence[Any], key: Any, training: bool) -> tuple[Any, Any]:
        variables = self.held.variables
        # Flax draws from "params" for any stream that it is not given.
        streams = {"dropout": jax.random.fold_in(key, 1), "params": jax.random.fold_in(key, 2)}
        outputs, changed = self._in_mode[training].apply(
            variables,
            *inputs,
            **self._arguments(key, training),
            rngs=streams,
            mutable=[name for name in variables if training and name != "params"],
        )
        _update(variables, changed)
        return outputs, None


def _switched(module: Any, training: bool) -> Any:
    """A module may have its mode as a field."""
    names = [field.name for field in dataclasses.fields(module) if field.name in _MODES]
    flags = [name for name in names if type(getattr(module, name)) is bool]
    return module.clone(**{name: _MODES[name] == training for name in flags}) if flags else module


def _update(old: dict[str, Any], new: Any) -> None:
    """In place. What `sow` has added belongs to one call, and is left out."""
    for name in old:
        if name not in new:
            continue
        if isinstance(old[name], dict):
            _update(old[name], new[name])
        elif len(jax.tree.leaves(new[name])) == len(jax.tree.leaves(old[name])):
            old[name] = new[name]
