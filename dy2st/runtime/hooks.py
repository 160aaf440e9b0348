"""The namespace that rewritten code knows as `_dy2st`."""

# ruff: noqa: F401
import builtins

from dy2st.errors import Escape
from dy2st.runtime import rules
from dy2st.runtime.foreign.progress_bars import for_
from dy2st.runtime.kinds import bounded_deques, heaps, histories, random_streams
from dy2st.runtime.objects.attributes import super_
from dy2st.runtime.objects.direct import callee
from dy2st.runtime.objects.iteration import delegate, each, unpack
from dy2st.runtime.objects.logic import and_, both, chain, choose, either, not_, or_, testable
from dy2st.runtime.objects.operators import binary
from dy2st.runtime.objects.text import field, text
from dy2st.runtime.objects.tracking import key, mapping, new
from dy2st.runtime.objects.variables import (
    assign,
    define_global,
    imported,
    load_free,
    load_local,
    module,
)
from dy2st.runtime.objects.views import updating, view
from dy2st.runtime.statements.conditions import body, if_, sequence
from dy2st.runtime.statements.consumers import consume, exhausted
from dy2st.runtime.statements.emitters import has_emitted, wants_to_emit
from dy2st.runtime.statements.exceptions import Handler, exception, try_
from dy2st.runtime.statements.frames import Frame, lambda_body, returning
from dy2st.runtime.statements.loops import while_
from dy2st.runtime.statements.managers import manager, with_
from dy2st.runtime.statements.matching import (
    AnyOf,
    AsName,
    Equal,
    Identical,
    Instance,
    Items,
    Keys,
    Star,
    matches,
)
from dy2st.runtime.statements.recursion import in_tail
from dy2st.staging import exits
from dy2st.staging.cleanups import Cleanup, close_dropped
from dy2st.staging.plain_handlers import PlainHandler
from dy2st.values.operations import unary

AssertionError = builtins.AssertionError
BREAK, CONTINUE = exits.Jump(exits.BREAK), exits.Jump(exits.CONTINUE)


def Return(value: object) -> exits.Jump:
    return exits.Jump(exits.RETURN, value)
