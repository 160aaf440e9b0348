"""A decorated generator function: it yields in Python, and what lies between is compiled."""

from typing import Any

from dy2st.errors import ConversionError, Refusal
from dy2st.function.fallback import FunctionCache
from dy2st.staging.trace import current
from dy2st.values import operations


class GeneratorCache(FunctionCache):
    """It has no programs of its own, but only pieces."""

    _error = ""

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current():
            return operations.call(target, args, kwargs)
        if self._error:
            raise ConversionError(self._error)
        if not self.history:
            self.history.append("a generator: it yields in Python, between compiled pieces")
        return self._splitter.call_generator(target, args, kwargs)

    def _report_piece(self, refusal: Refusal) -> None:
        if self.options.full_graph:
            self._error = f"{self.name}: {refusal}"
            raise ConversionError(self._error) from None
        super()._report_piece(refusal)
