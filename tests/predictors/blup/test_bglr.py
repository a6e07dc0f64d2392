"""`rkhs` and `multitrait` against BGLR's Gibbs samplers, and against the reference accuracies of public wheat data."""

import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ooc
from tests.cohorts import simulate_cohort, standardize_copies
from tests.covariance_models import simulate_correlated_traits

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).resolve().parents[3] / "tools/benchmarks/scripts/bglr_cv.R"
OPTIONS = {"pcs": 0, "geno": 1, "mind": 1, "threads": 1}


def cross_validate(prefix, traits, **options):
    files = {"pheno": f"{prefix}.pheno.tsv", "folds": f"{prefix}.folds.tsv"}
    return ooc.cross_validate(f"{prefix}.bed", trait=traits, **files, **OPTIONS, **options)


@pytest.mark.parametrize(
    ("peer_model", "options"),
    [
        ("rkhs", {"model": "rkhs"}),
        ("cv1", {"model": "multitrait"}),
        ("cv2", {"model": "multitrait", "cv_scheme": "cv2"}),
    ],
)
def test_predictions_agree_with_bglr(program, tmp_path, peer_model, options):
    cohort = simulate_cohort(300, 60, fold_count=3)
    rng = np.random.default_rng(1)
    z = standardize_copies(cohort.copies)
    cohort.table[["a", "b"]] = simulate_correlated_traits(z, [[0.6, 0.4], [0.4, 0.6]], [[0.4, 0.1], [0.1, 0.4]], rng)
    cohort.table.loc[rng.random(300) < 0.2, "b"] = np.nan
    prefix = tmp_path / "cohort"
    cohort.write_bed(prefix)
    subprocess.run([program("Rscript"), SCRIPT, peer_model, prefix, "a,b", "1500"], cwd=tmp_path, check=True)
    peer_predictions = pd.read_csv(tmp_path / "predictions.tsv", sep="\t", index_col="IID")
    for trait, table in cross_validate(prefix, "a,b", **options).predictions.groupby("trait"):
        actual = table[options["model"]] - table["baseline"]
        expected = peer_predictions.loc[table["IID"], trait]
        # BGLR's priors shrink the variances, and its means have Monte Carlo error.
        assert np.corrcoef(actual, expected)[0, 1] > 0.98
        assert actual.std() == pytest.approx(expected.std(), rel=0.15)


@pytest.mark.parametrize(
    ("column", "options"),
    [("rkhs", {"model": "rkhs"}), ("multitrait_cv2", {"model": "multitrait", "cv_scheme": "cv2"})],
)
def test_cross_validation_reaches_the_reference_accuracy_on_wheat(shared, column, options):
    directory = shared / "data" / "breeding"
    reference = pd.read_csv(directory / "reference.tsv", sep="\t").query("dataset == 'wheat_htp'")
    result = cross_validate(directory / "wheat_htp" / "wheat_htp", reference["trait"].tolist(), **options)
    differences = result.metrics.set_index("trait")["r"] - reference.set_index("trait")[column]
    assert differences.abs().max() < 0.01
    assert differences.mean() > -0.001
