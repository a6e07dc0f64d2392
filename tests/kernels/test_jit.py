import atexit
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import llvmlite.binding
import numpy as np
import pytest
from numba.core import codegen

from ooc.kernels.encoding.bits import count_codes_by_variant
from ooc.kernels.jit import get_cache_directory

get_uncached_directory = get_cache_directory.__wrapped__


def test_get_cache_directory_is_keyed_by_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    directories = [get_uncached_directory(), get_uncached_directory()]
    monkeypatch.setattr(llvmlite.binding, "get_host_cpu_name", lambda: "another")
    directories.append(get_uncached_directory())
    monkeypatch.setattr(codegen, "get_host_cpu_features", lambda: "+sse2")
    directories.append(get_uncached_directory())
    assert directories[0] == directories[1] and len(set(directories)) == 3


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    """An empty TMPDIR, with a cache directory that cannot be created."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_get_cache_directory_falls_back_to_one_private_directory(temporary_root):
    assert get_uncached_directory() == get_uncached_directory()
    assert [path.stat().st_mode & 0o777 for path in temporary_root.iterdir()] == [0o700]


def test_get_cache_directory_avoids_a_directory_that_others_can_write(temporary_root, monkeypatch):
    shared_directory = Path(get_uncached_directory()).parent
    shared_directory.chmod(0o777)
    exit_handlers = []
    monkeypatch.setattr(atexit, "register", lambda *call, **options: exit_handlers.append((call, options)))
    assert not Path(get_uncached_directory()).is_relative_to(shared_directory)
    (((function, *arguments), options),) = exit_handlers
    function(*arguments, **options)
    assert list(temporary_root.iterdir()) == [shared_directory]


def test_kernel_loads_from_the_cache_without_the_compiler_registries():
    words = np.array([[0b1001, 0b1101]], np.uint64)
    expected = count_codes_by_variant(words)[:2].tolist()  # which also fills the cache
    source = f"""
import sys, numpy as np
from ooc.kernels.encoding.bits import count_codes_by_variant
assert count_codes_by_variant(np.array({words.tolist()}, np.uint64))[:2].tolist() == {expected}
assert "numba.np.linalg" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", source], check=True)
