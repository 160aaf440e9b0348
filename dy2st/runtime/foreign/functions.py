"""The form that an outside function takes in a trace."""

from types import CellType, FunctionType, ModuleType
from typing import Any

from dy2st.errors import hide_lines_of
from dy2st.host.expressions import Aspect, Code, Source
from dy2st.rewrite.build import cells_of, rebuild, rewritten_code
from dy2st.rewrite.nodes import RUNTIME
from dy2st.rewrite.source import NotRewritable
from dy2st.runtime.foreign.unconverted import as_it_is
from dy2st.runtime.objects import tracking
from dy2st.staging.trace import current
from dy2st.state import provenance
from dy2st.state.adapters.callables import cell_value
from dy2st.state.provenance import is_users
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
        return shadows.of(getattr(real, name), reads.attribute(source, name))

    # Not by identity, so that a closure made anew for each call finds its program again.
    code = real.__code__
    reads.guard(Code("{}.__code__ is {}", source, code), source.label, Aspect.VALUE)
    reads.guard_type(source, FunctionType)
    cells = cells_of(real)
    if not is_users(real):
        reads.guard_value(source, real)
        for index, name in enumerate(code.co_freevars):
            if leads_to_user(cell_value(cells[name])):
                cells[name] = cell(name, index)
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
    reads.guard(Code("{}.__globals__ is {}", source, real.__globals__), source.label, Aspect.VALUE)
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
