"""Describing a trace's values to the host, which rebuilds them from the program's arrays."""

import enum
import gc
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

import jax

from dy2st.errors import Reason, Refusal
from dy2st.host import conversions, rows
from dy2st.host.expressions import (
    Applied,
    Built,
    Code,
    Constant,
    CopyOrOriginal,
    Form,
    Once,
    Output,
    Source,
)
from dy2st.host.padded_inputs import trimmed
from dy2st.host.streams import STREAM_TYPES
from dy2st.ir.jax_compat import Tracer, is_eager
from dy2st.ir.primitives.bounded import buffer_of, length
from dy2st.ir.sizes.size import Size, is_bounded
from dy2st.staging import promotions
from dy2st.staging.host_rows import HostRows
from dy2st.staging.trace import Trace
from dy2st.state.adapters import adapter_for
from dy2st.state.adapters.base import Adapter, Attribute
from dy2st.state.adapters.instances import instance_dict
from dy2st.state.journal import SPOILED, Snapshot
from dy2st.state.provenance import Detour, describe
from dy2st.state.shadows import Unread
from dy2st.state.walk import parts_of, reachable
from dy2st.values.bounded_lists import ENTRIES, BoundedList
from dy2st.values.choices import may_be_missing
from dy2st.values.lazy import force, peek
from dy2st.values.numpy_arrays import NumpyBuffer
from dy2st.values.plain import PLAIN, OnlyWhileTracing
from dy2st.values.protocol import Compound, Contents, StandIn
from dy2st.values.scalars import FreeSize, Number, Scalar, python_type

_BOOKKEEPING = ("_abc_impl", "_fields", "_field_defaults", "_is_protocol")


def _has_data(cls: type) -> bool:
    return not issubclass(cls, enum.Enum) and any(
        not (name.startswith("__") or name in _BOOKKEEPING or hasattr(type(entry), "__get__"))
        for name, entry in vars(cls).items()
    )


class FormBuilder:
    """Gives the `Form` of each value, as it is in `state`. Outside values become their sources."""

    keeps_classes = True
    """Whether objects are rebuilt as what they are. A saved model keeps only their data."""
    only_shows = False
    """Whether the values are for a print or the like, which neither keeps nor changes them."""
    joins_twins = False
    """Whether two objects that may be one are made one where they are."""
    host_rows: HostRows | None = None
    """If given, the host may cut many results out of one array."""

    def __init__(
        self,
        trace: Trace,
        state: Snapshot | None = None,
        forwarded: Mapping[int, Source] | None = None,
    ) -> None:
        """`forwarded` holds, by id, the input tracers that need not pass through the program."""
        self.trace, self._state, self._forwarded = trace, state, forwarded or {}
        self._is_only_read = False
        self.is_plain, self.is_piece = False, trace.options.is_piece
        self._made: dict[int, tuple[object, Form]] = {}
        self._records: dict[tuple[int, bool], tuple[object, Built]] = {}
        """The same for what cannot change, which has a plain form and another."""
        self._origins: set[Hashable] = set()
        self._by_key = Once(Applied(dict))

    def of(self, value: object) -> Form:
        if (source := self._source_of(value)) is not None:
            return source
        if type(value := force(value)) in PLAIN:
            return Constant(value)
        if id(value) in self._made:
            return self._made[id(value)][1]
        if self.is_piece and self._holds_copies(value):  # Python may go on to write to them.
            raise Refusal(Reason.UNCERTAIN_ALIAS, "an item of a list that arrays grow or reorder")
        if self.trace.options.tests_identity and self._was_chosen(value):
            raise Refusal(Reason.UNCERTAIN_ALIAS, "an operand of `is`")
        if self.trace.merges.former_types(value):
            self._check_promotion(value)
        if isinstance(value, Tracer):
            array = self.array(value)
            return Applied(conversions.known, array) if self.is_plain else array
        if isinstance(value, StandIn):
            return self._stand_in(value)
        if self.keeps_classes and (owner := self.trace.journal.owner(value)) is not None:
            return Applied(instance_dict, self.of(owner))
        if self.keeps_classes:
            self._check_class(value)
        if adapter := adapter_for(value):
            is_plain = isinstance(value, BaseException) or self.is_plain
            with self._plainly(is_plain and not isinstance(value, FunctionType)):
                return self._object(value, adapter)
        return self._atom(value)

    def plain(self, value: object) -> Form:
        with self._plainly(True):
            return self.of(value)

    def array(self, array: Any) -> Form:
        if not isinstance(array, Tracer):
            return Constant(array)
        if isinstance(jax.typeof(array), jax.ref.AbstractRef) and id(array) not in self._forwarded:
            raise Refusal(Reason.UNSUPPORTED, "handing out a jax.Ref made inside")
        if self.host_rows and (row := self.host_rows.form_of(array, self._is_only_read)):
            return row
        is_as_given = any(map(self.trace.sizes.is_callers, array.shape))
        if id(array) in self._forwarded or not is_bounded(array.shape) or is_as_given:
            return self._forwarded.get(id(array)) or Output(array)
        if (given := self.trace.lengths.inputs.get(id(array))) and isinstance(
            given.real, jax.Array
        ):
            return given.source
        sizes = [self._size(size) if type(size) is Size else Constant(None) for size in array.shape]
        return Applied(trimmed, Output(buffer_of(array)), *sizes)

    def _size(self, size: Size) -> Form:
        exact = FreeSize(size).as_exact()
        return Output(length(size)) if exact is None else self.of(exact)

    def parts(self, value: object) -> Contents:
        contents = self.trace.journal.read(value, self._state)
        if SPOILED in contents:
            raise contents[SPOILED]
        return contents

    def key(self, key: object) -> Form:
        return Constant(key) if type(key) is Attribute or not adapter_for(key) else self.of(key)

    def pairs(self, contents: Contents) -> list[tuple[Form, Form]]:
        return [(self.key(key), self.of(value)) for key, value in contents.items()]

    @contextmanager
    def _plainly(self, is_plain: bool) -> Iterator[None]:
        outer, self.is_plain = self.is_plain, is_plain
        try:
            yield
        finally:
            self.is_plain = outer

    def _source_of(self, value: object) -> Source | None:
        shadows, value = self.trace.shadows, peek(value)
        if isinstance(value, Unread):
            return value.locate(value.key)
        if origin := shadows.origins.get(id(value)) or shadows.records.get(id(value)):
            return origin.source
        return shadows.atoms[id(value)][1] if id(value) in shadows.atoms else None

    def _check_promotion(self, number: Any) -> None:
        """A result may stay promoted, unless it was a flag. So may text that reads the same."""
        kind = python_type((number.array if isinstance(number, Scalar) else number).dtype)

        def is_seen(former: type) -> bool:
            is_telling = former is bool or (self.is_plain and former is int)
            return self.is_piece or (is_telling and former is not kind)

        if not promotions.need_eager_type(self.trace, number, is_seen) and self.is_piece:
            raise Refusal(Reason.NEEDS_VALUE, "a number whose type a branch or loop chose")

    def _holds_copies(self, value: object) -> bool:
        is_list = isinstance(value, BoundedList) and value.has_mutable_items
        return is_list or id(value) in self.trace.journal.taken_out

    def _was_chosen(self, value: object) -> bool:
        merges = self.trace.merges
        if isinstance(value, Number) and value.eager_type is float:
            return id(value.array) in merges.arrays
        return id(value) in merges.arrays or id(value) in merges.picked

    def _stand_in(self, value: StandIn) -> Form:
        outer, self._is_only_read = self._is_only_read, isinstance(value, Scalar | NumpyBuffer)
        try:
            form = value.on_host(self)
        finally:
            self._is_only_read = outer
        if isinstance(value, Compound) and value.is_mutable:
            form = self._with_identity(value, form)
        return form

    def _atom(self, value: object) -> Form:
        if isinstance(value, Detour):
            return self.of(value.__wrapped__)
        if isinstance(value, OnlyWhileTracing):
            raise Refusal(Reason.UNSUPPORTED, "handing out a method of an array")
        if type(value) is BuiltinMethodType and type(value.__self__) in STREAM_TYPES:
            return Applied(getattr, self.of(value.__self__), Constant(value.__name__))
        is_made_inside = self._is_calls_own(value) and not isinstance(value, type)
        if is_made_inside or self._holds_the_traces(value):
            raise Refusal(Reason.UNSUPPORTED, f"handing out {describe(value)} made inside")
        return Constant(value)

    def _is_calls_own(self, atom: object) -> bool:
        journal = self.trace.journal
        return bool(journal.birth(atom)) and not (self.only_shows and id(atom) in journal.made_anew)

    def _check_class(self, value: object) -> None:
        """A class that was defined inside is the same one on each call, with all that it holds."""
        cls, journal = value if isinstance(value, type) else type(value), self.trace.journal

        def read(part: object) -> Contents | None:
            if isinstance(part, type):
                is_inner = journal.birth(part)
                return (
                    dict(enumerate([*vars(part).values(), *part.__bases__])) if is_inner else None
                )
            return {0: peek(part)} if peek(part) is not part else parts_of(part)

        if journal.birth(cls):
            parts = map(peek, reachable([cls], read))
            has_arrays = any(isinstance(part, Tracer | StandIn) for part in parts)
            inner = filter(journal.birth, cls.__mro__)
            if has_arrays or (value is cls and any(map(_has_data, inner))):
                subject = f"handing out the class {cls.__name__}, which was defined inside,"
                raise Refusal(Reason.UNSUPPORTED, subject)

    def _holds_the_traces(self, atom: object) -> bool:
        """A `MappingProxyType`, say, would go on showing the trace's own dict."""
        journal = self.trace.journal

        def read(value: object) -> Contents | None:
            is_holder = value is atom or type(value) in (tuple, dict)
            is_code = isinstance(value, type | FunctionType | ModuleType)
            return dict(enumerate(gc.get_referents(value))) if is_holder and not is_code else None

        def is_the_traces(part: object) -> bool:
            is_object = journal.is_known(part) and not callable(part)
            is_own = is_object and (adapter_for(part) or self._is_calls_own(part))
            return isinstance(part, Tracer | StandIn) or bool(is_own)

        return any(map(is_the_traces, reachable([atom], read)))

    def _object(self, obj: object, adapter: Adapter) -> Form:
        if known := self._records.get((id(obj), self.is_plain)):
            known[1].is_shared = True
            return known[1]
        contents = self.parts(obj)
        if ENTRIES in contents:
            return self._table(obj, adapter, dict(contents))
        if self.is_piece and isinstance(obj, set) and contents:  # Its table would be another.
            raise Refusal(Reason.UNKNOWN_CONTENTS, "the order of a set")
        write = adapter.write if adapter.mutable else None
        built = Built(type(obj), adapter.layout(obj), adapter.create, write)
        built.has_gaps = any(map(may_be_missing, contents.values()))
        if not adapter.mutable:
            self._records[id(obj), self.is_plain] = obj, built
        form = self._with_identity(obj, built) if adapter.mutable else built
        built.parts = self.pairs(contents)
        built.order = self._order(obj)
        return form

    def _order(self, obj: object) -> Form | None:
        """Neither a saved model nor a caller's transformation could go by a tag."""
        trace, orders = self.trace, self.trace.key_orders
        if (tag := orders.tag_of_result(obj)) is None:
            return None
        is_saved = trace.options.is_for_saving or not self.keeps_classes
        if is_saved or not trace.is_direct(test=is_eager):
            orders.need(obj)
        return Applied(conversions.item_at, Constant(orders.by_tag), self.array(tag))

    def _table(self, obj: object, adapter: Adapter, contents: Contents) -> Form:
        pairs = Code("[{}]", self.of(contents.pop(ENTRIES)))
        empty = Built(type(obj), adapter.layout(obj), adapter.create, None, self.pairs(contents))
        return self._with_identity(obj, Once(Applied(rows.with_entries, empty, pairs)))

    def _with_identity(self, obj: object, form: Form) -> Form:
        """All paths to a mutable object lead to one. A merged one may be the caller's own."""
        trace, journal = self.trace, self.trace.journal
        if trace.options.is_piece or journal.has_parts:  # A loop's many items may all be twins.
            self._check_twins(obj)
        if self.joins_twins and (origins := self._inner_origins(obj)):
            form = self._by_serial(obj, form, origins)
        if (tag := trace.merges.identities.get(id(obj))) is not None:
            outside = {n: trace.shadows.origins[k] for k, n in trace.merges.outside_numbers.items()}
            originals = {
                n: o.source for n, o in outside.items() if journal.may_alias(obj, o.shadow)
            }
            form = CopyOrOriginal(form, self.array(force(tag)), originals)
        self._made[id(obj)] = obj, form
        return form

    def _inner_origins(self, obj: object) -> set[Hashable]:
        outside = self.trace.shadows.origins
        return {origin for origin in self.trace.journal.origins(obj) if origin not in outside}

    def _by_serial(self, obj: object, form: Form, origins: set[Hashable]) -> Form:
        serials = self.trace.serials
        if not self._origins.isdisjoint(origins):
            serials.need()
        self._origins |= origins
        if not serials.length:
            return form
        key = Once(Applied(conversions.serial_key, self.array(serials.of(obj))))
        return Applied(dict.setdefault, self._by_key, key, form)

    def _check_twins(self, obj: object) -> None:
        trace, twins = self.trace, self.trace.journal.twins(obj)
        others = [self._made[key][0] for key in twins if key in self._made]
        if trace.options.is_piece and others:
            raise Refusal(Reason.UNCERTAIN_ALIAS, describe(obj))
        is_part = trace.journal.may_be_part
        is_shared = others or not twins.isdisjoint(trace.shadows.origins)
        if is_shared and any(map(is_part, [obj, *others])):
            subject = "handing out a view that a loop keeps slicing, beside its base,"
            raise Refusal(Reason.UNSUPPORTED, subject)
