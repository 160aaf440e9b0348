"""Values that paths disagree on, and that cannot be one array."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import jax

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Chosen, Form
from dy2st.values.plain import UNBOUND
from dy2st.values.protocol import Compound, Contents, Forms


class Choice(Compound):
    """`options[tag]`, as after `y = None if x > 0 else x`.

    It has no one eager type: each operation on it, `type` too, is staged for each option.
    """

    def __init__(self, tag: jax.Array, options: Sequence[object]) -> None:
        self.tag, self.options = tag, tuple(options)

    def parts(self) -> Contents:
        return {"tag": self.tag, **dict(enumerate(self.options))}

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        tag, *options = parts.values()
        return cls(tag, options)

    def on_host(self, forms: Forms) -> Form:
        return Chosen(forms.array(self.tag), tuple(map(forms.of, self.options)))

    def __deepcopy__(self, memo: Any) -> "Choice":
        return Choice(self.tag, copy.deepcopy(self.options, memo))

    def __getitem__(self, index: object) -> Any:
        return self.concrete()

    def __setitem__(self, index: object, value: object) -> None:
        self.concrete()

    def concrete(self) -> Any:
        raise Refusal(Reason.UNKNOWN_CONTENTS, "a value handed to a library")


def may_be_missing(value: object) -> bool:
    return isinstance(value, Choice) and any(option is UNBOUND for option in value.options)
