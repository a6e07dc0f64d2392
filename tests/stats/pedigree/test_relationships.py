"""Products with A, its inverse and H, and approximate reliabilities, against dense matrices."""

import numpy as np
import pytest

from ooc.stats.mixed_model.covariance import CovarianceModel, GroupOperator, RecordOperator
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.pedigree.additive import AdditiveRelationships, ConditionalRelationships, compute_inbreeding
from ooc.stats.pedigree.reliability import AnimalEvaluation
from ooc.stats.pedigree.single_step import SingleStepRelationships
from tests.pedigrees import compute_tabular_relationships, simulate_herd, simulate_parents


def build_additive(parents):
    return AdditiveRelationships(parents, compute_inbreeding(parents))


def build_single_step(herd):
    frequencies = herd.copies[:, herd.genotyped].mean(axis=1) / 2
    genotypes = herd.open().standardised(frequencies).select(variants=(frequencies > 0) & (frequencies < 1))
    return SingleStepRelationships(build_additive(herd.parents), RelationshipOperator(genotypes), herd.genotyped)


def test_additive_relationships_match_the_tabular_method():
    parents = simulate_parents(np.random.default_rng(1), 8, 12, 20)
    expected = compute_tabular_relationships(parents)
    additive = build_additive(parents)
    assert additive.inbreeding.max() > 0.5
    np.testing.assert_allclose(additive.diagonal, expected.diagonal(), atol=1e-12)
    np.testing.assert_allclose(additive.multiply(np.eye(len(parents))), expected, atol=1e-12)
    np.testing.assert_allclose(additive.multiply_inverse(expected), np.eye(len(parents)), atol=1e-10)


def test_conditional_relationships_handle_forty_generations_of_selfing():
    parents = np.repeat(np.arange(-1, 40, dtype=np.int32)[:, None], 2, axis=1)
    expected = compute_tabular_relationships(parents)
    predicted = ConditionalRelationships(build_additive(parents), np.array([40])).predict_animals(np.ones((1, 1)))
    np.testing.assert_allclose(predicted[:, 0], expected[40] / expected[40, 40], atol=1e-5)


@pytest.mark.parametrize("genotyped_fraction", [0.05, 0.5, 1])
def test_single_step_relationships_match_the_inverse_of_h_inverse(genotyped_fraction):
    herd = simulate_herd(genotyped_fraction=genotyped_fraction)
    expected = herd.compute_covariance("H")
    single_step = build_single_step(herd)
    # Products with G are float32.
    np.testing.assert_allclose(single_step.multiply(np.eye(len(expected))), expected, atol=2e-5)
    np.testing.assert_allclose(single_step.compute_diagonal(), expected.diagonal(), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["A", "H"])
@pytest.mark.parametrize("draw_count", [16, None])
def test_approximate_reliabilities_correlate_with_exact_ones(kind, draw_count):
    herd = simulate_herd(seed=2, generation_size=500, genotyped_fraction=0.25, variant_count=1000)
    records = herd.records.query("animal < 1500").drop_duplicates("animal")
    animals = records["animal"].to_numpy()
    pens = records["pen"].to_numpy()
    variances = np.array([0.4, 0.2, 0.6])
    covariance = variances[0] * herd.compute_covariance(kind)
    total = covariance[np.ix_(animals, animals)] + 0.2 * np.equal.outer(pens, pens) + 0.6 * np.eye(len(animals))
    cross = covariance[animals]
    expected = (cross * np.linalg.solve(total + 1e6, cross)).sum(axis=0) / covariance.diagonal()  # a flat intercept

    relationships = build_additive(herd.parents) if kind == "A" else build_single_step(herd)
    model = CovarianceModel({"genetic": RecordOperator(relationships, animals), "pen": GroupOperator(pens)})
    problem = ComponentProblem("y", records["y"].to_numpy(), np.ones((len(animals), 1)))
    own_precisions = np.bincount(animals, minlength=len(covariance)) / 0.6
    evaluation = AnimalEvaluation(relationships, animals, model, problem, variances, own_precisions)
    actual = evaluation.approximate_reliabilities(1, draw_count).reliabilities
    assert np.corrcoef(actual, expected)[0, 1] > 0.98
    assert abs((actual - expected).mean()) < 0.02
