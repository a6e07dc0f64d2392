"""The start and exit of a command's process, each in a new interpreter."""

import subprocess
import sys


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=False)


def test_optimize_imports_defers_numpy_modules_until_their_use():
    result = run_python("""
import gc, sys
from ooc.cli.process import optimize_imports
with optimize_imports():
    import scipy.linalg
assert gc.isenabled() and gc.get_freeze_count()
assert "numpy.f2py.f2py2e" not in sys.modules and "unittest" not in sys.modules
from numpy.testing import assert_equal
assert_equal(1, 1)
""")
    assert result.returncode == 0, result.stderr


def test_run_and_exit_joins_threads_runs_handlers_and_flushes_output():
    result = run_python("""
import atexit, threading
from ooc.cli.process import run_and_exit
def run_command():
    atexit.register(print, "handler", end="")
    threading.Timer(0.05, print, ["thread"]).start()
    return 3
run_and_exit(run_command)
""")
    assert (result.returncode, result.stdout) == (3, "thread\nhandler")


def test_optimize_imports_keeps_the_entry_points():
    result = run_python("""
from importlib import metadata
from ooc.cli.process import optimize_imports
expected = metadata.entry_points(group="console_scripts").names
with optimize_imports():
    assert "pytest" in expected and metadata.entry_points(group="console_scripts").names == expected
    assert "console_scripts" in metadata.entry_points().groups
""")
    assert result.returncode == 0, result.stderr


def test_commands_without_a_store_do_not_import_zarr():
    result = run_python("""
import sys, numpy as np, ooc
ooc.qc, ooc.gwas, ooc.score
assert ooc.open(np.eye(3)).combine(np.ones((3, 1))).shape == (3, 1)
assert "zarr" not in sys.modules
""")
    assert result.returncode == 0, result.stderr
