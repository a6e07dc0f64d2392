"""The predictor `sumstats`: a mixture prior fitted to the summary statistics of one GWAS."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np

from ooc.engine.checkpoints.digests import compute_digest
from ooc.errors import InputError
from ooc.formats.weights.gwas import read_gwas
from ooc.formats.weights.reading import ExternalWeights
from ooc.genotypes.annotations.reading import Annotations, read_annotations
from ooc.genotypes.source import BlockSource
from ooc.genotypes.variants.index import VariantIndex
from ooc.genotypes.view import Genotypes
from ooc.options.annotations import AnnotationOptions
from ooc.options.declare import option_group
from ooc.options.sumstats import GwasSource, SumstatsOptions
from ooc.predictors.costs import PredictorCost
from ooc.predictors.protocol import FitBatch, Predictor, TuningStep
from ooc.predictors.sumstats.alignment import AlignedGwas, align_gwas
from ooc.predictors.sumstats.estimation import GwasWeights, estimate_weights
from ooc.predictors.sumstats.reference import open_reference


class _CohortInputs:
    """What the predictor has read and fitted for one source of genotypes."""

    def __init__(self, genotypes: Genotypes, gwas: AlignedGwas, annotations: Annotations) -> None:
        self.genotypes = genotypes  # before the filters
        self.gwas = gwas  # on the source's variants
        self.annotations = annotations  # likewise
        self.weights: dict[str, GwasWeights] = {}  # by the digest of the variants and the seed


class GwasFit:
    """Reads the GWAS `source` once, and fits it once for each set of variants. `annotations` is the option's value."""

    def __init__(self, source: GwasSource, annotations: Any) -> None:
        self.source = source
        self._annotations = annotations
        self._inputs: dict[BlockSource, _CohortInputs] = {}

    @cached_property
    def _file(self) -> ExternalWeights:
        return read_gwas(self.source)

    def get_inputs(self, genotypes: Genotypes) -> _CohortInputs:
        """Return the inputs for the source of `genotypes`. The samples of the first call are the default reference."""
        if genotypes.source not in self._inputs:
            variants = genotypes.source.variants
            gwas = align_gwas(self._file, VariantIndex(variants), match_by=self.source.layout.match_by)
            annotations = read_annotations(self._annotations, variants)
            self._inputs[genotypes.source] = _CohortInputs(genotypes, gwas, annotations)
        return self._inputs[genotypes.source]

    def get_weights(self, cohort: Genotypes, seed: int) -> GwasWeights:
        """Return the weights on the variants and scaling of `cohort`."""
        inputs = self.get_inputs(cohort)
        key = compute_digest(cohort.variant_indices, seed)
        if key not in inputs.weights:
            annotations = Annotations(inputs.annotations.names, inputs.annotations.values[cohort.variant_indices])
            (inputs.weights[key],) = estimate_weights(
                [self.source], cohort, inputs.genotypes, annotations, seed, read_file=lambda _: self._file
            )
        return inputs.weights[key].bind_cohort(cohort)


@option_group
class Sumstats(SumstatsOptions, AnnotationOptions, Predictor):
    """Weights from one GWAS. They read no phenotype, so one fit serves every fold, trait and ancestry mode."""

    description: ClassVar[str] = "A Bayesian mixture fitted to the summary statistics of another GWAS"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=4, product_count=0, step_count=1)
    is_external: ClassVar[bool] = True
    has_only_gwas: ClassVar[bool] = True
    can_pool_samples: ClassVar[bool] = True

    # Tables cannot be compared or hashed.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @cached_property
    def gwas_fit(self) -> GwasFit:
        sources = self.list_gwas_sources()
        if len(sources) != 1:
            raise InputError(f"The predictor sumstats fits one GWAS, but --sumstats gives it {len(sources)}.")
        return GwasFit(sources[0], self.annotations)

    def share_gwas_fit(self, other: Sumstats) -> None:
        """Use the `gwas_fit` of `other`, which has the same settings."""
        object.__setattr__(self, "gwas_fit", other.gwas_fit)

    def get_aligned_gwas(self, cohort: Genotypes) -> AlignedGwas:
        """Return the GWAS on the variants of `cohort.source`."""
        return self.gwas_fit.get_inputs(cohort).gwas

    def check_inputs(self, genotypes: Genotypes) -> None:
        self.gwas_fit.get_inputs(genotypes)
        open_reference(self.gwas_fit.source.ld_reference, genotypes)

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        weights = self.gwas_fit.get_weights(batch.genotypes, batch.seed)
        standardized = weights.standardized
        values = batch.genotypes.combine(standardized[:, None])[:, 0]
        variant_count = int(np.count_nonzero(standardized))
        scores = {fit: fit.summarize_score(values, variant_count) for fit in batch.fits}
        get_weights = cache(weights.build_variant_weights)
        yield TuningStep({}, scores, lambda _: get_weights())
