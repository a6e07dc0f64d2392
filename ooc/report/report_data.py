"""The input of a report: result tables, notes and the run record."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ooc.predictors.model_specs import ModelSpec
from ooc.validation.evaluation.notes import Note, NoteTopic


@dataclass(frozen=True)
class ReportContext:
    """Facts about the cohort and the models that are not in the result tables."""

    pcs: pd.DataFrame = field(default_factory=pd.DataFrame)  # a row for each sample
    groups: pd.Series | None = None  # a label for each row of `pcs`
    covariates: Sequence[str] = ()
    specs: Sequence[ModelSpec] = ()
    cross_validated: bool = True  # False if the models were tested in another cohort


@dataclass(frozen=True)
class TraitReportData:
    name: str
    tables: Mapping[str, pd.DataFrame]  # this trait's rows of each table; a table without any is omitted
    notes: Sequence[str]

    @property
    def ranking(self) -> pd.DataFrame:
        """The metrics, best model first."""
        return self.tables["metrics"].sort_values("r", ascending=False, kind="stable")

    @property
    def binary(self) -> bool:
        return "auc" in self.tables["metrics"] and bool(self.tables["metrics"]["auc"].notna().any())


@dataclass(frozen=True)
class ReportData:
    tables: Mapping[str, pd.DataFrame]  # by file name without suffix; only metrics and comparisons are required
    notes: Sequence[Note]
    run_record: Mapping[str, Any]  # as in run.json
    context: ReportContext

    @property
    def trait_names(self) -> list[str]:
        return self.tables["metrics"]["trait"].unique().tolist()

    def get_general_notes(self, topic: NoteTopic) -> list[str]:
        """Return the text of the notes on `topic` that apply to every trait."""
        return [note.text for note in self.notes if note.trait is None and note.topic is topic]

    def iterate_traits(self) -> Iterator[TraitReportData]:
        trait_tables = {name: table for name, table in self.tables.items() if "trait" in table}
        rows = {name: table.groupby("trait", sort=False, observed=True).indices for name, table in trait_tables.items()}
        for trait in self.trait_names:
            tables = {
                name: table.iloc[rows[name][trait]] for name, table in trait_tables.items() if trait in rows[name]
            }
            notes = [note.text for note in self.notes if note.trait == trait]
            yield TraitReportData(trait, {"comparisons": self.tables["comparisons"].iloc[:0], **tables}, notes)
