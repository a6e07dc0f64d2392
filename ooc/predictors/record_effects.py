"""Each sample's mean record, adjusted for the effects that apply to records: what sample-level models train on."""

from dataclasses import replace

import numpy as np

from ooc.phenotypes.design import Trait
from ooc.phenotypes.reading import PhenotypeData
from ooc.run_record import get_logger

logger = get_logger(__name__)


def compute_record_offsets(trait: Trait, held_out_folds: tuple[int, ...]) -> np.ndarray:
    """Return what to subtract from `trait.values` (samples,) to get adjusted means; 0 without record-level effects.

    A sample's offset is the weighted mean, over its records, of their fixed and random effects. These are estimated
    from the records outside `held_out_folds`, beside an independent random effect for each sample.
    """
    trait_records = trait.records
    if trait_records is None or not trait_records.has_record_effects:
        return np.zeros(len(trait.values))
    if held_out_folds not in trait_records.offset_cache:
        from ooc.predictors.blup.record_covariance import estimate_record_effects  # slow to import

        sample_columns = trait_records.sample_design[:, trait.design.get_column_indices()]
        effects = estimate_record_effects(trait_records, sample_columns, held_out_folds)
        offsets = trait_records.records.compute_sample_means(effects, trait_records.sample_count)
        trait_records.offset_cache[held_out_folds] = np.nan_to_num(offsets)
    return trait_records.offset_cache[held_out_folds][trait.design.get_row_indices()]


def collapse_records(phenotypes: PhenotypeData) -> PhenotypeData:
    """Replace the records of `phenotypes` by each sample's mean, adjusted by estimates from all records."""
    if phenotypes.records is None:
        return phenotypes
    logger.info(
        "Each sample's records are replaced by their weighted and adjusted mean, and every sample counts equally"
    )
    means = {trait.name: trait.values - compute_record_offsets(trait, ()) for trait in phenotypes.build_traits()}
    return replace(phenotypes, values=phenotypes.values.assign(**means), records=None)
