"""Random streams on the host: their states as arrays, and the draws that a call makes ahead.

A call draws from a private copy, and moves the real stream only when it stores its writes. So one
that is refused, started again or left to Python has not drawn.
"""

import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from dy2st.ir import widths

STREAM_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
Arrays = tuple[NDArray[Any], ...]

NO_SPARE = 2**64 - 1
"""The bits of a NaN, in place of the second normal deviate of a pair."""
_WORTH_COPYING = 2000
"""From this many numbers on, it costs less to copy a state than to draw them again."""


class Spare(threading.local):
    """A stream to work on, of which each thread has its own."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @property
    def stream(self) -> Any:
        if "_stream" not in vars(self):
            self._stream = self._make()
        return self._stream


class Engine:
    """One kind of stream, and how to copy and convert its state."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make, self.spare = make, Spare(make)

    def copy(self, stream: Any, to: Any) -> None:
        raise NotImplementedError

    def read(self, stream: Any) -> Arrays:
        raise NotImplementedError

    def write(self, stream: Any, arrays: Sequence[NDArray[Any]]) -> None:
        raise NotImplementedError


class _Twister(Engine):
    """The state is 624 words, a position among them, and the bits of a spare normal deviate."""

    def read(self, stream: Any) -> Arrays:
        words, position, spare = self.fields(stream)
        bits = np.array(NO_SPARE, np.uint64) if spare is None else np.array(spare).view(np.uint64)
        return np.asarray(words, np.uint32), np.array(position, np.int32), bits

    def write(self, stream: Any, arrays: Sequence[NDArray[Any]]) -> None:
        words, position, bits = arrays
        spare = None if int(bits) == NO_SPARE else float(bits.view(np.float64))
        self.set_fields(stream, words.tolist(), int(position), spare)

    def copy(self, stream: Any, to: Any) -> None:
        self.set_fields(to, *self.fields(stream))

    def fields(self, stream: Any) -> tuple[Any, int, float | None]:
        raise NotImplementedError

    def set_fields(self, stream: Any, words: Any, position: int, spare: float | None) -> None:
        raise NotImplementedError


class PythonEngine(_Twister):
    """`random.Random`."""

    def fields(self, stream: Any) -> tuple[Any, int, float | None]:
        _, words, spare = stream.getstate()
        return words[:-1], words[-1], spare

    def set_fields(self, stream: Any, words: Any, position: int, spare: float | None) -> None:
        stream.setstate((stream.VERSION, (*words, position), spare))


class LegacyEngine(_Twister):
    """`np.random.RandomState`."""

    def fields(self, stream: Any) -> tuple[Any, int, float | None]:
        _, words, position, has_spare, spare = stream.get_state()
        return words.tolist(), position, spare if has_spare else None

    def set_fields(self, stream: Any, words: Any, position: int, spare: float | None) -> None:
        stream.set_state(("MT19937", words, position, spare is not None, spare or 0.0))


class GeneratorEngine(Engine):
    """`np.random.Generator`. The state is one vector of 64-bit words, in the order of its names.

    An integer takes two words, the high one first.
    """

    def __init__(self, bits: type[np.random.BitGenerator]) -> None:
        super().__init__(lambda: np.random.Generator(bits(0)))
        self.bits = bits
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(bits(0).state)

    def copy(self, stream: Any, to: Any) -> None:
        to.bit_generator.state = stream.bit_generator.state

    def read(self, stream: Any) -> Arrays:
        words: list[int] = []
        for leaf in self._tree.flatten_up_to(stream.bit_generator.state):
            if not isinstance(leaf, str):
                words += divmod(leaf, 2**64) if isinstance(leaf, int) else leaf.tolist()
        return (np.array(words, np.uint64),)

    def write(self, stream: Any, arrays: Sequence[NDArray[Any]]) -> None:
        words = iter(arrays[0].tolist())

        def like(leaf: Any) -> object:
            if isinstance(leaf, int):
                return next(words) << 64 | next(words)
            return leaf if isinstance(leaf, str) else [next(words) for _ in range(len(leaf))]

        stream.bit_generator.state = self._tree.unflatten(map(like, self._leaves))


_ENGINES: dict[tuple[type, type], Engine] = {
    (random.Random, random.Random): PythonEngine(lambda: random.Random(0)),
    (np.random.RandomState, np.random.MT19937): LegacyEngine(lambda: np.random.RandomState(0)),
}
_BITS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)


def holder_of(stream: Any) -> object:
    """The object that has the state, which several generators may share."""
    return getattr(stream, "_bit_generator", stream)


def engine_of(stream: object) -> Engine | None:
    key = type(stream), type(holder_of(stream))
    if key not in _ENGINES and key[0] is np.random.Generator and key[1] in _BITS:
        _ENGINES[key] = GeneratorEngine(key[1])
    return _ENGINES.get(key)


class Script:
    """The draws that each call of a program makes from one stream before it runs."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.spare, self.size = engine, Spare(engine.make), 0
        self.draws: list[Callable[..., object]] = []
        self.kept: set[int] = set()
        """After how many draws the program needs the state itself."""


class Run:
    """One call's way through a script."""

    def __init__(self, script: Script, stream: object) -> None:
        self.script, self.stream = script, stream
        self.operands: list[tuple[object, ...]] = []
        self.results: list[Any] = []
        self.states: dict[int, Arrays] = {}
        if script.draws:
            self.stream = script.spare.stream
            script.engine.copy(stream, to=self.stream)
        self._keep_state()

    def _keep_state(self) -> None:
        script, done = self.script, len(self.results)
        if done in script.kept or (done == len(script.draws) and script.size >= _WORTH_COPYING):
            self.states[done] = script.engine.read(self.stream)

    def draw(self, *operands: object) -> "Run":
        """Make the next draw. Its operands are numbers that change from call to call."""
        self.results.append(self.script.draws[len(self.results)](self.stream, *operands))
        self.operands.append(operands)
        self._keep_state()
        return self

    def result(self, index: int) -> Any:
        return widths.exact(np.asarray(self.results[index]))

    def state(self, done: int, part: int) -> Any:
        return widths.exact(self.states[done][part])

    def after(self, done: int) -> Callable[[Any], object]:
        """How to move the real stream past this many draws."""
        if done in self.states:
            return lambda stream: self.script.engine.write(stream, self.states[done])
        draws = zip(self.script.draws[:done], self.operands, strict=False)
        return lambda stream: [draw(stream, *operands) for draw, operands in draws]


class StateCell:
    """Lets a program store a stream's state as it stores any variable."""

    def __init__(self, engine: Engine, stream: object) -> None:
        self.engine, self.stream = engine, stream

    def _store(self, state: Callable[[Any], object] | Sequence[Any]) -> None:
        if callable(state):
            state(self.stream)
        else:
            self.engine.write(self.stream, [np.asarray(part) for part in state])

    cell_contents = property(fset=_store)
