"""Time every command and model on one input: survey.py INTERFACE GENO WEIGHTS KEY=VALUE...

INTERFACE is api, cli, study (the models, from a study file) or cluster (the API on two workers). Each command receives
the keys that it accepts, and `skip` lists jobs to omit. All other jobs read the store that `convert` writes, and reuse
nothing else but the model that `predict` applies. Prints `name<tab>seconds` lines.
"""

import contextlib
import inspect
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from distributed import Client

import ooc
from ooc.cli.commands import COMMANDS

STORE = "convert"
MODELS = (
    "ancestry",
    "prs",
    "clump",
    "gblup",
    "ridge",
    "rkhs",
    "lasso",
    "enet",
    "mixture",
    "pedigree",
    "grs",
    "external",
)
OOC_COMMAND = [sys.executable, "-m", "ooc"]
GWAS_SAMPLES = "gwas_samples.tsv"
GWAS_RESULTS = "gwas_results.tsv"
ANNOTATIONS = "annotations.tsv"
PEDIGREE = "pedigree.tsv"
OFFSPRING_PER_SIRE = 20
OFFSPRING_PER_DAM = 4
MAX_JOINT_TRAITS = 4


def write_side_inputs(source: str, pheno: str, trait: str) -> None:
    """Write a GWAS of `trait` in every second sample, two annotations, and a pedigree of ungenotyped parents."""
    genotypes = ooc.open(source)
    genotypes.samples[["FID", "IID"]].iloc[::2].to_csv(GWAS_SAMPLES, sep="\t", index=False)
    ooc.gwas(genotypes, pheno=pheno, trait=trait, keep=GWAS_SAMPLES, plots=False, out="external")
    (results_path,) = Path().glob(f"external.{trait}.glm.*")
    shutil.copyfile(results_path, GWAS_RESULTS)
    rng = np.random.default_rng(1)
    annotations = {"coding": rng.binomial(1, 0.1, genotypes.n_variants), "score": rng.random(genotypes.n_variants)}
    genotypes.variants[["id"]].assign(**annotations).to_csv(ANNOTATIONS, sep="\t", index=False)
    indices = range(genotypes.n_samples)
    parents = {
        "sire": [f"sire{index // OFFSPRING_PER_SIRE}" for index in indices],
        "dam": [f"dam{index // OFFSPRING_PER_DAM}" for index in indices],
    }
    genotypes.samples[["IID"]].assign(**parents).to_csv(PEDIGREE, sep="\t", index=False)


def list_jobs(source: str, weights: str, traits: list[str]) -> dict[str, tuple[str, list[str], dict]]:
    """Return each job's (command, arguments, options) by job name."""
    variant_ids = ",".join(ooc.open(source).variants["id"].iloc[:2000:100])
    settings = {"grs": {"grs": {"variants": variant_ids}}, "external": {"external": {"weights": weights}}}
    joint_traits = traits[:MAX_JOINT_TRAITS] if len(traits) > 1 else [*traits, "dense"]
    one_trait = {"trait": traits[0]}
    return {
        "convert": ("convert", [source], {}),
        **{name: (name, [STORE], {}) for name in ("qc", "prune", "pca", "grm", "kinship")},
        **{name: (name, [STORE], {"pcs": 0}) for name in ("gwas", "reml")},
        "gwas-mixed": ("gwas", [STORE], {"pcs": 0, "mixed": True}),
        "score": ("score", [STORE], {"weights": weights}),
        "fit": ("fit", [STORE], {"model": "prs"}),
        "predict": ("predict", ["fit", STORE], {}),
        "fit-gblup": ("fit", [STORE], {"model": "gblup", **one_trait}),
        "predict-reliability": ("predict", ["fit-gblup", STORE], {}),
        "fit-mixture": ("fit", [STORE], {"model": "mixture", **one_trait}),
        "predict-score-sd": ("predict", ["fit-mixture", STORE], {}),
        **{name: ("cv", [STORE], {"model": name, "settings": settings.get(name, {})}) for name in MODELS},
        "multitrait": ("cv", [STORE], {"model": "multitrait", "trait": ",".join(joint_traits)}),
        "single-step": ("cv", [STORE], {"model": "gblup", "pedigree": PEDIGREE}),
        "annotations": ("cv", [STORE], {"model": "mixture", "annotations": ANNOTATIONS, **one_trait}),
        "sumstats": (
            "cv",
            [STORE],
            {"model": "sumstats", "sumstats": GWAS_RESULTS, "remove": GWAS_SAMPLES, **one_trait},
        ),
        "stack": ("cv", [STORE], {"model": "prs,gblup,stack"}),
    }


def get_option_names(command: str) -> set[str]:
    filters = {"keep", "maf", "geno", "mind"} if command == "convert" else set()  # the store is of the whole input
    return set(inspect.signature(COMMANDS[command].options_class).parameters) - filters


def flatten_options(options: dict) -> dict[str, str]:
    model_settings = options.get("settings", {}).items()
    top_level_options = {key: value for key, value in options.items() if key != "settings"}
    return top_level_options | {
        f"{model}.{key}": value for model, settings in model_settings for key, value in settings.items()
    }


def run_with_api(command: str, arguments: list[str], options: dict) -> None:
    getattr(ooc, COMMANDS[command].function_name)(*arguments, **options)


def run_with_cli(command: str, arguments: list[str], options: dict) -> None:
    flags = [
        f"--{key}" if value is True else f"--set={key}={value}" if "." in key else f"--{key}={value}"
        for key, value in flatten_options(options).items()
    ]
    subprocess.run([*OOC_COMMAND, command, *arguments, *flags], check=True, stdout=sys.stderr)


def run_with_study_file(command: str, arguments: list[str], options: dict) -> None:
    if command != "cv":
        return run_with_cli(command, arguments, options)
    keys = {"genotypes": arguments[0]} | flatten_options(options)
    Path("study.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    return run_with_cli("run", ["study.toml"], {})


def run_survey(interface: str, source: str, weights: str, *assignments: str) -> None:
    common_options = dict(assignment.split("=") for assignment in assignments)
    run_job = {"cli": run_with_cli, "study": run_with_study_file}.get(interface, run_with_api)
    skipped_jobs = common_options.pop("skip", "").split(",")
    traits = common_options["trait"].split(",")
    write_side_inputs(source, common_options["pheno"], traits[0])
    cluster_options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(**cluster_options) if interface == "cluster" else contextlib.nullcontext():
        for name, (command, arguments, job_options) in list_jobs(source, weights, traits).items():
            if name in skipped_jobs or (interface == "study" and command not in ("convert", "cv")):
                continue
            options = {key: value for key, value in common_options.items() if key in get_option_names(command)}
            options |= job_options | {"out": name}
            start = time.perf_counter()
            run_job(command, arguments, options)
            print(f"{name}\t{time.perf_counter() - start:.3g}", flush=True)


if __name__ == "__main__":
    run_survey(*sys.argv[1:])
