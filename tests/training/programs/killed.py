"""A training run that SIGKILL ends at a chosen moment."""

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


if __name__ == "__main__":
    with dy2st.enable_to_static_guard(sys.argv[2] == "manifest"):
        train(Path(sys.argv[1]), Killer(sys.argv[2]))
