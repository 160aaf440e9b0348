"""What a running program asks the host to do: print, log, warn, or report an exception."""

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Reason, Refusal, current_site, with_traceback
from dy2st.ir.jax_compat import Tracer, below_autodiff, is_free, owner_of
from dy2st.ir.primitives.host_call import call_on_host
from dy2st.staging.emitter import Emitter, compile_host_code
from dy2st.staging.exits import Exit, Raised
from dy2st.staging.trace import PYTHON, Trace, active, all_of
from dy2st.staging.trips import TripValue
from dy2st.state.adapters import adapter_for
from dy2st.state.journal import Snapshot
from dy2st.state.reads import Source
from dy2st.state.stand_ins import Deferred, force

TOKEN = Source("token", "", "the call's number")


@dataclass(eq=False)
class Call:
    """One run of a program that has effects. The program is given its `token` to find it again."""

    values: dict[str, Any]
    """The outside values that its effects use, such as a logger."""
    token: Any = None
    error: BaseException | None = None
    is_waiting: bool = True
    reached: int = 0
    """How many effects the program has come to."""
    repeated: int = 0
    """How many of them an earlier attempt at the same call has run already."""


_calls: dict[int, Call] = {}
_tokens = itertools.count(1)
effects_reached: ContextVar[int] = ContextVar("dy2st_effects_reached", default=0)
effects_to_skip: ContextVar[int] = ContextVar("dy2st_effects_to_skip", default=0)


def begin_call(values: dict[str, Any]) -> Call:
    call = Call(values, np.int32(next(_tokens) % 2**31), repeated=effects_to_skip.get())
    _calls[int(call.token)] = call
    return call


def end_call(call: Call, runs_later: bool) -> None:
    """Wait for the call's effects. Under a caller's `jit` they run later, any number of times."""
    try:
        jax.effects_barrier()
    finally:
        call.is_waiting = False
        effects_reached.set(call.reached - (call.error is not None))
        if not (runs_later and call.values):
            del _calls[int(call.token)]
    if call.error:
        raise call.error


def frozen(trace: Trace, value: Any, made: dict[int, Any] | None = None) -> Any:
    """A copy of `value` as it is now, for the host to look at later."""
    made = {} if made is None else made
    value = force(value)
    if isinstance(value, TripValue):
        return value.deferred()
    if is_free(value):
        return trace.with_flavour(jnp.asarray(value), PYTHON)
    if isinstance(value, Tracer):
        if id(value) in trace.exact_values:
            return trace.exact_values[id(value)][1]
        jax_trace = owner_of(value)
        if below_autodiff(jax_trace) is jax_trace:
            return value
        return trace.with_flavour(jax.lax.stop_gradient(value), trace.flavour(value))
    adapter = adapter_for(value)
    if not adapter or isinstance(value, Deferred) or _shows_only_identity(trace, value):
        return value
    if id(value) not in made:
        trace.journal.check(value)
        trace.journal.last_read[id(value)] = trace.journal.now()
        trace.shadows.guard_keys(value)
        if adapter.mutable:
            made[id(value)] = adapter.create(adapter.layout(value), {})
            trace.journal.register(made[id(value)])
        parts = {key: frozen(trace, part, made) for key, part in adapter.read(value).items()}
        if not adapter.mutable:
            return adapter.create(adapter.layout(value), parts)
        adapter.write(made[id(value)], parts)
    return made[id(value)]


def _shows_only_identity(trace: Trace, value: Any) -> bool:
    cls: Any = type(value)
    has_text = cls.__repr__ is not object.__repr__ or cls.__str__ is not object.__str__
    return trace.shadows.is_outside(value) and (callable(value) or not has_text)


def stage_effect(trace: Trace, function: Callable[..., Any], *args: Any) -> None:
    """Have the host run `function(*args)` at this point of each run."""
    if trace.dropped_effects is not None:
        trace.dropped_effects.append(current_site())
        return
    if trace.is_piece and not trace.is_in_loop():  # A callback costs more than a cut.
        raise Refusal(Reason.UNSUPPORTED, "an effect between compiled pieces")
    action = Deferred(function, [frozen(trace, arg) for arg in args])
    _stage(trace, action, None, trace.reached())


def stage_raise(trace: Trace, exit: Exit) -> None:
    """Report a pending exception that cannot travel through the outputs of a library's trace."""
    assert isinstance(exit.kind, Raised)
    sites = exit.kind.traceback

    def throw(error: BaseException) -> None:
        raise with_traceback(error, sites)

    trace.raises_by_callback = True
    _stage(trace, Deferred(throw, [exit.value]), exit.state, all_of([trace.reached(), exit.taken]))


def _stage(trace: Trace, action: Deferred, state: Snapshot | None, mask: Any) -> None:
    emitter = Emitter(trace, {}, state)
    result = emitter.emit(action)
    names, arrays = zip(*emitter.outputs.values(), strict=True) if emitter.outputs else ((), ())
    lines = [f"{name} = values[{name!r}]" for name in emitter.sources] + [*emitter.lines, result]
    host_code = compile_host_code(trace, ", ".join(["values", *names]), lines)
    trace.host_sources |= emitter.sources
    trace.operations += 1

    are_weak = [array.weak_type and not array.shape for array in arrays]

    def run(token: Any, *arrays: Any) -> None:
        call = _calls.get(int(token)) or Call({}, is_waiting=False)
        reset = active.set(None)
        try:
            call.reached += not call.error
            if not call.error and call.reached > call.repeated:
                # A callback's operands lose their weak type, which `repr` shows.
                pairs = zip(arrays, are_weak, strict=True)
                host_code(
                    call.values, *(jax.device_put(a.item()) if weak else a for a, weak in pairs)
                )
        except BaseException as error:
            if not call.is_waiting:
                raise
            call.error = error  # Raised here, it would lose its type on the way through XLA.
        finally:
            active.reset(reset)

    token = trace.shadows.input(TOKEN, np.int32(0))
    call_on_host(run, jnp.asarray(True) if mask is None else mask, [token, *arrays], trace.order)
