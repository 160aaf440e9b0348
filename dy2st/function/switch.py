"""Turning translation on and off."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

process_flag = [os.environ.get("DY2ST_DISABLE", "").strip().lower() in ("", "0", "false", "no")]
local_flag: ContextVar[bool] = ContextVar("dy2st_enabled")


def is_enabled() -> bool:
    return local_flag.get(process_flag[0])


def _checked(flag: bool) -> bool:
    if not isinstance(flag, bool):
        raise TypeError(f"the flag must be True or False, not {flag!r}")
    return flag


def enable_to_static(flag: bool) -> None:
    """Switch translation for the process. While it is off, the original functions run."""
    process_flag[0] = _checked(flag)


@contextmanager
def enable_to_static_guard(flag: bool) -> Iterator[None]:
    """Switch translation inside a `with` block, for this thread or task only."""
    reset = local_flag.set(_checked(flag))
    try:
        yield
    finally:
        local_flag.reset(reset)


class ProgramTranslator:
    """Paddle's older spelling: `ProgramTranslator().enable(flag)` is `enable_to_static(flag)`."""

    def enable(self, flag: bool) -> None:
        enable_to_static(flag)
