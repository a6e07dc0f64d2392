"""One cohort of three stripes, and its results on one thread."""

import functools

import numpy as np
import pandas as pd
import pytest

from tests.cohorts import simulate_cohort
from tests.engine.jobs import copy_inputs, run_all_commands
from tests.engine.processes import OOC_COMMAND, run_process


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory):
    """A directory with cohort.bed, .bim, .fam, .pheno.tsv and .folds.tsv."""
    directory = tmp_path_factory.mktemp("inputs")
    cohort = simulate_cohort(300, 8300, causal_fraction=0.002)
    cohort.table = cohort.table.rename(columns={"y": "height"})
    cohort.write_bed(directory / "cohort")
    return directory


@pytest.fixture(scope="session")
def cv_command(input_directory):
    """A function that returns the command line of `ooc cv`. The converted genotypes are cached beside its output."""

    def build_command(model, output_directory):
        flags = ["--pheno", input_directory / "cohort.pheno.tsv", "--trait", "height", "--covar", "sex,age"]
        flags += ["--folds", "3", "--model", model, "--out", output_directory]
        return [*OOC_COMMAND, "cv", input_directory / "cohort.bed", *flags]

    return build_command


@pytest.fixture(scope="session")
def expected_cv_output(cv_command, tmp_path_factory):
    """A function that returns the output directory of `cv_command` for a model, on one thread."""

    @functools.cache
    def run_cv(model):
        output_directory = tmp_path_factory.mktemp("expected") / "out"
        run_process(*cv_command(model, output_directory), "--threads", "1")
        return output_directory

    return run_cv


@pytest.fixture(scope="session")
def expected_results(input_directory, tmp_path_factory):
    """The results of `run_all_commands` on the thread engine."""
    return run_all_commands(copy_inputs(input_directory, tmp_path_factory.mktemp("threads")))


@pytest.fixture(scope="session")
def long_cv_command(input_directory):
    """The command line of `ooc cv`, without --model and --out, for enough traits to take minutes."""
    table = pd.read_csv(input_directory / "cohort.pheno.tsv", sep="\t")
    noise = np.random.default_rng(0).normal(size=(len(table), 100))
    traits = pd.DataFrame(table[["height"]].to_numpy() + noise).add_prefix("t")
    table.join(traits).to_csv(input_directory / "many.tsv", sep="\t", index=False)
    flags = ["--pheno", input_directory / "many.tsv", "--trait", ",".join(traits), "--folds", "10"]
    return [*OOC_COMMAND, "cv", input_directory / "cohort.bed", *flags]
