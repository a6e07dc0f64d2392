"""Kernel and pedigree models: their files, their exports, and their predictions against dense equations."""

import json
import logging
import stat

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import ooc
from tests.cohorts import standardize_copies
from tests.models.breeding_population import simulate_breeding_cohort, solve_dense_blup
from tests.models.helpers import read_output_table, recode_variants, select_subset

DENSE = simulate_breeding_cohort(300, 400, founder_count=20, missing_rate=0.01)
TRAINING_TABLE = DENSE.table.iloc[:240]
PEDIGREE = DENSE.table[["IID", "sire", "dam"]]


def fit_model(dense=DENSE, **options):
    defaults = {"pheno": TRAINING_TABLE, "trait": "y", "pcs": 0, "folds": 3, "maf": 0, "geno": 1, "threads": 1}
    return ooc.fit(dense.open(), **defaults | options)


def predict_samples(model, dense=DENSE, **options):
    return ooc.predict(model, dense.open(), threads=1, **options).predictions


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def kernel_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernel") / "y.model"
    fit_model(model="rkhs", out=path)
    return path


def test_predict_matches_dense_kernel_equations(kernel_path):
    (term,) = ooc.load_model(kernel_path).extensions[0].kernels
    standardized = standardize_copies(
        DENSE.copies[DENSE.variants["id"].isin(ooc.load_model(kernel_path).variants["id"])]
    )
    distances = cdist(standardized, standardized, "sqeuclidean") / standardized.shape[1]
    kernel = sum(v * np.exp(-h * distances) for h, v in zip(term.bandwidths, term.variances, strict=True))
    covariance = kernel[:240, :240] + np.diag(term.residual_variances)
    centering = np.eye(300) - (np.arange(300) < 240) / 240
    scores, explained = solve_dense_blup(
        covariance, centering @ kernel[:, :240], np.ones((240, 1)), TRAINING_TABLE["y"]
    )
    variances = np.diag(centering @ kernel @ centering.T)

    table = predict_samples(kernel_path, recode_variants(DENSE))
    np.testing.assert_allclose(table["predicted"], scores + TRAINING_TABLE["y"].mean(), atol=1e-3)
    np.testing.assert_allclose(table["genetic"], scores, atol=1e-3)
    np.testing.assert_allclose(table["reliability"], explained / variances, atol=1e-3)
    np.testing.assert_allclose(table["score_sd"], np.sqrt(variances - explained), atol=1e-3)


def test_predict_applies_a_kernel_to_the_markers_that_match(kernel_path):
    complete = predict_samples(kernel_path).iloc[240:]
    new = select_subset(DENSE, slice(240, None), np.arange(400) % 5 > 0)
    partial = predict_samples(kernel_path, new)
    slope, _ = np.polyfit(complete["score"], partial["score"], 1)
    assert np.corrcoef(complete["score"], partial["score"])[0, 1] > 0.95
    assert 0.85 < slope < 1.15
    assert partial["reliability"].mean() < complete["reliability"].mean()
    with pytest.raises(ooc.InputError, match="under the limit"):
        predict_samples(kernel_path, select_subset(DENSE, variants=slice(200)))


def test_kernel_model_says_that_it_is_private(kernel_path):
    assert get_mode(kernel_path) == 0o600
    assert "training genotypes" in json.loads(kernel_path.read_text())["private"]
    assert "private" in ooc.load_model(kernel_path).summary()[-1]


def test_private_model_does_not_inherit_the_mode_of_the_file_that_it_replaces(kernel_path, tmp_path, caplog):
    path = tmp_path / "y.model"
    fit_model(model="prs", out=path)
    path.chmod(0o664)
    with caplog.at_level(logging.WARNING):
        fit_model(model="rkhs", out=path)
    assert get_mode(path) == 0o600
    assert "This model is private" in caplog.text
    path.chmod(0o664)
    ooc.load_model(kernel_path).save(path)
    assert get_mode(path) == 0o600


def test_fit_exports_a_stack_without_its_kernel(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        model = fit_model(model="gblup,rkhs,stack", export=tmp_path / "stack.tsv", export_format="plink2")
    assert "leaves out rkhs" in caplog.text
    fit_model(model="gblup,stack", export=tmp_path / "linear.tsv", export_format="plink2")
    pd.testing.assert_frame_equal(read_output_table(tmp_path / "stack.tsv"), read_output_table(tmp_path / "linear.tsv"))
    assert predict_samples(model)["reliability"].between(0.05, 1).all()


def test_fit_writes_no_export_of_a_kernel_alone(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        fit_model(model="rkhs", export=tmp_path / "weights.tsv")
    assert "leaves out the training genotypes" in caplog.text
    assert not (tmp_path / "weights.tsv").exists()


def test_default_fit_is_not_private_and_says_what_it_left_out(caplog):
    with caplog.at_level(logging.INFO):
        assert not fit_model().is_private
    assert "rkhs. It is left out" in caplog.text


def compute_additive_relationships(pedigree):
    """Return A by the tabular method. Parents precede their offspring."""
    indices = {iid: index for index, iid in enumerate(pedigree["IID"])}
    matrix = np.zeros((len(indices) + 1,) * 2)  # the last row stands for an unknown parent
    for index, (_, sire, dam) in enumerate(pedigree.itertuples(index=False)):
        parents = [indices.get(sire, -1), indices.get(dam, -1)]
        matrix[index, :index] = matrix[:index, index] = matrix[parents, :index].mean(axis=0)
        matrix[index, index] = 1 + matrix[*parents] / 2
    return matrix[:-1, :-1]


def test_predict_matches_dense_pedigree_blup_for_all_animals(tmp_path):
    genotyped = select_subset(DENSE, slice(None, None, 3))
    fit_model(genotyped, model="pedigree", pedigree=PEDIGREE, settings={"pedigree": {"h2": 0.4}}, out=tmp_path / "m")
    assert get_mode(tmp_path / "m") == 0o600
    table = predict_samples(tmp_path / "m", genotyped)
    assert table["IID"].iloc[:100].tolist() == genotyped.samples["IID"].tolist()
    table = table.set_index("IID").loc[PEDIGREE["IID"]]

    relationships = compute_additive_relationships(PEDIGREE)
    covariance = relationships[:240, :240] + 1.5 * np.eye(240)
    scores, explained = solve_dense_blup(covariance, relationships[:, :240], np.ones((240, 1)), TRAINING_TABLE["y"])
    np.testing.assert_allclose(table["genetic"], scores, atol=0.01)
    np.testing.assert_allclose(table["predicted"], scores - scores[:240].mean() + TRAINING_TABLE["y"].mean(), atol=0.01)
    np.testing.assert_allclose(table["reliability"], explained / relationships.diagonal(), atol=0.01)


def test_single_step_model_predicts_listed_and_new_animals():
    known = PEDIGREE.iloc[:270]
    genotyped = select_subset(DENSE, slice(0, 270, 2))
    model = fit_model(genotyped, pedigree=known)
    in_training = predict_samples(model, genotyped).set_index("IID")
    assert sorted(in_training.index) == sorted(known["IID"])

    # With other genotypes, the same animals are predicted by ID, and get the same values.
    later = predict_samples(model, select_subset(DENSE, slice(270, None))).set_index("IID")
    columns = ["genetic", "predicted", "reliability", "score_sd"]
    pd.testing.assert_frame_equal(later.loc[in_training.index, columns], in_training[columns], atol=1e-3, rtol=0)
    assert np.corrcoef(later["genetic"].iloc[:30], DENSE.table["true"].iloc[270:])[0, 1] > 0.3
    assert later["reliability"].iloc[:30].between(0.05, 0.8).all()

    kept = predict_samples(model, genotyped, keep=pd.DataFrame({"IID": ["animal0", "animal1"]}))
    assert kept["IID"].tolist() == ["animal0", "animal1"]
    removed = predict_samples(model, genotyped, remove=pd.DataFrame({"IID": ["animal0", "animal1"]}))
    assert len(removed) == 268
