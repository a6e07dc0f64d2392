"""Declared requirements and installation instructions."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_requirements_have_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    peers = (ROOT / "tools/benchmarks/peers.txt").read_text().splitlines()
    required = [line for line in [*project["dependencies"], *extras, *peers] if not line.startswith("ooc[")]
    assert not [line for line in required if not re.search(r"[>~=]=\d", line)]


def test_install_instructions_never_use_the_pypi_name():
    # On PyPI, that name is not this project's.
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*/*"), *ROOT.glob("ooc/**/*.py")]
    assert not [file.name for file in files if re.search(r"pip install\W+ooc\b", file.read_text())]
