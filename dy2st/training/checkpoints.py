"""What of a model goes into a checkpoint, and the check that a checkpoint fits a model."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import dy2st
from dy2st.training import storage
from dy2st.training.engine import Engine
from dy2st.training.network import Network
from dy2st.training.placement import is_key, like, to_host
from dy2st.training.position import Position
from dy2st.training.survey import join

Arrays = dict[str, Any]


def _named(tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def save(engine: Engine, folder: Path) -> None:
    steps, network = engine.steps, engine.network
    groups = {
        "network": network.read(),
        "optimizer": _named(steps.optimizer_state),
        "scale": _named(steps.scale),
        "key": _named(steps.key),
    }
    for (path, _, _), arrays in zip(network.survey.objects, network.scratch(), strict=True):
        groups[f"scratch {path}"] = {
            key: array
            for key, array in arrays.items()
            if not is_key(array) and (array.shape or join(path, key) not in network.survey.numbers)
        }
    callbacks = {}
    for name, state in engine.callback_states.items():
        arrays = {
            k: v for k, v in state.items() if isinstance(v, jax.Array | np.ndarray | np.generic)
        }
        groups[f"callback {name}"] = arrays
        callbacks[name] = {key: value for key, value in state.items() if key not in arrays}
    numbers = {name: to_host(value).tolist() for name, value in network.numbers().items()}
    facts = {
        "has_optimizer": steps.optimizer is not None,
        "position": engine.position.to_json(),
        "callbacks": callbacks,
        # Only counters and the like: the rest are settings, which the code should decide.
        "numbers": {
            name: value
            for name, value in numbers.items()
            if type(value) in (int, float) and value != network.first_numbers[name]
        },
    }
    flat = {f"{g}/{n}": to_host(a) for g, arrays in groups.items() for n, a in arrays.items()}
    storage.write(folder, flat, facts)


def _migrated(arrays: Arrays, network: Network) -> Arrays:
    """Where 0.1.0 named arrays otherwise, it also had the optimizer train the network's state."""
    state = tuple(f"/{name}" for name in network.read().keys() - network.survey.weights)
    current = {name: network.current_name(name) for name in arrays}
    return {
        new: arrays[old]
        for old, new in current.items()
        if not (new != old and new.startswith("optimizer/") and new.endswith(state))
    }


class Checkpoint:
    """One that has been read whole, and can be put into an engine."""

    def __init__(self, folder: Path, network: Network) -> None:
        self.folder = folder
        arrays, self._facts = storage.read(folder)
        self._arrays = _migrated(arrays, network)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._facts["has_optimizer"])

    def _group(self, group: str) -> Arrays:
        prefix = f"{group}/"
        return {n.removeprefix(prefix): a for n, a in self._arrays.items() if n.startswith(prefix)}

    def _fitted(self, group: str, own: Arrays, hint: str = "") -> Arrays:
        saved = self._group(group)
        faults = [f"it lacks {name!r}" for name in own if name not in saved]
        faults += [f"it has {name!r}, which this one lacks" for name in saved if name not in own]
        for name in (name for name in own if name in saved):
            there, here = saved[name], to_host(own[name]) if is_key(own[name]) else own[name]
            if (there.shape, there.dtype) != (here.shape, here.dtype):
                faults.append(
                    f"{name!r} is {there.dtype}{list(there.shape)} in it, and "
                    f"{here.dtype}{list(here.shape)} here"
                )
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise dy2st.LoadError(
                f"the checkpoint {self.folder} is of another {group}: "
                f"{'; '.join(faults[:3])}{more}{hint}"
            )
        return {name: like(saved[name], array) for name, array in own.items()}

    def _tree(self, group: str, own: Any, hint: str = "") -> Any:
        return jax.tree.unflatten(
            jax.tree.structure(own), self._fitted(group, _named(own), hint).values()
        )

    def restore(self, engine: Engine, reset_optimizer: bool) -> None:
        network, steps, facts = engine.network, engine.steps, self._facts

        undo = engine.snapshot()
        try:
            engine.place()  # For the dtypes that JAX gives NumPy arrays.
            network.write(self._fitted("network", network.read()))
            for name, place in network.survey.numbers.items():
                place.set(facts["numbers"].get(name, network.first_numbers[name]))
            steps.key = self._tree("key", steps.key) if self._group("key") else steps.key
            engine.place()
            if steps.optimizer is not None and (reset_optimizer or not self.has_optimizer):
                steps.optimizer_state = steps.optimizer.init(network.weights())
            elif steps.optimizer is not None:
                self.restore_optimizer(engine)
            engine.place()
            engine.position = (
                Position() if reset_optimizer else Position.from_json(facts["position"])
            )
        except BaseException:
            undo()
            raise
        scratch = [self._group(f"scratch {path}") for path, _, _ in network.survey.objects]
        network.write_scratch(jax.tree.map(engine.placement.replicate, scratch))
        engine.callback_states = {
            name: state | self._group(f"callback {name}")
            for name, state in ({} if reset_optimizer else facts["callbacks"]).items()
        }

    def restore_optimizer(self, engine: Engine) -> None:
        steps, hint = engine.steps, ". To take only the weights, load with reset_optimizer=True"
        steps.optimizer_state = self._tree("optimizer", steps.optimizer_state, hint)
        if steps.scale is not None and self._group("scale"):
            steps.scale = self._tree("scale", steps.scale)
        engine.place()
