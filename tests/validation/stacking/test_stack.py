"""Stacking of simulated members whose optimal weights are known."""

import numpy as np
import pytest

from ooc.phenotypes.design import Design, Trait
from ooc.predictors.model_specs import build_model_specs
from ooc.predictors.protocol import Folds
from ooc.predictors.variant_weights import VariantWeights
from ooc.validation.splits.folds import build_nested_splits
from ooc.validation.stacking.stack import stack_models
from ooc.validation.training.baselines import Baselines
from ooc.validation.training.increments import PredictionIncrement

UNRANKED = ("prs", "clump", "grs")  # none of these can anchor a stack


def run_stack(values, members, binary=False, names=UNRANKED, settings=None):
    """Return the combination and its factors for the first of five folds. Member k has the weight 1 on variant k."""
    folds = Folds.from_fold_indices(np.arange(len(values)) % 5, "12345")
    baselines = Baselines(Trait("y", values, binary, Design.from_intercept(len(values))), folds, None)
    increments = {
        name: PredictionIncrement(
            {fold: member[rows] for fold, rows in enumerate(folds.sample_indices)}, np.zeros(1), VariantWeights(weights)
        )
        for name, member, weights in zip(names, members, np.eye(len(members)), strict=False)
    }
    combined, factors = stack_models(
        increments,
        build_model_specs(names, settings),
        baselines,
        build_nested_splits(list(range(5)), 0, iterative=False, final=False)[0],
    )
    return combined, np.array(list(factors.values()))


@pytest.mark.parametrize("names", [UNRANKED, ("external", "prs", "gblup")])
@pytest.mark.parametrize("binary", [False, True])
def test_stack_sums_independent_signals_and_excludes_noise(binary, names):
    rng = np.random.default_rng(0)
    first, second, _ = members = rng.normal(0, 0.6, (3, 20_000))
    values = first + second + (rng.logistic(size=20_000) if binary else rng.normal(size=20_000))
    combined, factors = run_stack((values > 0) * 1.0 if binary else values, members, binary, names)
    np.testing.assert_allclose(factors, [1, 1, 0], atol=0.1)
    np.testing.assert_allclose(
        combined.by_fold[0], (combined.weights.standardized @ members)[::5] + combined.coefficients[0]
    )


def test_stack_rescales_members_and_drops_those_with_the_wrong_sign():
    rng = np.random.default_rng(1)
    first, second, noise = rng.normal(size=(3, 5000))
    np.testing.assert_allclose(run_stack(first + second + noise, [3 * first, -second])[1], [1 / 3, 0], atol=0.02)


@pytest.mark.parametrize("binary", [False, True])
def test_stack_shrinks_toward_the_anchor_when_evidence_is_weak(binary):
    rng = np.random.default_rng(2)
    anchored_factors = []
    unanchored_factors = []
    for _ in range(40):
        member, error = rng.normal(0, 0.3, (2, 400))
        values = (member + rng.logistic(size=400) > 0) * 1.0 if binary else member + rng.normal(size=400)
        anchored_factors.append(run_stack(values, [(member + error) / 2, member], binary, ("prs", "mixture.adj"))[1])
        unanchored_factors.append(run_stack(values, [(member + error) / 2, member], binary)[1])
    assert (
        np.abs(np.subtract(anchored_factors, [0, 1])).mean()
        < 0.2 * np.abs(np.subtract(unanchored_factors, [0, 1])).mean()
    )


def test_stack_handles_duplicate_and_zero_members():
    member, noise = np.random.default_rng(3).normal(size=(2, 2000))
    factors = run_stack(member + noise, [member, member, np.zeros(2000)])[1]
    assert factors[:2].sum() == pytest.approx(1, abs=0.05)
    assert not run_stack(noise, [np.zeros(2000)] * 2)[1].any()


def test_stack_selects_the_anchor_by_deviance_without_an_adaptive_member():
    rng = np.random.default_rng(4)
    factors = []
    for _ in range(40):
        member, error = rng.normal(0, 0.3, (2, 400))
        factors.append(
            run_stack(member + rng.normal(size=400), [(member + error) / 2, member], names=("gblup", "lasso"))[1]
        )
    assert np.mean(factors, axis=0)[1] > 0.8


@pytest.mark.parametrize("predictors", [("gblup", "mixture"), ("gblup", "lasso"), ("mixture", "mixture")])
def test_stack_does_not_depend_on_the_names_of_its_members(predictors):
    rng = np.random.default_rng(5)
    signal, error = rng.normal(0, 0.3, (2, 400))
    values = signal + rng.normal(size=400)
    factors = []
    for names in [("a", "b"), ("b", "a"), ("mixture_1", "gblup_1")]:
        models = {name: {"predictor": predictor} for name, predictor in zip(names, predictors, strict=True)}
        factors.append(run_stack(values, [(signal + error) / 2, signal], names=names, settings={"models": models})[1])
    np.testing.assert_array_equal(factors, [[0, 1]] * 3)


def test_stack_averages_adaptive_members_unless_one_is_far_better():
    rng = np.random.default_rng(6)
    signal, first_error, second_error, noise = rng.normal(size=(4, 1000))
    members = [(signal + first_error) / 2, (signal + second_error) / 2]
    np.testing.assert_allclose(run_stack(signal + 3 * noise, members, names=("mixture", "rkhs"))[1], 0.5, atol=0.1)
    assert run_stack(signal + noise, [signal, members[1]], names=("mixture", "rkhs"))[1][0] > 0.9


@pytest.mark.parametrize("binary", [False, True])
def test_stack_weights_independent_evidence_by_its_reliability(binary):
    """Scores with the reliabilities a and b have the optimal weights (1 - b, 1 - a) / (1 - a b)."""
    rng = np.random.default_rng(7)
    reliabilities = np.array([[0.7], [0.3]])
    factors = []
    for _ in range(20):
        signal = rng.normal(0, 0.7, 1000)
        scores = reliabilities * signal + np.sqrt(reliabilities * (1 - reliabilities)) * rng.normal(0, 0.7, (2, 1000))
        values = (signal + rng.logistic(size=1000) > 0) * 1.0 if binary else signal + rng.normal(size=1000)
        factors.append(run_stack(values, scores, binary, ("external", "mixture"))[1])
    np.testing.assert_allclose(np.mean(factors, axis=0), [0.7 / 0.79, 0.3 / 0.79], atol=0.1)


def test_stack_keeps_the_anchor_where_folds_share_errors():
    """As with family folds: `prs` explains the inner folds' mean errors by chance, which must not earn it weight."""
    rng = np.random.default_rng(8)
    signal, noise = rng.normal(size=(2, 1000))
    fold_errors = np.tile([0, 1, -1, 1, -1], 200)
    members = [fold_errors * np.tile([0, 1, 1, 1, 0], 200), signal]
    np.testing.assert_allclose(run_stack(signal + fold_errors + noise, members, names=("prs", "mixture"))[1], [0, 1])
