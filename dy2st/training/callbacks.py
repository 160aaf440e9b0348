"""Code that runs between the steps and epochs of `Model.fit`."""

import csv
import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from dy2st.training import processes, storage
from dy2st.training.arguments import whole_number

Logs = dict[str, float]


class Trainer(Protocol):
    """The `Model` that runs a callback. It has all of `Model`'s other members too."""

    stop_training: bool

    @property
    def history(self) -> dict[str, list[float]]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def set_state_dict(self, arrays: Mapping[str, Any]) -> None: ...

    def save(self, path: str | os.PathLike[str], training: bool = True) -> None: ...

    def __getattr__(self, name: str) -> Any: ...


class Callback:
    """Override the hooks you need. Setting `self.model.stop_training = True` ends the run."""

    model: Trainer

    def on_train_begin(self) -> None:
        """Before the first epoch, also of a run that resumes."""

    def on_epoch_begin(self, epoch: int) -> None:
        """Epochs count from 0."""

    def on_batch_end(self, step: int, logs: Logs) -> None:
        """After each step, or each compiled loop of steps. `logs` covers the epoch so far.

        Overriding it makes the host wait for each step.
        """

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        """`logs` includes the results on `eval_data`, as `eval_loss` and so on."""

    def on_train_end(self) -> None:
        """After the last epoch, unless the run ended in an exception."""

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint should keep of this callback: arrays, and values that JSON can hold."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Called after `on_train_begin` when a run resumes."""


class _Monitor(Callback):
    """Follows the best value of one log."""

    def __init__(self, monitor: str | None, mode: str, min_delta: float = 0.0) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', not {mode!r}")
        if not min_delta >= 0:
            raise ValueError(f"min_delta must not be negative, but is {min_delta}")
        name = monitor or "loss"
        if mode == "auto" and "loss" not in name and "acc" not in name:
            raise ValueError(f"is more or less {name!r} better? Pass mode='max' or mode='min'")
        self.monitor, self.min_delta = monitor, min_delta
        self._sign = -1 if mode == "min" or (mode == "auto" and "loss" in name) else 1
        self.best: float | None = None

    def on_train_begin(self) -> None:
        self.best = None

    def _improved(self, logs: Logs) -> bool:
        name = self.monitor or ("eval_loss" if "eval_loss" in logs else "loss")
        if name not in logs:
            raise ValueError(f"{type(self).__name__} monitors {name!r}, but there is {list(logs)}")
        value = logs[name]
        gain = math.inf if self.best is None else (value - self.best) * self._sign
        if improved := math.isfinite(value) and gain > self.min_delta:
            self.best = value
        return improved

    def get_state(self) -> dict[str, Any]:
        return {"best": self.best}

    def set_state(self, state: dict[str, Any]) -> None:
        self.best = state["best"]


class EarlyStopping(_Monitor):
    """Stops once `monitor` has not improved for `patience` epochs, and for at least one.

    By default it monitors `eval_loss`, or `loss` if there is no `eval_data`.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 0,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = False,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = whole_number("patience", patience, 0)
        self.restore_best_weights = restore_best_weights
        self.on_train_begin()

    def on_train_begin(self) -> None:
        super().on_train_begin()
        self._waited, self._best_arrays = 0, dict[str, Any]()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._improved(logs):
            self._waited = 0
            self._best_arrays = self.model.state_dict() if self.restore_best_weights else {}
        else:
            self._waited += 1
            self.model.stop_training |= self._waited >= self.patience

    def on_train_end(self) -> None:
        if self._best_arrays:
            self.model.set_state_dict(self._best_arrays)

    def get_state(self) -> dict[str, Any]:
        arrays = {f"array {name}": array for name, array in self._best_arrays.items()}
        return super().get_state() | {"waited": self._waited} | arrays

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._waited = state["waited"]
        self._best_arrays = {
            key.removeprefix("array "): v for key, v in state.items() if key.startswith("array ")
        }


class ModelCheckpoint(_Monitor):
    """Saves a numbered checkpoint in `save_dir` after each epoch, and each `every_steps` steps.

    With `monitor`, it saves only after an epoch that improves on it. With `keep`, it removes all
    but that many of the newest checkpoints in the folder.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        every_steps: int | None = None,
        keep: int | None = None,
        monitor: str | None = None,
        mode: str = "auto",
    ) -> None:
        super().__init__(monitor, mode)
        if monitor and every_steps is not None:
            raise ValueError("pass monitor or every_steps, not both: the best is judged by epoch")
        self.save_dir = Path(save_dir)
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps)
        self.keep = None if keep is None else whole_number("keep", keep)

    def on_train_begin(self) -> None:
        super().on_train_begin()
        self.save_dir.mkdir(parents=True, exist_ok=True)  # A bad path must not cost an epoch.

    def after_steps(self, first: int, last: int) -> None:
        """Unlike `on_batch_end`, it does not make the host wait for each step."""
        if self.every_steps and last // self.every_steps > first // self.every_steps:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self.monitor or self._improved(logs):
            self._save()

    def _save(self) -> None:
        self.model.save(storage.next_numbered(self.save_dir))
        if self.keep and processes.is_first():
            for folder in storage.numbered(self.save_dir)[: -self.keep]:
                storage.remove(folder)


class CSVLogger(Callback):
    """Keeps the run's history in a CSV file, a row for each epoch.

    The file is replaced whole, so a run that is killed and resumed has each epoch once.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def on_train_begin(self) -> None:
        if self.path.is_dir():
            raise IsADirectoryError(f"CSVLogger needs a file's path, but {self.path} is a folder")
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if processes.is_first():
            history, text = self.model.history, io.StringIO()
            rows = zip(range(epoch + 1), *history.values(), strict=True)
            csv.writer(text, lineterminator="\n").writerows([("epoch", *history), *rows])
            storage.replace_file(self.path, text.getvalue())
