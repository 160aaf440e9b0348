"""Telling the exceptions of the user's program from those that only tracing causes."""

import dis
import traceback
from collections.abc import Hashable
from types import FrameType

import jax

from dy2st.errors import Reason, Refusal, Site, current_site, stack_sites, traceback_sites
from dy2st.ir.jax_compat import TRACER_ERRORS
from dy2st.ir.sizes.examples import BadExample
from dy2st.staging.exits import Jump, Raised, Restart
from dy2st.state.adapters import adapter_for
from dy2st.state.journal import Journal
from dy2st.state.libraries import OWN_PACKAGE
from dy2st.state.provenance import library_in
from dy2st.values.protocol import StandIn

_OF_TYPES = (TypeError, ValueError, IndexError)


class Errors:
    """The exceptions that one trace has met, and who may catch the next."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.tracebacks: dict[int, tuple[BaseException, Raised]] = {}
        self.from_libraries: dict[int, BaseException] = {}
        """Those that code which is not converted raised, on tracers or on examples."""
        self.intended: dict[int, object] = {}
        """Those of a `raise` statement, or of a check on run-time values."""
        self.doubtful: set[Hashable] = set()
        """The kinds of the others that the trace's own types may have caused: an `int` that has
        met `math.inf` is a float, and no index."""
        self.handlers = 0
        """How many `try` and `with` statements might catch an exception raised now."""
        self.speculating = 0
        """How many handlers and cleanups are being traced for paths that may not be taken."""
        self.plain_handlers: list[FrameType] = []
        """The frames that are inside a `try` or a `with` that is not staged."""

    def check_can_wait(self, kind: Hashable) -> None:
        """Call before an exit is made pending."""
        if self.plain_handlers and isinstance(kind, Raised) and not issubclass(kind.type, Restart):
            if any(frame in self.plain_handlers for frame, _ in traceback.walk_stack(None)):
                subject = "an exception that arrays decide, in a generator's `try` or by `except*`,"
                raise Refusal(Reason.UNSUPPORTED, subject)

    def as_jump(self, error: BaseException) -> Jump:
        """Describe an exception of the user's program. Any other is raised again."""
        check_genuine(error)
        if id(error) not in self.tracebacks:
            self._register(error)
            sites = _distinct_frames([*stack_sites(), *traceback_sites(error.__traceback__)])
            self.tracebacks[id(error)] = error, Raised(type(error), sites)
            if isinstance(error, _OF_TYPES) and id(error) not in self.intended:
                self.doubtful.add(self.tracebacks[id(error)][1])
        return Jump(self.tracebacks[id(error)][1], error)

    def _register(self, error: BaseException | None) -> None:
        if error is not None and adapter_for(error) and self._journal.register(error):
            self._register(error.__cause__)
            self._register(error.__context__)


def check_genuine(error: BaseException) -> None:
    """Raise unless eager mode would have met `error` too."""
    if not isinstance(error, Exception | SystemExit):
        raise error
    sites = traceback_sites(error.__traceback__)
    site = sites[-1] if sites else None
    if isinstance(error, jax.errors.UnexpectedTracerError):
        subject = "a value that outlives its branch in an iterator"
        refusal = Refusal(Reason.UNSUPPORTED, subject, site)
    elif isinstance(error, TRACER_ERRORS):
        refusal = Refusal(Reason.NEEDS_VALUE, "this line", site)
    elif isinstance(error, AttributeError) and (isinstance(error.obj, StandIn) or _is_ours(error)):
        refusal = Refusal(Reason.UNSUPPORTED, "this use of a value that arrays decide", site)
    elif isinstance(error, BadExample):
        refusal = Refusal(Reason.UNSUPPORTED, "this use of a view that only some sizes allow", site)
    elif isinstance(error, RecursionError):
        site = site or current_site()
        refusal = Refusal(Reason.RECURSION, site.function if site else "a function", site)
    else:
        return
    refusal.stack += sites
    raise refusal from error if refusal.reason is Reason.NEEDS_VALUE else None


def _is_ours(error: AttributeError) -> bool:
    """Whether dy2st's own code wrote the attribute's name: a slip, which no handler may get."""
    entry = error.__traceback__
    while entry:
        module, code = str(entry.tb_frame.f_globals.get("__name__")), entry.tb_frame.f_code.co_code
        is_lookup = dis.opname[code[entry.tb_lasti]] in ("LOAD_ATTR", "LOAD_METHOD")
        if is_lookup and OWN_PACKAGE in library_in(module).packages:
            return True
        entry = entry.tb_next
    return False


def _distinct_frames(sites: list[Site]) -> tuple[Site, ...]:
    """A function's blocks are frames of their own. Keep only the innermost of each run."""
    followers = [*sites[1:], None]
    return tuple(
        site
        for site, follower in zip(sites, followers, strict=False)
        if not follower or (follower.file, follower.function) != (site.file, site.function)
    )
