"""What a running program asks the host to do: print, log, warn, or report an exception."""

import functools
import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Advice, Reason, Refusal, current_site, with_traceback
from dy2st.host.codegen import compile_action
from dy2st.host.expressions import Code, Source, arrays_of, sources_of
from dy2st.ir import interrupts, widths
from dy2st.ir.jax_compat import Tracer, below_autodiff, owner_of, runs_now
from dy2st.ir.placement import cpu_device
from dy2st.ir.primitives.host_call import Counted, call_on_host
from dy2st.staging.exits import Exit, Raised, Redo
from dy2st.staging.forms import FormBuilder
from dy2st.staging.trace import Trace, all_of
from dy2st.staging.trips import ExactPerTrip
from dy2st.state.adapters import adapter_for
from dy2st.state.journal import Snapshot
from dy2st.state.provenance import describe
from dy2st.state.walk import copied, parts_of
from dy2st.values.deferred import Deferred
from dy2st.values.operations import active
from dy2st.values.protocol import Contents
from dy2st.values.scalars import FreeSize, as_number

TOKEN = Source("token", Code("token"), "the call's number")


@dataclass(eq=False)
class Call:
    """One run of a program that has effects. The program is given its `token` to find it again."""

    values: dict[str, Any]
    """The outside values that its effects use, such as a logger."""
    token: Any = None
    transfers: AbstractContextManager[None] | None = None
    """Lifts `jax.transfer_guard`, which would stop the token and that of JAX itself."""
    error: BaseException | None = None
    is_waiting: bool = True
    reached: int = 0
    """How many effects the program has come to."""
    repeated: int = 0
    """How many of them an earlier attempt at the same call has run already."""
    held: list[Callable[[], None]] | None = None
    """Effects that wait, as Python may yet have to redo the call and would repeat them."""
    started: float = field(default_factory=time.monotonic)

    def act(self, effect: Callable[[], None]) -> None:
        if self.held is None:
            return effect()
        self.held.append(effect)
        if time.monotonic() - self.started > _MAX_HOLD_SECONDS:
            self.release()

    def release(self) -> None:
        effects, self.held = self.held or [], None
        for effect in effects:
            effect()


_MAX_HOLD_SECONDS = 2.0
"""After this a long run shows its progress, and so can no longer be redone."""
_calls: dict[int, Call] = {}
_tokens = itertools.count(1)
effects_reached: ContextVar[int] = ContextVar("dy2st_effects_reached", default=0)
effects_to_skip: ContextVar[int] = ContextVar("dy2st_effects_to_skip", default=0)


def begin_call(values: dict[str, Any], may_be_redone: bool) -> Call:
    call = Call(values, np.int32(next(_tokens) % 2**31), repeated=effects_to_skip.get())
    call.held = [] if may_be_redone and runs_now() and not call.repeated else None
    _calls[int(call.token)] = call
    if jax.transfer_guard_host_to_device.value not in (None, "allow"):
        call.transfers = jax.transfer_guard_host_to_device("allow")
        call.transfers.__enter__()
    return call


def start_again(token: int) -> None:
    """The call's program is about to run once more, and must not repeat its effects."""
    call = _calls[int(token)]
    call.repeated, call.reached = max(call.repeated, call.reached), 0


def end_call(call: Call, runs_later: bool, is_redone: bool) -> None:
    """Wait for the call's effects. Under a caller's `jit` they run later, any number of times."""
    if call.transfers:
        call.transfers.__exit__(None, None, None)
    try:
        jax.effects_barrier()
    finally:
        call.is_waiting = False
        effects_reached.set(call.reached - (call.error is not None))
        if not (runs_later and call.values):
            del _calls[int(call.token)]
    if call.held is not None and (is_redone or isinstance(call.error, Redo)):
        effects_reached.set(0)
    else:
        call.release()
    if call.error:
        raise call.error


def frozen(trace: Trace, value: object) -> Any:
    """A copy of `value` as it is now, for the host to look at later."""
    journal = trace.journal

    def read(value: object) -> Contents | None:
        if (
            isinstance(value, Deferred)
            or _shows_only_identity(trace, value)
            or not adapter_for(value)
        ):
            return None
        if hasattr(type(value), "__del__"):  # The host's copy would be finalized.
            raise Refusal(Reason.UNSUPPORTED, f"showing {describe(value)}, which has a finalizer,")
        journal.check(value)
        journal.need_original(value, "it shows one of the objects that it goes through")
        journal.last_read[id(value)] = journal.now()
        trace.shadows.guard_keys(value)
        trace.key_orders.need(value)
        return parts_of(value)

    def leaf(value: Any) -> object:
        if isinstance(value, ExactPerTrip):
            return value.deferred()
        if isinstance(value, FreeSize):
            return as_number(jnp.asarray(value.size), int)
        has_gradient = isinstance(value, Tracer) and below_autodiff(
            owner_of(value)
        ) is not owner_of(value)
        return jax.lax.stop_gradient(value) if has_gradient else value

    return copied(value, leaf, read, journal.register)


def _shows_only_identity(trace: Trace, value: Any) -> bool:
    cls: Any = type(value)
    has_text = cls.__repr__ is not object.__repr__ or cls.__str__ is not object.__str__
    return trace.shadows.is_outside(value) and (callable(value) or not has_text)


def stage_effect(
    trace: Trace, function: Callable[..., Any], *args: Any, may_repeat: bool = False
) -> None:
    """Have the host run `function(*args)` at this point of each run.

    If it `may_repeat`, it runs at once, and again if the call has to be made again.
    """
    if trace.options.dropped_effects is not None:
        trace.options.dropped_effects.append(current_site())
        return
    if trace.options.is_piece and not trace.is_in_loop():  # A callback costs more than a cut.
        raise Refusal(Reason.UNSUPPORTED, "an effect between compiled pieces")
    action = Deferred(function, [frozen(trace, arg) for arg in args])
    _stage(trace, action, None, trace.reached(), may_repeat)


def stage_raise(trace: Trace, exit: Exit) -> None:
    """Report a pending exception that cannot travel through the outputs of a library's trace."""
    assert isinstance(exit.kind, Raised)
    sites = exit.kind.traceback

    def throw(error: BaseException) -> None:
        raise with_traceback(error, sites)

    trace.notes.raises_by_callback = True
    _stage(trace, Deferred(throw, [exit.value]), exit.state, all_of([trace.reached(), exit.taken]))


def _stage(
    trace: Trace, action: Deferred, state: Snapshot | None, mask: Any, may_repeat: bool = False
) -> None:
    if cpu_device() is None:  # JAX hands a callback its operands as arrays on the CPU.
        subject = "calling the host without JAX's CPU back end"
        raise Refusal(Reason.UNSUPPORTED, subject, None, Advice.NO_CPU)
    forms = FormBuilder(trace, state)
    forms.only_shows = True
    form = forms.of(action)
    arrays, sources = arrays_of([form]), sources_of([form])
    host_code = compile_action(form, arrays, sources)
    trace.notes.host_sources |= dict.fromkeys(sources)
    trace.budget.operations += 1

    are_weak = [a.weak_type and not a.shape and not widths.is_narrowed(a.dtype) for a in arrays]

    def run(token: Any, *arrays: Any) -> None:
        call = _calls.get(int(token)) or Call({}, is_waiting=False)
        reset = active.set(None)
        try:
            call.reached += not (call.error or may_repeat)
            if not call.error and (may_repeat or call.reached > call.repeated):
                # A callback's operands lose their weak type, which `repr` shows.
                pairs = zip(arrays, are_weak, strict=True)
                operands = [jax.device_put(a.item()) if weak else a for a, weak in pairs]
                effect = functools.partial(host_code, call.values, *operands)
                if state or may_repeat:  # An exception has a state, and cannot wait.
                    effect()
                else:
                    call.act(effect)
        except BaseException as error:
            if not call.is_waiting or interrupts.is_interrupted():
                raise
            call.error = error  # Raised here, it would lose its type on the way through XLA.
        finally:
            active.reset(reset)

    token = trace.shadows.input(TOKEN, np.int32(0))
    mask = jnp.asarray(True) if mask is None else mask
    call_on_host(Counted(run), mask, [token, *arrays], trace.options.order)
