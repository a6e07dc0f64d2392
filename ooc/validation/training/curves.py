"""Out-of-fold accuracy at every evaluated setting. It is only reported: tuning never reads it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ooc.validation.training.baselines import Baselines, DesignColumns


class _FoldRecord(NamedTuple):
    fold: int
    cross_products: np.ndarray  # (3, 3)
    variant_count: int


class AccuracyCurve:
    """One model's r at each setting, pooled over the folds that reached that setting.

    r correlates the score with the trait's residual on the covariates. If the model adds terms such as PCs, the score
    is replaced by those terms plus the score at the scale estimated on the inner folds.
    """

    def __init__(self, model: str, baselines: Baselines, added_columns: DesignColumns) -> None:
        self.model = model
        self._baselines = baselines
        self._added_columns = added_columns
        self._records: dict[tuple[Any, ...], list[_FoldRecord]] = {}  # by setting

    def record_fold(
        self, setting: Mapping[str, float | str], fold: int, score: np.ndarray, scale: float, variant_count: int
    ) -> None:
        """Record the cross products of (1, `score`, trait residual) in the test fold `fold`. This is thread-safe."""
        baselines = self._baselines
        covariate_columns = self._baselines.covariate_columns
        if self._added_columns != covariate_columns:
            score = (
                scale * score
                + baselines.predict_mean((fold,), self._added_columns, fold)
                - baselines.predict_mean((fold,), covariate_columns, fold)
            )
        columns = np.array(
            [np.ones(len(score)), score, baselines.values[fold] - baselines.predict_mean((), covariate_columns, fold)]
        )
        record = _FoldRecord(fold, columns @ columns.T, variant_count)
        self._records.setdefault(tuple(setting.items()), []).append(record)

    def build_rows(self) -> list[dict[str, Any]]:
        """Return a row of curves.tsv for each setting."""
        rows = []
        for setting, records in self._records.items():
            sums = np.sum([record.cross_products for record in sorted(records, key=lambda record: record.fold)], axis=0)
            covariance = sums[1:, 1:] - np.outer(sums[0, 1:], sums[0, 1:]) / sums[0, 0]
            norm_product = np.sqrt(max(covariance[0, 0] * covariance[1, 1], 0))
            rows.append(
                {
                    "trait": self._baselines.trait.name,
                    "model": self.model,
                    "setting": format_setting(dict(setting)),
                    "n": int(sums[0, 0]),
                    "r": covariance[0, 1] / norm_product if norm_product else 0.0,
                    "folds": len(records),
                    "variants": np.mean([record.variant_count for record in records]),
                    **dict(setting),
                }
            )
        return rows


def format_setting(setting: Mapping[str, float | str]) -> str:
    """Format `setting` as key=value pairs joined by commas, with numbers to 6 significant digits."""
    return ",".join(
        f"{key}={value if isinstance(value, str) else format(value, '.6g')}" for key, value in setting.items()
    )
