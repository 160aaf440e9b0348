"""Code that rebuilds a trace's values on the host, from the arrays that the program gives back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dy2st.errors import Reason, Refusal
from dy2st.ir.host_values import cut, known, rows
from dy2st.ir.jax_compat import Tracer
from dy2st.staging.trace import PYTHON, Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Adapter, Contents
from dy2st.state.adapters.callables import FunctionAdapter
from dy2st.state.call_values import CallValue
from dy2st.state.journal import SPOILED, Snapshot
from dy2st.state.provenance import describe
from dy2st.state.reads import Source
from dy2st.state.shadows import Unread
from dy2st.state.stand_ins import (
    PLAIN,
    Choice,
    Cut,
    Deferred,
    NumpyBuffer,
    NumpyView,
    Tail,
    TupleTail,
    force,
    may_be_missing,
    peek,
)


class Emitter:
    """Each value becomes an expression, after the statements in `lines`.

    Tracers become the variables `o0`, `o1`, ... Outside values are named by their sources.
    """

    def __init__(
        self, trace: Trace, outputs: dict[int, tuple[str, Any]], state: Snapshot | None = None
    ) -> None:
        self.trace, self.outputs, self.state = trace, outputs, state
        self.quote = trace.shadows.reads.quote
        self.lines: list[str] = []
        self.sources: dict[str, None] = {}
        self.forwarded: dict[int, Source] = {}
        """Input tracers that need not pass through the program."""
        self._made: dict[int, str] = {}

    def source(self, source: Source) -> str:
        self.sources[source.name] = None
        return source.name

    def array(self, tracer: Any) -> str:
        if id(tracer) in self.forwarded:
            return self.source(self.forwarded[id(tracer)])
        return self.outputs.setdefault(id(tracer), (f"o{len(self.outputs)}", tracer))[0]

    def emit(self, value: Any, exact: bool = False) -> str:
        """With `exact`, what eager mode has as a Python number is one, and not a 0-d array."""
        shadows, quote = self.trace.shadows, self.quote
        if isinstance(value := peek(value), Unread):
            return self.source(value.locate(value.key))
        if type(value := force(value)) in PLAIN:
            return quote(value)
        if isinstance(value, Tracer):
            return self._tracer(value, exact)
        if isinstance(value, CallValue):
            return self.source(value.source)
        if origin := shadows.origins.get(id(value)):
            return self.source(origin.source)
        if record := shadows.records.get(id(value)):
            return self.source(record.source)
        if id(value) in shadows.atoms:
            return self.source(shadows.atoms[id(value)][1])
        if isinstance(value, Choice):
            options = ", ".join(f"lambda: {self.emit(option, exact)}" for option in value.options)
            return f"{quote(_chosen)}({self.array(value.tag)}, {options})"
        if isinstance(value, Deferred):
            args = ", ".join(self.emit(arg, exact=True) for arg in value.args)
            return f"{quote(value.function)}({args})"
        if isinstance(value, TupleTail):
            columns = ", ".join(f"[{self.emit(column)}]" for column in value.columns)
            return f"*[tuple.__new__({quote(value.kind)}, parts) for parts in zip({columns})]"
        if isinstance(value, Tail):
            arrays = f"{self.array(value.buffer)}, {self.array(value.length)}"
            if isinstance(value, Cut):
                return f"{quote(cut)}({arrays}, *{quote(value.options)})"
            return f"*{quote(rows)}({arrays}, {value.flavour is PYTHON}, {value.buffer.weak_type})"
        if isinstance(value, NumpyView):
            return (
                f"{quote(value.select)}({self.emit(value.base)}, *{self.emit(value.indices, True)})"
            )
        if adapter := adapter_for(value):
            return self._object(value, adapter, exact or isinstance(value, BaseException))
        if self.trace.journal.birth(value) and not isinstance(value, type):
            raise Refusal(Reason.UNSUPPORTED, f"handing out {describe(value)} made inside")
        return quote(value)

    def _tracer(self, tracer: Any, exact: bool) -> str:
        name, flavour = self.array(tracer), self.trace.flavour(tracer)
        if flavour is PYTHON and self.trace.is_piece and not exact:
            return f"{self.quote(np.asarray)}({name}).item()"
        if flavour is PYTHON:
            return f"{self.quote(_python_number)}({name})" if exact else name
        if flavour is None:
            return f"{self.quote(known)}({name})" if exact else name
        return f"{self.quote(_numpy_scalar)}({name}, {self.quote(flavour)})"

    def contents(self, obj: Any) -> Contents:
        contents = self.trace.journal.read(obj, self.state)
        if SPOILED in contents:
            raise contents[SPOILED]
        return contents

    def data(self, buffer: NumpyBuffer) -> str:
        data = self.contents(buffer)["data"]
        return self.array(data) if isinstance(data, Tracer) else self.quote(data)

    def _object(self, obj: Any, adapter: Adapter, exact: bool) -> str:
        if id(obj) in self._made:
            return self._made[id(obj)]
        quote, contents = self.quote, self.contents(obj)
        if type(obj) is tuple:
            return "(" + "".join(self.emit(item, exact) + ", " for item in obj) + ")"
        layout = quote(adapter.layout(obj))
        if not adapter.mutable:
            if isinstance(adapter, FunctionAdapter):
                exact = False
            return f"{quote(adapter.create)}({layout}, {self.dict_of(contents, exact)})"
        name = self._made[id(obj)] = f"m{len(self._made)}"
        if isinstance(obj, NumpyBuffer):
            self.lines.append(
                f"{name} = {quote(_numpy_array)}({self.data(obj)}, {quote(obj.dtype)})"
            )
        elif type(obj) is list:
            self.lines.append(f"{name} = []")
            items = ", ".join(self.emit(item, exact) for item in contents.values())
            self.lines.append(f"{name} += [{items}]")
        elif type(obj) is dict and not any(map(may_be_missing, contents.values())):
            self.lines.append(f"{name} = {{}}")
            self.lines.append(f"{name} |= {self.dict_of(contents, exact)}")
        else:
            self.lines.append(f"{name} = {quote(adapter.create)}({layout}, {{}})")
            self.lines.append(f"{quote(adapter.write)}({name}, {self.dict_of(contents, exact)})")
        self._keep_identity(obj, name)
        return name

    def _keep_identity(self, obj: Any, name: str) -> None:
        """A merged object may be one of the caller's own."""
        trace = self.trace
        if trace.is_piece and any(twin in self._made for twin in trace.journal.twins(obj)):
            raise Refusal(Reason.UNCERTAIN_ALIAS, describe(obj))
        if (tag := trace.identities.get(id(obj))) is not None:
            origins = {n: trace.shadows.origins[key] for key, n in trace.outside_numbers.items()}
            twins = trace.journal.twins(obj)
            known = (
                f"{n}: {self.source(o.source)}" for n, o in origins.items() if id(o.shadow) in twins
            )
            arguments = f"{self.array(tag)}, {name}, {{{', '.join(known)}}}"
            self.lines.append(f"{name} = {self.quote(_itself)}({arguments})")

    def key(self, key: Any) -> str:
        is_object = adapter_for(key) and type(key).__name__ != "Attribute"
        return self.emit(key) if is_object else self.quote(key)

    def dict_of(self, contents: Contents, exact: bool = False) -> str:
        pairs = (f"{self.key(key)}: {self.emit(value, exact)}" for key, value in contents.items())
        return "{" + ", ".join(pairs) + "}"


def _chosen(tag: Any, *options: Callable[[], Any]) -> Any:
    return options[int(known(tag))]()


def _itself(tag: Any, copy: Any, originals: dict[int, Any]) -> Any:
    """Under a caller's `jit` it stays a copy, as all of that function's results are."""
    return copy if isinstance(tag, Tracer) else originals.get(int(np.asarray(tag)), copy)


def _python_number(array: Any) -> Any:
    return np.asarray(known(array)).item()


def _numpy_scalar(array: Any, dtype: Any) -> Any:
    return array if isinstance(array, Tracer) else np.asarray(array, dtype)[()]


def _numpy_array(array: Any, dtype: Any) -> Any:
    return array if isinstance(array, Tracer) else np.array(array, dtype)


def compile_host_code(trace: Trace, parameters: str, lines: list[str]) -> Callable[..., Any]:
    text = "\n    ".join([f"def host_code({parameters}):", *lines])
    made: dict[str, Callable[..., Any]] = {}
    exec(compile(text, "<dy2st>", "exec"), trace.shadows.reads.constants, made)
    return made["host_code"]
