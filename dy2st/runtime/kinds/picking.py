"""Taking the items of a sequence at positions that the program computes."""

from typing import Any

from dy2st.staging.trace import Trace
from dy2st.values import operations


def picked(trace: Trace, items: object, positions: object) -> list[Any]:
    indices = [operations.convert(int, position) for position in operations.iterate(positions)]
    return [operations.get_item(items, index) for index in indices]
