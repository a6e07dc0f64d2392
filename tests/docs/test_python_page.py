"""The examples in docs/python.md."""

import re
from pathlib import Path

import numpy as np


def test_python_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert len(scope["scores"]) == len(scope["predictions"]) == 100
    assert np.corrcoef(scope["genetic"], scope["y"])[0, 1] > 0.5
