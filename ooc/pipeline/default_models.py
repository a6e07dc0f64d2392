"""The models that the default set gains in a small cohort, and under the cross-validation scheme cv2."""

from collections.abc import Sequence
from dataclasses import replace

from ooc.genotypes.pedigree_samples import get_genotyped_mask
from ooc.genotypes.view import Genotypes
from ooc.options.commands import CvOptions, FitOptions, TrainingOptions
from ooc.options.reporting import CV2
from ooc.phenotypes.reading import PhenotypeData
from ooc.predictors.model_specs import MODELS, STACK, ModelCatalog, ModelSpec
from ooc.run_record import get_logger

logger = get_logger(__name__)

MAX_SMALL_COHORT_SAMPLES = 3000  # in the phenotype table, so that the choice does not depend on the traits analyzed
_KERNEL_MODEL = "rkhs"
_MULTITRAIT_MODEL = "multitrait"
_KERNEL_BYTES_PER_PAIR = 64  # twice the kernels' own, to leave memory for the solver


def _add_unadjusted_specs(specs: Sequence[ModelSpec], options: TrainingOptions) -> list[ModelSpec]:
    """Return `specs`, followed by an unreported NAME.unadj for each adaptive model that adjusts for PCs.

    The fixed effects of PCs are noisy in a small cohort, and extrapolate badly to new families. An unadjusted model
    shrinks them.
    """
    has_pcs = not isinstance(options.pcs, int) or options.pcs > 0
    unadjusted_specs = [
        replace(spec, name=f"{spec.name}.unadj", adjusted_terms=(), added_terms=(), is_reported=False)
        for spec in specs
        if has_pcs and spec.predictor and spec.predictor.is_adaptive and spec.adjusted_terms
    ]
    return [*specs, *unadjusted_specs]


def _add_kernel_spec(
    specs: Sequence[ModelSpec], sample_count: int, genotypes: Genotypes, options: TrainingOptions
) -> Sequence[ModelSpec]:
    """Return `specs` with the kernel model for `sample_count` samples, or log why it is left out."""
    extended_specs = [*specs, ModelCatalog(options.settings).build_spec(_KERNEL_MODEL)]
    if isinstance(options, FitOptions):
        names = [spec.name for spec in _add_unadjusted_specs(extended_specs, options) if spec.predictor]
        logger.info(
            f"The default stack of cv also has {_KERNEL_MODEL}. It is left out here, because it has no weights per "
            f"variant and its file holds the training genotypes. To save it, pass --model {','.join(names)},{STACK}."
        )
        return specs
    if _KERNEL_BYTES_PER_PAIR * sample_count**2 > genotypes.get_memory_budget().work_bytes:
        logger.warning(f"{_KERNEL_MODEL} is left out of the default models, because it needs more --memory")
        return specs
    return extended_specs


def extend_default_models(
    specs: Sequence[ModelSpec], genotypes: Genotypes, phenotypes: PhenotypeData, options: TrainingOptions
) -> list[ModelSpec]:
    """Return `specs`, with further members for their stack if they are the default set.

    The scheme cv2 adds the multi-trait model, which alone reads a test sample's other traits. A small cohort adds the
    kernel model and the unadjusted models, which take little time there and gain the most.
    """
    if options.model or (options.settings or {}).get(MODELS) or specs[-1].name != STACK:
        return list(specs)
    members = specs[:-1]
    if isinstance(options, CvOptions) and options.cv_scheme == CV2 and len(phenotypes.is_binary) > 1:
        members = [*members, ModelCatalog(options.settings).build_spec(_MULTITRAIT_MODEL)]
    is_in_table = phenotypes.table.is_present
    if (sample_count := int(is_in_table.sum())) <= MAX_SMALL_COHORT_SAMPLES:
        if get_genotyped_mask(genotypes)[is_in_table].all():
            members = _add_kernel_spec(members, sample_count, genotypes, options)
        members = _add_unadjusted_specs(members, options)
    return [*members, replace(specs[-1], members=tuple(spec.name for spec in members))]
