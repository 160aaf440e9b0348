"""Python text for host expressions. Outside values appear in it only as named constants."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from dy2st.host import conversions
from dy2st.host.expressions import (
    Applied,
    Built,
    Chosen,
    Code,
    Constant,
    CopyOrOriginal,
    Form,
    Once,
    Output,
    Source,
    Spliced,
    constant_key,
)


class Namespace:
    """The constants of one program's generated code."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._names: dict[Hashable, str] = {}

    def quote(self, value: object) -> str:
        if value is None or type(value) is bool:
            return repr(value)
        if type(value) is int and abs(value) < 2**63:
            return f"({value})" if value < 0 else repr(value)
        if (key := constant_key(value)) not in self._names:
            self._names[key] = f"c{len(self.constants)}"
            self.constants[self._names[key]] = value
        return self._names[key]

    def define(self, name: str, parameters: Iterable[str], body: list[str]) -> Callable[..., Any]:
        text = "\n".join([f"def {name}({', '.join(parameters)}):", *indented(body)])
        made: dict[str, Callable[..., Any]] = {}
        exec(compile(text, "<dy2st>", "exec"), self.constants, made)
        return made[name]


def output_names(arrays: Sequence[jax.Array]) -> dict[int, str]:
    return {id(array): f"o{index}" for index, array in enumerate(arrays)}


class Writer:
    """Turns each form into an expression, which is valid after the statements in `lines`."""

    def __init__(self, namespace: Namespace, outputs: dict[int, str] | None = None) -> None:
        self.quote, self.outputs = namespace.quote, outputs or {}
        self.lines: list[str] = []
        self.spelled_out: dict[Source, str] = {}
        """The text of each source that has no variable."""
        self._made: dict[Form, str] = {}

    def text(self, form: Form) -> str:
        match form:
            case Source():
                return self.spelled_out.get(form, form.name)
            case Constant():
                return self.quote(form.value)
            case Code():
                return form.template.format(*map(self.text, form.operands))
            case Output():
                return self.outputs[id(form.array)]
            case Applied():
                return f"{self.quote(form.function)}({', '.join(map(self.text, form.args))})"
            case Spliced():
                return "*" + self.text(form.items)
            case Chosen():
                return self._chosen(form)
            case CopyOrOriginal():
                originals = ", ".join(f"{n}: {s.name}" for n, s in form.originals.items())
                operands = f"{self.text(form.tag)}, {self.text(form.copy)}, {{{originals}}}"
                return f"{self.quote(conversions.original_or_copy)}({operands})"
            case Once() | Built() if form in self._made:
                return self._made[form]
            case Once():
                value = self.text(form.form)
                self.lines.append(f"{self._new_name(form)} = {value}")
                return self._made[form]
            case Built() if form.is_shared:
                return self._shared(form)
            case Built():
                return self._filled(form) if form.write else self._created(form)
        raise TypeError(f"no code for {form!r}")

    def _chosen(self, form: Chosen) -> str:
        """If an option stands for any number of a list's items, so does the choice."""
        texts = [self.text(option) for option in form.options]
        star = "*" if any(text.startswith("*") for text in texts) else ""
        options = ", ".join(f"lambda: [{text}]" if star else f"lambda: {text}" for text in texts)
        return f"{star}{self.quote(conversions.chosen)}({self.text(form.tag)}, {options})"

    def _new_name(self, form: Form) -> str:
        self._made[form] = f"m{len(self._made)}"
        return self._made[form]

    def _values(self, form: Built) -> str:
        return "".join(self.text(value) + ", " for _, value in form.parts)

    def _contents(self, form: Built) -> str:
        return "{" + ", ".join(f"{self.text(k)}: {self.text(v)}" for k, v in form.parts) + "}"

    def _created(self, form: Built) -> str:
        if form.cls is tuple:
            return f"({self._values(form)})"
        return f"{self.quote(form.create)}({self.quote(form.layout)}, {self._contents(form)})"

    def _shared(self, form: Built) -> str:
        value = self._created(form)
        if form not in self._made:  # A part that leads back to it has named it already.
            self.lines.append(f"{self._new_name(form)} = {value}")
        return self._made[form]

    def _filled(self, form: Built) -> str:
        name, quote, add = self._new_name(form), self.quote, self.lines.append
        if form.cls in (list, deque):
            empty = f"{quote(form.create)}({quote(form.layout)}, {{}})"
            add(f"{name} = {'[]' if form.cls is list else empty}")
            add(f"{name} += [{self._values(form)}]")
        elif form.cls is dict and not form.has_gaps:
            keys = f"dict.fromkeys({self.text(form.order)})" if form.order else "{}"
            add(f"{name} = {keys}")
            add(f"{name} |= {self._contents(form)}")
        else:
            add(f"{name} = {quote(form.create)}({quote(form.layout)}, {{}})")
            add(f"{quote(form.write)}({name}, {self._contents(form)})")
        return name


def compile_action(
    form: Form, arrays: Sequence[jax.Array], sources: Iterable[Source]
) -> Callable[..., None]:
    """A function that evaluates `form`, given a dict of its sources and then its arrays."""
    namespace, outputs = Namespace(), output_names(arrays)
    writer = Writer(namespace, outputs)
    action = writer.text(form)
    reads = [f"{source.name} = values[{source.name!r}]" for source in sources]
    return namespace.define(
        "action", ["values", *outputs.values()], [*reads, *writer.lines, action]
    )


def indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]
