"""Watching library code while a trace runs it, so that nothing it does is frozen unseen.

A profile function sees each call. One that reaches the outside world, such as `open` or a clock, is
refused before it runs. When a function of an unlisted package is first entered, the globals that it
names are noted. That slows a trace down, so it is on only when such a package has been met, or
during a call that may name a file.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any

from dy2st.errors import Advice, Reason, Refusal
from dy2st.host.expressions import Aspect, Code
from dy2st.libraries.jax import ARRAY_MODULES
from dy2st.libraries.standard import OUTSIDE_NAMES, reaches_outside
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.foreign import identity, value_checks
from dy2st.runtime.foreign.purity import GlobalStreams
from dy2st.runtime.objects.lookups import note_class_data
from dy2st.staging.trace import Trace
from dy2st.state import provenance, unlisted
from dy2st.state.adapters import adapter_for
from dy2st.state.libraries import OWN_PACKAGE, Library
from dy2st.state.provenance import describe, library_in, library_of
from dy2st.values.operations import active

_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_watch: ContextVar["Watch"] = ContextVar("dy2st_watch")


class Watch:
    """The watch over one trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._seen: dict[int, CodeType] = {}
        self._noted: set[int] = set()
        self._added_globals: list[tuple[dict[str, Any], str]] = []
        self._previous: Any = None
        self.streams: GlobalStreams
        self.calls: list[object] = []
        """The watched library functions that are running."""
        self.is_on = False
        self.runs_eagerly = False
        """Whether the trace has stepped aside for a call on constants, whose result it keeps."""
        self.has_lent = False
        """Whether a branch or loop may have changed what an unlisted package holds."""
        self.lenders: list[Callable[[], None]] = []
        """For each running call that journals such data, what takes in any that is newly met."""
        self.ran_jax_code: set[str] = set()
        """The unlisted packages of which a module that imports JAX has run."""
        self.given_numpy: set[str] = set()
        """Those that were handed a JAX array for a NumPy array or a Python number."""
        self._followed: dict[int, object] = {}
        self.through_jax: set[int] = set()
        """The ids of such arrays that a function of JAX's returned, and so would have converted."""

    def follow(self, array: object) -> None:
        """For an array that a library gets in place of a NumPy array or a Python number."""
        self._followed[id(array)] = array
        self.through_jax.discard(id(array))

    def start(self) -> None:
        if not self.is_on:
            self.is_on, self._previous, self.streams = True, sys.getprofile(), GlobalStreams()
        sys.setprofile(self._on_event)  # Python removes one that has raised.

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            sys.setprofile(self._previous if callable(self._previous) else None)
            if hasattr(self._previous, "enable"):  # cProfile's, which is no function.
                self._previous.enable()
        while self._added_globals:
            namespace, name = self._added_globals.pop()
            del namespace[name]
        value_checks.restore_truth()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if id(frame.f_code) not in self._seen and active.get() is self._trace:
                self._enter(frame)
        elif event == "return":
            if id(function) in self._followed and _gives_an_array(frame):
                self.through_jax.add(id(function))
        elif event == "c_call" and function.__name__ in OUTSIDE_NAMES:
            is_ours = active.get() is self._trace or self.runs_eagerly
            if is_ours and reaches_outside(function) and _is_meant(frame):
                caller = f"{describe(self.calls[-1])}, which calls " if self.calls else ""
                comma = "," if caller else ""
                raise Refusal(Reason.IMPURE_CALL, caller + describe(function) + comma)

    def _enter(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if code is _READ_ENVIRONMENT:
            return self._guard_environment(frame) if _is_meant(frame) else None
        library, caller = _library_at(frame), frame.f_back
        is_helper = library is provenance.USERS and caller and id(caller.f_code) in self._noted
        if not (library.is_watched or is_helper) or is_rewritten(code):
            self._seen[id(code)] = code
        elif _is_meant(frame):
            self._seen[id(code)] = code
            self._noted.add(id(code))
            roots = len(self._trace.shadows.held.roots)
            self._note_globals(namespace, code.co_names)
            if code.co_argcount:
                self._note_class_data(frame.f_locals.get(code.co_varnames[0]), code.co_names)
            for lend in self.lenders if len(self._trace.shadows.held.roots) > roots else ():
                lend()
            if library.packages and library.packages[0] not in self.ran_jax_code:
                if "jax" in unlisted.imported_by(namespace):
                    self.ran_jax_code.add(library.packages[0])

    def _guard_environment(self, frame: FrameType) -> None:
        name = frame.f_locals["key"]
        code = Code("{}({}) == {}", os.getenv, name, os.getenv(name))
        self._trace.shadows.reads.guard(code, f"the environment's {name}", Aspect.VALUE)

    def _note_globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        """`names` has the attributes too, so `config.scale` is found in the module `config`."""
        if "id" in names:
            self._replace_builtin(namespace, "id", identity.for_libraries)
        if "isinstance" in names and any(name.endswith("Tracer") for name in names):
            self._replace_builtin(namespace, "isinstance", value_checks.isinstance_for_libraries)
        pending, held = [namespace], self._trace.shadows.held
        for holder in pending:
            for name in names:
                value: Any = holder.get(name)
                if issubclass(type(value), ModuleType):
                    if _is_unknown(value) and not any(vars(value) is h for h in pending):
                        pending.append(vars(value))
                elif issubclass(type(value), type):
                    self._note_class_data(value, names)
                elif name in holder and _is_data(value):
                    held.note_name(holder, name, f"{holder.get('__name__')}.{name}")
                else:
                    held.note(value, f"{holder.get('__name__')}.{name}")

    def _replace_builtin(self, namespace: dict[str, Any], name: str, function: object) -> None:
        if name not in namespace:
            namespace[name] = function
            self._added_globals.append((namespace, name))

    def _note_class_data(self, obj: object, names: tuple[str, ...]) -> None:
        for cls in (obj if issubclass(type(obj), type) else type(obj)).__mro__:  # type: ignore[attr-defined]
            for name in names:
                note_class_data(self._trace, cls, name)


def _is_unknown(module: ModuleType) -> bool:
    return library_of(module).is_watched or provenance.is_users(module)


def _is_data(value: object) -> bool:
    return not isinstance(value, BuiltinFunctionType) and not hasattr(type(value), "__get__")


def _library_at(frame: FrameType) -> Library:
    return library_in(str(frame.f_globals.get("__name__")))


def _gives_an_array(frame: FrameType) -> bool:
    """Whether it is a call from outside JAX of one of its array functions."""
    names = [str(f.f_globals.get("__name__")) for f in (frame, frame.f_back) if f]
    return names[0].startswith(ARRAY_MODULES) and not names[-1].startswith("jax.")


def _is_meant(frame: FrameType | None) -> bool:
    """Whether it happens for the library's result, and not for an import or in JAX's machinery."""
    doer: Library | None = None
    while frame and OWN_PACKAGE not in (library := _library_at(frame)).packages:
        if library.is_housekeeping(str(frame.f_globals.get("__name__"))):
            return False
        if doer is None and not library.is_standard:
            doer = library
        frame = frame.f_back
    return doer is not None and not doer.keeps_books


def current_watch() -> Watch:
    return _watch.get()


@contextmanager
def watching(trace: Trace) -> Iterator[None]:
    """Around a whole trace. Unless it succeeds, what libraries hold is put back."""
    watch = Watch(trace)
    reset = _watch.set(watch)
    try:
        yield
        if watch.is_on:
            watch.streams.check("a library that draws random numbers")
        watch.stop()
        _settle(trace, watch)
    except BaseException:
        watch.stop()
        trace.shadows.held.restore()
        raise
    finally:
        _watch.reset(reset)


class NotForJax(Refusal):
    """A package that has a part for JAX was used for its NumPy code."""


def _settle(trace: Trace, watch: Watch) -> None:
    shadows, held = trace.shadows, trace.shadows.held
    if packages := watch.given_numpy - watch.ran_jax_code:
        raise NotForJax(Reason.NEEDS_VALUE, min(packages))
    if label := held.changed():
        raise Refusal(
            Reason.OPAQUE_OBJECT, f"{label}, which its library changes,", None, Advice.LIBRARY_STATE
        )
    written = [
        o.source.label for o in shadows.origins.values() if o.is_written and held.holds(o.real)
    ]
    # The library was handed a copy of its own global, and may have compared the two.
    written += [
        o.source.label
        for o in shadows.origins.values()
        if o.identity_matters and id(o.real) in held.roots and adapter_for(o.real)
    ]
    for variable in shadows.variables.values():
        if id(variable.cell) in trace.root.start.saved:
            written += [variable.name] if held.holds_name(variable.holder, variable.name) else []
    if written:
        raise Refusal(Reason.OPAQUE_OBJECT, f"{written[0]}, which a library reads by itself,")
    held.add_guards(shadows.reads)
