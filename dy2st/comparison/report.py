"""Judging pairs of values, and the table that shows the verdicts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dy2st.comparison.precision import Precision
from dy2st.host.numbers import plain
from dy2st.values.plain import NUMBERS

_MAX_MATCHING_ROWS = 40


@dataclass(frozen=True)
class Row:
    """The verdict on one value."""

    path: str
    ok: bool
    detail: str = ""
    largest_error: float | None = None


@dataclass(frozen=True)
class Report:
    """What `compare` found. `compiled` says whether the static run was one whole graph."""

    rows: tuple[Row, ...]
    compiled: bool

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        hidden = {id(row) for row in [row for row in self.rows if row.ok][_MAX_MATCHING_ROWS:]}
        cells = [("value", "largest error", "verdict")]
        for row in (row for row in self.rows if id(row) not in hidden):
            error = "-" if row.largest_error is None else f"{row.largest_error:.3g}"
            cells.append((row.path, error, "ok" if row.ok else f"DIFFERS: {row.detail}"))
        width = max(len(path) for path, _, _ in cells)
        lines = [f"{path:<{width}}  {error:>13}  {verdict}" for path, error, verdict in cells]
        lines += [f"... and {len(hidden)} more that agree"] if hidden else []
        how = "one compiled graph" if self.compiled else "not one compiled graph"
        return "\n".join([f"eager and static {'agree' if self.ok else 'DIFFER'} ({how})", *lines])


class Tolerance(NamedTuple):
    """What the caller allows. For None, it follows from the dtype and the programs' `precision`."""

    rtol: float | None
    atol: float | None
    precision: Precision = Precision()


def judge(path: str, eager: Any, static: Any, tolerance: Tolerance) -> Row:
    if _is_numeric(eager) and _is_numeric(static):
        return _judge_numbers(path, eager, static, tolerance)
    is_equal = type(eager) is type(static) and (eager is static or bool(np.all(eager == static)))
    return Row(
        path, is_equal, "" if is_equal else f"eager {_brief(eager)}, static {_brief(static)}"
    )


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 200 else text[:197] + "..."


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufcV"
    return isinstance(value, bool | int | float | complex | jax.Array)


def _as_numpy(value: Any) -> Any:
    is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def _judge_numbers(path: str, eager: Any, static: Any, tolerance: Tolerance) -> Row:
    a, b = _as_numpy(eager), _as_numpy(static)
    kinds = [type(plain(value)) for value in (eager, static)]
    if set(kinds) <= {*NUMBERS} and kinds[0] is not kinds[1]:
        return Row(path, False, f"eager {eager!r}, static {static!r}, which is of another type")
    if a.shape != b.shape:
        return Row(path, False, f"eager has shape {a.shape}, static {b.shape}")
    # A Python number or a weak type has no width of its own, and may have been promoted.
    if hasattr(eager, "dtype") and not getattr(eager, "weak_type", False) and a.dtype != b.dtype:
        return Row(path, False, f"eager has dtype {a.dtype}, static {b.dtype}")
    inexact = [x.dtype for x in (a, b) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if not inexact:
        close = np.asarray(a == b)
        gap = np.abs(a[~close].astype(object) - b[~close].astype(object)).astype(float)
    else:
        eps = max(float(jnp.finfo(dtype).eps) for dtype in inexact)
        rtol, atol, precision = tolerance
        if isinstance(eager, float | complex) and not isinstance(eager, np.generic):
            eps = max(eps, precision.of_python_floats)
        eps = max(eps, precision.of_products if eps > 1e-10 else 0)
        default_rtol, default_atol = (4 * eps, 4 * eps) if eps > 1e-4 else (100 * eps, 10 * eps)
        a, b = a.astype(complex), b.astype(complex)
        rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol
        close = np.asarray(np.isclose(b, a, rtol, atol, equal_nan=True))
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gap = np.abs(a[differs] - b[differs])
    largest = float(gap.max(initial=0))
    if close.all():
        return Row(path, True, "", largest)
    at = tuple(int(i) for i in np.argwhere(~close)[0])
    place = f" at {list(at)}" if at else ""
    detail = f"eager {_as_numpy(eager)[at]}, static {_as_numpy(static)[at]}{place}"
    return Row(path, False, detail, largest)
