"""Telling a GWAS from the weights of a score."""

import numpy as np
import pytest

from ooc.formats.weights.marginal_effects import has_marginal_effects
from ooc.formats.weights.reading import read_weights
from tests.external_gwas import OTHER_ROWS, compute_gwas, simulate_population


@pytest.fixture(scope="module")
def gwas():
    return compute_gwas(simulate_population(), OTHER_ROWS)


@pytest.mark.parametrize("dropped", [[], ["standard_error"], ["p_value"]])
def test_has_marginal_effects_recognizes_a_gwas(gwas, dropped):
    assert has_marginal_effects(read_weights(gwas.drop(columns=dropped)))


def test_has_marginal_effects_rejects_scores(gwas):
    population = simulate_population()
    copies = population.copies[:, OTHER_ROWS] - population.copies[:, OTHER_ROWS].mean(axis=1, keepdims=True)
    y = population.table["y"].to_numpy()[OTHER_ROWS]
    ridge_weights = np.linalg.solve(copies @ copies.T + 1000 * np.eye(len(copies)), copies @ y)
    scores = {
        "without statistics": gwas.drop(columns=["standard_error", "p_value"]),
        "significant variants": gwas[gwas["p_value"] < 0.05],
        "thresholded": gwas.assign(beta=gwas["beta"] * (gwas["p_value"] < 0.05)),
        "joint weights beside p-values": gwas.assign(beta=ridge_weights).drop(columns="standard_error"),
        "posterior means and deviations": gwas.assign(beta=gwas["beta"] / 5).drop(columns="p_value"),
    }
    assert [name for name, table in scores.items() if has_marginal_effects(read_weights(table))] == []
