"""The form that an outside function takes in a trace."""

from types import CellType, FunctionType, ModuleType
from typing import Any

from dy2st.errors import hide_lines_of
from dy2st.host.expressions import Aspect, Code, Source
from dy2st.rewrite.build import cells_of, rebuild, rewritten_code
from dy2st.rewrite.nodes import RUNTIME
from dy2st.rewrite.source import NotRewritable
from dy2st.runtime.foreign.gradients import as_held_by
from dy2st.runtime.foreign.unconverted import as_it_is
from dy2st.runtime.objects import tracking
from dy2st.staging.trace import current
from dy2st.state import provenance
from dy2st.state.adapters.callables import cell_value
from dy2st.state.provenance import is_steady_library, is_users
from dy2st.state.shadows import Shadows
from dy2st.state.wrappers import leads_to_user
from dy2st.values.plain import UNBOUND


def shadow_function(hooks: ModuleType, shadows: Shadows, real: FunctionType, source: Source) -> Any:
    """The user's function is rewritten to call `hooks`. A library's gets shadows in its closure."""
    if not leads_to_user(real) or hasattr(real, "registry"):
        if not hasattr(real, "registry"):
            shadows.held.note(real, f"the data in {source.label}")
        return shadows.atom(real, source)
    reads = shadows.reads

    def cell(name: str, index: int) -> Any:
        place = reads.define(Code("{}.__closure__[{}]", source, index), name)
        return shadows.of((real.__closure__ or ())[index], place)

    def part(name: str) -> Any:
        value, place = getattr(real, name), reads.attribute(source, name)
        if name == "__dict__":
            reads.of_known_type.add(place)
        return None if value is None and is_fixed else shadows.of(value, place)

    code, cells = real.__code__, cells_of(real)
    is_fixed = "<locals>" not in code.co_qualname and is_steady_library(real.__globals__)
    if is_fixed:
        reads.guard_identity(source, real)
    else:  # Not by identity, so that a closure made anew for each call finds its program again.
        same = "{0}.__code__ is {1} and type({0}) is {2} and {0}.__globals__ is {3}"
        test = Code(same, source, code, FunctionType, real.__globals__)
        reads.guard(test, source.label, Aspect.VALUE)
    if "<locals>" in code.co_qualname:  # Its maker may name each one, and any library may ask.
        reads.guard_value(reads.attribute(source, "__name__"), real.__name__)
    if not is_users(real):
        reads.guard_value(source, real)
        for index, name in enumerate(code.co_freevars):
            if leads_to_user(cell_value(cells[name])):
                cells[name] = as_held_by(code, cell(name, index))
            else:
                shadows.held.note(cell_value(cells[name]), f"the data in {source.label}")
                cells[name] = CellType(*[v for v in [cell_value(cells[name])] if v is not UNBOUND])
        shadow = shadows.remember(
            rebuild(real, code, cells, __dict__=dict(vars(real))), real, source, {}
        )
        for held in cells.values():
            tracking.opened(current(), held)  # type: ignore[arg-type]
        return shadow
    if provenance.library_of(real).converts(real):
        hide_lines_of(code.co_filename)
    for index, name in enumerate(code.co_freevars):
        if name != RUNTIME:
            cells[name] = cell(name, index)
    parts = {name: part(name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
    try:
        if provenance.is_kept(real):
            raise NotRewritable("is excluded by not_to_static or ignore_module")
        code = rewritten_code(code, real.__globals__)
    except NotRewritable as why:
        shadow = as_it_is(rebuild(real, code, cells, **parts), str(why))
    else:
        shadow = rebuild(real, code, {RUNTIME: CellType(hooks)} | cells, **parts)
    return shadows.remember(shadow, real, source, {})
