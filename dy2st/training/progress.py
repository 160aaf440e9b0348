"""What a pass over the data shows: nothing at `verbose=0`, a bar at 1, and one line at 2."""

import sys
import time
from collections.abc import Callable
from typing import Self

from tqdm.auto import tqdm  # type: ignore[import-untyped]

from dy2st.training import processes

_REFRESH_SECONDS = 0.2


def check_verbose(verbose: int) -> None:
    if verbose not in (0, 1, 2):
        raise ValueError(f"verbose must be 0, 1 or 2, not {verbose!r}")


class Progress:
    """Shows how far an epoch has come, on the first process only."""

    def __init__(self, title: str, total: int | None, verbose: int, done: int = 0) -> None:
        self._title, self._verbose = title, verbose if processes.is_first() else 0
        self._bar, self._due = None, 0.0
        if self._verbose == 1:
            self._bar = tqdm(desc=title, total=total, initial=done, unit="batch")

    def advance(self, count: int, logs: Callable[[], dict[str, float]] = dict) -> None:
        if self._bar is not None:
            if (now := time.monotonic()) >= self._due:
                self._due = now + _REFRESH_SECONDS
                self._bar.set_postfix_str(_text(logs()), refresh=False)
            self._bar.update(count)

    def finish(self, logs: dict[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_text(logs), refresh=False)
        elif self._verbose:
            print(f"{self._title}: {_text(logs) or 'done'}", file=sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _text(logs: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.4g}" for name, value in logs.items())
