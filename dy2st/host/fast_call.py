"""The straight-line Python of a warm call: check the guards, gather the arrays, run the program,
store the writes and build the result."""

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dy2st.errors import with_traceback
from dy2st.host.codegen import Namespace, Writer, indented, output_names
from dy2st.host.endings import Ending, Epilogue
from dy2st.host.expressions import Aspect, Code, Guard, Source, Step, arrays_of, sources_of
from dy2st.host.numbers import PLAIN_TYPES
from dy2st.ir.arrays import item_of
from dy2st.ir.jax_compat import Tracer, is_eager
from dy2st.ir.primitives.host_call import Order, call_on_host


class Miss(enum.Enum):
    """What a fast call returns, before it has done anything, if a guard fails."""

    MISS = enum.auto()


MISS = Miss.MISS
FastCall = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def compile_call(
    namespace: Namespace, steps: Sequence[Step], body: list[str], used: Iterable[Source]
) -> FastCall:
    """A function that checks the guards, reads the `used` sources and runs `body`."""
    checks = _checks(namespace, steps, used)
    lines = ["try:", *indented(checks or ["pass"]), "except Exception:", "    return MISS"]
    namespace.constants["MISS"] = MISS
    return namespace.define("fast_call", ["target", "args", "kwargs"], [*lines, *body])


def _checks(namespace: Namespace, steps: Sequence[Step], used: Iterable[Source]) -> list[str]:
    """A value that only the next step reads gets no variable, of which each has its cost."""
    readers, backwards = Counter(used), list[Step]()
    for step in reversed(steps):
        if isinstance(step, Guard) or readers[step]:
            backwards.append(step)
            readers.update(sources_of([step.code]))
    lines, writer, kept = [], Writer(namespace), backwards[::-1]
    for step, following in itertools.zip_longest(kept, kept[1:]):
        text = writer.text(step.code)
        if isinstance(step, Guard):
            lines.append(f"if not ({text}): return MISS")
        elif following and readers[step] == 1 and _starts_with(following.code, step):
            writer.spelled_out[step] = f"({text})"
        else:
            lines.append(f"{step.name} = {text}")
    return lines


def _starts_with(code: Code, source: Source) -> bool:
    """Whether it evaluates the source before all else, and only then."""
    is_first = code.template.startswith(("{}", "type({})")) and code.operands[0] is source
    return is_first and source not in sources_of(code.operands[1:])


def failed_guards(
    namespace: Namespace, steps: Iterable[Step], variables: dict[str, object]
) -> list[Guard]:
    """Check the guards one by one. `variables` holds the fast call's parameters."""
    failed, text = [], Writer(namespace).text
    for step in steps:
        try:
            value = eval(text(step.code), namespace.constants, variables)
            holds = isinstance(step, Source) or bool(value)
        except NameError:
            continue  # It depends on a step that has failed already.
        except Exception:
            failed.append(Guard(step.code, step.label, Aspect.MISSING))
            continue
        if isinstance(step, Source):
            variables[step.name] = value
        elif not holds:
            failed.append(
                _after_another_type(step, variables) if step.aspect is Aspect.TYPE else step
            )
    return failed


def _after_another_type(guard: Guard, variables: dict[str, object]) -> Guard:
    """Later guards were written for the old type, and must not be put to, say, an array."""
    for source in sources_of([guard.code]):
        if type(value := variables.get(source.name)) in PLAIN_TYPES:  # An earlier call's result.
            return Guard(guard.code, guard.label, Aspect.NUMBER)
        if not isinstance(value, int | float | np.number):
            variables.pop(source.name, None)
    return guard


def epilogue_lines(namespace: Namespace, epilogue: Epilogue, may_redo: bool) -> list[str]:
    """What follows the program's run, whose outputs are the variables `o0`, `o1`, ..."""
    outputs, quote = output_names(epilogue.arrays()), namespace.quote

    def finish(ending: Ending) -> list[str]:
        writer, writes = Writer(namespace, outputs), ending.writes
        if ending.doubt and may_redo:
            return [f"raise {writer.text(ending.doubt)}"]
        values = [f"w{index}" for index in range(len(writes))]
        forms = zip(["result", *values], [ending.result, *(w.value for w in writes)], strict=True)
        lines = [f"{name} = {writer.text(form)}" for name, form in forms]
        if writes:
            holders = ", ".join(writer.text(write.holder) for write in writes)
            operands = f"{quote([w.label for w in writes])}, [{holders}], [{', '.join(values)}]"
            lines.append(f"if not {quote(is_eager)}(): {quote(epilogue.check_writes)}({operands})")
        for name, write in zip(values, writes, strict=True):
            lines.append(f"stored = {name}; {writer.text(write.store)}")
        last = "return result" if ending.raised_at is None else raising(ending, "result")
        return [*writer.lines, *lines, last]

    def raising(ending: Ending, error: str) -> str:
        return f"raise {quote(with_traceback)}({error}, {quote(ending.raised_at)})"

    def raise_later(ending: Ending, is_taken: str) -> list[str]:
        """Under a caller's `jit` or `vmap`, the exception is raised by a callback."""
        assert ending.by_callback
        writer = Writer(namespace, outputs)
        throw = raising(ending, writer.text(ending.by_callback))
        arrays = ", ".join(outputs[id(array)] for array in arrays_of([ending.by_callback]))
        call = f"{quote(call_on_host)}(throw, {is_taken}, [{arrays}], {quote(Order.NONE)})"
        return [f"def throw({arrays}):", *indented([*writer.lines, throw]), call]

    if not epilogue.code:
        return finish(epilogue.last)
    name, pending = outputs[id(epilogue.code.array)], list(enumerate(epilogue.pending, 1))
    lines = [f"if isinstance({name}, {quote(Tracer)}):"]
    for code, ending in pending:
        lines += indented(raise_later(ending, f"{name} == {code}"))
    lines.append(f"elif code := {quote(item_of)}({name}):")
    for code, ending in pending:
        lines += indented([f"if code == {code}:", *indented(finish(ending))])
    return lines + finish(epilogue.last)
