"""Ranges whose bounds are not fixed."""

from typing import Any, Self

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Applied, Form
from dy2st.values.protocol import Compound, Contents, Examples, Forms, StandIn, Subscriptable
from dy2st.values.scalars import Number


class StagedRange(Compound, Subscriptable):
    """`range(start, stop, step)` with `count` items. Each is an `int` or a stand-in for one."""

    def __init__(self, start: Any, stop: Any, step: Any, count: Any) -> None:
        self.start, self.stop, self.step, self.count = start, stop, step, count

    @property
    def eager_type(self) -> type:
        return range

    def parts(self) -> Contents:
        return dict(enumerate([self.start, self.stop, self.step, self.count]))

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(*parts.values())

    def example(self, examples: Examples) -> range:
        return range(examples.fill)

    def on_host(self, forms: Forms) -> Form:
        return Applied(range, *map(forms.plain, (self.start, self.stop, self.step)))

    def concrete(self) -> range:
        if isinstance(self.count, Number):
            raise Refusal(Reason.NEEDS_VALUE, "going through a range outside a for statement")
        bounds = (self.start, self.stop, self.step)
        return range(*(v.concrete() if isinstance(v, StandIn) else v for v in bounds))
