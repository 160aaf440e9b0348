"""What a library is handed: read whole beforehand and compared afterwards, to find its writes.

The user's functions and methods that it may call back are converted.
"""

import enum
import operator
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CellType, FunctionType, GenericAlias, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dy2st.errors import Reason, Refusal
from dy2st.ir.jax_compat import Tracer, current_jax_trace, owner_of
from dy2st.ir.sizes.cases import Renaming
from dy2st.rewrite.build import is_rewritten
from dy2st.runtime.foreign import patches, purity
from dy2st.runtime.foreign.hidden_data import holds_what_can_change
from dy2st.runtime.foreign.numpy_constants import as_constant, can_be_constant
from dy2st.runtime.foreign.own_flatten import has_own_flatten
from dy2st.runtime.foreign.routing import Routed
from dy2st.runtime.foreign.surroundings import Surroundings, acting_library, running_objects
from dy2st.runtime.foreign.value_checks import ValueChecks
from dy2st.runtime.foreign.watch import current_watch
from dy2st.runtime.objects import tracking
from dy2st.runtime.objects.queries import query
from dy2st.staging.merge import same_contents
from dy2st.staging.regions import advance
from dy2st.staging.trace import Trace
from dy2st.state import libraries, provenance
from dy2st.state.adapters import NATIVE_METHODS, adapter_for
from dy2st.state.adapters.base import Adapter, Attribute
from dy2st.state.adapters.callables import cell_value
from dy2st.state.adapters.singletons import is_marker
from dy2st.state.provenance import describe, is_users, library_of, package_of
from dy2st.state.reads import compares_by_value
from dy2st.state.walk import parts_of, reachable, replaced
from dy2st.values.bounded_lists import BoundedList
from dy2st.values.choices import Choice, may_be_missing
from dy2st.values.lazy import force
from dy2st.values.numpy_arrays import NumpyArray
from dy2st.values.plain import BUFFERS, PLAIN
from dy2st.values.protocol import Contents, StandIn
from dy2st.values.scalars import Exact, FreeSize, Number, NumpyScalar, Scalar

_Loan = tuple[Any, Adapter, Contents, Contents]
"""An object, its adapter, its own parts and those that the library is shown."""


class Holder(enum.Enum):
    """What holds a value, which tells how likely the library is to use it."""

    ARGUMENT = enum.auto()
    USERS_OBJECT = enum.auto()
    LIBRARY_OBJECT = enum.auto()


class HeldChoice(Refusal):
    """An object for a library holds one of several values. The call may be staged for each."""

    def __init__(self, obj: object, key: object, choice: Choice) -> None:
        super().__init__(Reason.UNKNOWN_CONTENTS, f"{describe(obj)} that is handed to a library")
        self.obj, self.key, self.choice = obj, key, choice


class Handover:
    """One call's arguments, made fit for a library. If `numeric`, stand-ins become arrays."""

    def __init__(self, trace: Trace, numeric: bool, renaming: Renaming | None = None) -> None:
        self.trace, self.numeric, self.renaming = trace, numeric, renaming or Renaming()
        self.symbols: list[Exact] = []

        self.tracers: set[int] = set()
        self.has_tracers = self.has_numbers = self.has_numpy = self.has_callbacks = False
        self.sees_sharing = self.stages_numbers = True
        self.has_raw_numbers = self.has_numbers_inside = False
        """Whether it got a number's stand-in; whether a library in its callbacks got a number."""
        self.has_constants = self.gives_constants = False
        """Whether there are NumPy arrays that it could be given as they are, and whether it is."""
        self._needs_real_numbers = self._takes_proxies = False
        self._sorts_leaves = self._needs_values = False
        self.call: tuple[object, tuple[object, ...]] = None, ()
        self.callback_error: BaseException | None = None
        self.checks = ValueChecks(trace)
        self._receivers: list[object] = []
        """The objects of the user's bound methods, which are handed over last."""
        self._function: object = None
        self._library: libraries.Library | None = None
        self._seen: set[int] = set()
        self._option_tables: set[int] = set()
        self._direct: list[object] = []
        """The arguments that have no parts, among which a file or a device may be named."""
        self._surroundings: Surroundings | None = None
        self.originals: dict[int, tuple[Any, Any]] = {}
        """By id, each tracer that it was given for a stand-in, with that stand-in."""
        self.constants: dict[int, tuple[NumpyArray, Any]] = {}
        """By the id of each real array that NumPy or SciPy was given, its stand-in and itself."""
        self.changed: dict[int, object] = {}
        """By id, the objects that it wrote to."""
        self._has_hidden_arguments = False
        self._lent: list[_Loan] = []
        self._lent_by_arm: list[_Loan] = []
        """What a callback returned from a trace of its own, whose tracers end with that."""
        self._jax_trace = current_jax_trace()
        # Code after a `raise` that a handler catches is computed anyway, and must give no NaN.
        self._mask = (
            trace.alive()
            if numeric and (trace.errors.handlers or trace.errors.speculating)
            else None
        )

    def fit(self, function: object, is_retry: bool = False) -> None:
        """Hand things over as the library of this function needs them."""
        self._function = function
        self._library = library = acting_library(function)
        self.sees_sharing = not library.is_layer_code(function)
        self.stages_numbers = not library.tells_numbers_from_arrays
        self._needs_real_numbers = library.is_watched
        sees_trees = library.sees_only_trees and not library.keeps_its_trace(function)
        self._takes_proxies = sees_trees or not self.sees_sharing
        self._sorts_leaves = library.sorts_leaves(function) and not is_retry
        self._needs_values = library.goes_by_types

    def give(self, value: Any, holder: Holder = Holder.ARGUMENT) -> Any:
        if type(value := force(value)) in PLAIN:
            if holder is Holder.ARGUMENT and type(value) in (str, bytes):
                self._direct.append(value)
            return value
        if isinstance(value, Tracer):
            return self._tracer(value)
        if isinstance(value, StandIn):
            return self._stand_in(value, holder)
        adapter = None if isinstance(value, NATIVE_METHODS) else adapter_for(value)
        if is_users(type(value)) or isinstance(value, type):
            self.has_callbacks |= patches.convert_methods(self.trace, value)
            patches.read_class_data(self.trace, value)
        if not adapter:
            return self._atom(value, holder)
        if isinstance(value, FunctionType):  # Converted code tracks its own reads.
            self.has_callbacks = True
            self.give((value.__kwdefaults__, vars(value)), Holder.USERS_OBJECT)
            return value
        if self._needs_real_numbers and _is_users_method(value):
            self.give(value.__func__, holder)
            self._receivers.append(value.__self__)
            return value
        if not isinstance(value, list | tuple | dict | slice | CellType) and adapter.mutable:
            is_data = is_users(cls := type(value)) or library_of(cls).is_record(cls)
            holder = Holder.USERS_OBJECT if is_data else Holder.LIBRARY_OBJECT
        given = (self._lend if adapter.mutable else self._rebuilt)(value, adapter, holder)
        for part in reachable([value]) if has_own_flatten(type(value)) else ():
            self.trace.key_orders.hold(part)
        return given

    def _rebuilt(self, value: Any, adapter: Adapter, holder: Holder) -> Any:
        parts = adapter.read(value)
        given = {key: self.give(part, holder) for key, part in parts.items()}
        is_same = all(map(operator.is_, parts.values(), given.values()))
        return value if is_same else adapter.create(adapter.layout(value), given)

    def give_hidden_arguments(self, function: Any, args: tuple[Any, ...]) -> None:
        """The last step before the call: what the library reads besides its arguments."""
        self.call = function, args
        for obj in running_objects(self.trace, function, args):
            self._has_hidden_arguments = True
            self.give(obj, Holder.LIBRARY_OBJECT)
        self._give_receivers()
        has_numpy = any(not isinstance(v, Exact) for _, v in self.originals.values())
        self._surroundings = Surroundings(self.trace, function, self._direct, has_numpy)

    def _give_receivers(self) -> None:
        """Converted code is all that reads them, so their changing numbers need not be fixed."""
        needs_real_numbers, self._needs_real_numbers = self._needs_real_numbers, False
        while self._receivers:
            self.give(self._receivers.pop(), Holder.USERS_OBJECT)
        self._needs_real_numbers = needs_real_numbers

    @property
    def can_be_repeated(self) -> bool:
        """Whether the same call on copies of its arguments would leave the user's state alone."""
        return not (self.has_callbacks or self._has_hidden_arguments)

    def _tracer(self, tracer: jax.Array) -> jax.Array:
        self.has_tracers = True
        self.tracers.add(id(tracer))
        tracer = self.renaming.array(tracer)
        if self._mask is not None and jnp.issubdtype(tracer.dtype, jnp.inexact):
            return lax.select(self._mask, tracer, lax.stop_gradient(tracer))
        return tracer

    def _standing_for(self, original: Any, array: Any) -> Any:
        if isinstance(array, Tracer):
            if id(array) in self.tracers:  # It came from that array, and must be told from it.
                array = array.copy()
            self.originals[id(array)] = array, original
            if isinstance(original, Scalar):
                self.trace.calls.lent[id(array)] = array, original
            current_watch().follow(array)
        elif isinstance(original, NumpyArray) and self._library and self._library.has_open_objects:
            self.constants[id(array)] = original, array
        return array

    def passed_on(self, value: Any) -> Any:
        """A Python number or NumPy array that the library only handed through is one again."""

        def leaf(value: object) -> object:
            is_lent = id(value) in self.originals and id(value) not in self.tracers
            return self.originals[id(value)][1] if is_lent else value

        def read(value: object) -> Contents | None:
            return parts_of(value) if isinstance(value, tuple | list | dict) else None

        return replaced(value, leaf, read) if self.originals else value

    def _stand_in(self, value: StandIn, holder: Holder) -> Any:
        if self._needs_values and isinstance(value, Exact | Scalar):
            return value.concrete()
        if isinstance(value, Exact):
            if holder is Holder.LIBRARY_OBJECT or self._needs_real_numbers:
                return value.concrete()
            self.symbols.append(value)
            is_staged = self.numeric and self.stages_numbers and holder is Holder.ARGUMENT
            return self._standing_for(value, value.for_library()) if is_staged else value
        if self.numeric and can_be_constant(self.trace, value):
            self.has_constants = True
            if self.gives_constants:
                return as_constant(self.trace, value)
        self.has_tracers = True
        self.has_numbers |= isinstance(value, Scalar | FreeSize)
        self.has_numpy |= isinstance(value, NumpyArray | NumpyScalar)
        for frame in self.trace.calls.frames if isinstance(value, Scalar) else ():
            if frame.handover:
                frame.handover.has_numbers_inside = True
        if self._sorts_leaves and isinstance(value, Number) and self._outlives_the_call(value):
            self.has_raw_numbers = True
            return value
        if isinstance(value, BoundedList):
            return value if holder is Holder.USERS_OBJECT else value.concrete()
        if not self.numeric or (
            holder is Holder.USERS_OBJECT and not hasattr(value, "__jax_array__")
        ):
            return value
        self.trace.journal.check(value)
        array = value.for_library()
        if isinstance(value, FreeSize):
            return self.renaming.size(array)
        array = self.renaming.array(array) if isinstance(array, Tracer) else array
        if isinstance(value, Scalar) and self._mask is not None:
            array = self._tracer(array)
            self.tracers.discard(id(array))
        return self._standing_for(value, array)

    def _outlives_the_call(self, number: Number) -> bool:
        is_argument = self.call[0] is None or not isinstance(number.array, Tracer)
        return is_argument or owner_of(number.array) is self._jax_trace

    def _atom(self, value: Any, holder: Holder) -> Any:
        trace = self.trace
        owner = value.__self__ if isinstance(value, NATIVE_METHODS) else value
        tracking.use(trace, owner)
        trace.untracked.use(
            owner, keeps_it=self._library is not None and self._library.takes_arrays
        )
        if isinstance(value, FunctionType) and is_users(value):
            return self.give(tracking.outside(trace, value, value.__name__), holder)
        if isinstance(value, FunctionType) and trace.journal.is_known(value):
            self._give_closure(value)
            return value
        if trace.journal.is_known(value) and tracking.may_change_itself(value):
            advance(trace, value, describe(value))
        if type(value).__module__ == "decimal":
            query(trace, _decimal_settings, ())
        may_be_read = holder is not Holder.USERS_OBJECT and trace.shadows.is_outside(value)
        if may_be_read and holds_what_can_change(value):
            raise Refusal(Reason.OPAQUE_OBJECT, describe(value))
        if holder is not Holder.ARGUMENT or isinstance(value, type | ModuleType | enum.Enum):
            return value
        self._direct.append(value)
        if isinstance(value, (Iterator, *BUFFERS)):
            advance(trace, value, describe(value))
        elif callable(value):
            if not self.numeric and not isinstance(value, provenance.Wrapper):
                return self._callback(value)
            if not purity.is_pure(value):
                raise Refusal(Reason.IMPURE_CALL, describe(value))
        elif is_marker(value):
            trace.shadows.held.note(value, describe(value))
        elif trace.shadows.is_outside(value) and not compares_by_value(value):
            if not library_of(value).has_inert_objects and type(value) is not object:
                raise Refusal(Reason.OPAQUE_OBJECT, describe(value))
        return value

    def _give_closure(self, function: FunctionType) -> None:
        """A library's closure, such as `jax.grad(loss)`, may hold the user's objects."""
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        for cell in function.__closure__ or ():
            held = force(cell_value(cell))
            if type(held) is FunctionType and not adapter_for(held) and not is_users(held):
                self._give_closure(held)
            elif adapter_for(held):
                self.give(held, Holder.LIBRARY_OBJECT)

    def _callback(self, function: Any) -> Any:
        """For `map(float, xs)` and the like."""
        if purity.takes_arrays(function) or package_of(function) == libraries.OWN_PACKAGE:
            return function
        if isinstance(function, GenericAlias) or package_of(type(function)) == "typing":
            return function
        self.has_callbacks = True
        is_compared = "__lt__" in vars(type(function))  # As the keys of `functools.cmp_to_key` are.
        return function if is_compared and package_of(function) == "functools" else Routed(function)

    def _lend(self, obj: Any, adapter: Adapter, holder: Holder) -> Any:
        trace = self.trace
        if id(obj) in self._seen:
            return obj
        self._seen.add(id(obj))
        if not self._takes_proxies:
            trace.journal.need_original(obj)
        tracking.opened(trace, obj, self._ignores_order(obj))
        patches.note_unlisted_class_data(trace, obj)
        is_object = not isinstance(obj, list | dict | CellType) and not trace.journal.behind(obj)
        if is_object and self.sees_sharing:
            trace.shadows.observe_identity(obj)
        trace.journal.protect(obj)
        adapter.prepare_for_library(obj)
        contents = adapter.read(obj)
        for key, part in (
            contents.items() if self.numeric and holder is Holder.LIBRARY_OBJECT else ()
        ):
            if type(part) is Choice and not may_be_missing(part):
                raise HeldChoice(obj, key, part)
        for name in library_of(type(obj)).option_tables(type(obj)) or ():
            self._option_tables.add(id(contents.get(Attribute(name))))
        given = {key: self.give(part, holder) for key, part in contents.items()}
        if not same_contents(contents, given):
            adapter.write(obj, given)
        self._lent.append((obj, adapter, contents, given))
        return obj

    def _ignores_order(self, obj: object) -> bool:
        if type(obj) not in (dict, defaultdict) or not self._library:
            return False
        return self._library.ignores_key_order(self._function, id(obj) in self._option_tables)

    def need_key_orders(self) -> None:
        """For a result that may show them after all, such as text."""
        for obj, *_ in self._lent:
            self.trace.key_orders.hold(obj)

    def take_back(self) -> None:
        """Put the stand-ins back, and log what the library changed."""
        for key in self.originals:
            self.trace.calls.lent.pop(key, None)
        if self.trace.region.depth:
            self._forget_first_use()
        self._settle([*self._lent, *self._lent_by_arm])
        if self._surroundings:
            self._surroundings.close()

    def _settle(self, loans: list[_Loan]) -> None:
        for obj, adapter, contents, given in loans:
            now = adapter.read(obj)
            if not same_contents(now, given):
                self.trace.journal.before_write(obj)
                self.trace.key_orders.note_foreign(obj)
                self.changed[id(obj)] = obj
                for part in now.values():
                    tracking.adopt(self.trace, part, boxes=False)
            originals = {id(given[k]): part for k, part in contents.items() if given[k] is not part}
            if originals:
                adapter.write(obj, {k: originals.get(id(part), part) for k, part in now.items()})

    def _forget_first_use(self) -> None:
        """What a library sets up lazily would make the paths of a branch or a loop differ."""
        given = {id(obj): (obj, parts) for obj, _, _, parts in self._lent}
        for library in self.trace.shadows.libraries if given else ():
            for obj in library.set_up_lazily(*self.call, given):
                if id(obj) in given and (adapter := adapter_for(obj)):
                    adapter.write(obj, given[id(obj)][1])

    def undo(self) -> list[tuple[object, Contents]]:
        """Put back what the library changed, for another attempt. Gives what it had left."""
        changes = [(obj, adapter.read(obj)) for obj, adapter, _, _ in self._lent]
        for (obj, now), (_, adapter, contents, _) in zip(changes, self._lent, strict=True):
            if not same_contents(now, contents):
                adapter.write(obj, contents)
        return changes

    def before_callback(self) -> None:
        self._settle(self._lent_by_arm)
        self._lent_by_arm = []
        if self._surroundings:
            self._surroundings.note_births()

    def take_result(self, value: Any) -> Any:
        """What a converted callback returns."""
        self._seen.clear()
        if self._surroundings:
            self._surroundings.resume()
        count = len(self._lent)
        given = self.give(value) if self.numeric else value
        self._give_receivers()
        if current_jax_trace() is not self._jax_trace:
            self._lent, self._lent_by_arm = self._lent[:count], self._lent[count:]
        return given


def _is_users_method(value: Any) -> bool:
    """Whether it is a converted method, bound to an object whose classes are all the user's."""
    if type(value) is not MethodType or type(value.__func__) is not FunctionType:
        return False
    adapter, classes = adapter_for(value.__self__), type(value.__self__).__mro__[:-1]
    is_plain = adapter is not None and adapter.mutable and all(map(is_users, classes))
    return is_plain and is_rewritten(value.__func__.__code__)


def _decimal_settings() -> str:
    context = sys.modules["decimal"].getcontext()
    return f"{context.prec} {context.rounding}"
