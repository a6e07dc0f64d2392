"""The time and memory that a predictor declares, for `--dry-run` and for refusing a job before its first pass."""

from typing import NamedTuple


class PredictorCost(NamedTuple):
    """Typical values, where they depend on the data."""

    pass_count: int
    product_count: float  # of the genotypes with one fit's column, summed over the passes
    step_count: int  # settings that validation evaluates


class TrainingSize(NamedTuple):
    """The dimensions of one trait's fits with one set of covariates, which a predictor processes together."""

    sample_count: int  # rows of the batch
    observed_count: int  # rows that have the trait
    variant_count: int
    design_column_count: int
    fit_count: int
    max_fold_size: int
    needs_weights: bool  # whether a model is trained on all samples and saved
    trait_count: int = 1  # of the run


class MinimumMemory(NamedTuple):
    """The smallest requests that a predictor makes of the memory budget, in bytes."""

    work_bytes: float = 0  # passed to the budget's `require_work_bytes`
    batch_bytes: float = 0  # passed to the budget's `split_into_batches` as the size of one item
