"""Genetic risk scores: a few variants known beforehand, with effects estimated in the training rows."""

from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import ClassVar

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.formats.samples.id_lists import read_sample_list, read_variant_list
from ooc.formats.samples.sample_table import read_sample_table
from ooc.genotypes.opening import open_genotypes
from ooc.genotypes.view import Genotypes
from ooc.options.declare import (
    ListParser,
    PathKind,
    declare_option,
    option_group,
    parse_boolean,
    parse_file_or_ids,
    parse_string,
)
from ooc.predictors.protocol import Fit, FitBatch, Predictor, TuningStep
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger
from ooc.stats.regression import compute_whitening_matrix, fit_regression, solve_normal_equations

logger = get_logger(__name__)
MAX_KNOWN_VARIANTS = 1000


def _standardize_columns(columns: np.ndarray) -> np.ndarray:
    """Standardise each of the `columns`. Missing values stay NaN, and a constant column becomes NaN."""
    frame = pd.DataFrame(columns)
    return ((frame - frame.mean()) / frame.std(ddof=0).where(lambda deviation: deviation > 1e-9)).to_numpy()


def estimate_known_effects(dosages: np.ndarray, fit: Fit, joint: bool) -> np.ndarray:
    """Estimate the effects of `dosages` (samples, variants) given the covariates: together if `joint`, else singly.

    The regression is linear or logistic, to suit the trait. NaN in `dosages` is a missing call, and counts as 0. A
    variant gets effect 0 if it is constant among the calls of the training rows, or if the covariates explain it there.
    """
    response = fit.response
    train_mask = ~np.isnan(response)
    response = response[train_mask]
    covariates = fit.covariates[train_mask]
    dosages = dosages[train_mask]
    is_varying = np.fmax.reduce(dosages, axis=0) > np.fmin.reduce(dosages, axis=0)
    dosages = np.nan_to_num(dosages, copy=False)
    basis = covariates @ compute_whitening_matrix(covariates.T @ covariates).T
    residual = dosages - basis @ (basis.T @ dosages)
    sums_of_squares = np.einsum("ij,ij->j", residual, residual)
    effects = np.zeros(dosages.shape[1])
    estimable_indices = np.flatnonzero(is_varying & (sums_of_squares > 1e-6 * len(response)))
    if not len(estimable_indices):
        return effects
    if fit.trait.is_binary:
        null_coefficients = fit_regression(basis, response, True)
        index_groups = [estimable_indices] if joint else estimable_indices[:, None]
        for indices in index_groups:
            design = np.column_stack([basis, residual[:, indices]])
            initial_coefficients = np.r_[null_coefficients, np.zeros(len(indices))]
            effects[indices] = fit_regression(design, response, True, initial_coefficients)[len(null_coefficients) :]
    else:
        residual = residual[:, estimable_indices]
        moments = response @ residual
        effects[estimable_indices] = (
            solve_normal_equations(residual.T @ residual, moments)
            if joint
            else moments / sums_of_squares[estimable_indices]
        )
    return effects


@option_group
class Grs(Predictor):
    """The sum over known variants of the effect in the training rows times the dosage."""

    description: ClassVar[str] = "Risk score of known variants"

    variants: str | Sequence[str] | None = declare_option(
        None, "a list of IDs, or its file", parse_file_or_ids, metavar="IDS|FILE", path=PathKind.IDS_OR_FILE
    )
    genotypes: Sequence[str] = declare_option(
        (),
        "other genotypes, such as imputed, to read them from",
        ListParser(parse_string),
        metavar="GENO",
        path=PathKind.GENOTYPES,
    )
    dosages: str | None = declare_option(
        None, "table of further dosages by sample, as of a haplotype", parse_string, metavar="FILE", path=PathKind.FILE
    )
    columns: Sequence[str] = declare_option((), "its columns to use (default: all)", ListParser(parse_string))
    joint: bool = declare_option(False, "fit the variants together, not one at a time", parse_boolean)

    @property
    def is_portable(self) -> bool:  # type: ignore[override]
        return not self.genotypes and self.dosages is None

    def _find_known_indices(self, genotypes: Genotypes, *, warn: bool = False) -> np.ndarray:
        """Return the indices of the known variants in `genotypes`. With `warn`, log those that it lacks.

        Without the option `variants`, every variant of the option `genotypes` is known.
        """
        if self.variants is None:
            return np.arange(genotypes.n_variants if self.genotypes else 0)
        source_variants = genotypes.source.variants
        if isinstance(self.variants, str):
            is_known = read_variant_list(self.variants, source_variants)
            known_ids = list(source_variants["id"][is_known])
        else:
            is_known = source_variants["id"].isin(self.variants).to_numpy()
            known_ids = list(self.variants)
        indices = np.flatnonzero(is_known[genotypes.variant_indices])
        if not warn:
            return indices
        absent_ids = sorted(set(known_ids) - set(source_variants["id"].iloc[genotypes.variant_indices[indices]]))
        if absent_ids:
            noun = "variants" if len(absent_ids) > 1 else "variant"
            examples = ", ".join(absent_ids[:5]) + (", ..." if len(absent_ids) > 5 else "")
            logger.warning(
                f"grs lacks {len(absent_ids):,} known {noun}, absent from the genotypes or left out "
                f"by the filters: {examples}. grs.genotypes is not filtered."
            )
        return indices

    def _read_dosage_table(self, samples: pd.DataFrame) -> np.ndarray:
        """Return the (samples, columns) values of the table `dosages`; no columns if there is no table."""
        if self.dosages is None:
            return np.empty((len(samples), 0))
        table = read_sample_table(self.dosages, samples)
        columns = self.columns or table.columns
        table.load_columns(columns)
        return np.column_stack([table.read_numbers(column) for column in columns])

    def check_inputs(self, genotypes: Genotypes) -> None:
        if self.variants is None and not self.genotypes and self.dosages is None:
            raise InputError("grs needs known variants: --set grs.variants=FILE, grs.genotypes or grs.dosages.")
        if self.columns and self.dosages is None:
            raise InputError("grs.columns names columns of the table grs.dosages, which is not given.")
        source = open_genotypes(self.genotypes) if self.genotypes else genotypes
        if self.genotypes and not read_sample_list(source.samples[["FID", "IID"]], genotypes.samples).any():
            raise InputError(f"grs.genotypes: {source.source.name} has none of the samples of {genotypes.source.name}.")
        listed_count = len(self._find_known_indices(source))
        if self.variants is not None and not listed_count:
            list_name = (
                self.variants if isinstance(self.variants, str) else f"{','.join(self.variants)}, which is no file"
            )
            raise InputError(f"grs.variants: {source.source.name} has none of the IDs in {list_name}.")
        variant_count = listed_count + self._read_dosage_table(genotypes.samples).shape[1]
        max_variant_count = min(
            MAX_KNOWN_VARIANTS, genotypes.get_memory_budget().work_bytes // (32 * genotypes.n_samples)
        )
        if variant_count > max_variant_count:
            raise InputError(
                f"grs has {variant_count:,} variants, and takes {max_variant_count:,} at most for these samples "
                "and this memory. For more, use --extract with prs or ridge."
            )

    def read_dosages(self, genotypes: Genotypes) -> np.ndarray:
        """Return the standardised dosages (samples, known variants), with 0 for a missing call."""
        return np.nan_to_num(self._read_known_dosages(genotypes)[0])

    def _read_known_dosages(self, genotypes: Genotypes, *, warn: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
        """Return standardised dosages with NaN where missing, and their indices in `genotypes` if all are in it."""
        table_dosages = _standardize_columns(self._read_dosage_table(genotypes.samples))
        if self.genotypes:
            other_genotypes = open_genotypes(self.genotypes)
            copies = np.concatenate(
                other_genotypes.select(variants=self._find_known_indices(other_genotypes, warn=warn)).map_stripes(
                    methodcaller("decode", np.nan)
                )
            )
            row_table = other_genotypes.samples[["FID", "IID"]].assign(row=np.arange(other_genotypes.n_samples))
            rows = np.nan_to_num(read_sample_table(row_table, genotypes.samples).read_numbers("row"), nan=-1).astype(
                int
            )
            if warn and (absent_count := int((rows < 0).sum())):
                logger.warning(
                    f"grs: {absent_count:,} samples are not in {other_genotypes.source.name}, and get the mean dosages"
                )
            copies = np.where(rows >= 0, copies[:, rows], np.nan)
            return np.column_stack([_standardize_columns(copies.T.astype(float)), table_dosages]), None
        known_indices = self._find_known_indices(genotypes, warn=warn)
        if not len(known_indices) + table_dosages.shape[1]:
            raise InputError(f"None of the variants in {self.variants} passes the filters.")
        stripe_dosages = (
            genotypes.select(variants=known_indices).map_stripes(methodcaller("decode", np.nan))
            if len(known_indices)
            else []
        )
        return np.column_stack(
            [*(dosages.T for dosages in stripe_dosages), table_dosages]
        ), None if table_dosages.shape[1] else known_indices

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        with track_stage("Known variants"):
            dosages, indices = self._read_known_dosages(batch.genotypes, warn=True)
            effects = {fit: estimate_known_effects(dosages, fit, self.joint) for fit in batch.fits}
            dosages = np.nan_to_num(dosages, copy=False)

        def compute_weights(fit: Fit) -> VariantWeights:
            weights = np.zeros(batch.genotypes.n_variants)
            weights[indices] = effects[fit]
            return VariantWeights(weights)

        scores = {
            fit: fit.summarize_score(dosages @ fit_effects, int(np.count_nonzero(fit_effects)))
            for fit, fit_effects in effects.items()
        }
        yield TuningStep(
            {"effects": "joint" if self.joint else "marginal"}, scores, None if indices is None else compute_weights
        )
