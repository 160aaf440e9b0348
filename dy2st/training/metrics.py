"""Metrics: sums made in the compiled step, and a result worked out from them on the host."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import dy2st
from dy2st.training.arguments import whole_number
from dy2st.training.keras_network import in_our_order


class Metric:
    """A measure that is exact however the data is cut into batches.

    >>> class Recall(Metric):
    ...     name = "recall"
    ...     def totals(self, outputs, labels):
    ...         return {"found": ((outputs > 0) & (labels == 1)).sum(), "all": (labels == 1).sum()}
    ...     def result(self, totals):
    ...         return totals["found"] / totals["all"]
    """

    name: str = ""
    """The key of its result in the logs. By default, the class's name in lower case."""

    def totals(self, outputs: Any, labels: Any) -> dict[str, Any]:
        """Sums over one batch. This runs inside the step."""
        raise NotImplementedError(f"{type(self).__name__} must define totals(outputs, labels)")

    def result(self, totals: dict[str, Any]) -> Any:
        """A number, or a dict of named numbers, from the totals of all batches as NumPy values."""
        raise NotImplementedError(f"{type(self).__name__} must define result(totals)")


class Mean(Metric):
    """The mean of what a function gives for each example, or for each batch as a whole."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")

    def totals(self, outputs: Any, labels: Any) -> dict[str, Any]:
        count = len(jax.tree.leaves(outputs if labels is None else labels)[0])
        mean = jnp.mean(jnp.asarray(self.function(outputs, labels)), dtype=jnp.float32)
        return {"sum": mean * count, "count": count}

    def result(self, totals: dict[str, Any]) -> Any:
        return totals["sum"] / totals["count"]


class Accuracy(Metric):
    """How often the true class is among the `topk` highest scores on the last axis.

    Labels are class numbers, with or without a last axis of size 1, or one-hot. Of several outputs
    or labels it uses the first. Ties go to the lower class, as with `argmax`.
    """

    def __init__(self, topk: int | Iterable[int] = 1, name: str = "acc") -> None:
        given = list(topk) if isinstance(topk, Iterable) else [topk]
        if not given:
            raise ValueError("topk must hold at least one number")
        self.topk, self.name = tuple(whole_number("topk", k) for k in given), name

    def totals(self, outputs: Any, labels: Any) -> dict[str, Any]:
        if labels is None:
            raise ValueError("Accuracy needs labels, and the data has none")
        scores, labels = _first(outputs), _first(labels)
        if scores.ndim < 2 or scores.shape[-1] < max(2, *self.topk):
            raise ValueError(
                f"Accuracy needs scores for at least {max(2, *self.topk)} classes on the last "
                f"axis, but the output has shape {scores.shape}"
            )
        if labels.shape == scores.shape:
            labels = labels.argmax(-1)
        elif labels.shape not in (scores.shape[:-1], (*scores.shape[:-1], 1)):
            raise ValueError(
                f"Accuracy got labels of shape {labels.shape} for scores of shape {scores.shape}"
            )
        labels = labels.reshape(*scores.shape[:-1], 1)
        classes = jnp.arange(scores.shape[-1]).reshape((1,) * (scores.ndim - 1) + (-1,))
        is_true = classes == labels
        own = jnp.where(is_true, scores, 0).sum(-1, keepdims=True)
        rank = ((scores > own) | ((scores == own) & (classes < labels))).sum(-1)
        is_valid = is_true.any(-1) & ~jnp.isnan(scores).any(-1)
        hits = jnp.stack([(is_valid & (rank < k)).sum() for k in self.topk])
        return {"hits": hits, "count": rank.size}

    def result(self, totals: dict[str, Any]) -> Any:
        shares = totals["hits"] / totals["count"]
        if len(self.topk) == 1:
            return shares[0]
        return {f"{self.name}_top{k}": share for k, share in zip(self.topk, shares, strict=True)}


def _first(values: Any) -> Any:
    while isinstance(values, tuple | list | dict):
        values = values[min(values)] if isinstance(values, dict) else values[0]
    return values


def totals_of(metric: Metric, outputs: Any, labels: Any) -> dict[str, Any]:
    totals = metric.totals(outputs, labels)
    if not isinstance(totals, dict):
        raise TypeError(
            f"{type(metric).__name__}.totals must return a dict, not {type(totals).__name__}"
        )
    return {key: value if _is_fixed(value) else jnp.asarray(value) for key, value in totals.items()}


@dy2st.not_to_static
def _is_fixed(value: Any) -> bool:
    """Not converted, so that only a constant is an `int`. The host then has nothing to fetch."""
    return type(value) is int


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """Takes a metric or a function, a list of them, or a dict that names them."""
    if isinstance(metrics, Mapping):
        given = list(metrics.items())
    elif isinstance(metrics, list | tuple):
        given = [(None, metric) for metric in metrics]
    else:
        given = [] if metrics is None else [(None, metrics)]
    named: dict[str, Metric] = {}
    for name, metric in given:
        if isinstance(metric, type) or not (isinstance(metric, Metric) or callable(metric)):
            raise TypeError(
                f"a metric must be a Metric instance or a function of (outputs, labels), "
                f"not {metric!r}"
            )
        metric = metric if isinstance(metric, Metric) else Mean(in_our_order(metric))
        for method in ("totals", "result"):
            if getattr(type(metric), method) is getattr(Metric, method):
                raise TypeError(f"the metric {type(metric).__name__} must define {method}()")
        name = name or metric.name or type(metric).__name__.lower()
        if name in named or name == "loss":
            raise ValueError(f"the name {name!r} is taken: pass the metrics as a dict by name")
        named[name] = metric
    return named
