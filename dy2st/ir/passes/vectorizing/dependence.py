"""Which of a loop's operations can be made for all trips at once, and how each value differs.

Trips may share an array that they carry, if none touches what another writes. Any other carry is
*serial*, as a running sum is, and so is all that follows from it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from jax import lax
from jax.extend import core

from dy2st.ir import jaxprs
from dy2st.ir.integers import Integers, Sum, is_integer
from dy2st.ir.jaxprs import Atom, Equation, Jaxpr
from dy2st.ir.passes.vectorizing.windows import Sweep
from dy2st.ir.primitives.loop import Loop, loop_p

_MOST_PIECES = 16


@dataclass
class Plan:
    """What is known of one body's values. One that it does not name is the same on all trips."""

    batched: set[Atom] = field(default_factory=set)
    """These differ in any way, and get an axis for the trips."""
    steps: dict[Atom, int] = field(default_factory=dict)
    """Integers that grow by so much with each trip."""
    shared: dict[Atom, int] = field(default_factory=dict)
    """The versions of each shared carry, with its place."""
    serial: set[Atom] = field(default_factory=set)
    sweeps: dict[Atom, Sweep] = field(default_factory=dict)
    """By the result of their slice or update."""
    inner: dict[Atom, "Plan"] = field(default_factory=dict)
    """By the first result of their loop."""
    is_ragged: bool = False
    """Whether this is an inner loop that ends at another time on each outer trip."""

    def varies(self, atom: Atom) -> bool:
        return isinstance(atom, core.Var) and (atom in self.batched or atom in self.steps)

    def is_batched(self, atom: Atom) -> bool:
        return isinstance(atom, core.Var) and atom in self.batched

    def is_serial(self, atom: Atom) -> bool:
        return isinstance(atom, core.Var) and atom in self.serial

    def place_of(self, atom: Atom) -> int | None:
        return self.shared.get(atom) if isinstance(atom, core.Var) else None


class _Serial(Exception):
    """The carries at these places cannot be shared. With none, the loop is to be left as it is."""


@dataclass
class _Access:
    """A window of a shared carry."""

    place: int
    starts: list[Sum]
    shape: tuple[int, ...]
    writes: bool


def plan_of(loop: Loop, integers: Integers, may_be_ragged: bool = False) -> Plan | None:
    """For a loop that makes all its trips. `integers` are those around it."""
    used = set(jaxprs.variables([atom for e in loop.body.eqns for atom in e.invars]))
    outputs = [*filter(lambda atom: isinstance(atom, core.Var), loop.body.outvars)]
    pairs = enumerate(zip(loop.carry_inputs, loop.carry_outputs, strict=True))
    read = {i for i, (old, new) in pairs if old is not new and (old in used or old in outputs)}
    serial = {place for place in read if not loop.carries[place].aval.shape}
    while True:
        try:
            analysis = _Analysis(loop, integers.in_body(loop), may_be_ragged)
            return analysis.run(read - serial, serial)
        except _Serial as found:
            if not found.args:
                return None
            serial.update(found.args)


class _Analysis:
    """One try at a plan."""

    def __init__(self, loop: Loop, integers: Integers, may_be_ragged: bool) -> None:
        self.loop, self.integers, self.may_be_ragged = loop, integers, may_be_ragged
        [self.index] = integers.of(loop.index).terms
        self.accesses: list[_Access] = []

    def run(self, shared: set[int], serial: set[int]) -> Plan:
        loop, carries = self.loop, self.loop.carry_inputs
        plan = Plan(steps={loop.index: 1}, shared={carries[place]: place for place in shared})
        plan.serial.update(carries[place] for place in serial)
        self._walk(loop.body, plan, self.integers)
        _keep_their_places(plan, loop)
        for this, that in itertools.product(self.accesses, repeat=2):
            if this.writes and this.place == that.place and self._may_meet(this, that):
                raise _Serial(this.place)
        return plan

    def _walk(self, body: Jaxpr, plan: Plan, integers: Integers) -> None:
        for equation in body.eqns:
            integers.learn(equation)
            operands = equation.invars
            if any(map(plan.is_serial, operands)):
                _unshare(plan, operands)
                plan.serial.update(equation.outvars)
            elif equation.primitive is loop_p:
                self._loop(equation, plan, integers)
            elif equation.primitive in (lax.dynamic_slice_p, lax.dynamic_update_slice_p):
                self._window(equation, plan, integers)
            else:
                _unshare(plan, operands)
                if any(map(plan.varies, operands)):
                    self._follow(equation, plan, integers)

    def _follow(self, equation: Equation, plan: Plan, integers: Integers) -> None:
        operands, result = equation.invars, equation.outvars[0]
        if result in integers.sums and all(
            is_integer(atom) and not plan.is_batched(atom) for atom in operands
        ):
            terms = integers.sums[result].terms
            if terms.keys() <= {u for atom in operands for u in integers.of(atom).terms}:
                plan.steps |= {result: terms[self.index]} if self.index in terms else {}
                return
        plan.batched.update(equation.outvars)

    def _window(self, equation: Equation, plan: Plan, integers: Integers) -> None:
        writes = equation.primitive is lax.dynamic_update_slice_p
        [array, *_], [result] = equation.invars, equation.outvars
        starts, window = equation.invars[1 + writes :], equation.invars[1] if writes else result
        _unshare(plan, equation.invars[1:])
        sums, shape = [*map(integers.of, starts)], window.aval.shape
        # XLA moves a window that would stick out, so only then do its starts say where it is.
        is_inside = all(
            0 <= start.low and start.high + part <= whole
            for start, part, whole in zip(sums, shape, array.aval.shape, strict=True)
        )
        moving = [axis for axis, start in enumerate(starts) if plan.varies(start)]
        sweep = None
        if is_inside and len(moving) == 1 and (step := plan.steps.get(starts[moving[0]])):
            sweep = Sweep(shape, moving[0], step, self.loop.length)
            sweep = sweep if window.aval.size and (writes or sweep.pieces <= _MOST_PIECES) else None
        if (place := plan.place_of(array)) is not None:
            if not (sweep or (is_inside and not moving and not writes)):
                raise _Serial(place)
            self.accesses.append(_Access(place, sums, shape, writes))
        elif writes and moving:
            raise _Serial
        if sweep and not plan.is_batched(array):
            plan.sweeps[result] = sweep
        if writes and place is not None:
            plan.shared[result] = place
        elif any(map(plan.varies, equation.invars)):
            plan.batched.add(result)

    def _loop(self, equation: Equation, plan: Plan, integers: Integers) -> None:
        """All trips go through it together, until it has ended for the last of them."""
        loop, known = Loop.of(equation.invars, equation.params), len(self.accesses)
        is_ragged = plan.varies(loop.enters) or plan.varies(loop.count)
        inner = None if is_ragged else self._inner(loop, plan, integers, False)
        if inner is None or inner.varies(loop.body.outvars[0]):
            if not self.may_be_ragged:
                raise _Serial
            del self.accesses[known:]
            _unshare(plan, loop.carries)  # A trip that has ended must keep its own old value.
            inner = self._inner(loop, plan, integers, True)
        plan.inner[equation.outvars[0]] = inner
        for result, var in zip(equation.outvars, [*loop.carry_inputs, *loop.rows], strict=True):
            if inner.varies(var):
                plan.batched.add(result)
            elif (place := inner.place_of(var)) is not None:
                plan.shared[result] = place

    def _inner(self, loop: Loop, plan: Plan, integers: Integers, is_ragged: bool) -> Plan:
        known = len(self.accesses)
        constants = [*zip(loop.constant_inputs, loop.constants, strict=True)]
        carries = [*zip(loop.carry_inputs, loop.carries, strict=True)]
        shared = {
            v: place for v, x in constants + carries if (place := plan.place_of(x)) is not None
        }
        # What is known of an index fails on a trip that has ended, which would shift a sweep.
        steady = {} if is_ragged else plan.steps
        steps = {var: steady[x] for var, x in constants if plan.varies(x) and x in steady}
        batched = {var for var, x in constants if plan.varies(x) and var not in steps}
        batched |= {var for var, x in carries if is_ragged or plan.varies(x)}
        while True:
            inner = Plan(set(batched), dict(steps), dict(shared), is_ragged=is_ragged)
            self._walk(loop.body, inner, integers.in_body(loop))
            ends = zip(loop.carry_inputs, loop.carry_outputs, strict=True)
            if (varying := {old for old, new in ends if inner.varies(new)}) <= batched:
                break
            batched |= varying
            del self.accesses[known:]
        _keep_their_places(inner, loop)
        return inner

    def _may_meet(self, write: _Access, other: _Access) -> bool:
        """Whether two different trips may touch one item."""
        axes = zip(write.starts, write.shape, other.starts, other.shape, strict=True)
        for start, size, other_start, other_size in axes:
            low, high = self._gap(other_start, start)
            if low >= size or high <= -other_size:
                return False
            step = start.terms.get(self.index, 0)
            if step and step == other_start.terms.get(self.index):
                moved = Sum(0, {self.index: step})
                low, high = self._gap(other_start - moved, start - moved)
                if low + abs(step) >= size and high - abs(step) <= -other_size:
                    return False
        return True

    def _gap(self, this: Sum, that: Sum) -> tuple[int, int]:
        """The bounds of `this - that`, where the two agree only on what is outside the loop."""
        mine, yours = (
            Sum(0, {u: n for u, n in start.terms.items() if u.depth >= self.index.depth})
            for start in (this, that)
        )
        outside = (this - mine) - (that - yours)
        return outside.low + mine.low - yours.high, outside.high + mine.high - yours.low


def _unshare(plan: Plan, atoms: Sequence[Atom]) -> None:
    """These are used whole."""
    if places := [place for place in map(plan.place_of, atoms) if place is not None]:
        raise _Serial(*places)


def _keep_their_places(plan: Plan, loop: Loop) -> None:
    _unshare(plan, loop.rows)
    for old, new in zip(loop.carry_inputs, loop.carry_outputs, strict=True):
        if plan.place_of(old) != plan.place_of(new):
            _unshare(plan, [old, new])
