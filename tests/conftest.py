"""Fixtures for external data and programs. If one is absent, the test is skipped, or fails in CI."""

import os
import shutil
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(os.environ.get("OOC_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def skip_or_fail(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """Keep the backups of output manifests out of the developer's home directory."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def shared():
    if not (SHARED_DIRECTORY / "data").is_dir():
        skip_or_fail(f"no shared data in {SHARED_DIRECTORY}; set OOC_SHARED")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def mouse(shared):
    return shared / "data" / "mouse"


@pytest.fixture(scope="session")
def cases(shared):
    return shared / "data" / "cases"


@pytest.fixture(scope="session")
def program():
    """Return a function that resolves a program name on PATH."""
    return lambda name: shutil.which(name) or skip_or_fail(f"{name} is not on PATH")
