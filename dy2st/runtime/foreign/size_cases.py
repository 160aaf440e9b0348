"""Staging an operation whose course depends on sizes that are known only at run time.

An attempt at it can stop at a *question*, such as `max` asking whether there are any items. Or it
fails after *doubts*, as when two selections are added whose lengths may or may not be equal.
Either way it is attempted again for each case, in the arms of a branch on the sizes. A case in
which it still fails raises the error that eager mode gives on examples of such sizes.
"""

import functools
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.arrays import is_free
from dy2st.ir.primitives.bounded import length, resize
from dy2st.ir.sizes import cases, examples
from dy2st.ir.sizes.cases import Case, Renaming
from dy2st.ir.sizes.polynomials import Free, Polynomial
from dy2st.ir.sizes.size import Question, Size, Undecided, as_dim, is_known_on_host, original
from dy2st.staging.branches import branch, branch_value
from dy2st.staging.exits import NORMAL, Jump, Raised
from dy2st.staging.merge import same_contents
from dy2st.staging.redo import redo_in_python_if, redo_maker
from dy2st.staging.regions import trace_region
from dy2st.staging.trace import Trace
from dy2st.state.walk import parts_of, replaced
from dy2st.values.deferred import Deferred
from dy2st.values.numpy_arrays import NumpyBuffer, NumpyView
from dy2st.values.operations import DECLINED
from dy2st.values.protocol import Contents
from dy2st.values.scalars import FreeSize

_MAX_DEPTH = 6
_INTEGER = re.compile(r"(-?\d+)")


@dataclass
class Failure:
    """An attempt that raised, and changed nothing."""

    trace: Trace
    error: Exception
    doubts: list[Question]
    renaming: Renaming
    attempt: Callable[[tuple[Case, ...]], Any]
    """Makes another one, in which these cases hold."""
    eager_error: Callable[[], Exception | None]
    """What the operation raises on examples, whatever they hold."""

    def __post_init__(self) -> None:
        self.doubts = [*filter(self._concerns_the_attempt, self.doubts)]

    def _concerns_the_attempt(self, doubt: Question) -> bool:
        """JAX's caches also compare sizes with those of other graphs, whenever hashes collide."""
        book, difference = self.trace.sizes, doubt.difference.original
        others = map(as_dim, difference.unknowns - self.renaming.unknowns())
        if any(book.is_callers(size) or not book.is_visible(size) for size in others):
            return False
        scopes = {factor.size.scope for factor in difference.factors() if isinstance(factor, Free)}
        return not scopes or scopes <= self._scopes_of_inputs()

    def _scopes_of_inputs(self) -> set[jax.export.SymbolicScope]:
        dims = (dim for given in self.trace.shadows.inputs.values() for dim in given.tracer.shape)
        return {dim.scope for dim in dims if is_free(dim) and type(dim) is not Size}

    def by_question(self) -> Any:
        """The result, or `DECLINED` if no question stopped the attempt."""
        question = _question_behind(self.error)
        found = question and cases.split(question, [*self.renaming.sizes])
        return self._split(found) if found and self._is_new(found[0]) else DECLINED

    def by_doubts(self) -> Any:
        """The result, or `DECLINED` if eager mode would not have failed as the attempt did."""
        doubted = self._equalities(self.doubts[::-1])
        # Code that compares sizes by their hashes leaves no doubt behind, and neither does NumPy.
        others = self._equalities(self.renaming.coincidences())
        others = {key: case for key, case in others.items() if key not in doubted}
        every = [*doubted.values(), *others.values()]
        helps = functools.cache(lambda case: self._helps(case, every))
        candidates = [*doubted.values(), *filter(helps, others.values())]
        candidates.sort(key=lambda case: (case.name.constant == 0, case.name.constant == 1))
        if known := [case for case in candidates if _is_known(case)]:
            if holding := next((case for case in known if case.holds_now()), None):
                return self._under(holding)
        staged = [case for case in candidates if not _is_known(case)]
        helpful = [*filter(helps, staged)] or staged
        if (throw := self._thrower(candidates)) is None:
            return DECLINED
        return self._first_that_holds(helpful, throw)

    def _is_new(self, case: Case) -> bool:
        """Whether it would change an operand, and there have not been too many."""
        sizes = self.renaming.sizes
        return len(self.renaming.cases) < _MAX_DEPTH and any(case.renamed(s) != s for s in sizes)

    def _under(self, case: Case) -> Any:
        return _with_shapes(self.attempt((*self.renaming.cases, case)), _original_shapes)

    def _split(self, found: list[Case]) -> Any:
        if _is_known(found[0]):
            return self._under(next(case for case in found if case.holds_now()))
        *special, general = found
        empty, others = [], []
        for case in special:
            run = functools.partial(self._under, case)
            if (shapes := self._look_ahead(run)) is None:
                branch(self.trace, case.test(), lambda run=run: Jump(NORMAL, run()), lambda: None)  # type: ignore[misc]
            elif shapes and all(0 in shape for shape in shapes):
                empty.append((case, shapes))
            else:
                others.append(case)
        # A general case of one size gives a fixed shape, which could not stand for an empty one.
        if others or general.name.constant is not None:
            others, empty = [*others, *(case for case, _ in empty)], []
        result = self._branches(others, functools.partial(self._under, general))
        # Where a result has no items, it does not matter how they are computed.
        for case, shapes in () if isinstance(result, NumpyView) else empty:
            if [self._renamed(case, array.shape) for array in _arrays_in(result)] != shapes:
                raise Refusal(Reason.UNSUPPORTED, "a result whose form differs when it is empty")
        return result

    def _renamed(self, case: Case, shape: Sequence[Any]) -> tuple[Any, ...]:
        renaming = Renaming((*self.renaming.cases, case))
        return tuple(original(renaming.size(size)) for size in shape)

    def _look_ahead(self, run: Callable[[], Any]) -> list[tuple[Any, ...]] | None:
        """None if it always raises. Else the shapes of its results, if that is all it does."""
        journal = self.trace.journal
        exits = trace_region(self.trace, lambda: Jump(NORMAL, run())).exits
        if all(isinstance(exit.kind, Raised) for exit in exits):
            return None
        saved = exits[0].state.saved.values()
        if exits[1:] or not all(same_contents(then, journal.read(obj)) for obj, then in saved):
            return []
        return [array.shape for array in _arrays_in(exits[0].value)]

    def _branches(self, special: Sequence[Case], general: Callable[[], Any]) -> Any:
        """A special case's results keep the general sizes, so that they need not be new ones."""
        shapes: list[tuple[Any, ...]] = []

        def traced_first() -> Any:
            result = general()
            shapes[:] = [array.shape for array in _arrays_in(result)]
            return result

        def arm(case: Case) -> Any:
            general_shapes = iter(shapes)

            def like_general(shape: tuple[Any, ...]) -> tuple[Any, ...]:
                wanted = next(general_shapes, shape)
                is_visible = all(map(self.trace.sizes.is_visible, wanted))
                return wanted if is_visible and self._renamed(case, wanted) == shape else shape

            return _with_shapes(self._under(case), like_general)

        rest: Callable[[], Any] = traced_first
        for case in special:
            then = functools.partial(arm, case)
            rest = functools.partial(self._if, case, then, rest)
        return rest()

    def _if(self, case: Case, then: Callable[[], Any], orelse: Callable[[], Any]) -> Any:
        return branch_value(self.trace, case.test(), then, orelse)

    def _equalities(self, doubts: list[Question]) -> dict[Hashable, Case]:
        """For those of the doubts that a case can settle."""
        found: dict[Hashable, Case] = {}
        for doubt in dict.fromkeys(doubts):
            if _may_hold(doubt):
                case = cases.equality(doubt, [*self.renaming.sizes])
                if case and self._is_new(case):
                    difference = case.subject - case.name
                    found.setdefault(frozenset([difference, difference * -1]), case)
        return found

    def _assignments(self, holding: Sequence[Case], failing: Sequence[Case]) -> list[Any]:
        holding = [*self.renaming.cases, *holding]
        return examples.assignments(self.renaming.unknowns(), holding, failing)

    def _helps(self, case: Case, candidates: list[Case]) -> bool:
        """Whether eager mode succeeds in this case, or has other words for an empty array."""
        others = [other for other in candidates if other is not case]
        found = self._assignments([case], others) or self._assignments([case], [])
        if not found or (wording := self._wording(found[0])) is None:
            return bool(found)
        usual = self._assignments([], candidates) if case.name.constant == 0 else []
        return bool(usual) and wording != self._wording(usual[0])

    def _wording(self, assignment: examples.Assignment) -> tuple[type, str] | None:
        with examples.assuming(assignment):
            error = self.eager_error()
        return None if error is None else (type(error), _INTEGER.sub("", str(error)))

    def _first_that_holds(self, helpful: list[Case], throw: Callable[[], Any]) -> Any:
        if not helpful:
            return throw()
        if not helpful[1:]:
            branch(self.trace, helpful[0].test(), lambda: None, throw)
            return self._under(helpful[0])

        def general() -> Any:
            return self._first_that_holds(helpful[:1], throw)

        # The general case is tested last, so the others must leave its values to it.
        return self._branches(helpful[1:], general)

    def _thrower(self, failing: list[Case]) -> Callable[[], Any] | None:
        """What raises eager mode's error, with the true sizes in its text."""
        errors, values, sizes = [], [], self.renaming.given()
        for assignment in self._assignments([], failing):
            with examples.assuming(assignment):
                errors.append(self.eager_error())
                values.append([str(examples.example_size(size)) for size in sizes])
        if not errors or errors[0] is None or type(errors[0]) is not type(errors[1]):
            return None
        if not self._always_fails(failing, type(errors[0])):
            return None
        error, texts = errors[0], [str(error) for error in errors]
        template = _template(texts, dict(zip(zip(*values, strict=True), sizes, strict=True)))
        if template is None or (template[1] and error.args != (texts[0],)):
            return None

        def throw() -> Any:
            for difference in self._unsettled():
                is_equal = length(as_dim(difference)) == 0
                redo_in_python_if(self.trace, is_equal, "depends on two sizes being equal")
            if isinstance(error, examples.BadExample):
                raise redo_maker(self.trace, "reads a view of a size that was not foreseen")()
            if template[1]:
                error.args = (Deferred(operator.mod, [template[0], template[1]]),)
            self.trace.errors.from_libraries.pop(id(error), None)
            raise error

        return throw

    def _always_fails(self, failing: list[Case], kind: type) -> bool:
        """Two examples may fail by chance, say as both are too short."""
        for tried in examples.spread(self.renaming, failing):
            with examples.assuming(tried):
                if type(self.eager_error()) is not kind:
                    return False
        return True

    def _unsettled(self) -> list[Polynomial]:
        """The doubts for which there is no case. Where one is 0, eager mode may well succeed."""
        return [
            doubt.difference
            for doubt in dict.fromkeys(filter(_may_hold, self.doubts))
            if not cases.equality(doubt, [*self.renaming.sizes])
        ]


def _may_hold(doubt: Question) -> bool:
    return bool(doubt.difference.unknowns) and doubt.difference.low <= 0 <= doubt.difference.high


def _is_known(case: Case) -> bool:
    return is_known_on_host(case.subject - case.base)


def _question_behind(error: BaseException | None) -> Question | None:
    """JAX often catches the exception, to raise one with more words."""
    while error is not None and not isinstance(error, Undecided):
        error = error.__cause__ or error.__context__
    return None if error is None else error.question


def _template(
    texts: list[str], sizes: dict[tuple[str, ...], Size]
) -> tuple[str, tuple[FreeSize, ...]] | None:
    """The text with a `%d` wherever the two differ by a size, and those sizes."""
    first, second = map(_INTEGER.split, texts)
    if len(first) != len(second):
        return None
    parts, used = [], []
    for pair in zip(first, second, strict=True):
        if pair[0] == pair[1]:
            parts.append(pair[0].replace("%", "%%"))
        elif pair in sizes:
            parts.append("%d")
            used.append(FreeSize(sizes[pair]))
        else:
            return None
    return "".join(parts), tuple(used)


def _result_parts(value: object) -> Contents | None:
    return parts_of(value) if isinstance(value, tuple | list | dict | NumpyBuffer) else None


def _arrays_in(value: object) -> list[Any]:
    arrays: list[Any] = []
    replaced(value, lambda v: arrays.append(v) or v if _is_array(v) else v, _result_parts)  # type: ignore[func-returns-value]
    return arrays


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _original_shapes(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(original, shape))


def _with_shapes(value: object, new_shape: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Any:
    def leaf(part: Any) -> object:
        return resize(part, new_shape(part.shape)) if _is_array(part) else part

    return replaced(value, leaf, _result_parts)
