"""`rkhs` against a dense float64 oracle and simulated epistasis."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist

import ooc
from ooc.predictors.blup import rkhs
from tests.cohorts import simulate_cohort, standardize_copies

COHORT = simulate_cohort(240, 12, fold_count=3)
Z = standardize_copies(COHORT.copies)
TABLE = COHORT.table.assign(y=COHORT.table["y"] + (Z[:, :4] * Z[:, 6:10]).sum(axis=1) / 2)
OPTIONS = {"pheno": TABLE, "trait": "y", "covar": "age", "pcs": 0, "qc": False, "threads": 1}


def fit_kernel(kernel, design, response):
    """Return the deviance, the kernel's variance and the residual variance at the REML optimum."""
    contrasts = np.linalg.svd(design)[0][:, design.shape[1] :]
    eigenvalues, eigenvectors = np.linalg.eigh(contrasts.T @ kernel @ contrasts)
    squares = (response @ contrasts @ eigenvectors) ** 2

    def compute_deviance(log_ratio):
        variances = 1 + np.exp(log_ratio) * eigenvalues
        return len(squares) * np.log((squares / variances).sum()) + np.log(variances).sum()

    optimum = minimize_scalar(compute_deviance, bounds=(-8, 8), options={"xatol": 1e-7})
    residual_variance = (squares / (1 + np.exp(optimum.x) * eigenvalues)).mean()
    return optimum.fun, np.exp(optimum.x) * residual_variance, residual_variance


def predict_dense(is_training, bandwidths):
    """Return the prediction for every sample from the likelihood-weighted average of the one-kernel covariances."""
    distances = cdist(Z, Z, "sqeuclidean")
    kernels = np.array([np.exp(-bandwidth * distances / distances.mean()) for bandwidth in bandwidths])
    design = np.column_stack([np.ones(len(Z)), TABLE["age"]])
    response = TABLE["y"].to_numpy()[is_training]
    pairs = np.ix_(is_training, is_training)
    deviances, variances, residual_variances = np.array(
        [fit_kernel(kernel[pairs], design[is_training], response) for kernel in kernels]
    ).T
    weights = np.exp((deviances.min() - deviances) / 6)
    covariance = np.tensordot(weights * variances, kernels, 1)
    inverse = np.linalg.inv(covariance[pairs] + weights @ residual_variances * np.eye(len(response)))
    solved = inverse @ design[is_training]
    fixed_values = design @ np.linalg.solve(design[is_training].T @ solved, response @ solved)
    return fixed_values + covariance[:, is_training] @ inverse @ (response - fixed_values[is_training])


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"bandwidths": 1}, 2e-3),  # the solver's tolerance
        ({}, 5e-3),  # also the weights under 0.001, which are dropped
        ({"method": "matrix-free", "probes": 25}, 0.15),  # Monte Carlo error, in a trait with a deviation of 1.5
    ],
)
def test_rkhs_matches_the_dense_oracle(settings, tolerance):
    result = ooc.cross_validate(COHORT.open(), model="rkhs", folds=COHORT.folds, settings={"rkhs": settings}, **OPTIONS)
    actual = result.predictions.set_index("IID").loc[TABLE["IID"], "rkhs"].to_numpy()
    for fold in (1, 2, 3):
        is_test = (TABLE["fold"] == fold).to_numpy()
        expected = predict_dense(~is_test, [1] if "bandwidths" in settings else [0.25, 1, 2.5])
        np.testing.assert_allclose(actual[is_test], expected[is_test], atol=tolerance)


def test_rkhs_saved_model_matches_the_dense_oracle():
    model = ooc.fit(COHORT.open(), model="rkhs", folds=COHORT.folds, **OPTIONS)
    actual = ooc.predict(model, COHORT.open(), pheno=TABLE, threads=1).predictions["predicted"]
    np.testing.assert_allclose(actual, predict_dense(np.ones(240, bool), [0.25, 1, 2.5]), atol=5e-3)


def test_rkhs_beats_gblup_under_epistasis():
    result = ooc.cross_validate(COHORT.open(), model="rkhs,gblup", folds=COHORT.folds, **OPTIONS)
    r = result.metrics.set_index("model")["r"]
    assert r["rkhs"] > r["gblup"] + 0.1


def test_rkhs_limit_counts_only_the_samples_with_the_trait(monkeypatch):
    monkeypatch.setattr(rkhs, "MAX_SAMPLES", 100)
    with pytest.raises(ooc.InputError, match="at most 100 samples with the trait, not 240"):
        ooc.cross_validate(COHORT.open(), model="rkhs", folds=3, **OPTIONS)
    result = ooc.cross_validate(COHORT.open(), model="rkhs", folds=3, **OPTIONS | {"pheno": TABLE[:100]})
    assert len(result.predictions) == 100
