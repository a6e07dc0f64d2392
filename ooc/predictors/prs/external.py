"""Scores whose weights were estimated elsewhere."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ooc.errors import InputError
from ooc.formats.samples.sample_ids import IdColumns, join_rows
from ooc.formats.text.table_reader import FrameTable
from ooc.formats.weights.marginal_effects import has_marginal_effects
from ooc.formats.weights.reading import ExternalWeights
from ooc.genotypes.opening import open_genotypes
from ooc.genotypes.source import BlockSource
from ooc.genotypes.view import Genotypes
from ooc.models.scoring import MatchedWeights, match_external_weights, read_external_weights, sum_scores
from ooc.options import scoring
from ooc.options.declare import PathKind, declare_option, option_group
from ooc.predictors.protocol import FitBatch, Predictor, TuningStep
from ooc.predictors.prs.gwas_set import GwasSet, number_duplicates
from ooc.predictors.registry import load_predictor_class
from ooc.predictors.sumstats.alignment import AlignedGwas
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger

logger = get_logger(__name__)


@option_group
class External(scoring.WeightOptions, Predictor):
    """An external score, on all its variants regardless of the filters. Of several, inner validation chooses one.

    A file of marginal effects is not a score, and goes to the predictor `sumstats`.
    """

    description: ClassVar[str] = "Weights from another study"
    is_external: ClassVar[bool] = True
    can_pool_samples: ClassVar[bool] = True

    genotypes: Any = declare_option(
        None,
        "a second set, such as imputed, for the same samples",
        scoring.parse_genotype_source,
        metavar="GENO",
        path=PathKind.GENOTYPES,
    )

    # Tables cannot be compared or hashed.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @cached_property
    def _inputs(self) -> tuple[list[ExternalWeights], GwasSet | None]:
        """The files of joint weights, and the predictor of those that hold marginal effects."""
        score_files = []
        gwas_tables = []
        files = read_external_weights(self, "--set external.weights=FILE")
        for table, file in zip(scoring.parse_tables(self.weights), files, strict=True):
            if has_marginal_effects(file):
                logger.warning(
                    f"{file.name} holds the marginal effects of a GWAS, whose sum counts correlated variants "
                    "repeatedly. external fits joint effects from it, as --sumstats does, with this cohort's LD."
                )
                gwas_tables.append(table)
            else:
                score_files.append(file)
        if score_files:
            logger.warning(
                f"If the weights in {', '.join(file.name for file in score_files)} were estimated on any of these "
                "samples or their relatives, the accuracy of external is overstated. "
                "Cross-validation cannot detect that."
            )
        if not gwas_tables:
            return score_files, None
        layout = {field.name: getattr(self, field.name) for field in fields(scoring.WeightLayoutOptions)}
        sumstats: Any = load_predictor_class("sumstats")
        return score_files, GwasSet.from_options(sumstats(sumstats=tuple(gwas_tables), **layout))

    @property
    def _files(self) -> list[ExternalWeights]:
        return self._inputs[0]

    @property
    def _gwas_set(self) -> GwasSet | None:
        return self._inputs[1]

    @property
    def has_only_gwas(self) -> bool:  # type: ignore[override]
        return not self._files

    def collect_gwas(self, cohort: Genotypes) -> list[tuple[str, AlignedGwas]]:
        return self._gwas_set.collect_gwas(cohort) if self._gwas_set else []

    @cached_property
    def _second_genotypes(self) -> Genotypes | None:
        source = self.genotypes
        return (
            source if source is None or isinstance(source, Genotypes) else open_genotypes(scoring.parse_tables(source))
        )

    @cached_property
    def _match_cache(self) -> dict[BlockSource, tuple[Genotypes, list[MatchedWeights]]]:
        return {}

    def _match_weights(self, genotypes: Genotypes) -> tuple[Genotypes, list[MatchedWeights]]:
        """Return the source of `genotypes` with all its samples, and each file's weights matched to it.

        It is cached per source with the variants of the first call, which `check_inputs` makes before filtering.
        """
        if genotypes.source not in self._match_cache:
            all_samples = genotypes.get_source_view().select(variants=genotypes.variant_indices)
            is_scored = self._second_genotypes is None or genotypes is self._second_genotypes
            min_matched = self.min_matched if is_scored else 0
            self._match_cache[genotypes.source] = (
                all_samples,
                match_external_weights(self._files, all_samples, min_matched, self.match_by),
            )
        return self._match_cache[genotypes.source]

    def _select_scored_genotypes(self, cohort: Genotypes) -> tuple[Genotypes, list[MatchedWeights]]:
        """Return the genotypes to score, with the samples of `cohort` in order, and the weights matched to them."""
        second = self._second_genotypes
        all_samples, matched = self._match_weights(second or cohort)
        if second is None:
            return all_samples.select(cohort.sample_indices), matched
        ids = FrameTable(cohort.samples[["FID", "IID"]], cohort.source.name)
        rows = join_rows(ids, IdColumns(0, 1), second.samples)
        is_absent = rows < 0
        if is_absent.any():
            raise InputError(
                f"{second.source.name} lacks {is_absent.sum():,} of the {len(rows):,} samples, such as "
                f"{cohort.samples['IID'][is_absent].iloc[0]!r}. Give --keep a list of those in both sets."
            )
        return all_samples.select(second.sample_indices[rows]), matched

    @cached_property
    def _checked_samples(self) -> dict[BlockSource, np.ndarray]:
        return {}

    def check_inputs(self, genotypes: Genotypes) -> None:
        if self._gwas_set:
            self._gwas_set.check_inputs(genotypes)
        self._select_scored_genotypes(genotypes)
        self._checked_samples[genotypes.source] = genotypes.sample_indices

    def _append_other_samples(self, cohort: Genotypes) -> Genotypes:
        """Append the other input samples to `cohort`, so that imputation does not depend on who has a trait."""
        cohort_indices = cohort.sample_indices
        other_indices = np.setdiff1d(self._checked_samples.get(cohort.source, cohort_indices), cohort_indices)
        return replace(cohort, sample_indices=np.r_[cohort_indices, other_indices])

    def check_saving(self, cohort: Genotypes) -> None:
        """Refuse non-additive weights, and variants that the second set matched but `cohort` lacks."""
        for file, matched in zip(self._files, self._select_scored_genotypes(cohort)[1], strict=True):
            if not matched.is_additive:
                raise InputError(
                    f"external cannot be saved: {file.name} has dominant or recessive weights, and a model holds one "
                    "weight per allele copy. Use `ooc score` or `ooc cv`, or an additive version of the score."
                )
        if self._second_genotypes is None:
            return
        for file, scored_matched, cohort_matched in zip(
            self._files, self._select_scored_genotypes(cohort)[1], self._match_weights(cohort)[1], strict=True
        ):
            if absent_count := int((scored_matched.match.is_matched & ~cohort_matched.match.is_matched).sum()):
                raise InputError(
                    f"external cannot be saved: {cohort.source.name} lacks {absent_count:,} variants of {file.name} "
                    f"that {self._second_genotypes.source.name} has. Run fit on that second set instead."
                )

    def _compute_weights(
        self, cohort: Genotypes, matched: MatchedWeights, file_index: int, column: int
    ) -> tuple[VariantWeights, float]:
        """Convert one `column` of `matched`, from file `file_index`, to weights on the source, and a constant."""
        unfiltered, cohort_matched = self._match_weights(cohort)
        weights = cohort_matched[file_index].match.compute_cohort_weights(
            matched.weights[:, column] * matched.match.is_matched, matched.frequency
        )
        per_alt_copy = np.zeros(len(cohort.source.variants))
        per_alt_copy[unfiltered.variant_indices[weights.variant_indices]] = weights.per_alt
        return VariantWeights(np.zeros(cohort.n_variants), per_alt_copy), float(weights.constant)

    def _apply_restriction(
        self, batch: FitBatch, scored_genotypes: Genotypes, matched: MatchedWeights, file_index: int
    ) -> MatchedWeights:
        """Set to 0 the weights that `batch.restriction` excludes. `matched` refers to `scored_genotypes`."""
        if batch.restriction is None:
            return matched
        pruned_only, find_excluded = batch.restriction
        is_used = matched.match.is_matched.copy()
        if pruned_only:  # only the cohort's filtered variants were pruned, so no other variant qualifies
            unfiltered, cohort_matched = self._match_weights(batch.genotypes)
            match = cohort_matched[file_index].match
            is_used &= match.is_matched & np.isin(
                unfiltered.variant_indices[match.variant_indices], batch.genotypes.variant_indices
            )
        if find_excluded and is_used.any():
            variant_indices = np.unique(matched.match.variant_indices[is_used])
            is_excluded = find_excluded(scored_genotypes.select(slice(batch.genotypes.n_samples), variant_indices))
            is_used &= ~np.isin(matched.match.variant_indices, variant_indices[is_excluded])
        return replace(matched, weights=matched.weights * is_used[:, None])

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        if self._files:
            yield from self._iterate_scores(batch)
        if self._gwas_set:
            for step in self._gwas_set.iterate_steps(batch):
                yield step._replace(setting={"score": str(step.source)})

    def _iterate_scores(self, batch: FitBatch) -> Iterator[TuningStep]:
        """Yield a step for each score in the files of joint weights."""
        genotypes, matched = self._select_scored_genotypes(self._append_other_samples(batch.genotypes))
        matched = [
            self._apply_restriction(batch, genotypes, file_weights, file_index)
            for file_index, file_weights in enumerate(matched)
        ]
        sums = sum_scores(genotypes, matched)[: batch.genotypes.n_samples]
        needs_weights = any(not fit.held_out_folds for fit in batch.fits)
        if needs_weights:
            self.check_saving(batch.genotypes)
        columns = [
            (file_index, column)
            for file_index, file_weights in enumerate(matched)
            for column in range(file_weights.column_count)
        ]
        names = [name for file in self._files for name in file.score_names]
        for (file_index, column), values, source in zip(columns, sums.T, number_duplicates(names), strict=True):
            variant_count = np.count_nonzero(matched[file_index].weights[matched[file_index].match.is_matched, column])
            # Validation removes any constant, but a saved intercept is right only if the weights give these values.
            if needs_weights:
                weights, constant = self._compute_weights(batch.genotypes, matched[file_index], file_index, column)
                get_weights = dict.fromkeys(batch.fits, weights).__getitem__
            else:
                constant = values.mean()
                get_weights = None
            scores = {fit: fit.summarize_score(values - constant, int(variant_count)) for fit in batch.fits}
            yield TuningStep({"score": source}, scores, get_weights, source=source)
