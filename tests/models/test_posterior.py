"""`score_sd` and inclusion probabilities of models that sample their weights, against simulated truth."""

from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd
import pytest

import ooc
from tests.cohorts import simulate_cohort, standardize_copies
from tests.models.helpers import read_output_table, recode_variants, select_subset

CAUSAL_INDICES = np.arange(20, 800, 100)
H2 = 0.5


def simulate_sparse_trait():
    dense = simulate_cohort(1500, 800, seed=3, missing_rate=0)
    rng = np.random.default_rng(0)
    genetic = standardize_copies(dense.copies)[:, CAUSAL_INDICES] @ rng.choice([-1, 1], len(CAUSAL_INDICES))
    dense.table["true"] = genetic / genetic.std() * np.sqrt(H2)
    dense.table["y"] = dense.table["true"] + np.sqrt(1 - H2) * rng.normal(size=1500)
    dense.table["disease"] = (dense.table["y"] > 0.5).astype(int)
    return dense


DENSE = simulate_sparse_trait()
NEW = select_subset(DENSE, slice(900, None))


def fit_model(**options):
    defaults = {"pheno": DENSE.table.iloc[:900], "trait": "y", "pcs": 0, "folds": 3, "threads": 1}
    return ooc.fit(DENSE.open(), **defaults | options)


def predict_samples(model, dense=NEW):
    """Predict without the allowance for untagged effects, since every causal variant here is genotyped."""
    model = model if isinstance(model, ooc.Model) else ooc.load_model(model)
    (extension,) = model.extensions
    if extension.posterior:
        posterior = msgspec.structs.replace(extension.posterior, unmodeled_fraction=0.0)
        model = replace(model, extensions=(msgspec.structs.replace(extension, posterior=posterior),))
    return ooc.predict(model, dense.open(), threads=1).predictions


@pytest.fixture(scope="module")
def stack_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("stack") / "y.model"
    fit_model(model="gblup,mixture,stack", out=path)
    return path


def test_stack_of_a_sparse_trait_reports_less_uncertainty_than_its_gblup(stack_path):
    table = predict_samples(stack_path)
    blup_table = predict_samples(fit_model(model="gblup"))
    assert table["score_sd"].mean() < 0.5 * blup_table["score_sd"].mean()
    assert blup_table["reliability"].mean() < 0.6
    assert table["reliability"].mean() == pytest.approx(table["score"].corr(NEW.table["true"]) ** 2, abs=0.2)
    # With eight causal variants, the errors of all samples depend on a few estimates, so coverage varies widely.
    assert 0.5 < (table["score"] - NEW.table["true"]).std() / table["score_sd"].mean() < 1.5


def test_reliability_of_a_stack_is_no_higher_than_its_score_sd_implies(stack_path):
    model = ooc.load_model(stack_path)
    overestimated = replace(model, extensions=(msgspec.structs.replace(model.extensions[0], error_ratio=0.01),))
    table = ooc.predict(overestimated, NEW.open(), threads=1).predictions
    assert table["reliability"].mean() == pytest.approx(1 - (table["score_sd"] ** 2).mean() / H2, abs=0.04)


def test_score_sd_of_the_mixture_covers_a_polygenic_trait():
    dense = simulate_cohort(1200, 600, seed=1, missing_rate=0)
    rng = np.random.default_rng(0)
    effects = rng.normal(size=600) * (rng.random(600) < 0.3)
    true_values = standardize_copies(dense.copies) @ effects * np.sqrt(H2 / (effects @ effects))
    pheno = dense.table.assign(y=true_values + np.sqrt(1 - H2) * rng.normal(size=1200)).iloc[:700]
    model = ooc.fit(dense.open(), pheno=pheno, trait="y", model="mixture", pcs=0, folds=3, threads=1)
    table = predict_samples(model, dense).iloc[700:]
    assert 0.85 < ((table["score"] - true_values[700:]).abs() < 1.645 * table["score_sd"]).mean() < 0.97
    assert table["reliability"].mean() == pytest.approx(
        np.corrcoef(table["score"], true_values[700:])[0, 1] ** 2, abs=0.2
    )


def test_score_sd_widens_when_a_causal_variant_is_absent(stack_path):
    complete = predict_samples(stack_path)
    partial = predict_samples(stack_path, select_subset(NEW, variants=np.arange(800) != CAUSAL_INDICES[0]))
    added_variance = (partial["score_sd"] ** 2 - complete["score_sd"] ** 2).mean()
    assert added_variance == pytest.approx(H2 / len(CAUSAL_INDICES), rel=0.5)


def test_score_sd_adds_a_fraction_of_the_genetic_variance_for_untagged_effects(stack_path):
    saved = ooc.predict(stack_path, NEW.open(), threads=1).predictions["score_sd"]
    assert (saved**2 - predict_samples(stack_path)["score_sd"] ** 2).mean() == pytest.approx(0.08 * H2, rel=0.3)


def test_score_sd_ignores_the_coding_of_the_genotypes(stack_path):
    pd.testing.assert_frame_equal(
        predict_samples(stack_path, recode_variants(NEW)), predict_samples(stack_path), atol=1e-4
    )


def test_score_sd_of_a_binary_trait_is_in_log_odds():
    """`score_sd` differs from that of a quantitative coding of the same trait by the same factor as `score`."""
    options = {"trait": "disease", "model": "gblup,mixture,stack"}
    table = predict_samples(fit_model(**options))
    slope, intercept = np.polyfit(NEW.table["true"], table["score"], 1)
    assert slope > 1.5
    assert (table["score"] - intercept - slope * NEW.table["true"]).std() < 1.5 * table["score_sd"].mean()
    quantitative_pheno = DENSE.table.assign(disease=0.5 * DENSE.table["disease"]).iloc[:900]
    quantitative_table = predict_samples(fit_model(**options, pheno=quantitative_pheno))
    link_factor = table["score"].std() / quantitative_table["score"].std()
    np.testing.assert_allclose(table["score_sd"], link_factor * quantitative_table["score_sd"], rtol=0.02)


def test_fit_writes_inclusion_probabilities_that_find_the_causal_variants(stack_path):
    table = read_output_table(f"{stack_path}.inclusion.tsv")
    is_causal = table["id"].isin(DENSE.variants["id"][CAUSAL_INDICES])
    assert table.loc[is_causal, "inclusion_probability"].min() > 0.9
    assert table.loc[~is_causal, "inclusion_probability"].mean() < 0.1
    in_python = ooc.load_model(stack_path).inclusion_probabilities
    assert list(in_python) == list(table)
    np.testing.assert_allclose(in_python["inclusion_probability"], table["inclusion_probability"], atol=1e-6)
    assert fit_model(model="prs").inclusion_probabilities is None
