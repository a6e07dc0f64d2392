"""Estimate a study's time and memory, from the sizes of its inputs and the speed of one product on this machine."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.engine.memory.budget import format_bytes
from ooc.engine.session import use_engine
from ooc.kernels.blocks import CallBlock
from ooc.options.simulation import AncestrySimulationOptions
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.pipeline.training_size import count_fits
from ooc.predictors.model_specs import ModelSpec
from ooc.study.chen2015 import get_replicate_count
from ooc.study.experiments import StudyPlan

_STEP_SECONDS = 1e-4  # for one solver step of one fit, excluding the products
_STATE_BYTES = 40  # that a fit holds for each sample and each variant


class _StageCost(NamedTuple):
    name: str
    pass_count: int
    product_count: float  # of all genotypes with one panel of columns
    fit_count: int = 0
    step_count: int = 0  # summed over the fits


def _measure_seconds_per_genotype(column_width: int) -> float:
    """Time a product with `column_width` columns on one core, and return the CPU seconds per genotype."""
    block = CallBlock.from_data(CallBlock.allocate_data(2048, 4096), 2048)
    block.data[:] = np.random.default_rng(0).integers(2**63, size=block.data.shape)
    columns = np.ones((block.n_samples, column_width), np.float32)
    durations = []
    for _ in range(4):
        start = time.thread_time()
        block.correlate(columns)
        durations.append(time.thread_time() - start)
    return min(durations) / (block.n_samples * block.n_variants)


def _count_all_fits(plan: StudyPlan, specs: list[ModelSpec]) -> int:
    """Count the fits of the predictor that `specs` share, over the traits and the sets of covariates."""
    fit_count = sum(count_fits(plan, specs, trait) for trait in plan.phenotypes.build_traits())
    return fit_count * len({spec.adjusted_terms for spec in specs})


def _iterate_stage_costs(plan: StudyPlan, column_width: int) -> Iterator[_StageCost]:
    """Yield the approximate cost of each stage of `plan`. A product handles `column_width` fits at once."""
    if any(cohort.genotypes.source.file for cohort in plan.pool.cohorts):
        yield _StageCost("Converting", pass_count=1, product_count=8)
    yield _StageCost("Quality control", pass_count=2, product_count=2)
    if plan.options.prune:
        yield _StageCost("LD pruning", pass_count=1, product_count=4)
    if isinstance(plan.options.pcs, int) and plan.options.pcs:
        yield _StageCost("Principal components", pass_count=12, product_count=20)
    for predictor in dict.fromkeys(spec.predictor for spec in plan.specs if spec.predictor):
        specs = [spec for spec in plan.specs if spec.predictor == predictor]
        cost = predictor.cost
        fit_count = _count_all_fits(plan, specs)
        panel_count = -(-fit_count // column_width)
        prefilter_sizes = predictor.get_prefilter_sizes(plan.genotypes.n_variants)
        # The fits of a batch select different variants, whose union is about three times one selection.
        variant_fraction = sum(min(1, 3 * size / plan.genotypes.n_variants) for size in prefilter_sizes)
        yield _StageCost(
            ", ".join(spec.name for spec in specs),
            pass_count=cost.pass_count * len(prefilter_sizes),
            product_count=1 + cost.product_count * variant_fraction * panel_count,
            fit_count=fit_count,
            step_count=fit_count * cost.step_count * len(prefilter_sizes),
        )
    if plan.options.heritability and plan.test_mask.all():
        trait_count = len(plan.phenotypes.is_binary)
        yield _StageCost("Heritability", pass_count=15, product_count=60 * trait_count, fit_count=trait_count)


def _format_duration(seconds: float) -> str:
    if seconds > 7200:
        return f"{seconds / 3600:.0f} hours"
    if seconds > 120:
        return f"{seconds / 60:.0f} minutes"
    return f"{max(seconds, 2):.0f} seconds"


@dataclass(frozen=True)
class Estimate(SummarizedResult):
    """The result of a dry run: the estimated cost of each stage."""

    stages: pd.DataFrame  # experiment, stage, passes, fits, seconds, memory_mb

    def summary(self) -> Summary:
        stages = self.stages
        table = stages.assign(seconds=stages["seconds"].map("{:,.1f}".format))
        if not stages["experiment"].any():
            table = table.drop(columns="experiment")
        duration = _format_duration(stages["seconds"].sum())
        peak_memory = format_bytes(stages["memory_mb"].max() * 1e6)
        return [
            table,
            f"The study is valid. Estimated: {stages['passes'].sum():,} passes, about {duration}, and "
            f"{peak_memory} of memory. Iterative stages can differ from that by a factor of 3.",
        ]


def estimate_study_cost(plans: Mapping[str, StudyPlan], simulation: AncestrySimulationOptions | None) -> Estimate:
    """Estimate the passes, fits, seconds and memory of each stage of `plans` and of the `simulation`."""
    with use_engine() as engine:
        budget = engine.budget
        worker_count = engine.worker_count
        column_width = engine.backend.column_width
        seconds_per_genotype = _measure_seconds_per_genotype(column_width) / engine.slot_count
    rows = []
    for experiment_name, plan in plans.items():
        sample_count = plan.genotypes.n_samples
        variant_count = plan.genotypes.n_variants
        cached_bytes = min(budget.block_cache_bytes, sample_count * variant_count // (4 * worker_count))
        for cost in _iterate_stage_costs(plan, column_width):
            product_seconds = cost.product_count * sample_count * variant_count * seconds_per_genotype
            seconds = product_seconds + cost.step_count * _STEP_SECONDS
            state_bytes = _STATE_BYTES * max(cost.fit_count, column_width) * (sample_count + variant_count)
            memory_bytes = budget.reserved_bytes + cached_bytes + min(budget.work_bytes, state_bytes)
            rows.append((experiment_name, cost.name, cost.pass_count, cost.fit_count, seconds, memory_bytes // 10**6))
    if simulation:
        for sample_count in simulation.sizes:
            replicate_count = get_replicate_count(simulation, sample_count)
            genotype_count = (2 * sample_count + simulation.validation) * simulation.variants
            # Each genotype is generated, at the cost of two products, and then multiplied.
            seconds = genotype_count * (2 + replicate_count / column_width) * seconds_per_genotype
            state_bytes = _STATE_BYTES * replicate_count * (sample_count + simulation.variants)
            memory_bytes = budget.reserved_bytes + min(budget.work_bytes, state_bytes)
            stage_name = f"Simulating {sample_count:,} samples"
            rows.append(("", stage_name, 3, 2 * replicate_count, seconds, memory_bytes // 10**6))
    return Estimate(pd.DataFrame(rows, columns=["experiment", "stage", "passes", "fits", "seconds", "memory_mb"]))
