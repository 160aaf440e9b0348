"""Expressions that the host evaluates before and after a program runs.

They are data, so that each back end can read them: `codegen` writes Python for the fast call, and
`dy2st.export.describing` writes a saved model's manifest. For `return self.scale, int(x)`:

    Built(tuple, parts={0: Source("self.scale"), 1: Applied(python_number, Output(tracer))})
"""

import enum
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import jax


class Form:
    """How the host gets one value."""

    def inner(self) -> Iterable["Form"]:
        return ()


@dataclass(frozen=True, eq=False)
class Constant(Form):
    """The very same object on each call."""

    value: object


@dataclass(frozen=True, eq=False)
class Output(Form):
    """An array that the program gives back."""

    array: jax.Array


class Code(Form):
    """Python of dy2st's own, with a `{}` for each operand: `Code("len({}) == {}", source, 3)`.

    An operand that is no `Form` is a constant. So a user's text never becomes code.
    """

    __slots__ = ("key", "operands", "template")

    def __init__(self, template: str, *operands: object) -> None:
        self.template = template
        self.operands = [part if isinstance(part, Form) else Constant(part) for part in operands]
        self.key: Hashable = (template, *map(_key, self.operands))
        """Equal for two expressions that are the same."""

    def inner(self) -> Iterable[Form]:
        return self.operands


def calling(function: object, *args: object) -> Code:
    return Code(f"{{}}({', '.join(['{}'] * len(args))})", function, *args)


def _key(form: Form) -> Hashable:
    if type(form) is Constant:
        return constant_key(form.value)
    return form.key if type(form) is Code else form


def constant_key(value: object) -> Hashable:
    """Equal for constants that are interchangeable, as long as both are alive."""
    if type(value) in (str, int):
        return type(value), value
    if hasattr(type(value), "__self__") and callable(value):  # Made anew on each access.
        owner, name, function = (
            getattr(value, n, None) for n in ("__self__", "__name__", "__func__")
        )
        return id(owner), name, id(function)
    return id(value)


@dataclass(frozen=True, eq=False)
class Source(Form):
    """An outside value, which each call reads once, before the program runs."""

    name: str
    """Its variable in generated code."""
    code: Code
    label: str
    """How the user would spell it."""

    def root(self) -> "Source":
        """The argument or global through which it is reached."""
        parent = next(iter(sources_of([self.code])), None)
        return parent.root() if parent else self


class Aspect(enum.Enum):
    """What a guard checks. Each value completes "<label> ..." for when it fails."""

    TYPE = "has another type"
    NUMBER = "is another number"
    VALUE = "has another value"
    SIZE = "has other items"
    SHAPE = "has another shape or dtype"
    MISSING = "is gone"
    ALIAS = "is shared in another way"
    HOT = "has a length that comes often"


@dataclass(frozen=True, eq=False)
class Guard:
    """Something that the trace relied on. A call for which it is false needs another program."""

    code: Code
    label: str
    aspect: Aspect


Step = Source | Guard


class Applied(Form):
    """`function(*args)`."""

    def __init__(self, function: Callable[..., object], *args: Form) -> None:
        self.function, self.args = function, args

    def inner(self) -> Iterable[Form]:
        return self.args


@dataclass(frozen=True, eq=False)
class Once(Form):
    """An object with an identity: all uses of this form share one evaluation."""

    form: Form

    def inner(self) -> Iterable[Form]:
        return (self.form,)


@dataclass(frozen=True, eq=False)
class Spliced(Form):
    """Any number of a list's items: `*items`."""

    items: Form

    def inner(self) -> Iterable[Form]:
        return (self.items,)


@dataclass(frozen=True, eq=False)
class Chosen(Form):
    """`options[tag]`. The others are not evaluated."""

    tag: Form
    options: tuple[Form, ...]

    def inner(self) -> Iterable[Form]:
        return (self.tag, *self.options)


@dataclass(eq=False)
class Built(Form):
    """A new object, made by `create(layout, contents)`.

    If it has a `write`, it is made empty and then filled, so it may hold itself.
    """

    cls: type
    layout: object
    create: Callable[..., object]
    write: Callable[..., None] | None
    parts: list[tuple[Form, Form]] = field(default_factory=list)
    """Its keys and their values."""
    has_gaps: bool = False
    """Whether some keys are there on only some paths."""
    is_shared: bool = False
    """For one without a `write`: whether several references lead to it."""
    order: Form | None = None
    """For a dict, its keys in their order, if the path decides that."""

    def inner(self) -> Iterable[Form]:
        return [*(form for pair in self.parts for form in pair), *filter(None, [self.order])]


@dataclass(frozen=True, eq=False)
class CopyOrOriginal(Form):
    """A merged object, which on some paths is one of the caller's own: `originals[tag]`."""

    copy: Form
    tag: Form
    originals: dict[int, Source]

    def inner(self) -> Iterable[Form]:
        return (self.copy, self.tag, *self.originals.values())


def forms_in(roots: Iterable[Form]) -> Iterator[Form]:
    """These forms and all inside them, each once, in the order of evaluation."""
    pending, seen = list(roots)[::-1], set()
    while pending:
        if (form := pending.pop()) not in seen:
            seen.add(form)
            yield form
            pending += reversed(list(form.inner()))


def sources_of(roots: Iterable[Form]) -> list[Source]:
    return [form for form in forms_in(roots) if type(form) is Source]


def arrays_of(roots: Iterable[Form]) -> list[jax.Array]:
    """What the program has to give back for these forms."""
    return [*{id(f.array): f.array for f in forms_in(roots) if type(f) is Output}.values()]
