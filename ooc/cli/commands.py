"""The commands: each maps to an API function and its options class."""

from typing import NamedTuple

from ooc.options import commands


class PositionalArgument(NamedTuple):
    name: str
    help: str
    is_variadic: bool = False


GENOTYPES_ARGUMENT = PositionalArgument(
    "GENO", "a store, or .bed, .pgen, .vcf[.gz], .bcf or .bgen files, or a PLINK prefix", is_variadic=True
)


class Command(NamedTuple):
    function_name: str  # in the `ooc` namespace; the `summary()` of its result is printed
    options_class: type
    out_metavar: str | None  # the placeholder of --out in --help, or None if --out is optional
    arguments: tuple[PositionalArgument, ...] = (GENOTYPES_ARGUMENT,)


COMMANDS = {
    "demo": Command("demo", commands.DemoOptions, None, ()),
    "convert": Command("convert", commands.ConvertOptions, "STORE"),
    "info": Command("info", commands.InfoOptions, None),
    "qc": Command("qc", commands.QcOptions, "PREFIX"),
    "prune": Command("prune", commands.PruneOptions, "PREFIX"),
    "pca": Command("pca", commands.PcaOptions, "PREFIX"),
    "grm": Command("grm", commands.GrmOptions, "PREFIX"),
    "kinship": Command("kinship", commands.KinshipOptions, "PREFIX"),
    "gwas": Command("gwas", commands.GwasOptions, "PREFIX"),
    "reml": Command("reml", commands.RemlOptions, "PREFIX"),
    "score": Command("score", commands.ScoreOptions, "PREFIX"),
    "cv": Command("cross_validate", commands.CvOptions, "DIR"),
    "fit": Command("fit", commands.FitOptions, "MODEL"),
    "predict": Command(
        "predict",
        commands.PredictOptions,
        "FILE",
        (PositionalArgument("MODEL", "a model that `ooc fit` saved"), GENOTYPES_ARGUMENT),
    ),
    "run": Command("run", commands.StudyOptions, None, (PositionalArgument("STUDY", "a study file in TOML"),)),
    "simulate": Command("simulate_cohort", commands.SimulateOptions, "PREFIX", ()),
}
