"""Nests whose inner loops end at another time on each outer trip, with the passes for a GPU.

python -m tests.generated.ragged_nests --programs 500
"""

import sys
from unittest import mock

import jax

from tests.generated import nests
from tests.generated.harness import sweep


class _Writer(nests.Writer):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.wildness /= 3
        self.whiles = 0

    def statement(self, depth: int) -> None:
        draw, kind = self.draw, self.draw.random()
        if kind < 0.3 and depth < 5 and self.whiles < 4:
            self.counting_down(depth)
        elif kind < 0.4 and len(self.loops) > 1:
            self.add(depth, f"if {self.value(1)} > {draw.randint(2, 8)}:")
            self.add(depth + 1, "break")
        elif kind < 0.6:
            self.add(depth, f"t = t * 3 ^ {self.value(1)}")
        else:
            super().statement(depth)

    def counting_down(self, depth: int) -> None:
        """It would take billions of trips on a path that Python does not take."""
        name, self.whiles = f"w{self.whiles}", self.whiles + 1
        self.add(depth, f"{name} = {self.value(1)} % 9 - 2")
        self.add(depth, f"if {name} >= 0:")
        self.add(depth + 1, f"while {name} != 0:")
        self.add(depth + 2, f"{name}, t = {name} - 1, t + {name}")
        if self.draw.random() < 0.6:
            self.block(depth + 2)
        self.add(depth, f"y[i, 99] = t + {name}", f"y = y.at[i, 99].set(t + {name})")


def difference(seed: int) -> str:
    """Empty if there is none."""
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        return nests.difference_of(_Writer(seed), seed, is_in_jax=True)


if __name__ == "__main__":
    sys.exit(sweep(difference, __doc__))
