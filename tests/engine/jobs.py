"""Runs of every command that reads genotypes, and of every model, on files with relative paths."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import ooc
from ooc.predictors.registry import PREDICTORS

TRAIT_OPTIONS = {"pheno": "cohort.pheno.tsv", "covar": "sex,age"}
MODEL_SETTINGS = {
    "lasso": {"smallest": 0.3, "per_decade": 5},
    "enet": {"smallest": 0.3, "per_decade": 5, "alpha": 0.5, "top": 500},
    "grs": {"variants": ["rs5", "rs5000"]},
    "external": {"weights": "weights.tsv", "min_matched": 0.01},
    "sumstats": {"sumstats": "sumstats.txt"},
    "pedigree": {"threshold": 0.02},
}
ALL_MODEL_OPTIONS = {"model": ["ancestry", *PREDICTORS, "stack"], "settings": MODEL_SETTINGS}


def copy_inputs(input_directory, directory):
    """Copy the cohort to `directory`, add a table of weights and a GWAS, and return `directory`."""
    directory.mkdir(exist_ok=True)
    for file in input_directory.glob("cohort.*"):
        shutil.copy(file, directory)
    weights = {"id": [f"rs{index}" for index in range(0, 8300, 9)], "effect_allele": "G"}
    weights["effect_weight"] = np.random.default_rng(0).normal(size=len(weights["id"]))
    pd.DataFrame(weights).to_csv(directory / "weights.tsv", sep="\t", index=False)
    gwas = pd.DataFrame(weights).rename(columns={"effect_weight": "z"})
    gwas.assign(z=1.5 * gwas["z"], n=20_000).to_csv(directory / "sumstats.txt", sep="\t", index=False)
    return directory


def run_all_commands(directory, **options):
    """Return the results by name. The driver has one thread, so that its arithmetic is the same on every engine."""
    options |= {"threads": 1}
    height_options = {"trait": "height", **TRAIT_OPTIONS, **options}
    results = {}
    with contextlib.chdir(directory):
        bed = "cohort.bed"
        store = "store"
        results["convert"] = ooc.convert(bed, out=store, **options).facts["digest"]
        results["selection"] = ooc.convert(store, out="common", maf=0.2, **options).facts["digest"]
        results["info"] = ooc.info(store, verify=True, **options).facts["verified"]
        ooc.simulate_cohort(samples=50, variants=4200, out="simulated", **options)
        ooc.gwas(bed, out="gwas", **height_options | {"trait": "height,disease"})
        ooc.qc(store, out="qc", **options)
        ooc.prune(store, out="prune", **options)
        ooc.pca(store, pcs=2, out="pca", **options)
        ooc.grm(store, out="grm", **options)
        ooc.kinship(store, cutoff=0.02, out="kinship", **options)
        for method in ("exact", "matrix-free"):
            ooc.reml(store, method=method, out=method, **height_options)
        ooc.score(store, weights="weights.tsv", out="score", **options)
        ooc.cross_validate(store, folds=3, out="cv", **ALL_MODEL_OPTIONS, **height_options)
        binary_options = {
            "trait": "disease",
            "model": "prs,lasso",
            "settings": {"lasso": MODEL_SETTINGS["lasso"]},
            "pcs": 0,
        }
        ooc.cross_validate(store, folds="family", family_folds=3, out="binary", **height_options | binary_options)
        ooc.fit(store, model="prs,gblup,stack", folds=3, out="height.model", **height_options)
        ooc.predict("height.model", store, pheno=TRAIT_OPTIONS["pheno"], out="predicted.tsv", **options)
        results["simulate"] = Path("simulated.bed").read_bytes()
        results |= {name: pd.DataFrame(np.fromfile(name, "<f4")) for name in ("grm.grm.bin", "grm.grm.N.bin")}
        for pattern in ("*.tsv", "[!.]*/*.tsv", "*.glm.*", "*.prune.in", "*.eigen*", "*.kin0", "*.sscore"):
            results |= {str(path): pd.read_csv(path, sep="\t") for path in Path().glob(pattern)}
    return results


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys() >= {"cv/predictions.tsv", "predicted.tsv", "matrix-free.reml.tsv"}
    for name, value in expected.items():
        if isinstance(value, pd.DataFrame):  # the files have six significant digits
            pd.testing.assert_frame_equal(actual[name], value, rtol=2e-5, atol=2e-5, obj=name)
        else:
            assert actual[name] == value, name
