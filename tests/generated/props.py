"""The classes and helpers that generated programs use. To dy2st they are user code."""

import time
from contextlib import contextmanager


class Failure(ValueError):
    pass


class Box:
    def __init__(self, count, total):
        self.count, self.total, self.mode = count, total, 1

    def bump(self, amount):
        self.count = (self.count + amount) % 11
        return self.count

    @property
    def level(self):
        if self.total > 2:
            return 2
        return self.mode


def in_python(value):
    """No trace gets past the clock."""
    if value > 2:
        value = value * 2 - 1
    value = value + (time.monotonic() > 0)
    return value * 3 % 5 + 1


class Guard:
    """Marks a box on the way in and out, and swallows one kind of exception."""

    def __init__(self, box, swallows=()):
        self.box, self.swallows = box, swallows

    def __enter__(self):
        self.box.count += 1
        return self.box.count

    def __exit__(self, kind, error, traceback):
        self.box.total += 0.25 if kind is None else 0.5
        return kind is not None and issubclass(kind, self.swallows)


@contextmanager
def shifted(box, amount):
    box.count += amount
    try:
        yield box.count
    finally:
        box.count -= 1


@contextmanager
def forgiving(box):
    try:
        yield 1
    except ValueError:
        box.count += 2
