"""A type checker sees a decorated function's own signature."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import dy2st

@dy2st.to_static
def bare(x: int, *, name: str = "") -> float:
    return x

class Model:
    @dy2st.to_static(full_graph=True)
    def forward(self, x: int) -> str:
        return ""

fine: tuple[float, str, int] = bare(1, name="a"), Model().forward(1), bare.trace_count
bare("one")  # arg-type
bare(1, other=2)  # call-arg
Model().forward()  # call-arg
wrong: int = Model().forward(1)  # assignment
"""


def test_mypy_finds_exactly_the_wrong_calls(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    # JAX's own types are not under test, and take long to read.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {Path(__file__).parents[1]}\nno_site_packages = True\n"
        "ignore_missing_imports = True\nfollow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "user.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"user.py:(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(n), line.partition("# ")[2]) for n, line in lines if "# " in line], output
