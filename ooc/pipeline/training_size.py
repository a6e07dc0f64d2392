"""Estimate the size of a plan's training before any pass, and reject a plan that cannot fit in memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ooc.errors import InputError
from ooc.genotypes.pedigree_samples import get_genotyped_mask, select_genotyped
from ooc.phenotypes.design import Trait
from ooc.pipeline.job_context import plan_memory
from ooc.pipeline.training_plan import TrainingPlan
from ooc.predictors.costs import MinimumMemory, TrainingSize
from ooc.predictors.model_specs import ModelSpec
from ooc.validation.training.nested import estimate_trait_bytes


def _get_max_fold_size(plan: TrainingPlan, is_used: np.ndarray) -> int:
    """Return the largest number of samples of the mask `is_used` in one fold. Generated folds count as equal."""
    if plan.user_folds is not None:
        return int(plan.user_folds[is_used].value_counts().max())
    return -(-int(is_used.sum()) // plan.fold_count)


def count_fits(plan: TrainingPlan, specs: Sequence[ModelSpec], trait: Trait, *, final: bool = False) -> int:
    """Count the fits of `trait` with one set of covariates, for the predictor that `specs` share.

    With `final`, the outer fit is one model on all samples.
    """
    predictor = specs[0].predictor
    assert predictor
    stack_members = {name for spec in plan.specs for name in spec.members}
    is_tuned = trait.is_binary or not predictor.is_calibrated
    is_tuned |= any(spec.name in stack_members or spec.keep_inner_fits for spec in specs)
    if final:
        return 1 + plan.fold_count if is_tuned else 1
    return plan.count_fits(trait, is_tuned=is_tuned, iterative=predictor.is_iterative)


def _estimate_stages(plan: TrainingPlan, final: bool) -> Iterator[tuple[str, MinimumMemory]]:
    """Yield a description and the minimum memory of validation, and of each predictor on each trait."""
    traits = list(plan.phenotypes.build_traits())
    has_any_trait = np.any([trait.is_observed for trait in traits], axis=0)
    pc_count = plan.options.pcs if isinstance(plan.options.pcs, int) else 0
    column_count = traits[0].design.matrix.shape[1] + pc_count
    trait_bytes = estimate_trait_bytes(int(has_any_trait.sum()), column_count, len(plan.specs))
    yield f"validation with {column_count:,} covariate columns", MinimumMemory(batch_bytes=trait_bytes)
    for predictor in dict.fromkeys(spec.predictor for spec in plan.specs if spec.predictor):
        specs = [spec for spec in plan.specs if spec.predictor == predictor]
        for trait in traits:
            is_used = has_any_trait if predictor.can_pool_samples else trait.is_observed
            if not predictor.unwrap().uses_ungenotyped:
                is_used = is_used & get_genotyped_mask(plan.genotypes)
            size = TrainingSize(
                sample_count=int(is_used.sum()),
                observed_count=int((trait.is_observed & is_used).sum()),
                variant_count=plan.genotypes.n_variants,
                design_column_count=column_count,
                fit_count=count_fits(plan, specs, trait, final=final),
                max_fold_size=_get_max_fold_size(plan, is_used),
                needs_weights=final,
                trait_count=len(traits),
            )
            description = f"{specs[0].name} on {size.observed_count:,} samples and {size.variant_count:,} variants"
            yield description, predictor.estimate_memory(size)


def check_training_memory(*plans: TrainingPlan, final: bool = False) -> None:
    """Plan memory for the largest stage of `plans`, or raise InputError with the memory that suffices for all.

    Sizes are those before the filters, so they are upper bounds. `final` is as in `TrainingPlan.train_models`.
    """
    largest_plan = max(plans, key=lambda plan: plan.genotypes.n_samples)
    memory_budget = largest_plan.genotypes.get_memory_budget()
    # `split_into_batches` lets one item exceed `work_bytes`, up to all memory that is neither reserved nor cached.
    max_item_bytes = memory_budget.total_bytes - memory_budget.reserved_bytes - memory_budget.block_cache_bytes
    work_per_item_byte = memory_budget.work_bytes / max_item_bytes
    work_bytes, description = max(
        (max(memory.work_bytes, memory.batch_bytes * work_per_item_byte), description)
        for plan in plans
        for description, memory in _estimate_stages(plan, final)
    )
    try:
        plan_memory(select_genotyped(largest_plan.genotypes), largest_plan.options, work_bytes=math.ceil(work_bytes))
    except InputError as error:
        raise InputError(f"{error} The largest training stage is {description}.") from None
