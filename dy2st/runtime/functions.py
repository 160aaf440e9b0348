"""The form that an outside function takes in a trace."""

import dis
import sys
from collections.abc import Sized
from types import CellType, FunctionType, ModuleType
from typing import Any

from dy2st.errors import Reason, Refusal, Site, traceback_sites
from dy2st.ir.jax_compat import TRACER_ERRORS
from dy2st.rewrite.build import cells_of, rebuild, rewritten_code
from dy2st.rewrite.nodes import RUNTIME
from dy2st.rewrite.source import NotRewritable, nested_code
from dy2st.runtime import attributes, library, objects, purity, reporting, variables
from dy2st.runtime.handover import Handover, Routed
from dy2st.staging.trace import Trace, current
from dy2st.state import provenance
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.callables import cell_value
from dy2st.state.adapters.nnx import VariableAdapter
from dy2st.state.provenance import Wrapper, is_users
from dy2st.state.reads import Aspect, Source
from dy2st.state.shadows import Shadows
from dy2st.state.stand_ins import PLAIN, UNBOUND, StandIn

_MAX_ITEMS_IN_A_WRAPPER = 256


def unwrapped(value: Any) -> Any:
    while isinstance(value, Wrapper):
        value = value.__wrapped__
    return value


def runtime_cell() -> CellType:
    return CellType(sys.modules["dy2st.runtime.hooks"])


def leads_to_user(value: Any) -> bool:
    """Whether it is the user's code or model, or a library's wrapper around one."""
    seen: set[int] = set()
    pending = [value]
    for part in pending:
        if type(part := unwrapped(part)) in PLAIN or isinstance(part, type) or id(part) in seen:
            continue
        seen.add(id(part))
        if type(part) is FunctionType:
            if is_users(part):
                return True
            pending += map(cell_value, part.__closure__ or ())
        elif adapter := adapter_for(part):
            if is_users(type(part)) or isinstance(adapter, VariableAdapter):
                return True
            if not isinstance(part, Sized) or len(part) <= _MAX_ITEMS_IN_A_WRAPPER:
                pending += adapter.read(part).values()
    return False


def shadow_function(shadows: Shadows, real: FunctionType, source: Source) -> Any:
    if not leads_to_user(real) or hasattr(real, "registry"):
        return shadows.atom(real, source)
    reads = shadows.reads

    def cell(name: str, index: int) -> Any:
        place = reads.define(f"{source.name}.__closure__[{index}]", name)
        return shadows.of((real.__closure__ or ())[index], place)

    def part(name: str) -> Any:
        return shadows.of(getattr(real, name), reads.attribute(source, name))

    # Not by identity, so that a closure made anew for each call finds its program again.
    code = real.__code__
    reads.guard(f"{source.name}.__code__ is {reads.quote(code)}", source.label, Aspect.VALUE)
    reads.guard_type(source, FunctionType)
    cells = cells_of(real)
    if not is_users(real):
        reads.guard_value(source, real)
        for index, name in enumerate(code.co_freevars):
            if leads_to_user(cell_value(cells[name])):
                cells[name] = cell(name, index)
            else:
                cells[name] = CellType(*[v for v in [cell_value(cells[name])] if v is not UNBOUND])
        shadow = shadows.remember(
            rebuild(real, code, cells, __dict__=dict(vars(real))), real, source, {}
        )
        for held in cells.values():
            objects.opened(current(), held)  # type: ignore[arg-type]
        return shadow
    namespace = reads.quote(real.__globals__)
    reads.guard(f"{source.name}.__globals__ is {namespace}", source.label, Aspect.VALUE)
    for index, name in enumerate(code.co_freevars):
        if name != RUNTIME:
            cells[name] = cell(name, index)
    parts = {name: part(name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
    try:
        if provenance.is_kept(real):
            raise NotRewritable("is excluded by not_to_static or ignore_module")
        code = rewritten_code(code, real.__globals__)
    except NotRewritable as why:
        shadow = _unconverted(rebuild(real, code, cells, **parts), str(why))
    else:
        shadow = rebuild(real, code, {RUNTIME: runtime_cell()} | cells, **parts)
    return shadows.remember(shadow, real, source, {})


def _unconverted(function: FunctionType, why: str) -> Any:
    """Trace a function of the user's as it is, on stand-ins for all the names that it mentions."""
    code = function.__code__
    site = Site(code.co_filename, code.co_firstlineno, code.co_name)

    def run(*args: Any, **kwargs: Any) -> Any:
        trace = current()
        assert trace
        trace.notes.setdefault(site, {})[f"traced without rewriting: the function {why}"] = None
        steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
        # It would write to the real globals, or catch the errors that tracers cause.
        unsafe = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
        if any(
            s.opname in unsafe or (s.opname == "POP_EXCEPT" and "excluded" not in why)
            for s in steps
        ):
            raise Refusal(Reason.NOT_REWRITTEN, why, site)
        try:
            return _run_unconverted(trace, function, steps, args, kwargs)
        except Refusal as refusal:
            if refusal.reason is not Reason.NEEDS_VALUE or traceback_sites(refusal.__traceback__):
                raise
            raise Refusal(Reason.NOT_REWRITTEN, why, site) from refusal.__context__

    run.__name__, run.__qualname__ = function.__name__, function.__qualname__
    return run


def _run_unconverted(
    trace: Trace, function: FunctionType, steps: list[dis.Instruction], args: Any, kwargs: Any
) -> Any:
    code, real_globals = function.__code__, function.__globals__
    names = {"__name__": real_globals.get("__name__")}
    for name in dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
        try:
            names[name] = _routed(trace, variables.get_global(real_globals, name))
        except NameError:
            continue
    originals = cells_of(function)
    held = {n: cell_value(objects.opened(trace, cell)) for n, cell in originals.items()}
    written = {step.argval for step in steps if step.opname in ("STORE_DEREF", "DELETE_DEREF")}
    cells = {
        name: cell
        if name in written or held[name] is UNBOUND
        else CellType(_routed(trace, held[name]))
        for name, cell in originals.items()
    }
    copy = rebuild(function, code, cells, namespace=names)
    data = [
        value
        for value in (*names.values(), *held.values())
        if not callable(value) or adapter_for(value) or isinstance(value, type)
        if not isinstance(value, ModuleType)
    ]
    data = [value for value in data if not isinstance(value, ModuleType | _RoutedModule)]
    mentioned = {step.argval for step in steps if "ATTR" in step.opname or "METHOD" in step.opname}
    for value in (*data, *args, *kwargs.values()):
        _guard_class_attributes(trace, value, mentioned, steps)
    extras = (
        data,
        [originals[n] for n in written & set(originals)],
        function.__defaults__,
        function.__kwdefaults__,
    )

    def enter(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return copy(*args, **kwargs)
        except TRACER_ERRORS as error:
            raise Refusal(Reason.NEEDS_VALUE, "this line") from error

    enter.__name__ = function.__name__
    result = library.call_library(trace, enter, (extras, *args), kwargs, numeric=False)
    if any(type(part) is str and reporting.is_tracer_text(part) for part in _leaves(result)):
        raise Refusal(Reason.NEEDS_VALUE, "building text")
    return result


def _leaves(value: Any) -> list[Any]:
    parts = (
        value.values() if type(value) is dict else value if type(value) in (list, tuple) else None
    )
    return [value] if parts is None else [leaf for part in parts for leaf in _leaves(part)]


def _guard_class_attributes(trace: Trace, value: Any, names: set[str], steps: list[Any]) -> None:
    """Unconverted code reads a class's attributes from the real class."""
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    if not any(map(is_users, classes)):
        return
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    for name in sorted(names):
        entry = attributes.lookup(trace, classes, name)
        is_data = entry is not UNBOUND and not hasattr(entry, "__get__")
        is_constant = type(entry) in PLAIN or isinstance(entry, type | tuple)
        if (is_data and not is_constant) or (isinstance(value, type) and name in stored):
            if isinstance(entry, StandIn):
                entry.concrete()
            raise Refusal(Reason.NEEDS_VALUE, f"the class attribute {name}")


def _routed(trace: Trace, value: Any) -> Any:
    if isinstance(value, ModuleType):
        return _RoutedModule(value)
    is_function = callable(value) and not isinstance(value, type) and not adapter_for(value)
    return Routed(value) if is_function else value


class _RoutedModule:
    def __init__(self, module: ModuleType) -> None:
        object.__setattr__(self, "_module", module)

    def __getattr__(self, name: str) -> Any:
        trace = current()
        assert trace
        value = attributes.get_attribute(trace, self._module, name)
        if isinstance(value, type) and not purity.is_pure(value):
            return Routed(value)
        return _routed(trace, Handover(trace, False).give(value) if adapter_for(value) else value)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Refusal(Reason.NEEDS_VALUE, "assigning to a module")
