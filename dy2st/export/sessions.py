"""The state that a loaded model carries from call to call."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from dy2st.errors import ConversionError, Reason, Refusal
from dy2st.export.running import Runner, State, Stepper
from dy2st.ir.jax_compat import is_eager
from dy2st.staging.trace import current


class Session:
    """One load's state. A call replaces it in one assignment, or not at all."""

    def __init__(self) -> None:
        self._state, self._lock = State(), threading.Lock()

    def reset(self) -> None:
        with self._lock:
            self._state = State()

    def runner(self, stepper_for: Callable[[int], Stepper]) -> Runner:
        """`stepper_for` is asked once for each phase that a call starts in."""
        steppers: dict[int, Stepper] = {}

        def run(inputs: Sequence[Any]) -> Any:
            _refuse_tracing()
            with self._lock:
                if (phase := self._state.phase) not in steppers:
                    steppers[phase] = stepper_for(phase)
                self._state, result, error = steppers[phase](inputs, self._state)
            if error is not None:
                raise error
            return result

        return run


def _refuse_tracing() -> None:
    """A trace would move the state on once, however often its program then ran."""
    if current():
        raise Refusal(Reason.IMPURE_CALL, "a stateful saved model")
    if not is_eager():
        subject = "calling a stateful saved model"
        raise ConversionError(f"{subject} is not possible under jax.jit, vmap or grad")
