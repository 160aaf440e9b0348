"""A `try` or a `with` that stays Python's own, as one around a `yield` or with `except*` does.

It sees only the exceptions that are really raised, and a staged one would pass it by.
"""

import sys

from dy2st.errors import Escape
from dy2st.staging.trace import current


class PlainHandler:
    """Rewritten code puts this around such a statement."""

    def __enter__(self) -> None:
        self.trace = current()
        if self.trace:
            self.frame = sys._getframe(1)
            self.trace.errors.plain_handlers.append(self.frame)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.trace:
            self.trace.errors.plain_handlers.remove(vars(self).pop("frame"))
            # `except*` wraps what it raises again.
            if isinstance(error, BaseExceptionGroup) and isinstance(error.exceptions[0], Escape):
                raise error.exceptions[0]
