"""The iterative leave-one-chromosome-out fits against dense linear algebra."""

import numpy as np
import pytest

from ooc.stats.association.mixed.groups import assign_loco_groups
from ooc.stats.association.mixed.iterative import LocoProblem, leave_groups_out
from tests.cohorts import standardize_copies
from tests.family_cohorts import simulate_family_cohort


def test_leave_groups_out_matches_dense_gblup_among_large_families():
    cohort = simulate_family_cohort(600, 3000, related_fraction=1, family_size=10, chromosome_count=5)[0]
    z = standardize_copies(cohort.copies)
    genotypes = cohort.open().standardised(cohort.copies.mean(axis=1) / 2)
    covariates = np.column_stack([np.ones(600), np.linalg.eigh(z @ z.T).eigenvectors[:, -2:]])
    complement = np.linalg.svd(covariates)[0][:, 3:]
    response = cohort.table["dense"].to_numpy()
    z = complement.T @ z / np.sqrt(3000)
    y = response @ complement

    eigenvalues, eigenvectors = np.linalg.eigh(z @ z.T)
    ratios = np.geomspace(0.1, 10, 2000)
    variances = 1 + np.outer(ratios, eigenvalues)
    ratio = ratios[
        np.argmin(len(y) * np.log((1 / variances) @ (y @ eigenvectors) ** 2) + np.log(variances).sum(axis=1))
    ]
    weights = ratio * z.T @ np.linalg.solve(np.eye(len(y)) + ratio * z @ z.T, y) / np.sqrt(3000)

    groups = assign_loco_groups(genotypes, genotypes)
    problem = LocoProblem("dense", response, covariates, np.ones(600, bool), weights)
    (fits,) = leave_groups_out(genotypes, groups, [problem], seed=0)
    variance_ratios = []
    for group, fit in fits.items():
        model, tested = (z[:, mask] for mask in (groups.model_labels != group, groups.model_labels == group))
        precision = np.linalg.inv(np.eye(len(y)) + ratio * model @ model.T)
        expected = complement @ precision @ y
        assert np.linalg.norm(fit.residuals - expected) < 0.05 * np.linalg.norm(expected)
        expected_variance = np.sum(tested * (precision @ tested)) / np.sum(tested**2) * (y @ precision @ y) / len(y)
        variance_ratios.append(fit.variance * fit.precisions[0] / expected_variance)
    assert np.mean(variance_ratios) == pytest.approx(1, abs=0.03)
