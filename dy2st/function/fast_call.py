"""The straight-line Python of a warm call: check the guards, gather the arrays, run the program,
store the writes and build the result. Outside values appear in it only as named constants."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.errors import Site, with_traceback
from dy2st.function import writes
from dy2st.ir.jax_compat import Tracer, is_eager
from dy2st.ir.primitives.host_call import Order, call_on_host
from dy2st.staging.emitter import Emitter
from dy2st.staging.exits import Exit, Raised
from dy2st.staging.tails import Overflow
from dy2st.staging.trace import Trace
from dy2st.state.reads import Aspect, Guard, Source
from dy2st.state.stand_ins import Marker

MISS = Marker("MISS")
"""What a fast call returns, before it has done anything, if a guard fails."""

Step = Source | Guard
FastCall = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_VARIABLE = re.compile(r"\bv\d+\b")


@dataclass
class Epilogue:
    """What happens on the host after the program has run."""

    outputs: dict[int, tuple[str, Any]] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    """The labels of what it changes."""

    @property
    def tracers(self) -> list[Any]:
        return [tracer for _, tracer in self.outputs.values()]


def build_epilogue(
    trace: Trace, exits: list[Exit], forwarded: dict[int, Source], site: Site | None
) -> Epilogue:
    epilogue, quote = Epilogue(), trace.shadows.reads.quote
    *pending, last = exits

    def ending(exit: Exit) -> list[str]:
        if isinstance(exit.value, Overflow) and isinstance(exit.kind, Raised):
            return [f"raise {quote(Overflow)}({trace.capacity})"]
        emitter = Emitter(trace, epilogue.outputs, exit.state)
        emitter.forwarded = forwarded
        result, changes = emitter.emit(exit.value), writes.writes_of(trace, emitter)
        epilogue.writes += [change.label for change in changes]
        lines = [*emitter.lines, f"result = {result}"]
        lines += [f"w{index} = {change.value}" for index, change in enumerate(changes)]
        if changes:
            check = quote(functools.partial(writes.check_no_leak, site, [c.label for c in changes]))
            holders = ", ".join(change.holder for change in changes)
            values = ", ".join(f"w{index}" for index in range(len(changes)))
            lines.append(f"if not {quote(is_eager)}(): {check}([{holders}], [{values}])")
        lines += [change.statement.format(f"w{index}") for index, change in enumerate(changes)]
        if isinstance(exit.kind, Raised):
            return [*lines, f"raise {quote(with_traceback)}(result, {quote(exit.kind.traceback)})"]
        return [*lines, "return result"]

    def deferred(code: int, exit: Exit, name: str) -> list[str]:
        """Under a caller's `jit` or `vmap`, the exception is raised by a callback."""
        assert isinstance(exit.kind, Raised)
        emitter = Emitter(trace, {}, exit.state)
        error = emitter.emit(exit.value)
        inner = [name for name, _ in emitter.outputs.values()]
        outer = Emitter(trace, epilogue.outputs)
        arrays = ", ".join(outer.array(tracer) for _, tracer in emitter.outputs.values())
        body = [
            *emitter.lines,
            f"raise {quote(with_traceback)}({error}, {quote(exit.kind.traceback)})",
        ]
        call = f"{quote(call_on_host)}(throw, {name} == {code}, [{arrays}], {quote(Order.NONE)})"
        return [f"def throw({', '.join(inner)}):", *_indented(body), call]

    if pending:
        codes = [jnp.where(exit.taken, code, 0) for code, exit in enumerate(pending, 1)]
        name = Emitter(trace, epilogue.outputs).array(functools.reduce(jnp.add, codes))
        later = [line for code, e in enumerate(pending, 1) for line in deferred(code, e, name)]
        epilogue.lines += [f"if isinstance({name}, {quote(Tracer)}):", *_indented(later)]
        epilogue.lines.append(f"elif code := int({quote(np.asarray)}({name})):")
        for code, exit in enumerate(pending, 1):
            epilogue.lines += _indented([f"if code == {code}:", *_indented(ending(exit))])
    epilogue.lines += ending(last)
    return epilogue


def compile_call(steps: Iterable[Step], body: list[str], constants: dict[str, Any]) -> FastCall:
    needed, checks = set(_VARIABLE.findall("\n".join(body))), []
    for step in reversed(list(steps)):
        if isinstance(step, Guard):
            checks.append(f"if not ({step.code}): return MISS")
        elif step.name in needed:
            checks.append(f"{step.name} = {step.code}")
        else:
            continue
        needed.update(_VARIABLE.findall(step.code))
    lines = ["try:", *_indented(checks[::-1] or ["pass"]), "except Exception:", "    return MISS"]
    text = "\n".join(["def fast_call(target, args, kwargs):", *_indented([*lines, *body])])
    constants["MISS"] = MISS
    made: dict[str, FastCall] = {}
    exec(compile(text, "<dy2st>", "exec"), constants, made)
    return made["fast_call"]


def failed_guards(
    steps: Iterable[Step], constants: dict[str, Any], variables: dict[str, Any]
) -> list[Guard]:
    """Check the guards one by one."""
    failed = []
    for step in steps:
        try:
            value = eval(step.code, constants, variables)
        except NameError:
            continue  # It depends on a step that has failed already.
        except Exception:
            failed.append(Guard(step.code, step.label, Aspect.MISSING))
            continue
        if isinstance(step, Source):
            variables[step.name] = value
        elif not value:
            failed.append(step)
    return failed


def root_of(source: Source, by_name: dict[str, Source]) -> Source:
    """The argument or global through which an outside value was reached."""
    while parent := _VARIABLE.search(source.code):
        source = by_name[parent.group()]
    return source


def has_type(value: Any, expected: Any) -> bool:
    found = jax.typeof(value)
    fields = ("shape", "dtype", "weak_type")
    is_alike = all(getattr(found, name) == getattr(expected, name) for name in fields)
    return is_alike and tuple(found.sharding.spec) == tuple(expected.sharding.spec)


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]
