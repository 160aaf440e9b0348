"""The namespace that rewritten code knows as `_dy2st`."""
# ruff: noqa: F401

import builtins
from typing import Any

from dy2st.errors import Escape
from dy2st.runtime import attributes, items, numpy_arrays
from dy2st.runtime.attributes import super_
from dy2st.runtime.calls import callee
from dy2st.runtime.conditions import (
    and_,
    body,
    both,
    chain,
    choose,
    either,
    if_,
    not_,
    or_,
    sequence,
    testable,
)
from dy2st.runtime.exceptions import Handler, exception, try_
from dy2st.runtime.frames import Frame, lambda_body, returning
from dy2st.runtime.iteration import consume, delegate, each, unpack
from dy2st.runtime.loops import for_, while_
from dy2st.runtime.managers import manager, with_
from dy2st.runtime.matching import (
    AnyOf,
    Capture,
    Equal,
    Identical,
    Instance,
    Items,
    Keys,
    Star,
    matches,
)
from dy2st.runtime.objects import key, mapping, new
from dy2st.runtime.operators import binary, unary
from dy2st.runtime.text import field, text
from dy2st.runtime.variables import assign, define_global, imported, load_free, load_local, module
from dy2st.runtime.views import updating, view
from dy2st.staging import exits
from dy2st.staging.trace import current
from dy2st.state.stand_ins import StandIn

AssertionError = builtins.AssertionError
BREAK, CONTINUE = exits.Jump(exits.BREAK), exits.Jump(exits.CONTINUE)


def Return(value: Any) -> exits.Jump:
    return exits.Jump(exits.RETURN, value)


def _interpret(name: str, *operands: Any) -> Any:
    """Serves library code that operates on a stand-in."""
    if name in ("binary", "unary", "new"):
        return globals()[name](*operands)
    home = {"get_attribute": attributes, "view_data": numpy_arrays}.get(name, items)
    return getattr(home, name)(current(), *operands)


StandIn.interpret = staticmethod(_interpret)
