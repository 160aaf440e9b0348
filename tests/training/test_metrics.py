import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import top_k_accuracy_score

import dy2st
from tests.training.tiny import Linear, X, Y, prepared

SCORES = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
CLASSES = np.arange(40) % 5


def measure(metric, scores, labels):
    totals = metric.totals(jnp.asarray(scores), jnp.asarray(labels))
    return metric.result({key: np.asarray(value) for key, value in totals.items()})


@pytest.mark.parametrize("labels", [CLASSES, CLASSES[:, None], np.eye(5)[CLASSES]])
def test_top_k_accuracy_matches_scikit_learn(labels):
    want = {f"acc_top{k}": top_k_accuracy_score(CLASSES, SCORES, k=k) for k in (1, 3)}
    assert measure(dy2st.Accuracy(topk=(1, 3)), SCORES, labels) == want


def test_ties_nans_and_unknown_classes_are_no_hits():
    scores = [[0.0, 0.0], [0.0, 0.0], [np.nan, 0.0], [1.0, 0.0]]
    assert measure(dy2st.Accuracy(), scores, [0, 1, 0, -1]) == 0.25


@pytest.mark.parametrize(
    "scores, labels, text",
    [(SCORES[:, :1], CLASSES, "at least 2 classes"), (SCORES, SCORES[:, :2], "labels of shape")],
)
def test_accuracy_refuses_shapes_that_would_broadcast(scores, labels, text):
    with pytest.raises(ValueError, match=text):
        measure(dy2st.Accuracy(), scores, labels)


def test_own_metrics_are_exact_over_uneven_batches():
    class Precision(dy2st.Metric):
        def totals(self, outputs, labels):
            chosen = outputs.argmax(1) == 0
            return {"right": (chosen & (labels == 0)).sum(), "chosen": chosen.sum()}

        def result(self, totals):
            return totals["right"] / totals["chosen"]

    def largest(outputs, labels):
        return outputs.max(1)

    metrics = [Precision(), largest, dy2st.Accuracy((1, 2))]
    logs = prepared(metrics=metrics).evaluate((X, Y), 8, verbose=0)
    logits = np.asarray(Linear().forward(X))
    assert list(logs) == ["loss", "precision", "largest", "acc_top1", "acc_top2"]
    assert logs["precision"] == np.mean(Y[logits.argmax(1) == 0] == 0)
    assert logs["largest"] == pytest.approx(logits.max(1).mean())
