"""The result of a study with several experiments."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

from ooc.pipeline.cv_result import CvResult
from ooc.pipeline.summary import SummarizedResult, Summary


@dataclass(frozen=True, repr=False)
class StudyResult(SummarizedResult):
    """The result of a study with [experiments], or with only a simulation."""

    experiments: Mapping[str, CvResult]
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # that belong to no experiment

    def _concatenate_experiments(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        """Concatenate `tables`, one for each experiment, with `experiment` as the last column."""
        if not tables:
            return pd.DataFrame()
        labeled_tables = (table.assign(experiment=name) for name, table in zip(self.experiments, tables, strict=True))
        table = pd.concat(labeled_tables, ignore_index=True)
        return table[[*table.columns.drop("experiment"), "experiment"]]

    @property
    def metrics(self) -> pd.DataFrame:
        return self._concatenate_experiments([result.metrics for result in self.experiments.values()])

    @property
    def predictions(self) -> pd.DataFrame:
        return self._concatenate_experiments([result.predictions for result in self.experiments.values()])

    @property
    def main_metrics(self) -> pd.DataFrame:
        """The metrics without models in a series."""
        return self._concatenate_experiments(
            [result.select_main_tables()["metrics"] for result in self.experiments.values()]
        )

    def __repr__(self) -> str:
        return repr(self.main_metrics if self.experiments else self.tables)

    def summary(self) -> Summary:
        lines: Summary = []
        for name, result in self.experiments.items():
            lines += [f"\nExperiment {name}", *result.summary()]
        return [*lines, *self.tables.values()]
