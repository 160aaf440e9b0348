import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import dy2st
from tests.modes import PLATFORM


@pytest.fixture
def round_trip(tmp_path):
    """Saves and loads."""
    numbers = itertools.count()

    def save_and_load(target, *specs, **options):
        path = tmp_path / f"model{next(numbers)}"
        dy2st.save(target, path, list(specs) or None, PLATFORM, **options)
        return dy2st.load(path)

    return save_and_load


@pytest.fixture
def new_process(tmp_path):
    """Runs code in `tmp_path`, where no model's source is."""

    def run(code):
        folders = [str(Path(dy2st.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run
