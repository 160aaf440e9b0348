"""Which outputs of a program the host only copies, into NumPy's arrays and Python's numbers."""

from dy2st.host import conversions, padded_inputs, rows
from dy2st.host.endings import Epilogue
from dy2st.host.expressions import Applied, Chosen, Constant, CopyOrOriginal, Form, Output

_READERS = (
    conversions.item_at,
    conversions.numpy_array,
    conversions.numpy_rows_at,
    conversions.numpy_scalar,
    conversions.numpy_scalars,
    conversions.plain_number,
    conversions.python_number,
    conversions.serial_key,
    rows.numpy_arrays,
)
"""They give the same for a NumPy array as for JAX's, and keep no view of it."""


class Reader:
    """The base of any further function of which that is true."""


def _only_read(form: Form, is_read: bool) -> list[bool]:
    """For each form in this one, whether the host only copies its items."""
    count = len(list(form.inner()))
    match form:
        case Applied(function=conversions.rows, args=(_, _, Constant() as are_numbers, _)):
            return [bool(are_numbers.value), True, False, False]
        case Applied(function=padded_inputs.trimmed):
            return [is_read] + [True] * (count - 1)
        case Applied(function=conversions.known):
            return [is_read]
        case Applied():
            is_reader = issubclass(type(form.function), Reader)
            return [is_reader or any(form.function is reader for reader in _READERS)] * count
        case Chosen() | CopyOrOriginal():
            return [part is form.tag for part in form.inner()]
    return [False] * count


def read_on_host(epilogue: Epilogue) -> list[bool]:
    """For each output, whether a NumPy array would do in its place."""
    endings = [*epilogue.pending, epilogue.last]
    copied = [w.value for ending in endings for w in ending.writes if w.copies_items]
    pending = [(f, False) for ending in endings for f in ending.forms() if f not in copied]
    for form in copied:
        pending += [(part, True) for part in ([form] if type(form) is Output else form.inner())]
    kept, seen = set(), set()
    while pending:
        if (use := pending.pop()) not in seen:
            seen.add(use)
            form, is_read = use
            if type(form) is Output and not is_read:
                kept.add(id(form.array))
            pending += zip(form.inner(), _only_read(form, is_read), strict=True)
    return [id(array) not in kept for array in epilogue.arrays()]
