"""`device="gpu"` in whole jobs, its cache, and its errors."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ooc
from ooc.genotypes.store.reading import StoreReader
from tests.cohorts import simulate_cohort, standardize_copies


def run_python(source, **environment):
    return subprocess.run([sys.executable, "-c", source], env=os.environ | environment, capture_output=True, text=True)


_PCA_SOURCE = "import numpy, ooc; ooc.pca(numpy.random.default_rng(0).integers(3, size=(200, 60)), pcs=2, device={!r})"


def test_device_gpu_names_the_missing_extra():
    process = run_python("import sys; sys.modules['torch'] = None; " + _PCA_SOURCE.format("gpu"))
    assert "InputError" in process.stderr and "ooc[gpu]" in process.stderr


@pytest.mark.slow
def test_device_gpu_names_the_missing_card(gpu_backend):
    process = run_python(_PCA_SOURCE.format("gpu"), TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert "InputError" in process.stderr and "no NVIDIA GPU" in process.stderr


@pytest.mark.slow
def test_device_cpu_imports_no_gpu_library(gpu_backend):
    process = run_python(_PCA_SOURCE.format("cpu") + "; import sys; assert not {'torch', 'triton'} & set(sys.modules)")
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_resident", [True, False])
def test_gpu_backend_keeps_the_stripes_that_fit_and_streams_the_rest(gpu_backend, monkeypatch, is_resident):
    from ooc.backends.gpu.backend import _get_device

    dense = simulate_cohort(20, 4200)
    stripes = dense.open().standardised(np.nanmean(dense.copies, axis=1) / 2).stripes
    columns = np.random.default_rng(0).normal(size=(20, 1)).astype(np.float32)
    gpu_backend.clear_cache()
    if not is_resident:
        monkeypatch.setattr(_get_device().cache, "max_bytes", 0)
        monkeypatch.setattr(_get_device(), "batch_bytes", 1)
    gpu_backend.correlate(range(len(stripes)), stripes, columns)
    read_indices = []
    read_stripe = StoreReader.read_stripe
    monkeypatch.setattr(
        StoreReader,
        "read_stripe",
        lambda self, index, samples: read_indices.append(index) or read_stripe(self, index, samples),
    )
    actual = gpu_backend.correlate(range(len(stripes)), stripes, columns)
    np.testing.assert_allclose(actual, standardize_copies(dense.copies).T @ columns, atol=1e-6)
    assert read_indices == ([] if is_resident else list(range(len(stripes))))


@pytest.mark.slow
def test_device_gpu_gives_the_results_of_the_cpu(gpu_backend):
    dense = simulate_cohort(120, 200)
    genotypes = dense.open()
    weights = dense.variants.rename(columns={"alt": "effect_allele"})[["id", "effect_allele"]]
    weights = weights.assign(weight=np.random.default_rng(0).normal(size=200))
    traits = {"pheno": dense.table, "trait": "y", "pcs": 0}

    def compute_results(device):
        cv_options = {"folds": 3, "model": "gblup", "settings": {"gblup": {"method": "matrix-free", "h2": 0.3}}}
        return [
            ooc.pca(genotypes, pcs=1, device=device).scores["PC1"],
            ooc.gwas(genotypes, **traits, device=device)["y"]["beta"],
            ooc.score(genotypes, weights=weights, device=device).scores.iloc[:, -1],
            ooc.kinship(genotypes, cutoff=0.05, device=device).pairs["KINSHIP"],
            ooc.cross_validate(genotypes, **traits, **cv_options, device=device).predictions["gblup"],
        ]

    for actual, expected in zip(compute_results("gpu"), compute_results("cpu"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_device_gpu_runs_on_workers(gpu_backend, tmp_path):
    path = simulate_cohort(120, 200).write_bed(tmp_path / "cohort")
    actual = ooc.pca(path, pcs=1, device="gpu", cluster={"workers": 2}, memory="9GB", cache=tmp_path).scores["PC1"]
    np.testing.assert_allclose(actual, ooc.pca(path, pcs=1, cache=tmp_path).scores["PC1"], atol=1e-4)
