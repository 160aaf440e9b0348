"""Staging branches, and the places where their paths meet again."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.ir import control, paths
from dy2st.ir.arrays import cast
from dy2st.staging.bounded_lists import Overflow
from dy2st.staging.exits import NORMAL, Block, Exit, Jump, Raised
from dy2st.staging.inner_gradients import before_choosing
from dy2st.staging.merge import Merge, Values
from dy2st.staging.plans import Computed, resolve
from dy2st.staging.promotions import splitting
from dy2st.staging.regions import Traced, trace_region
from dy2st.staging.trace import Trace, all_of
from dy2st.staging.trips import Axis, ExactPerTrip, apply_exactly
from dy2st.state.journal import Snapshot
from dy2st.state.provenance import describe
from dy2st.values.choices import Choice
from dy2st.values.plain import PLAIN

MAX_GUARDS = 500
_MAX_NESTED_GUARDS = 24


def branch(
    trace: Trace, test: Any, then: Block, orelse: Block, dead: Collection[int] = ()
) -> Jump | None:
    """Stage an `if`. `test` is a traced boolean or a `ExactPerTrip`."""
    since, holds = trace.journal.now(), resolve(test, {})
    if isinstance(test, ExactPerTrip):
        test.axes[0].tests.append(test)
    arms = [
        trace_region(trace, orelse, entered=lambda: ~holds, dead=dead),
        trace_region(trace, then, entered=lambda: holds, dead=dead),
    ]
    if not isinstance(test, ExactPerTrip):
        return _join(trace, holds, arms, since, dead)

    def on_host(values: Values) -> Any:
        operands = [values.get(arm.exits[-1], arm) for arm in arms]
        samples = [v.sample if isinstance(v, ExactPerTrip) else v for v in operands]
        if len(values) == 2 and type(samples[0]) is type(samples[1]) and type(samples[0]) in PLAIN:
            return apply_exactly(_either, [test, *operands])
        return None

    axis, choices = test.axes[0], test.axes[0].choices
    jump = _join(trace, holds, arms, since, dead, axis, on_host, test)
    if axis.choices > choices or pending_jumps(trace, since):  # A jump's paths meet later.
        axis.period = math.lcm(axis.period, test.period())
    return jump


def _either(test: bool, if_false: Any, if_true: Any) -> Any:
    return if_true if test else if_false


def branch_value(
    trace: Trace, test: Any, then: Callable[[], Any], orelse: Callable[[], Any]
) -> Any:
    jump = branch(trace, test, lambda: Jump(NORMAL, then()), lambda: Jump(NORMAL, orelse()))
    return jump.value if jump else None


def pick(trace: Trace, test: Any, if_true: object, if_false: object) -> Any:
    """`branch_value` for a traced test and values that are there already, so with no arms."""
    since = trace.journal.now()
    exits = [
        Exit(NORMAL, if_true, Snapshot(since), test),
        Exit(NORMAL, if_false, Snapshot(since)),
    ]
    return _selected(trace, Merge(trace, exits, since, lambda _: ()), exits)


def _selected(trace: Trace, merge: Merge, exits: list[Exit]) -> Any:
    before_choosing(merge.slots.values())
    outputs = {key: slot.pick(exits, {}) for key, slot in merge.slots.items()}
    return merge.plans[NORMAL].install(trace, outputs)


def as_one_graph(trace: Trace, compute: Callable[[], Any]) -> Any:
    """Trace all of `compute` before any of it reaches the transformation that is under way."""
    since = trace.journal.now()
    arm = trace_region(trace, lambda: Jump(NORMAL, compute()))
    jump = _join(trace, jnp.zeros((), np.int32), [arm], since, ())
    return jump.value if jump else None


def raise_if(trace: Trace, test: Any, error: Callable[[], BaseException]) -> None:
    def throw() -> None:
        try:
            raise error()
        except Exception as made:  # `error` may raise it itself.
            trace.errors.intended[id(made)] = made
            raise

    branch(trace, test, throw, lambda: None)


def split(trace: Trace, choice: Choice, use: Callable[[Any], Any]) -> Any:
    """Apply `use` to whichever option `choice` turns out to be."""
    jump = on_each_option(trace, choice, lambda option: Jump(NORMAL, use(option)))
    return jump.value if jump else None


def on_each_option(trace: Trace, choice: Choice, run: Callable[[Any], Jump | None]) -> Jump | None:
    """The same for a block, which may jump."""
    since = trace.journal.now()

    def arm(index: int) -> Traced:
        option = choice.options[index]
        return trace_region(trace, lambda: run(option), entered=lambda: choice.tag == index)

    with splitting(trace, choice):
        arms = [arm(index) for index in range(len(choice.options))]
    return _join(trace, choice.tag, arms, since, ())


def unless_exited(trace: Trace, since: int, block: Block) -> Jump | None:
    """Run `block`, in a `cond` that skips it if a jump parked after `since` is taken."""
    jumped = pending_jumps(trace, since)
    if not jumped:
        return block()
    skip = functools.reduce(lax.bitwise_or, [exit.taken for exit in jumped])
    trace.unpark(jumped)
    arms = [trace_region(trace, block, entered=lambda: ~skip), Traced(jumped)]
    axes = {exit.axis for exit in jumped}
    return _join(trace, skip, arms, since, (), None if None in axes else axes.pop())


def pending_jumps(trace: Trace, since: int) -> list[Exit]:
    # What follows a possible `raise` is just computed: only its effects need masking.
    return [exit for exit in trace.parked_since(since) if not isinstance(exit.kind, Raised)]


def run_steps(trace: Trace, steps: Iterator[Block]) -> Jump | None:
    """Run blocks in turn until one jumps. Nested guards skip all that is left with one test."""
    since, guards = trace.journal.now(), itertools.count()

    def run_from(first: Block | None, depth: int) -> Jump | None:
        step = first or next(steps, None)
        while step:
            if pending_jumps(trace, since):
                if next(guards) > MAX_GUARDS:
                    raise Refusal(Reason.TOO_LARGE, "the length of an unrolled loop that may stop")
                if depth < _MAX_NESTED_GUARDS:
                    return unless_exited(trace, since, functools.partial(run_from, step, depth + 1))
            if jump := unless_exited(trace, since, step):
                return jump
            step = next(steps, None)
        return None

    return run_from(None, 0)


def land(
    trace: Trace, block: Block, kind: Hashable, dead: Collection[int] = (), since: int | None = None
) -> Jump | None:
    """Run `block`, at whose end the paths that jumped with `kind` rejoin."""
    start = trace.journal.now()
    try:
        jump = block()
    except BaseException as error:
        if not any(exit.kind == kind for exit in trace.parked_since(start)):
            raise
        jump = trace.errors.as_jump(error)
    jump = jump or Jump(NORMAL)
    arrivals = [exit for exit in trace.parked_since(start) if exit.kind == kind]
    if not arrivals:
        return trace.resume(NORMAL if jump.kind == kind else jump.kind, jump.value)
    last = Exit(jump.kind, jump.value, Snapshot(trace.journal.now()))
    return meet(trace, arrivals, last, jump.kind in (kind, NORMAL), since or start, dead)


def meet(
    trace: Trace, arrivals: list[Exit], last: Exit, joins: bool, since: int, dead: Collection[int]
) -> Jump | None:
    """Go on along pending exits. The path being traced, `last`, joins them or else is parked."""
    axes = {exit.axis for exit in arrivals}
    if not joins:
        last.taken, last.axis = trace.region.alive, None if None in axes else next(iter(axes))
        trace.park(last)
    trace.unpark(arrivals)
    exits = [*arrivals, last] if joins else arrivals
    for exit in exits:
        exit.kind = NORMAL
    merge = Merge(trace, exits, since, lambda _: dead)
    for axis in axes - {None} if merge.plans[NORMAL].inexact else ():
        _mark_inexact(axis, merge)
    value = _selected(trace, merge, exits)
    _spoil_iterators(trace, exits)
    return trace.resume(NORMAL, value)


def _mark_inexact(axis: Axis, merge: Merge) -> None:
    axis.inexact = True
    axis.is_promoted |= any(plan.is_promoted for plan in merge.plans.values())
    axis.choices += any(plan.has_choice() for plan in merge.plans.values())


def _spoil_iterators(trace: Trace, exits: list[Exit]) -> None:
    for exit in exits:
        for iterator in exit.advanced.values():
            trace.journal.spoil(iterator, Refusal(Reason.ITERATOR, describe(iterator)))


def _join(
    trace: Trace,
    index: Any,
    arms: list[Traced],
    since: int,
    dead: Collection[int],
    axis: Axis | None = None,
    on_host: Callable[[Values], Any] | None = None,
    test: ExactPerTrip | None = None,
) -> Jump | None:
    exits = [exit for arm in arms for exit in arm.exits]
    merge = Merge(trace, exits, since, lambda _: dead, on_host)
    before_choosing(merge.slots.values())
    if axis and any(plan.inexact for plan in merge.plans.values()):
        _mark_inexact(axis, merge)
    parked = [kind for kind in merge.groups if kind != main_kind(merge.groups)]
    flags = {kind: _flag_from_index(index, arms, kind) for kind in parked}
    computed = [kind for kind in parked if flags[kind] is None]

    def run(arm: Traced) -> list[Any]:
        replayed = arm.replay()
        values = [slot.pick(arm.exits, replayed) for slot in merge.slots.values()]
        return values + [takes(arm.exits, kind, replayed) for kind in computed]

    is_needed = merge.slots or computed or _has_effects(arms)
    functions = [functools.partial(run, arm) for arm in arms]
    repeats = trace.budget.unrolled if any(arm.computes for arm in arms) else 1
    outputs = control.switch(index, functions, repeats) if is_needed else []
    if test is not None and len(exits) == 2:
        for slot, output in zip(merge.slots.values(), outputs, strict=False):
            formula = Computed(np.where, (test, *map(slot.values.get, reversed(exits))))
            trace.merges.formulas[id(output)] = output, formula
    flags.update(zip(computed, outputs[len(merge.slots) :], strict=True))
    axes = {
        kind: axis if all(e.axis or e.taken is None for e in group) else None
        for kind, group in merge.groups.items()
    }
    return deliver(trace, merge, dict(zip(merge.slots, outputs, strict=False)), flags, axes)


def _has_effects(arms: list[Traced]) -> bool:
    return any(arm.graph and arm.graph.jaxpr.effects for arm in arms)


def _flag_from_index(index: Any, arms: Sequence[Traced], kind: Hashable) -> Any:
    """Whether an exit of this kind is taken, if the choice of arm alone decides that."""
    if any(len({exit.kind == kind for exit in arm.exits}) > 1 for arm in arms):
        return None
    table = [arm.exits[0].kind == kind for arm in arms]
    if index.dtype == bool:
        return index if table[1] else lax.bitwise_not(index)
    return jnp.asarray(table)[index]


def takes(exits: list[Exit], kind: Hashable, replayed: Mapping[int, Any]) -> Any:
    """Whether the one of `exits` that is taken is of this kind."""
    return takes_one_of(exits, [exit for exit in exits if exit.kind == kind], replayed)


def takes_one_of(exits: list[Exit], wanted: list[Exit], replayed: Mapping[int, Any]) -> Any:
    is_default = exits[-1] in wanted
    flags = [resolve(e.taken, replayed) for e in exits[:-1] if (e in wanted) != is_default]
    if not flags:
        return cast(is_default, np.dtype(bool), weak=False)
    any_taken = functools.reduce(lax.bitwise_or, flags)
    return lax.bitwise_not(any_taken) if is_default else any_taken


def main_kind(kinds: Collection[Hashable]) -> Hashable:
    """The path along which tracing goes on."""
    return min(kinds, key=lambda kind: (kind is not NORMAL, isinstance(kind, Raised)))


def deliver(
    trace: Trace,
    merge: Merge,
    outputs: Mapping[Hashable, Any],
    flags: Mapping[Hashable, Any],
    axes: Mapping[Hashable, Axis | None],
) -> Jump | None:
    """After a `lax` call, park each kind of exit in `flags` and go on along the main one."""
    main = main_kind(axes)
    alive = trace.region.alive
    for kind, flag in flags.items():
        changes, value = merge.plans[kind].build(trace, outputs)
        state = Snapshot(trace.journal.now(), {id(obj): (obj, new) for obj, new in changes})
        advanced = {k: it for exit in merge.groups[kind] for k, it in exit.advanced.items()}
        taken = all_of([alive, flag])
        if isinstance(kind, Raised) and kind.type is not Overflow:
            taken = paths.raising(taken)
        trace.park(Exit(kind, value, state, taken, axes[kind], advanced=advanced))
    value = merge.plans[main].install(trace, outputs)
    _spoil_iterators(trace, merge.groups[main])
    return trace.resume(main, value)


def for_each_option(trace: Trace, operands: Sequence[object], use: Callable[..., Any]) -> Any:
    """Call `use(*operands)` for each option of the first operand that is a `Choice`."""
    index, choice = next((i, v) for i, v in enumerate(operands) if isinstance(v, Choice))
    before, after = operands[:index], operands[index + 1 :]
    return split(trace, choice, lambda option: use(*before, option, *after))
