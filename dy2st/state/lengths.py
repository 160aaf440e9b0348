"""Sizes that the host knows before a program runs: the lengths of inputs, and Python positions.

An input whose length keeps changing is padded to a round length, and is a bounded array in the
trace. A test on such a size is answered for this call, and becomes a guard for later ones.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend import core

from dy2st.host import padded_inputs
from dy2st.host.expressions import Aspect, Code, Source, calling
from dy2st.ir.jax_compat import JaxTrace, runs_now
from dy2st.ir.primitives.bounded import LENGTH, resize
from dy2st.ir.sizes.book import SizeBook
from dy2st.ir.sizes.polynomials import Polynomial, Unknown
from dy2st.ir.sizes.size import Dim, as_dim
from dy2st.state.call_values import ExactPerCall, Recorder

LEAST_ROOM = 16
_SHARED_UP_TO = 32
"""A program with no more room than this also takes all shorter inputs."""
_LENGTHS_TO_BOUND = 3
"""Two are common without any variety: a last batch that is smaller."""
_HOT_CALLS, _HOT_SHARE = 100, 8


def rounded_up(length: int) -> int:
    return max(LEAST_ROOM, 1 << (length - 1).bit_length())


@dataclass
class LengthHistory:
    """The lengths that one function's inputs have had, and what is done about them."""

    free: set[tuple[int, int]] = field(default_factory=set)
    """The axes that `input_spec` leaves free in this call, each after its array's id."""
    seen: dict[tuple[str, int, int, Hashable], set[int]] = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    """Those of the lengths that have been bounded."""
    is_off: bool = False
    """Set once a trace with a bounded input was refused, or needed a length as a constant."""
    hot: set[int] = field(default_factory=set)
    _calls: Counter[tuple[int, ...]] = field(default_factory=Counter)
    _total: int = 0

    def reason(self, label: str, array: Any, axis: int) -> tuple[str, Hashable] | None:
        """Why the axis is to be bounded, and a key that is equal for axes that vary together."""
        seen, length = (
            self.seen.setdefault((label, array.ndim, axis, array.dtype), set()),
            array.shape[axis],
        )
        seen.add(length)
        if self.is_off or length in self.hot or length < 2:
            return None
        if (id(array), axis) in self.free and len(seen) > 1:
            return "input_spec leaves it free", (length, frozenset(seen))
        is_changing = len(seen) >= _LENGTHS_TO_BOUND
        return ("its length keeps changing", (length, frozenset(seen))) if is_changing else None

    def is_rare(self, *lengths: int) -> bool:
        """Counts a call. Lengths that a good share of many calls have get an exact program."""
        if self.hot.issuperset(lengths):
            return False
        self._total += 1
        self._calls[lengths] = count = self._calls[lengths] + 1
        if count >= _HOT_CALLS and count * _HOT_SHARE >= self._total:
            self.hot.update(lengths)
        if self._total >= 4 * _HOT_CALLS * _HOT_SHARE:
            self._calls, self._total = Counter(), 0
        return True


class BoundedInput(NamedTuple):
    """An outside array, and the bounded tracer that stands for it."""

    source: Source
    tracer: jax.Array
    real: Any


class HostSizes:
    """Those of one trace."""

    def __init__(self, book: SizeBook, root: JaxTrace, history: LengthHistory | None) -> None:
        self._book, self._root, self._history = book, root, history
        self.unknowns: list[Unknown] = []
        self.notes: list[str] = []
        """For each bounded axis of an input, which it is and why."""
        self.inputs: dict[int, BoundedInput] = {}
        """By the id of the tracer."""
        self._lengths: dict[Hashable, tuple[Dim, Source]] = {}
        self._arrays: dict[Source, jax.Array] = {}

    @property
    def labels(self) -> set[str]:
        return {label for unknown in self.unknowns for label in unknown.number_on_host.labels}

    def size_for(self, number: ExactPerCall, low: int, high: int) -> Dim:
        """The caller guards the range."""

        def make() -> Dim:
            unknown = Unknown(low, high, sample=int(number.sample), number_on_host=number)
            self.unknowns.append(unknown)
            with core.set_current_trace(self._root):
                return self._book.define(as_dim(unknown), number.array(LENGTH, weak=False))

        return self._book.remembered(number.source, make)

    def input(self, shadows: Recorder, source: Source, real: Any) -> Any:
        """The tracer for an outside array."""
        if source not in self._arrays:
            self._arrays[source] = self._new_input(shadows, source, real)
        return self._arrays[source]

    def _new_input(self, shadows: Recorder, source: Source, real: Any) -> Any:
        history = self._history
        reasons = [history and history.reason(source.label, real, a) for a in range(real.ndim)]
        if not any(reasons) or not padded_inputs.can_pad(real):
            return shadows.input(source, real)
        reads, label = shadows.reads, source.label
        code = Code("{}({}) and {}.ndim == {}", padded_inputs.can_pad, source, source, real.ndim)
        reads.guard(code, label, Aspect.TYPE)
        reads.guard(calling(runs_now), "the caller's transformation", Aspect.VALUE)
        shape = [
            self._axis(shadows, source, real, axis, *reason) if reason else real.shape[axis]
            for axis, reason in enumerate(reasons)
        ]
        rooms = tuple(
            rounded_up(n) if why else n for n, why in zip(real.shape, reasons, strict=True)
        )
        for axis in (axis for axis, reason in enumerate(reasons) if not reason):
            reads.guard(Code("{}.shape[{}] == {}", source, axis, rooms[axis]), label, Aspect.SHAPE)
        reads.guard(Code("{}.dtype == {}", source, real.dtype), label, Aspect.SHAPE)
        padded = reads.define(calling(padded_inputs.padded, source, rooms), label)
        buffer = shadows.input(padded, padded_inputs.padded(real, rooms))
        with core.set_current_trace(self._root):
            array = resize(buffer, shape)
        self.inputs[id(array)] = BoundedInput(source, array, real)
        return array

    def _axis(
        self, shadows: Recorder, source: Source, real: Any, axis: int, why: str, key: Hashable
    ) -> Dim:
        reads, sample = shadows.reads, real.shape[axis]
        label, high = f"{source.label}.shape[{axis}]", rounded_up(sample)
        own = reads.define(Code("{}.shape[{}]", source, axis), label)
        assert self._history
        self._history.labels.add(label)
        self.notes.append(f"axis {axis} of {source.label} is bounded by {high}: {why}")
        if key in self._lengths:
            size, first = self._lengths[key]
            reads.guard(Code("{} == {}", own, first), source.label, Aspect.SHAPE)
            return size
        low = 2 if high <= _SHARED_UP_TO else high // 2 + 1
        reads.guard(Code("{} <= {} <= {}", low, own, high), source.label, Aspect.SHAPE)
        self._lengths[key] = self.size_for(ExactPerCall(shadows, own, sample), low, high), own
        return self._lengths[key][0]

    def add_guards(self, shadows: Recorder) -> None:
        """For what the trace assumed of these sizes. Call it when the trace is over."""
        assumed = {pair: None for unknown in self.unknowns for pair in unknown.assumed}
        for difference, is_at_least_zero in assumed:
            code = Code("({} >= 0) == {}", _on_host(difference), is_at_least_zero)
            label = min(u.number_on_host.source.label for u in difference.unknowns)
            shadows.reads.guard(code, label, Aspect.VALUE)
        for unknown in self.unknowns:  # A derivative rule may still ask, too late for a guard.
            unknown.sample = None
        if self._lengths and self._history:
            lengths = [source for _, source in self._lengths.values()]
            code = calling(self._history.is_rare, *lengths)
            shadows.reads.guard(code, lengths[0].label, Aspect.HOT)


class _Term:
    """Collects the arithmetic that is done on it, as host code."""

    def __init__(self, code: Code | Source) -> None:
        self.code = code

    def _with(self, template: str, other: "_Term | int") -> "_Term":
        return _Term(Code(template, self.code, other.code if isinstance(other, _Term) else other))

    def __add__(self, other: "_Term | int") -> "_Term":
        return self._with("({} + {})", other)

    def __mul__(self, other: "_Term | int") -> "_Term":
        return self._with("({} * {})", other)

    def __floordiv__(self, other: int) -> "_Term":
        return self._with("({} // {})", other)

    def at_least(self, other: int) -> "_Term":
        return self._with("max({}, {})", other)

    __radd__ = __add__


def _on_host(value: Polynomial) -> Code | Source:
    term: _Term = value.evaluate(lambda u: _Term(u.number_on_host.source), _Term.at_least)
    return term.code
