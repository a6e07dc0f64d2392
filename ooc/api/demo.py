"""The command `demo`: the accuracy gained by modeling ancestry, in a simulated cohort."""

from dataclasses import dataclass
from typing import Any

from ooc.api.cv import cross_validate
from ooc.options.commands import DemoOptions
from ooc.options.simulation import PopulationOptions, TraitArchitectureOptions
from ooc.pipeline.cv_result import CvResult
from ooc.pipeline.standalone_job import define_standalone_job
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.simulate.cohort import generate_cohort

_POPULATION = PopulationOptions(
    samples=3000,
    variants=12_000,
    fst=0.03,
    related=0.0,
    traits={"height": TraitArchitectureOptions(causal=0.03, ancestry=0.1)},
)
_MODEL_NAMES = ("ancestry", "prs.unadj", "prs.adj", "prs", "gblup", "mixture")


@dataclass(frozen=True)
class DemoResult(SummarizedResult):
    """The result of `demo`."""

    validation: CvResult

    def summary(self) -> Summary:
        r = self.validation.metrics.set_index("model")["r"]
        return [
            f"A simulated cohort: {_POPULATION.samples:,} samples from three populations, "
            f"at {_POPULATION.variants:,} variants.",
            *self.validation.summary(),
            f"A polygenic score that ignores ancestry reaches r = {r['prs.unadj']:.2f}, "
            f"and PCs alone {r['ancestry']:.2f}. "
            f"Keeping ancestry out of the weights and adding it as a term of its own gives {r['prs']:.2f}.",
        ]


@define_standalone_job(DemoOptions)
def demo(options: DemoOptions) -> DemoResult:
    """Simulate a small structured cohort and cross-validate predictors on it. With `out`, write what `cv` writes."""
    cohort = generate_cohort(_POPULATION, options.seed)
    cv_keywords: dict[str, Any] = {
        "pheno": cohort.table,
        "trait": ["height"],
        "covar": ["sex", "age"],
        "group": "population",
        "model": _MODEL_NAMES,
        "seed": options.seed,
        "out": options.out,
    }
    return DemoResult(cross_validate(cohort.genotypes, **cv_keywords))
