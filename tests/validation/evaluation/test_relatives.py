"""Family folds, the check for relatives, and BLUP from relatives alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.linalg import block_diag
from scipy.optimize import minimize_scalar

import ooc
from ooc.errors import InputError
from ooc.options.groups import FilterOptions
from ooc.options.relatives import RelativeOptions
from ooc.predictors.blup.pedigree import compute_diagonal_shifts
from ooc.stats.qc.filters import apply_qc_filters
from ooc.validation.evaluation import relatives
from ooc.validation.splits.family_folds import assign_family_folds
from tests.cohorts import simulate_cohort
from tests.families import compute_dense_grm, simulate_sibships
from tests.populations import build_cohort, draw_populations

SIBS = simulate_sibships(50, 6, 200, 6000)
GRM = compute_dense_grm(SIBS.copies)


@pytest.fixture(scope="module")
def genotypes():
    return SIBS.open()


def run_cross_validation(genotypes, table=SIBS.table, **options):
    defaults = {"trait": "y", "model": "pedigree", "pcs": 0, "qc": False, "threads": 1, "folds": SIBS.folds}
    return ooc.cross_validate(genotypes, pheno=table, **defaults | options)


def count_folds_per_family(result, table=SIBS.table):
    return result.predictions.merge(table[["IID", "family"]]).groupby("family")["fold"].nunique()


@pytest.mark.parametrize("families", [None, "family"])
def test_family_folds_keep_sibs_together_and_remove_their_accuracy(genotypes, families):
    result = run_cross_validation(genotypes, folds="family", families=families)
    assert (count_folds_per_family(result) == 1).all()
    assert result.predictions["fold"].value_counts().tolist() == [50] * 10
    assert result.tables["closest_relatives"]["closest_relationship"].max() < 0.1
    assert "0 of 500 test samples have a relative" in " ".join(result.notes)
    assert result.metrics["r"].item() < 0.1


def test_family_folds_treat_a_fid_of_0_as_missing():
    cohort = simulate_sibships(12, 4, 32, 300)
    fid = cohort.table["family"].where(cohort.table["family"].duplicated(keep=False), "0")
    cohort = replace(cohort, samples=cohort.samples.assign(FID=fid), table=cohort.table.assign(FID=fid))
    result = run_cross_validation(cohort.open(), cohort.table, folds="family", families="FID", family_folds=4)
    assert (count_folds_per_family(result, cohort.table) == 1).all()
    assert result.predictions["fold"].value_counts().tolist() == [20] * 4


def test_assign_family_folds_balances_cases_and_depends_on_the_seed():
    family = np.arange(200) // 2
    cases = np.arange(200) % 20 == 0
    folds = assign_family_folds(5, family, 1, cases)
    assert np.bincount(folds.codes, cases).tolist() == [2] * 5
    assert np.bincount(folds.codes).tolist() == [40] * 5
    assert (folds == assign_family_folds(5, family, 1, cases)).all()
    assert (folds != assign_family_folds(5, family, 2, cases)).any()


def test_family_folds_keep_replicated_inbred_lines_together():
    cohort = simulate_cohort(90, 3000)
    cohort.copies[:] = 2.0 * (np.random.default_rng(0).random((3000, 30)) < 0.4).repeat(3, axis=1)
    table = cohort.table.assign(family=np.arange(90) // 3)
    assert (count_folds_per_family(run_cross_validation(cohort.open(), table, folds="family"), table) == 1).all()


def test_family_folds_split_connected_mice_between_sibships(mouse, tmp_path, caplog):
    options = {"pheno": mouse / "mouse.pheno.tsv", "trait": "CD8", "model": "pedigree", "pcs": 0, "threads": 1}
    result = ooc.cross_validate(mouse / "mouse.bed", folds="family", cache=tmp_path, **options)
    assert "parted where kinship is weakest" in caplog.text
    fam = pd.read_csv(mouse / "mouse.fam", sep=r"\s+", header=None, dtype=str).set_index(1)
    parents = fam.loc[result.predictions["IID"], [2, 3]].agg(" ".join, axis=1).to_numpy()
    folds = result.predictions["fold"].to_numpy()
    assert (folds[:, None] == folds)[parents[:, None] == parents].mean() > 0.9
    assert result.predictions["fold"].value_counts().between(70, 280).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": "family", "families": "famly"}, "famly"),
        ({"folds": "family", "families": "group"}, r'2 folds \(folds="family"\)'),
    ],
)
def test_cv_rejects_invalid_families(genotypes, options, message):
    with pytest.raises(InputError, match=message):
        run_cross_validation(genotypes, **options)


def test_check_relatives_matches_a_dense_grm(genotypes):
    table = SIBS.table.assign(partial=SIBS.table["y"].mask(SIBS.table.index % 3 == 0))
    result = run_cross_validation(genotypes, table, trait="y,partial", relative_threshold=0.3)
    for trait in ("y", "partial"):
        rows = table[trait].notna().to_numpy()
        trait_query = f"trait == '{trait}'"
        fold = table["fold"].to_numpy()[rows]
        closest = np.where(fold[:, None] != fold, GRM[np.ix_(rows, rows)], -1).max(axis=1)
        actual = result.tables["closest_relatives"].query(trait_query)["closest_relationship"]
        np.testing.assert_allclose(actual, closest, atol=1e-5)
        related_rows = result.predictions.query(trait_query)[closest >= 0.3]
        accuracy = result.tables["relatives"].query(trait_query)
        assert accuracy["n"].tolist() == [len(related_rows), rows.sum() - len(related_rows)]
        r = (related_rows["observed"] - related_rows["baseline"]).corr(
            related_rows["pedigree"] - related_rows["baseline"]
        )
        assert accuracy["r"].iloc[0] == pytest.approx(r)
    assert "Accuracy differs: pedigree" in result.notes[0]
    assert "Chance" not in " ".join(result.notes)


def test_check_relatives_counts_chance_pairs_only_under_a_given_threshold():
    cohort = simulate_cohort(200, 300)
    assert "0 of 200 test samples have a relative" in " ".join(
        run_cross_validation(cohort.open(), cohort.table, folds=5).notes
    )
    assert "Chance alone" in " ".join(
        run_cross_validation(cohort.open(), cohort.table, folds=5, relative_threshold=0.1).notes
    )


@pytest.mark.parametrize("folds", [5, "family"])
def test_cv_does_not_confuse_ancestry_with_kinship(folds):
    cohort = build_cohort(draw_populations(np.random.default_rng(0), [240, 60], 3000))
    table = cohort.table.assign(y=cohort.table["y"] + 3 * (np.arange(300) >= 240))
    result = run_cross_validation(cohort.open(), table, folds=folds)
    assert " 0 of 300 test samples have a relative" in " ".join(result.notes)
    assert result.predictions["fold"][240:].nunique() >= 5
    np.testing.assert_allclose(result.predictions["pedigree"], result.predictions["baseline"], atol=1e-12)


def run_relatives_check(genotypes):
    genotypes = apply_qc_filters(genotypes, FilterOptions(geno=1, mind=1))
    predictions = genotypes.samples.assign(trait="y", fold=np.arange(genotypes.n_samples) % 5)
    return relatives.check_relatives(genotypes, predictions, [], RelativeOptions()), genotypes


def test_check_relatives_labels_the_true_families(genotypes):
    actual = run_relatives_check(genotypes)[0].families
    np.testing.assert_array_equal(pd.factorize(actual)[0], pd.factorize(SIBS.table["family"])[0])


def test_check_relatives_recovers_the_families_of_inbred_soybean_lines(shared, tmp_path):
    check, genotypes = run_relatives_check(ooc.open(shared / "data/breeding/soynam/soynam.bed", cache=tmp_path))
    assert (check.closest_relationships["closest_relationship"] >= check.threshold).all()
    expected = pd.factorize(genotypes.samples["FID"])[0]
    is_expected = expected[:, None] == expected
    is_actual = check.families[:, None] == check.families
    assert is_expected[is_actual].mean() > 0.9
    assert is_actual[is_expected].mean() > 0.85


def test_cv_names_duplicates_even_if_relatives_are_not_checked():
    cohort = simulate_cohort(100, 2000)
    cohort.copies[:, [50, 60, 70]] = cohort.copies[:, [3, 3, 8]]
    expected = "Duplicates: 5 samples have the same genotypes as another (i3 = i50 = i60; i8 = i70)"
    assert expected in " ".join(map(str, run_cross_validation(cohort.open(), cohort.table, folds=5).summary()))
    assert expected in " ".join(
        map(str, relatives.describe_unchecked_cohort(apply_qc_filters(cohort.open(), FilterOptions())))
    )


def test_check_relatives_skips_a_large_cohort_unless_requested(genotypes, monkeypatch):
    assert relatives._MAX_AUTOMATIC_CHECK_COST < 10_000**2 * 72_000
    monkeypatch.setattr(relatives, "_MAX_AUTOMATIC_CHECK_COST", 0)
    skipped = run_cross_validation(genotypes)
    assert "not checked" in " ".join(map(str, skipped.summary()))
    assert "relatives" not in skipped.tables
    assert len(run_cross_validation(genotypes, relatives=True).tables["closest_relatives"]) == 500


def compute_dense_blup(matrix, design, y, train_mask, h2=None):
    """Return the BLUP of `y` outside `train_mask` with the relationship `matrix`. Without `h2`, it is from REML."""
    training_matrix = matrix[np.ix_(train_mask, train_mask)]
    scale = training_matrix.diagonal().mean()
    x = design[train_mask]

    def solve_at_h2(h2):
        variance = h2 * training_matrix / scale + (1 - h2) * np.eye(len(training_matrix))
        inverse = np.linalg.inv(variance)
        fixed_effects = np.linalg.solve(x.T @ inverse @ x, x.T @ inverse @ y[train_mask])
        alpha = inverse @ (y[train_mask] - x @ fixed_effects)
        log_determinants = np.linalg.slogdet(variance)[1] + np.linalg.slogdet(x.T @ inverse @ x)[1]
        deviance = log_determinants + (len(x) - x.shape[1]) * np.log(y[train_mask] @ alpha)
        return deviance, design[~train_mask] @ fixed_effects + h2 / scale * matrix[
            np.ix_(~train_mask, train_mask)
        ] @ alpha

    if h2 is None:
        h2 = minimize_scalar(lambda h2: solve_at_h2(h2)[0], bounds=(0, 0.999), options={"xatol": 0.01}).x
    return solve_at_h2(h2)[1]


# REML's probes move h2 by a third of its standard error of 0.1; a given h2 leaves the solver's tolerance.
@pytest.mark.parametrize(("settings", "tolerance"), [({"h2": 0.6}, 1e-3), ({}, 0.1)])
def test_pedigree_is_blup_on_the_thresholded_matrix(genotypes, settings, tolerance):
    actual = run_cross_validation(
        genotypes, covar="sex,age", settings={"pedigree": settings | {"threshold": 0.1}}
    ).predictions
    design = SIBS.table[["sex", "age"]].assign(one=1).to_numpy(float)
    train_mask = (SIBS.table["fold"] != 1).to_numpy()
    expected = compute_dense_blup(
        GRM * (GRM >= 0.1), design, SIBS.table["y"].to_numpy(), train_mask, settings.get("h2")
    )
    has_relative = (GRM[np.ix_(~train_mask, train_mask)] >= 0.1).any(axis=1)
    expected = np.where(has_relative, expected, actual["baseline"][~train_mask])
    np.testing.assert_allclose(actual["pedigree"][~train_mask], expected, atol=tolerance)


def test_pedigree_shifts_an_indefinite_matrix():
    cohort = simulate_sibships(30, 4, 130, 60)
    matrix = compute_dense_grm(cohort.copies)
    matrix *= matrix >= 0.05
    min_eigenvalue = np.linalg.eigvalsh(matrix)[0]
    assert min_eigenvalue < -0.5  # so V is indefinite too at this h2
    actual = run_cross_validation(
        cohort.open(), cohort.table, folds=cohort.folds, settings={"pedigree": {"h2": 0.9, "threshold": 0.05}}
    ).predictions
    train_mask = (cohort.table["fold"] != 1).to_numpy()
    expected = compute_dense_blup(
        matrix - min_eigenvalue * np.eye(250), np.ones((250, 1)), cohort.table["y"].to_numpy(), train_mask, 0.9
    )
    np.testing.assert_allclose(actual["pedigree"][~train_mask], expected, atol=2e-3)


def test_compute_diagonal_shifts_shifts_only_indefinite_families():
    chain = np.array([[1, 0.9, 0], [0.9, 1, 0.9], [0, 0.9, 1]])
    matrix = block_diag(np.ones((3, 3)), chain, [[1.0]], (np.ones((4, 4)) + np.eye(4)) / 2)
    order = np.random.default_rng(0).permutation(11)
    expected = np.r_[[0] * 3, [0.9 * 2**0.5 - 1] * 3, [0] * 5]
    shifts = compute_diagonal_shifts(sparse.csr_array(matrix[np.ix_(order, order)]))
    np.testing.assert_allclose(shifts, expected[order], atol=1e-12)


@pytest.mark.parametrize("strength", [0.01, 0.04, 0.05, 0.4])
def test_compute_diagonal_shifts_is_near_minimal_for_a_large_component(strength):
    off_diagonal = sparse.random_array((1500, 1500), density=0.3, rng=0) * strength
    matrix = sparse.csr_array(off_diagonal + off_diagonal.T + sparse.eye_array(1500))
    min_shift = max(0, -np.linalg.eigvalsh(matrix.toarray())[0])
    assert min_shift <= compute_diagonal_shifts(matrix).max() <= 1.05 * min_shift + 2e-4


def test_pedigree_warns_when_unrelated_pairs_exceed_its_threshold(genotypes, caplog):
    run_cross_validation(genotypes)
    assert "Unrelated pairs may exceed" not in caplog.text
    cohort = simulate_cohort(1000, 100)
    run_cross_validation(cohort.open(), cohort.table, folds=cohort.folds, settings={"pedigree": {"threshold": 0.05}})
    assert "Unrelated pairs may exceed" in caplog.text


def test_pedigree_equals_the_baseline_without_relatives(genotypes, caplog):
    result = run_cross_validation(genotypes, settings={"pedigree": {"threshold": 0.9}})
    assert "pedigree: 0 pairs" in caplog.text
    np.testing.assert_allclose(result.predictions["pedigree"], result.predictions["baseline"], atol=1e-12)
    assert result.metrics["r"].item() == 0


def test_pedigree_cannot_be_saved(genotypes, tmp_path):
    with pytest.raises(InputError, match="pedigree"):
        ooc.fit(genotypes, pheno=SIBS.table, trait="y", model="pedigree", out=tmp_path / "model")
    assert not (tmp_path / "model").exists()
