"""Risk scores of known variants, and the models built around them, against dense regressions."""

import numpy as np
import pytest
import statsmodels.api as sm

import ooc
from ooc.genotypes.view import Genotypes
from ooc.options.declare import parse_options
from ooc.phenotypes.design import COVARIATES_TERM, Design, Trait
from ooc.predictors.blup.gblup import Gblup
from ooc.predictors.protocol import Fit, FitBatch, Folds
from ooc.predictors.prs.grs import Grs
from ooc.predictors.prs.thresholding import Prs
from ooc.predictors.wrappers import ConditionalPredictor, RestrictedPredictor, SummedPredictor
from tests.cohorts import simulate_cohort, standardize_copies

DENSE = simulate_cohort(240, 200, fold_count=4)
DENSE.copies[[52, 180], :170] = DENSE.copies[50, :170]  # LD partners, near and far
Z = standardize_copies(DENSE.copies)
KNOWN_INDICES = [3, 4, 50, 120]
KNOWN_IDS = tuple(DENSE.variants["id"][KNOWN_INDICES])
FOLDS = Folds.from_fold_indices(DENSE.table["fold"].to_numpy() - 1, "abcd")
DESIGN = Design.from_intercept(240).add_term(COVARIATES_TERM, DENSE.table[["sex", "age"]])
TRAIN_MASK = FOLDS.fold_indices != 0


@pytest.fixture(scope="module")
def genotypes() -> Genotypes:
    return DENSE.open().standardised(np.nanmean(DENSE.copies, axis=1) / 2)


def run_last_step(predictor, genotypes, trait="y"):
    """Return the held-out score and the weights, if any, of the last step of `predictor`."""
    fit = Fit(Trait(trait, DENSE.table[trait].to_numpy(float), trait == "disease", DESIGN), (0, 1, 2), (0,), FOLDS)
    for step in predictor.iterate_steps(FitBatch(genotypes, lambda: np.arange(0, 200, 2), [fit], 1)):
        actual = step.scores[fit].held_out, step.get_weights and step.get_weights(fit).standardized
    return actual


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(("trait", "family"), [("y", sm.families.Gaussian), ("disease", sm.families.Binomial)])
def test_grs_effects_match_regressions_in_the_training_rows(genotypes, trait, family, joint):
    def fit_effects(variants):
        design = np.column_stack([DESIGN.matrix, Z[:, variants]])
        return sm.GLM(DENSE.table[trait].to_numpy()[TRAIN_MASK], design[TRAIN_MASK], family()).fit().params[3:]

    expected = (
        fit_effects(KNOWN_INDICES) if joint else np.concatenate([fit_effects([variant]) for variant in KNOWN_INDICES])
    )
    score, weights = run_last_step(Grs(variants=KNOWN_IDS, joint=joint), genotypes, trait)
    np.testing.assert_allclose(weights[KNOWN_INDICES], expected, atol=1e-4)  # the guard against separation
    np.testing.assert_allclose(score, Z[~TRAIN_MASK] @ weights, atol=1e-5)


def test_grs_gives_the_same_score_from_dosage_columns_and_other_genotypes(genotypes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected, _ = run_last_step(Grs(variants=KNOWN_IDS), genotypes)
    DENSE.samples[["FID", "IID"]].assign(haplotype=DENSE.copies[KNOWN_INDICES[0]])[::-1].to_csv(
        "dosages.csv", index=False
    )
    for grs in [
        Grs(variants=KNOWN_IDS[1:], dosages="dosages.csv"),
        Grs(variants=KNOWN_IDS, genotypes=[DENSE.write_bed("imputed")]),
    ]:
        grs.check_inputs(genotypes)
        np.testing.assert_allclose(run_last_step(grs, genotypes)[0], expected, atol=1e-5)


def test_restricted_predictor_excludes_known_variants_and_their_partners(genotypes):
    is_partner = (np.corrcoef(Z.T)[KNOWN_INDICES] ** 2).max(axis=0) > 0.2
    assert is_partner.sum() > len(KNOWN_INDICES)
    _, unrestricted_weights = run_last_step(Prs(), genotypes)
    _, weights = run_last_step(RestrictedPredictor(Prs(), False, Grs(variants=KNOWN_IDS), 0.2), genotypes)
    np.testing.assert_allclose(weights, unrestricted_weights * ~is_partner, atol=1e-6)


def test_summed_predictor_adds_scores_and_weights(genotypes):
    summands = [run_last_step(predictor, genotypes) for predictor in (Prs(), Grs(variants=KNOWN_IDS))]
    for actual, first, second in zip(
        run_last_step(SummedPredictor(Prs(), Grs(variants=KNOWN_IDS)), genotypes), *summands, strict=True
    ):
        np.testing.assert_allclose(actual, first + second, atol=1e-6)


def test_conditional_predictor_gives_the_random_part_of_the_mixed_model(genotypes):
    random_z = Z[:, (np.corrcoef(Z.T)[KNOWN_INDICES] ** 2).max(axis=0) <= 0.2]
    kinship = random_z @ random_z.T / np.mean((random_z[TRAIN_MASK] ** 2).sum(axis=1))
    inverse = np.linalg.inv(kinship[np.ix_(TRAIN_MASK, TRAIN_MASK)] + np.eye(TRAIN_MASK.sum()))
    fixed = np.column_stack([DESIGN.matrix, Z[:, KNOWN_INDICES]])[TRAIN_MASK]
    y = DENSE.table["y"].to_numpy()[TRAIN_MASK]
    residual = y - fixed @ np.linalg.solve(fixed.T @ inverse @ fixed, fixed.T @ inverse @ y)
    grs = Grs(variants=KNOWN_IDS)
    score, _ = run_last_step(ConditionalPredictor(RestrictedPredictor(Gblup(h2=0.5), False, grs, 0.2), grs), genotypes)
    # The solver's tolerance.
    np.testing.assert_allclose(score, kinship[np.ix_(~TRAIN_MASK, TRAIN_MASK)] @ inverse @ residual, atol=5e-3)


@pytest.mark.parametrize(
    ("settings", "message"), [({}, "needs known variants"), ({"variants": ["x"]}, "none of the IDs")]
)
def test_grs_refuses_to_run_without_known_variants(genotypes, settings, message):
    with pytest.raises(ooc.InputError, match=message):
        ooc.cross_validate(genotypes, pheno=DENSE.table, trait="y", model="grs", grs=settings)


def test_parse_options_accepts_comma_separated_ids():
    many_ids = tuple(f"rs{number}" for number in range(500))  # longer than any file's name
    assert parse_options(Grs, {"variants": ",".join(many_ids)}) == Grs(variants=many_ids)
    assert parse_options(Gblup, {"fixed": ",".join(many_ids)}) == Gblup(fixed=many_ids)


def test_grs_warns_of_absent_or_filtered_known_variants(genotypes, caplog):
    _, weights = run_last_step(Grs(variants=(*KNOWN_IDS, "typo")), genotypes.select(variants=slice(4, None)))
    assert list(np.flatnonzero(weights) + 4) == KNOWN_INDICES[1:]
    assert (
        f"grs lacks 2 known variants, absent from the genotypes or left out by the filters: {KNOWN_IDS[0]}, typo."
        in caplog.text
    )
