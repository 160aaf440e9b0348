"""Keeping the checks that a package makes only of values that are not tracers.

    if not isinstance(scale, Tracer) and scale <= 0:
        raise ValueError("invalid scale")

In eager mode that check is made. So code that may raise is told that an array is no tracer. When it
then branches on one, and one side goes straight to a `raise`, it is sent the other way. The program
computes the test, and leaves a call that fails it to Python, which raises the package's own error.

If the package does anything else with such a value, the function is traced again with the truth.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import jax
import jax.numpy as jnp

from dy2st.ir.jax_compat import Tracer, owner_of
from dy2st.runtime.statements.frames import is_outside_transformations
from dy2st.staging.redo import redo_in_python_if
from dy2st.staging.trace import Trace, current
from dy2st.state import unlisted

_RAISE, _WARN = "RAISE_VARARGS", "warn"
_BEFORE_A_JUMP = ("TO_BOOL", "EXTENDED_ARG")
_TRUTH: Callable[[Any], bool] = Tracer.__bool__


class ValueChecks:
    """What one library call has asked of tracers."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._failures: list[tuple[jax.Array, str]] = []
        self._pretends = False
        self.has_seen_a_tracer = False
        """Whether it was told of one where eager mode has a value."""

    def is_tracer(self, frame: FrameType) -> bool:
        """The answer for one that is a value in eager mode."""
        trace, attempt = self._trace, unlisted.attempt.get()
        may_check = any(_may_object(f) for f in (frame, frame.f_back) if f)
        if may_check and attempt and attempt.keeps_checks and not trace.options.is_for_saving:
            if trace.is_direct():
                self._pretends = attempt.has_pretended = True
                Tracer.__bool__ = _truth  # type: ignore[method-assign]
                return False
        self.has_seen_a_tracer = True
        trace.note(f"{_package_at(frame)} sees a tracer here, and may skip a check of its value")
        return True

    def passing_answer(self, test: Any, frame: FrameType) -> bool | None:
        """For the branch that the frame is at, the outcome that passes, if it is a check."""
        if not self._pretends or test.size != 1 or not _is_known_eagerly(self._trace, test):
            return None
        ends = _ends_of_branch(frame.f_code, frame.f_lasti)
        if len(ends) != 1:
            return None
        [(fails_if, end)] = ends.items()
        if end == _RAISE:
            fails = jnp.reshape(test, ()).astype(bool)
            self._failures.append((fails if fails_if else ~fails, _package_at(frame)))
        else:
            self._trace.note(f"{_package_at(frame)} may warn of a value here in eager mode only")
        return not fails_if

    def stage(self) -> None:
        """Call when the library has returned."""
        for fails, package in self._failures:
            self._trace.note(f"a call that fails {package}'s check of a value runs in Python")
            redo_in_python_if(self._trace, fails, f"has {package} reject a value")


def isinstance_for_libraries(value: object, kinds: Any, /) -> bool:
    """What a watched package finds as `isinstance`, in modules that name `Tracer`."""
    answer, trace = isinstance(value, kinds), current()
    if not (answer and isinstance(value, Tracer) and trace and trace.calls.handover):
        return answer
    if not _names_tracer(kinds) or issubclass(jax.Array, kinds):
        return True
    checks: ValueChecks = trace.calls.handover.checks
    return not _is_known_eagerly(trace, value) or checks.is_tracer(sys._getframe(1))


def restore_truth() -> None:
    if Tracer.__bool__ is _truth:
        Tracer.__bool__ = _TRUTH  # type: ignore[method-assign]


def _truth(tracer: Any) -> bool:
    if (trace := current()) and trace.calls.handover:
        answer: bool | None = trace.calls.handover.checks.passing_answer(tracer, sys._getframe(1))
        if answer is not None:
            return answer
    return _TRUTH(tracer)


def _names_tracer(kinds: Any) -> bool:
    members = kinds if type(kinds) is tuple else getattr(kinds, "__args__", [kinds])
    return any(kind is Tracer for kind in members)


def _is_known_eagerly(trace: Trace, tracer: Any) -> bool:
    return trace.is_open(owner_of(tracer)) and is_outside_transformations(trace)


def _package_at(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _steps(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _objection(step: dis.Instruction) -> str | None:
    if step.opname == _RAISE:
        return _RAISE
    return _WARN if step.opcode in dis.hasname and step.argval == _WARN else None


def _may_object(frame: FrameType) -> bool:
    """Whether what is left of a watched package's function has a `raise` or a warning."""
    rest = (step for step in _steps(frame.f_code) if step.offset > frame.f_lasti)
    return unlisted.is_one(_package_at(frame)) and any(map(_objection, rest))


def _ends_of_branch(code: CodeType, offset: int) -> dict[bool, str]:
    """For the outcomes of the test at `offset` that lead straight to an objection, which it is."""
    rest = [s for s in _steps(code) if s.offset >= offset and s.opname not in _BEFORE_A_JUMP]
    if rest[0].opname == "COMPARE_OP" and rest[0].argrepr.startswith("bool("):  # From Python 3.13.
        del rest[0]
    name = rest[0].opname
    if not (name.startswith("POP_JUMP") and name.endswith(("IF_TRUE", "IF_FALSE"))):
        return {}
    jumps_if = name.endswith("TRUE")
    starts = {jumps_if: rest[0].argval, not jumps_if: rest[1].offset}
    ends = {outcome: _end_of_block(code, start) for outcome, start in starts.items()}
    return {outcome: end for outcome, end in ends.items() if end}


def _end_of_block(code: CodeType, start: int) -> str | None:
    """A block that warns and also changes the outcome is as unfit to skip as one that raises."""
    block = list(_straight_from(code, start))
    objections = set(map(_objection, block))
    if _RAISE in objections or _WARN not in objections:
        return _RAISE if _RAISE in objections else None
    elsewhere = {name for s in _steps(code) if s not in block for name in _variables(s)}
    stores = [step for step in block if "STORE" in step.opname]
    acts = any(not _variables(step) or elsewhere.intersection(_variables(step)) for step in stores)
    if block[-1].opname.startswith("RETURN"):
        value = block[-1] if block[-1].opname == "RETURN_CONST" else block[-2]
        acts |= not (value.opname.endswith("CONST") and value.argval is None)
    return _RAISE if acts else _WARN


def _straight_from(code: CodeType, start: int) -> Iterator[dis.Instruction]:
    for step in (step for step in _steps(code) if step.offset >= start):
        if (step.is_jump_target and step.offset > start) or step.opcode in dis.hasjrel:
            return
        yield step
        if step.opname.startswith(("RETURN", _RAISE)):
            return


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    """The local ones that it names. From Python 3.13 there may be two."""
    if "FAST" not in step.opname:
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)
