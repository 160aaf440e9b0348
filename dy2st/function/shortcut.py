"""Going straight to the original, where a function's short calls compile nothing.

Their guards, and the search for pieces, could take half as long as they do. So after a few such
calls in a row, most calls check only their own arguments. The original is right for any call, so
the worst outcome is that a program which would fit is noticed a few calls late.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from dy2st.function.cache import Cache
from dy2st.function.tracing import Tracing
from dy2st.host import fast_call
from dy2st.host.codegen import Namespace
from dy2st.host.expressions import Step, sources_of
from dy2st.host.fast_call import MISS, FastCall
from dy2st.ir.jax_compat import is_eager

FIRST_STREAK, UNCHECKED_CALLS = 4, 15
_SHORT = 0.005  # Seconds.
_MUCH_LONGER = 4
_SECONDS_PER_STEP, _MOST_SLOWDOWN = 1e-5, 64
"""A call that its guards make several times slower is checked so much more seldom."""

clock: Callable[[], float] = time.perf_counter


def steps_on_arguments(steps: list[Step], tracing: Tracing) -> list[Step]:
    arguments = set(tracing.arguments.values())
    return [step for step in steps if arguments.issuperset(sources_of([step.code]))]


class Shortcut:
    """Takes the place of an entry's call, which is `checked`."""

    def __init__(
        self,
        checked: FastCall,
        namespace: Namespace,
        argument_steps: list[Step],
        cache: Cache,
        guard_count: int = 0,
    ) -> None:
        self.cache, self.checked = cache, checked
        self.has_like_arguments = fast_call.compile_call(namespace, argument_steps, ["return"], [])
        self.streak, self.needed, self.unchecked, self.seconds = 0, FIRST_STREAK, 0, 0.0
        self.unchecked_seconds = math.inf
        self.longest = _SHORT + guard_count * _SECONDS_PER_STEP

    def __call__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.unchecked > 0 and is_eager():
            if self.has_like_arguments(target, args, kwargs) is not MISS:
                return self._original(target, args, kwargs)
        pieces_run, start = self.cache.pieces_run, clock()
        result = self.checked(target, args, kwargs)
        self.seconds = clock() - start
        is_idle = result is not MISS and self.cache.pieces_run == pieces_run
        self.streak = self.streak + 1 if is_idle and self.seconds < self.longest else 0
        slowdown = min(self.seconds / self.unchecked_seconds, _MOST_SLOWDOWN)
        self.unchecked = (
            UNCHECKED_CALLS * max(int(slowdown), 1) if self.streak >= self.needed else 0
        )
        return result

    def _original(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.unchecked -= 1
        self.cache.eager_calls += 1
        start = clock()
        result = target(*args, **kwargs)
        self.unchecked_seconds = max(clock() - start, 1e-9)
        if self.unchecked_seconds > _MUCH_LONGER * self.seconds:  # It may have taken another path.
            self.streak, self.needed, self.unchecked = 0, 2 * self.needed, 0
        return result
