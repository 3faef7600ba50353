import re
import runpy
from pathlib import Path

import pytest

EXAMPLE_PATHS = sorted(Path(__file__).parents[1].glob("examples/*.py"))


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_example_ends_with_its_best_accuracy(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    *baselines, accuracy = map(float, re.findall(r"accuracy ([0-9.]+)%", capsys.readouterr().out))
    assert accuracy > max([90, *baselines])
