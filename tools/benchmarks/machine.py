"""The hardware and software versions that are reported with the results."""

import importlib.metadata
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding
import psutil

from benchmarks.measure import build_job_environment, is_restricted_to_avx2
from benchmarks.runner import PEER_PYTHON

LIBRARIES = ("ooc", "numpy", "numba", "dask", "zarr")
PACKAGE_VERSION_CODE = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"
BLAS_VERSION_CODE = (
    "import numpy, threadpoolctl; blas = threadpoolctl.threadpool_info()[0]; "
    "print(blas['internal_api'], blas['version'], blas.get('architecture', ''))"
)
# For each program: a command, and a pattern that captures the version in its output.
VERSION_COMMANDS = {
    "commit": (["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"], r"(.+)"),
    "NumPy's BLAS": ([sys.executable, "-c", BLAS_VERSION_CODE], r"(.+)"),
    "plink2": (["plink2", "--version"], r"PLINK (.+)"),
    "LDAK": (["ldak"], r"Version (\S+)"),
    "BOLT-LMM": (["bolt", "--help"], r"BOLT-LMM, (\S+)"),
    "adelie": ([PEER_PYTHON, "-c", PACKAGE_VERSION_CODE, "adelie"], r"(.+)"),
    "bio2zarr": ([sys.executable, "-c", PACKAGE_VERSION_CODE, "bio2zarr"], r"(.+)"),
}


def has_avx2() -> bool:
    return bool(llvmlite.binding.get_host_cpu_features().get("avx2"))


def _describe_processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.+)", text)
    simd_extensions = [label for flag, label in [("avx512f", "AVX-512"), ("avx2", "AVX2")] if flag in text]
    if is_restricted_to_avx2():
        simd_extensions = ["numba, NumPy and BLAS restricted to AVX2 for ooc and its peers"]
    return ", ".join([name[1] if name else platform.machine(), *simd_extensions[:1]])


def describe_machine() -> dict[str, str]:
    machine_info = {
        "processor": _describe_processor(),
        "cores": str(psutil.cpu_count()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "load at the start": f"{psutil.getloadavg()[0]:.1f}",
        "system": platform.system(),
        "Python": platform.python_version(),
    }
    machine_info |= {name: importlib.metadata.version(name) for name in LIBRARIES}
    for name, (command, pattern) in VERSION_COMMANDS.items():
        if shutil.which(command[0]):
            output = subprocess.run(command, capture_output=True, text=True, env=build_job_environment(1)).stdout
            if version := re.search(pattern, output):
                machine_info[name] = version[1]
    return machine_info
