"""One predictor for each of several GWAS, run as one model whose steps name their GWAS."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.options.sumstats import GwasSource, SumstatsOptions
from ooc.predictors.protocol import FitBatch, Predictor, TuningStep
from ooc.predictors.prs.clump import Clump, GwasClump
from ooc.predictors.sumstats.alignment import AlignedGwas
from ooc.predictors.wrappers import PredictorWrapper


def number_duplicates(names: Sequence[str]) -> list[str]:
    """Return `names`, with #1, #2, ... appended to each that occurs more than once."""
    totals = Counter(names)
    counts = Counter[str]()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_names.append(f"{name}#{counts[name]}" if totals[name] > 1 else name)
    return unique_names


def _select_gwas(predictor: Any, source: GwasSource) -> Predictor:
    """Return `predictor`, which inherits `SumstatsOptions`, for the one GWAS `source`."""
    if isinstance(predictor, Clump):
        return GwasClump(predictor, source)
    return replace(
        predictor,
        sumstats=(source.table,),
        ld_reference=() if source.ld_reference is None else (source.ld_reference,),
        sumstats_n=() if source.sample_size is None else (source.sample_size,),
    )


@dataclass(frozen=True, eq=False)
class GwasSet(PredictorWrapper):
    """Runs each of `predictors`, which have a method `get_aligned_gwas`. `inner` is the first."""

    predictors: dict[str, Any]  # by the name of the GWAS

    # The settings hold tables, which cannot be compared or hashed.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @classmethod
    def from_options(cls, predictor: SumstatsOptions) -> Self:
        """Split `predictor`, whose options may list several GWAS, into a predictor for each."""
        sources = predictor.list_gwas_sources()
        if not sources:
            raise InputError("The model sumstats needs the results of a GWAS. Give them as --sumstats FILE.")
        names = [Path(source.table).name if isinstance(source.table, str | Path) else "table" for source in sources]
        predictors = [_select_gwas(predictor, source) for source in sources]
        return cls(predictors[0], dict(zip(number_duplicates(names), predictors, strict=True)))

    def share_fits(self, other: GwasSet) -> None:
        """Reuse the files and fits of `other`, which has the same settings."""
        for name, predictor in self.predictors.items():
            if not isinstance(predictor, GwasClump):
                predictor.share_gwas_fit(other.predictors[name])

    @property
    def wrapped_predictors(self) -> list[Predictor]:
        return list(self.predictors.values())

    @property
    def is_calibrated(self) -> bool:
        return False

    @property
    def has_only_gwas(self) -> bool:  # type: ignore[override]
        return True

    def collect_gwas(self, cohort: Genotypes) -> list[tuple[str, AlignedGwas]]:
        return [(name, predictor.get_aligned_gwas(cohort)) for name, predictor in self.predictors.items()]

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        for name, predictor in self.predictors.items():
            if name in batch.withheld_sources:
                continue
            for step in predictor.iterate_steps(batch):
                setting = {"gwas": name, **step.setting} if len(self.predictors) > 1 else step.setting
                yield step._replace(setting=setting, source=name)
