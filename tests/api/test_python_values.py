"""pandas objects, arrays and results as arguments of the Python API."""

import numpy as np
import pandas as pd
import pytest

import ooc
from tests.cohorts import simulate_cohort


@pytest.fixture(scope="module")
def dense():
    return simulate_cohort(120, 200, missing_rate=0)


@pytest.fixture(scope="module")
def genotypes(dense):
    return dense.open()


def compute_slopes(copies, trait):
    return np.array([np.polyfit(row, trait, 1)[0] for row in copies])


@pytest.mark.parametrize("form", ["array", "list", "series", "unnamed_series", "frame"])
def test_gwas_takes_pheno_by_order_or_by_id(dense, genotypes, form):
    shuffled = dense.table.set_index("IID")["y"].sample(frac=1, random_state=0).rename_axis(None)
    pheno = {
        "array": dense.table["y"].to_numpy(),
        "list": dense.table["y"].tolist(),
        "series": shuffled,
        "unnamed_series": shuffled.rename(None),
        "frame": shuffled.to_frame(),
    }[form]
    (table,) = ooc.gwas(genotypes, pheno=pheno, pcs=0).tables.values()
    np.testing.assert_allclose(table["beta"], compute_slopes(dense.copies, dense.table["y"]), atol=1e-4)


def test_gwas_aligns_a_matrix_before_removing_samples(dense, genotypes):
    matrix = dense.table[["y", "age"]].to_numpy()
    result = ooc.gwas(genotypes, pheno=matrix, pcs=0, remove=dense.samples[["FID", "IID"]][:20])
    expected = compute_slopes(dense.copies[:, 20:], matrix[20:, 1])
    np.testing.assert_allclose(result["PHENO2"]["beta"], expected, atol=1e-3)
    assert list(ooc.gwas(genotypes, pheno=matrix, trait=["y", "age"], pcs=0).tables) == ["y", "age"]
    with pytest.raises(ooc.InputError, match=r"shape \(2, 120\).*120 samples"):
        ooc.gwas(genotypes, pheno=matrix.T, pcs=0)


def test_pcs_takes_a_pca_result(dense, genotypes):
    pca = ooc.pca(genotypes, pcs=2)
    options = {"pheno": dense.table, "trait": "y"}
    design = np.column_stack([dense.copies[0], np.ones(120), pca.scores[["PC1", "PC2"]]])
    expected = np.linalg.lstsq(design, dense.table["y"])[0][0]
    assert ooc.gwas(genotypes, pcs=pca, **options)["y"]["beta"][0] == pytest.approx(expected, abs=1e-4)
    model = ooc.fit(genotypes, pcs=pca, model="prs", folds=3, **options)
    assert model.pc_count == 2
    assert model.predict(genotypes).predictions["genetic"].corr(dense.table["y"]) > 0.3


@pytest.mark.parametrize("trait", ["y", "disease"])
@pytest.mark.parametrize("has_alleles", [True, False])
def test_score_takes_a_gwas_table(dense, genotypes, trait, has_alleles):
    genotypes = genotypes if has_alleles else ooc.open(dense.copies, samples=dense.samples)
    table = ooc.gwas(genotypes, pheno=dense.table, trait=trait, pcs=0)[trait]
    scores = ooc.score(genotypes, weights=table).scores["SCORE1_SUM"]
    np.testing.assert_allclose(scores, table["beta"].fillna(0) @ dense.copies, atol=1e-3)


def test_model_predicts_the_array_that_it_was_fitted_on(dense, tmp_path):
    ooc.fit(dense.copies, pheno=dense.table["y"].to_numpy(), model="gblup", pcs=2, out=tmp_path / "model")
    model = ooc.load_model(tmp_path / "model")
    indices = model.variants["id"].str.removeprefix("variant").astype(int) - 1
    centered = dense.copies[indices].T - 2 * model.variants["frequency"].to_numpy()
    genetic = model.predict(dense.copies).predictions["genetic"]
    np.testing.assert_allclose(genetic, centered @ model.weights[:, 0], atol=1e-4)
    assert genetic.corr(dense.table["y"]) > 0.5


def test_predict_measures_accuracy_on_an_array(dense, genotypes):
    model = ooc.fit(genotypes, pheno=dense.table, trait="y", model="gblup", pcs=0)
    result = model.predict(genotypes, pheno=dense.table["y"].to_numpy())
    assert result.metrics["r"].item() == pytest.approx(result.predictions["genetic"].corr(dense.table["y"]), abs=1e-4)


def test_open_keeps_the_labels_of_a_dataframe():
    frame = pd.DataFrame([[0, 1, None], [2, 1, 0]], index=["rs7", "rs3"], columns=["c", "a", "b"], dtype="Int8")
    genotypes = ooc.open(frame)
    assert genotypes.samples["IID"].tolist() == ["c", "a", "b"]
    assert genotypes.variants["id"].tolist() == ["rs7", "rs3"]
    np.testing.assert_array_equal(genotypes.to_dask().compute(), [[0, 1, np.nan], [2, 1, 0]])


def test_select_takes_ids(dense, genotypes):
    expected = dense.copies[np.ix_([2, 9], [5, 1])]
    for samples in (["i5", "i1"], dense.samples.iloc[[5, 1]], dense.samples["IID"][[5, 1]]):
        np.testing.assert_array_equal(genotypes.select(samples, ["rs9", "rs2"]).to_dask().compute(), expected)
    with pytest.raises(ooc.InputError, match=r"1 sample IDs.*'nobody'"):
        genotypes.select(["i1", "nobody"])
    with pytest.raises(ooc.InputError, match=r"1 variant IDs.*'rs999'"):
        genotypes.select(variants="rs999")


def test_run_refuses_an_array(dense, genotypes):
    with pytest.raises(ooc.InputError, match="joins pheno by sample ID"):
        ooc.run({"genotypes": genotypes, "model": "prs"}, pheno=dense.table["y"].to_numpy())
