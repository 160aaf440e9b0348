import csv

import optax
import pytest

import dy2st
from tests.training.tiny import EVEN, X, Y, assert_same_state, prepared

WRONG = X[:16], (Y[:16] + 1) % 3
"""Its loss rises as the model learns."""


@pytest.fixture(autouse=True)
def eager():
    """Callbacks are the same in both modes, and eager models share their compiled operations."""
    with dy2st.enable_to_static_guard(False):
        yield


def test_hooks_come_in_order_and_can_evaluate_and_stop():
    events = []

    class Recorder(dy2st.Callback):
        def on_train_begin(self):
            events.append("begin")

        def on_epoch_begin(self, epoch):
            events.append(f"epoch {epoch}")

        def on_batch_end(self, step, logs):
            events.append((step, *logs))
            self.model.evaluate(EVEN, 8, verbose=0)
            self.model.stop_training = step == 3

        def on_epoch_end(self, epoch, logs):
            events.append(f"end {epoch}")

        def on_train_end(self):
            events.append("end")

    prepared().fit(EVEN, batch_size=8, epochs=5, callbacks=[Recorder()], verbose=0)
    steps = [(step, "loss", "acc") for step in (1, 2, 3)]
    assert events == ["begin", "epoch 0", *steps[:2], "end 0", "epoch 1", steps[2], "end 1", "end"]


def test_early_stopping_survives_a_resume_and_restores_the_best(tmp_path):
    def fit(epochs, **options):
        model = prepared()
        callbacks = [dy2st.EarlyStopping(patience=3, restore_best_weights=True)]
        return model, model.fit(EVEN, WRONG, 8, epochs, callbacks=callbacks, verbose=0, **options)

    model, history = fit(50)
    losses = history["eval_loss"]
    assert len(losses) == losses.index(min(losses)) + 4
    assert model.evaluate(WRONG, 8, verbose=0)["loss"] == min(losses)
    fit(len(losses) - 2, save_dir=tmp_path)
    for _ in range(2):  # The second time, the run has stopped already.
        resumed, resumed_history = fit(50, save_dir=tmp_path, resume=True)
        assert resumed_history == history
        assert_same_state(resumed, model)


def test_a_monitor_that_is_not_logged_is_named():
    with pytest.raises(ValueError, match="'eval_acc'.*'loss', 'acc'"):
        prepared().fit(EVEN, None, 8, callbacks=dy2st.EarlyStopping("eval_acc"), verbose=0)
    with pytest.raises(ValueError, match="mode='max' or mode='min'"):
        dy2st.EarlyStopping("dice")


def test_checkpoints_keep_the_newest_or_the_best(tmp_path):
    callbacks = [
        dy2st.ModelCheckpoint(tmp_path / "recent", keep=2),
        dy2st.ModelCheckpoint(tmp_path / "best", keep=1, monitor="eval_loss"),
    ]
    model = prepared(optimizer=optax.sgd(1.0))
    losses = model.fit(EVEN, WRONG, 8, 3, callbacks=callbacks, verbose=0)["eval_loss"]
    assert min(losses) < losses[-1]
    names = sorted(path.name for path in (tmp_path / "recent").iterdir())
    assert names == ["checkpoint-000002", "checkpoint-000003"]
    model.load(tmp_path / "best")
    assert model.evaluate(WRONG, 8, verbose=0)["loss"] == min(losses)


def test_the_csv_log_has_each_epoch_once(tmp_path):
    model, path = prepared(), tmp_path / "logs" / "run.csv"
    for epochs in (2, 3):
        history = model.fit(
            EVEN, None, 8, epochs, resume=True, callbacks=dy2st.CSVLogger(path), verbose=0
        )
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["0", "1", "2"]
    assert {name: [float(row[name]) for row in rows] for name in history} == history
