"""The options of each command. A class's docstring is the command's help."""

from ooc.errors import InputError
from ooc.options.association import MixedModelOptions
from ooc.options.breeding import PedigreeOptions, RecordOptions
from ooc.options.declare import IntegerParser, declare_option, option_group, parse_boolean
from ooc.options.groups import (
    DefaultPcOptions,
    FilterOptions,
    JobOptions,
    LdWindowOptions,
    PhenotypeOptions,
    PlotOptions,
    PruningOptions,
    SelectionOptions,
)
from ooc.options.gwas_models import GwasModelOptions
from ooc.options.heritability import EstimationOptions
from ooc.options.model_export import ExportOptions, NewSampleOptions
from ooc.options.relatives import GrmOutputOptions, KinshipCutoffOptions, RelativeOptions
from ooc.options.reporting import HoldoutOptions, PrevalenceOptions
from ooc.options.scoring import PanelOptions, WeightOptions
from ooc.options.simulation import CohortFileOptions, PopulationOptions
from ooc.options.studies import GroupingOptions, StudyFileOptions


@option_group
class AnalysisOptions(FilterOptions, SelectionOptions, JobOptions):
    """The options common to all analyses of genotypes."""


@option_group
class ConvertOptions(AnalysisOptions):
    """Convert genotype files to a packed Zarr store."""

    command_name = "convert"
    computes_products = False


@option_group
class InfoOptions(JobOptions):
    """Describe a store."""

    command_name = "info"
    computes_products = False

    verify: bool = declare_option(False, "read every chunk and check its digest", parse_boolean)


@option_group
class QcOptions(AnalysisOptions):
    """Report call rates, allele frequencies, Hardy-Weinberg tests and filter failures."""

    command_name = "qc"
    computes_products = False


@option_group
class PruneOptions(LdWindowOptions, AnalysisOptions):
    """Choose variants in low linkage disequilibrium with each other."""

    command_name = "prune"
    computes_products = False


@option_group
class PcaOptions(PanelOptions, PruningOptions, AnalysisOptions):
    """Compute principal components and their loadings."""

    command_name = "pca"

    pcs: int = declare_option(10, "number of PCs", IntegerParser(1), metavar="N")


@option_group
class TraitAnalysisOptions(PhenotypeOptions, RecordOptions, PanelOptions, PruningOptions, AnalysisOptions):
    """The options common to all analyses of traits."""


@option_group
class GwasOptions(DefaultPcOptions, MixedModelOptions, PlotOptions, TraitAnalysisOptions):
    """Test each variant for association with each trait."""

    command_name = "gwas"


@option_group
class GrmOptions(GrmOutputOptions, AnalysisOptions):
    """Compute the genomic relationship matrix."""

    command_name = "grm"


@option_group
class KinshipOptions(KinshipCutoffOptions, AnalysisOptions):
    """Find related pairs by KING-robust kinship, and a largest set of unrelated samples."""

    command_name = "kinship"


@option_group
class RemlOptions(DefaultPcOptions, EstimationOptions, PrevalenceOptions, PedigreeOptions, TraitAnalysisOptions):
    """Estimate SNP heritability by REML."""

    command_name = "reml"


@option_group
class ScoreOptions(WeightOptions, AnalysisOptions):
    """Score samples with published weights or GWAS results."""

    command_name = "score"


@option_group
class TrainingOptions(GwasModelOptions, GroupingOptions, RelativeOptions, PedigreeOptions, TraitAnalysisOptions):
    """The options common to `cv` and `fit`."""

    plans_own_memory = True


@option_group
class CvOptions(TrainingOptions, HoldoutOptions, PrevalenceOptions):
    """Compare predictors by nested cross-validation."""

    command_name = "cv"


@option_group
class FitOptions(TrainingOptions, ExportOptions, PrevalenceOptions):
    """Train a model on all samples and save it."""

    command_name = "fit"


@option_group
class PredictOptions(NewSampleOptions, SelectionOptions, JobOptions):
    """Apply a saved model to other samples."""

    command_name = "predict"


@option_group
class StudyOptions(CvOptions, StudyFileOptions):
    """Run a study file."""

    command_name = "run"

    def __post_init__(self) -> None:
        """Reject arrays, which have no sample IDs to join to a study's cohorts."""
        super().__post_init__()
        for name in ("pheno", "covar_file", "pcs", "folds"):
            value = getattr(self, name)
            if hasattr(value, "ndim") and not hasattr(value, "iloc"):
                raise InputError(f"A study joins {name} by sample ID. Pass a DataFrame or a Series, not an array.")


@option_group
class SimulateOptions(PopulationOptions, CohortFileOptions, JobOptions):
    """Simulate a cohort with known truth."""

    command_name = "simulate"


@option_group
class DemoOptions(JobOptions):
    """Run a complete analysis of a small simulated cohort."""

    command_name = "demo"
