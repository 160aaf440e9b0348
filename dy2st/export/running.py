"""One program of a loaded model: checking its inputs, running it, and building what it gives."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.export import keys, values
from dy2st.export.signature import Inputs
from dy2st.export.stablehlo import Module
from dy2st.export.values import Recipe
from dy2st.host.conversions import known
from dy2st.input_spec import InputSpec, shape_text
from dy2st.ir import widths
from dy2st.ir.jax_compat import Tracer, runs_now
from dy2st.ir.primitives.host_call import Order, call_on_host
from dy2st.staging.trace import current

Runner = Callable[[Sequence[Any]], Any]

_KINDS = {"i": int, "u": int, "c": complex, "b": bool}


class State(NamedTuple):
    """Which program a stateful model's next call runs, and on what arrays."""

    phase: int = 0
    arrays: tuple[jax.Array, ...] = ()


class Ending(NamedTuple):
    """How a call of a stateful model went."""

    state: State
    result: Any = None
    error: BaseException | None = None


Stepper = Callable[[Sequence[Any], State], Ending]


class Program:
    """A program file together with its entry in the manifest."""

    def __init__(
        self, module: Module, entry: dict[str, Any], weights: dict[str, jax.Array], inputs: Inputs
    ) -> None:
        self.named: dict[str, Recipe] = entry["named"]
        self.result: Recipe = entry["result"]
        self._module, self._inputs, self._no_gradient = module, inputs, entry["no_gradient"]
        self._weights = tuple(weights[name] for name in entry["weights"])
        self._errors = [values.error_builder(error) for error in entry["errors"]]
        self._error_slots = values.slots_of(entry["errors"]) | ({0} if self._errors else set())
        self._state: list[dict[str, Any]] = entry.get("state", [])
        self.transitions: list[Recipe | None] = entry.get("next", [])
        """For success and then for each error, the next phase and its arrays."""
        specs = [
            *inputs.specs,
            *(InputSpec([1] * len(e["shape"]), e["dtype"]) for e in self._state),
        ]
        given = [(a.ndim, a.dtype) for a in self._weights] + [*map(keys.stored_form, specs)]
        if given != [(a.ndim, a.dtype) for a in module.contents.inputs]:
            raise ValueError("the program takes other arrays")
        if not values.slots_of(entry) <= set(range(len(module.contents.outputs))):
            raise ValueError("the program has fewer results")

    def uses_float64(self) -> bool:
        return re.search(r"[<x]f64>", self._module.text()) is not None

    def runner(self, recipe: Recipe) -> Runner:
        """A function from the inputs to the recipe's value."""
        build, compute, has_errors = values.builder(recipe), self._computer(recipe), self._errors

        is_wide = self._is_wide(recipe)

        def run(inputs: Sequence[Any]) -> Any:
            if is_wide and current() and not widths.user_is_wide():  # It would be given 32 bits.
                raise Refusal(Reason.UNSUPPORTED, "calling a saved model that has 64-bit values")
            results = compute(inputs, ())
            if has_errors:
                self._raise_if_failed(results)
            return build(results)

        return run

    def _is_wide(self, recipe: Recipe) -> bool:
        """Whether it takes or gives more than 32 bits hold. Python integers are checked."""
        outputs = self._module.contents.outputs
        dtypes = [spec.dtype for spec in self._inputs.specs]
        for node in values.nodes(recipe):
            slot = values.only_slot(node)
            if slot is not None and not ("number" in node and outputs[slot].dtype.kind == "i"):
                dtypes.append(outputs[slot].dtype)
        return any(map(widths.is_wide, dtypes))

    def stepper(self, recipe: Recipe) -> Stepper:
        """The same for a stateful model."""
        build, compute = values.builder(recipe), self._computer([recipe, self.transitions])

        def step(inputs: Sequence[Any], state: State) -> Ending:
            results = compute(inputs, state.arrays)
            code = int(np.asarray(results[0])) if self._errors else 0
            if (transition := self.transitions[code]) is not None:
                arrays = [
                    state.arrays[part["kept"]] if "kept" in part else results[part["array"]]
                    for part in transition["state"]
                ]
                state = State(transition["phase"], tuple(arrays))
            if code:
                return Ending(state, error=self._errors[code - 1](results))
            return Ending(state, build(results))

        return step

    def _computer(self, recipes: object) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
        """From the inputs and the state to the results. XLA drops those that no recipe needs."""
        stored, specs, taken = self._weights, self._inputs.specs, self._inputs.taken
        needed = values.slots_of(recipes) | self._error_slots

        @jax.jit
        def saved_model(*arrays: Any) -> list[Any]:
            # This runs once per shape, so a warm call pays for no checks.
            start, end = len(stored), len(stored) + len(specs)
            self._inputs.check([_as_given(array) for array in arrays[start:end]])
            arrays = (*arrays[:start], *map(keys.stored, arrays[start:end], specs), *arrays[end:])
            self._check_state(arrays)
            results = self._apply(*arrays)
            return [result if slot in needed else None for slot, result in enumerate(results)]

        def compute(inputs: Sequence[Any], state: Sequence[Any]) -> list[Any]:
            inputs = taken(inputs)
            try:
                return saved_model(*stored, *inputs, *state)  # type: ignore[no-any-return]
            except (TypeError, ValueError) as error:
                failure = error
            self._inputs.check(inputs)  # JAX's own words for a string name no input.
            raise failure

        return compute

    def _check_state(self, arrays: Sequence[jax.Array]) -> None:
        """A size of the state may have to be that of an input, as for a batch."""
        sizes: dict[str, int] = {}
        names = [None] * (len(arrays) - len(self._state)) + [e["name"] for e in self._state]
        for name, array, wanted in zip(names, arrays, self._module.contents.inputs, strict=True):
            for size, symbol in zip(array.shape, wanted.shape, strict=True):
                if type(symbol) is int:
                    continue
                if (sizes.setdefault(str(symbol), size) != size or size == 0) and name:
                    raise ValueError(
                        f"earlier calls have left {name} with the shape {shape_text(array.shape)}, "
                        "which does not go with these inputs; call reset() first"
                    )

    def _apply(self, *arrays: Any) -> Any:
        if self._no_gradient is None:
            return self._module(*arrays)

        def refuse(*_: Any) -> Any:
            raise TypeError(f"this model was saved without a derivative: {self._no_gradient}")

        call = jax.custom_jvp(lambda *arrays: self._module(*arrays))
        call.defjvp(refuse)
        return call(*arrays)

    def _raise_if_failed(self, results: list[Any]) -> None:
        code = results[0]
        if not isinstance(code, Tracer):
            if number := int(np.asarray(code)):
                raise self._errors[number - 1](results)
        elif runs_now():
            self._throw(*(np.asarray(known(results[slot])) for slot in sorted(self._error_slots)))
        else:
            arrays = [jax.lax.stop_gradient(results[slot]) for slot in sorted(self._error_slots)]
            call_on_host(self._throw, code != 0, arrays, Order.NONE)

    def _throw(self, *arrays: Any) -> None:
        results: Any = dict(zip(sorted(self._error_slots), arrays, strict=True))
        if number := int(results[0]):
            raise self._errors[number - 1](results)


def _as_given(value: Any) -> Any:
    """Inside `jit` a Python number has become a weakly typed array."""
    if isinstance(value, Tracer) and not value.shape and jax.typeof(value).weak_type:
        return _KINDS.get(value.dtype.kind, float)()
    return value
