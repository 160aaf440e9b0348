"""Putting a network back as it was before a step that failed."""

from typing import Any

from dy2st.training.network import Network

Values = tuple[list[Any], list[dict[str, Any]]]
"""What is in each place, and the attributes of each of the user's objects."""


class Snapshot:
    """What steps leave as it is, such as NNX's locks. It is slow to take, unlike `values`."""

    def __init__(self, network: Network) -> None:
        survey = network.survey
        self._fixed = [(place, place.save()) for place in (*network.guarded, *survey.dtypes)]
        self._places = [*(leaves.place for leaves in survey.arrays), *survey.numbers.values()]
        self._objects = [obj for _, obj, _ in survey.objects]

    def values(self) -> Values:
        return [place.get() for place in self._places], [vars(obj).copy() for obj in self._objects]

    def restore(self, values: Values) -> None:
        contents, attributes = values
        for obj, before in zip(self._objects, attributes, strict=True):
            vars(obj).update(before)
            for key in vars(obj).keys() - before.keys():
                del vars(obj)[key]
        for place, saved in self._fixed:
            place.restore(saved)
        for place, value in zip(self._places, contents, strict=True):
            place.set(value)
