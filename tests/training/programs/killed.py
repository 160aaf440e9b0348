"""Training runs that SIGKILL ends, each resuming the last. It prints what each one left."""

import importlib
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import dy2st
from tests.training.tiny import Noisy, X, Y, prepared


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(folder, *callbacks):
    model = prepared(Noisy())
    saver = [dy2st.ModelCheckpoint(folder, every_steps=2, keep=2)] if folder else []
    model.fit((X, Y), None, 4, epochs=2, resume=True, callbacks=[*callbacks, *saver], verbose=0)
    return model


class Killer(dy2st.Callback):
    def __init__(self, moment):
        self.moment = moment

    def on_epoch_begin(self, epoch):
        if epoch == 1 and self.moment == "manifest":  # All is written, but not yet in its place.
            Path.replace = lambda *args: die()

    def on_batch_end(self, step, logs):
        if step == 3 and self.moment == "step":
            die()
        if step == 5 and self.moment == "arrays":  # Orbax has written its temporary folder.
            os.rename = os.replace = lambda *args, **kwargs: die()


def run(folder, moment):
    with dy2st.enable_to_static_guard(moment == "manifest"):
        train(folder, Killer(moment))


def main(folder):
    # Imports take most of a run's time. Forking is safe here, as JAX has computed nothing yet.
    importlib.import_module("orbax.checkpoint")
    for moment in ("step", "arrays", "manifest"):
        process = multiprocessing.get_context("fork").Process(target=run, args=(folder, moment))
        process.start()
        process.join()
        finished = sorted(int(path.parent.name[-6:]) for path in folder.glob("*/checkpoint.json"))
        print(f"{moment}: exit code {process.exitcode}, checkpoints {finished}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
