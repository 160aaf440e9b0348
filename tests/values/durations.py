"""A small kind of value, all in one file: a `timedelta` whose length depends on an array."""

from datetime import timedelta

from dy2st.host.expressions import Applied, Constant
from dy2st.values import operations
from dy2st.values.operations import DECLINED, Rank
from dy2st.values.protocol import Compound
from dy2st.values.scalars import Number


class Duration(Compound):
    eager_type = timedelta

    def __init__(self, days):
        self.days = days

    def parts(self):
        return {"days": self.days}

    @classmethod
    def rebuilt(cls, layout, parts):
        return cls(parts["days"])

    def example(self, examples):
        return timedelta(examples.fill)

    def on_host(self, forms):
        return Applied(timedelta, forms.plain(self.days), Constant(0))


@operations.call.rule(type, Rank.NUMBER)
def _make(trace, function, args, kwargs):
    is_staged = function is timedelta and not kwargs and [*map(type, args)] == [Number]
    return Duration(*args) if is_staged and args[0].eager_type is int else DECLINED


@operations.binary.rule(Duration, Rank.NUMBER)
def _add(trace, symbol, left, right):
    are_alike = type(left) is type(right) and symbol in ("+", "+=")
    return Duration(operations.binary("+", left.days, right.days)) if are_alike else DECLINED


@operations.get_attribute.rule(Duration, Rank.NUMBER)
def _days(trace, duration, name):
    return duration.days if name == "days" else DECLINED
