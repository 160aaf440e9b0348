"""The Python text that is written for the host."""

import pytest

from dy2st.host.codegen import Namespace, Writer
from dy2st.host.expressions import Chosen, Constant, Spliced


@pytest.mark.parametrize(("tag", "expected"), [(0, [0, 1, 2]), (1, [0]), (2, [0, 3])])
def test_a_choice_between_the_ends_of_a_list(tag, expected):
    options = [Spliced(Constant((1, 2))), Spliced(Constant(())), Constant(3)]
    namespace = Namespace()
    text = Writer(namespace).text(Chosen(Constant(tag), options))
    assert namespace.define("items", [], [f"return [0, {text}]"])() == expected
