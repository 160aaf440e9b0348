"""A decorated function's own cache, which warns of what it cannot compile, and explains itself."""

import functools
from typing import Any

from dy2st.errors import ConversionError, FallbackWarning, Reason, Refusal, Site
from dy2st.function import race
from dy2st.function.cache import MAX_PROGRAMS, Cache, Run, logger
from dy2st.function.pieces import MOST_REGIONS
from dy2st.function.programs import Entry, Options, Program
from dy2st.function.shortcut import Shortcut, steps_on_arguments
from dy2st.function.splitting import Splitter
from dy2st.function.tracing import Tracing
from dy2st.host.expressions import Step
from dy2st.host.fast_call import FastCall
from dy2st.ir.jax_compat import runs_now
from dy2st.ir.jaxprs import Jaxpr

_OF_THE_LINE_ITSELF = (Reason.NEEDS_VALUE, Reason.IMPURE_CALL)
"""A piece can be refused for other reasons only because the function was divided there."""
_MANY_STEPS = 50
"""Of a call's guards. They take longer than a `Shortcut` does."""


class FunctionCache(Cache):
    """What is refused runs in Python with compiled pieces, or with `full_graph` is an error."""

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, options)
        self._splitter = Splitter(self, self._report_piece)
        self._site: Site | None = None

    def _program(self, tracing: Tracing) -> Entry:
        tracing.options.most_regions = MOST_REGIONS if self._may_settle() else None
        program = Program(tracing, self.options)
        self._site = program.site
        if self.options == Options(self.options.input_spec):
            steps = steps_on_arguments(program.steps_without_jit, tracing)
            race.enter(program, tracing.trace, functools.partial(self._when_slower, steps))
        return program

    def _when_slower(self, argument_steps: list[Step], lost: race.Race) -> FastCall:
        event = f"runs in Python for such calls: {lost.rival} is faster than their program"
        self.history.append(event)
        count = len(lost.program.steps)
        if lost.with_numbers or count < len(argument_steps) + _MANY_STEPS:
            return lost.original
        return Shortcut(lost.original, lost.program.namespace, argument_steps, self, count)

    def _when_refused(self, refusal: Refusal) -> Run:
        text, refusal = f"{self.name}: {refusal}", refusal.detached()
        logger.info("%s", text)
        self._note(refusal)
        if self.options.full_graph:
            raise ConversionError(text) from None
        self.history.append(f"runs in Python, with compiled pieces: {refusal.cause}")

        def run(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.eager_calls += 1
            self._warn_once(refusal.site, FallbackWarning, text, refusal.site)
            return self._splitter.call(refusal, target, args, kwargs)

        return run

    def _refused(self, tracing: Tracing, run: Run, is_lenient: bool) -> Entry:
        entry = super()._refused(tracing, run, is_lenient)
        entry.call = Shortcut(
            entry.call, entry.namespace, steps_on_arguments(entry.steps, tracing), self
        )
        return entry

    def _when_raising(self, refusal: Refusal) -> Run:
        """Python raises it best, with the real frames. If it does not, tracing was at fault."""

        def run(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = target(*args, **kwargs)
            self.eager_calls += 1
            if self.options.full_graph:
                raise ConversionError(f"{self.name}: {refusal}\nThis call has run in Python.")
            self._report(refusal)
            return result

        return run

    def _before_build(self) -> None:
        if self._retracing.is_constant and not self._may_settle() and runs_now():
            text = (
                f"{self.name} needs a new program on nearly every call, because "
                f"{self._retracing.cause}. Each takes a compilation. "
                "Keep that value fixed, or pass it as an array."
            )
            # With the key of a full cache, which would only say the same again.
            self._warn_once(MAX_PROGRAMS, UserWarning, text, self._site)

    def _may_settle(self) -> bool:
        return self.options == Options(self.options.input_spec) and runs_now()

    def _when_left_to_python(self, key: object, text: str, site: Site | None) -> None:
        self.eager_calls += 1
        super()._when_left_to_python(key, text, site)

    def _report_piece(self, refusal: Refusal) -> None:
        if refusal.reason in _OF_THE_LINE_ITSELF:
            self._report(refusal)

    def _report(self, refusal: Refusal) -> None:
        self._note(refusal)
        self._warn_once(refusal.site, FallbackWarning, f"{self.name}: {refusal}", refusal.site)

    def _note(self, refusal: Refusal) -> None:
        if refusal.site:
            self.notes.setdefault(refusal.site, {})[f"not compiled: {refusal.cause}"] = None

    def jaxprs(self) -> list[Jaxpr]:
        """The graphs of its programs, and of its pieces'."""
        entries = [entry for cache in (self, *self._splitter.caches()) for entry in cache.entries]
        return [entry.graph.jaxpr for entry in entries if isinstance(entry, Program)]

    def explain(self) -> str:
        if not self.history and not self.notes:
            return f"{self.name} has not been traced yet."
        lines = [f"{self.name}: {self.trace_count} program{'' if self.trace_count == 1 else 's'}"]
        lines += [f"  {event}" for event in self.history]
        if pieces := [f"  {piece}" for piece in self._splitter.describe()]:
            lines += ["", "pieces:", *pieces]
        for site in sorted(self.notes):
            lines += ["", f"{site.file}:{site.line}: {site.text}"]
            lines += [f"  {note}" for note in self.notes[site]]
        return "\n".join(lines)
