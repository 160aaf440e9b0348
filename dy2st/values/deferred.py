"""Values that only the host can compute from arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from dy2st.errors import Reason, Refusal
from dy2st.host.expressions import Applied, Form
from dy2st.values.protocol import Compound, Contents, Examples, Forms


class Deferred(Compound):
    """`function(*args)`, evaluated once the program has run. Mostly it is text: `f"{x:.2f}"`."""

    def __init__(
        self, function: Callable[..., object], args: Sequence[object], kind: type = str
    ) -> None:
        self.function, self.args, self.kind = function, tuple(args), kind

    @property
    def eager_type(self) -> type:
        return self.kind

    def layout(self) -> Hashable:
        return self.function, self.kind

    def parts(self) -> Contents:
        return dict(enumerate(self.args))

    @classmethod
    def rebuilt(cls, layout: Any, parts: Contents) -> Self:
        return cls(layout[0], list(parts.values()), layout[1])

    def example(self, examples: Examples) -> Any:
        return self.kind()

    def on_host(self, forms: Forms) -> Form:
        return Applied(self.function, *map(forms.plain, self.args))

    def concrete(self) -> Any:
        raise Refusal(Reason.NEEDS_VALUE, f"using a {self.kind.__name__} built from arrays")
