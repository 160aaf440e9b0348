"""A user's network, seen as named arrays and one entry point.

Arrays are swapped in place and not into a copy, so whatever refers to the network (a bound method,
a closure, a penalty in the loss) sees the weights that are being differentiated.
"""

import inspect
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax

from dy2st.training.places import Place, is_nnx
from dy2st.training.survey import Survey

Arrays = dict[str, Any]

_SUPPLIED = ("key", "state", "training", "train")


class Network:
    """An NNX module, an Equinox module or a plain object. Other frameworks have a subclass."""

    def __init__(self, module: Any) -> None:
        if isinstance(module, type):
            raise TypeError(f"the network must be an instance, not the class {module.__name__}")
        if not (callable(module) or callable(getattr(module, "forward", None))):
            raise TypeError(
                f"the network needs __call__ or forward, and {type(module).__name__} has neither"
            )
        held = SimpleNamespace(module=module, state=None)
        self.uses_forward = not callable(module)
        equinox: Any = sys.modules.get("equinox")
        is_equinox = equinox is not None and isinstance(module, equinox.Module)
        # `filter_vmap(module)` shows the signature of what it wraps, but takes no keywords.
        entry = module.forward if self.uses_forward else module.__call__ if is_equinox else module
        self.supplied, self.arity = read_signature(entry, _SUPPLIED)
        if "state" in self.supplied and is_equinox:
            held.state = equinox.nn.State(module)
            held.module = equinox.nn.delete_init_state(module)
        self._hold(held)

    def _hold(self, held: SimpleNamespace) -> None:
        self.held = held
        """An immutable network is replaced here as it learns."""
        self.first_numbers: dict[str, Any] = {}
        self._adopt(self._survey())

    @property
    def module(self) -> Any:
        """The user's network, as trained so far."""
        return self.held.module

    def resurvey(self) -> None:
        for place in self.survey.numbers.values():  # A compiled loop leaves a counter as an array.
            if isinstance(value := place.get(), jax.Array) and not value.shape:
                place.set(value.item())
        self._adopt(self._survey())

    def _adopt(self, survey: Survey) -> None:
        self.survey = survey
        self.guarded = [leaves.place for leaves in survey.arrays] + survey.locks
        self.first_numbers = self.numbers() | self.first_numbers
        self._outline, self._sketch = _outline(survey), survey.sketch()
        self._mode: bool | None = None

    def _survey(self) -> Survey:
        return Survey(
            [(Place(self.held, "module"), "", True), (Place(self.held, "state"), "state", False)]
        )

    def current_name(self, name: str) -> str:
        """What an array of an earlier version's checkpoint is called now."""
        return name

    def check_precision(self, dtype: Any) -> None:
        """Raise unless the network computes in `dtype` when its weights and inputs are cast."""

    def constrained(self, weights: Arrays) -> Arrays:
        """Updated weights, within the limits that the network sets them."""
        return weights

    def check_unchanged(self) -> None:
        """A layer that was replaced since the survey would silently not be trained."""
        if (sketch := self.survey.sketch()) == self._sketch:
            return
        survey, self._mode = self._survey(), None
        now = _outline(survey)
        changed = [name for name, found in self._outline.items() if now.get(name) != found]
        if changed := changed + [name for name in survey.params if name not in self._outline]:
            raise RuntimeError(
                f"the network's {changed[0]!r} was added, removed or replaced since the model last "
                "looked at it: call prepare() again"
            )
        self._sketch = sketch

    def read(self) -> Arrays:
        arrays: Arrays = {}
        for leaves in self.survey.arrays:
            arrays.update(leaves.read())
        return arrays

    def write(self, arrays: Arrays) -> None:
        for leaves in self.survey.arrays:
            leaves.write(arrays)

    def weights(self) -> Arrays:
        arrays = self.read()
        return {name: arrays[name] for name in self.survey.weights}

    def numbers(self) -> dict[str, Any]:
        return {name: place.get() for name, place in self.survey.numbers.items()}

    def set_mode(self, training: bool) -> None:
        """Call `check_unchanged` first, which notices if the user has switched it."""
        for obj in self.survey.switches:
            if training != self._mode or not is_nnx(obj, "Module"):  # NNX takes milliseconds.
                obj.train() if training else obj.eval()
        for flag, in_training in self.survey.flags:
            if flag.read()[""] != (training == in_training):
                flag.write({"": training == in_training})
        if training != self._mode:
            self._mode, self._sketch = training, self.survey.sketch()

    def call(self, inputs: Sequence[Any], key: Any, training: bool) -> tuple[Any, Any]:
        """The outputs, and what the network itself adds to the loss, if anything."""
        held = self.held
        offered = {"key": key, "training": training, "train": training}
        keywords = {name: offered[name] for name in self.supplied if name in offered}
        entry = held.module.forward if self.uses_forward else held.module
        if held.state is None:
            return entry(*inputs, **keywords), None
        outputs, held.state = entry(*inputs, state=held.state, **keywords)
        return outputs, None

    def lend(self) -> list[Any]:
        """Let the arrays be replaced by tracers, until the result is given to `take_back`.

        As a `contextmanager` it would have each step check all of this object's bookkeeping.
        """
        saved = [place.save() for place in self.guarded]
        for place in self.guarded:
            place.open()
        return saved

    def take_back(self, saved: list[Any]) -> None:
        for place, value in zip(self.guarded, saved, strict=True):
            place.restore(value)

    def scratch(self) -> list[Arrays]:
        """The arrays that a forward pass has left in other attributes, as `self.last = h` does."""
        return [
            {k: v for k, v in vars(obj).items() if k not in known and isinstance(v, jax.Array)}
            for _, obj, known in self.survey.objects
        ]

    def write_scratch(self, scratch: list[Arrays]) -> None:
        for (_, obj, _), arrays in zip(self.survey.objects, scratch, strict=True):
            for key, value in arrays.items():
                object.__setattr__(obj, key, value)


def _outline(survey: Survey) -> dict[str, Any]:
    return {
        name: (id(leaves.place.holder), array.shape if name in survey.weights else None)
        for leaves in survey.arrays
        for name, array in leaves.read().items()
    }


def read_signature(entry: Any, offered: Sequence[str]) -> tuple[tuple[str, ...], int | None]:
    """The parameters that the trainer fills in, and how many inputs are required, if known."""
    try:
        parameters = list(inspect.signature(entry).parameters.values())
    except (TypeError, ValueError):
        return (), None
    supplied = tuple(p.name for p in parameters[1:] if p.name in offered)
    required = [
        p
        for p in parameters
        if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty and p.name not in supplied
    ]
    return supplied, None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(required)
