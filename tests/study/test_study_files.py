"""Reading, checking and running a study file."""

import dataclasses
import json
import re
from pathlib import Path

import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.options.commands import StudyOptions
from ooc.options.simulation import AncestrySimulationOptions, PopulationOptions
from ooc.options.studies import CohortOptions, CustomModelOptions, ExperimentOptions, RefitTableOptions
from ooc.predictors.prs.grs import Grs
from ooc.study.loading import read_study
from tests.cohorts import simulate_cohort

DENSE = simulate_cohort(200, 150, fold_count=4)
COMMON_KEYS = (
    'genotypes = "data.bed"\npheno = "data.pheno.tsv"\ntrait = ["y"]\nfolds = "data.folds.tsv"\npcs = 2\nthreads = 1\n'
)


@pytest.fixture
def write_study(tmp_path, monkeypatch):
    """A function that writes a study file next to its data, outside the working directory, and returns its path."""
    directory = tmp_path / "study"
    directory.mkdir()
    DENSE.write_bed(directory / "data")
    (directory / "known.txt").write_text("rs1\nrs20\nrs70\n")
    monkeypatch.chdir(tmp_path)

    def write_file(text, common_keys=COMMON_KEYS):
        (directory / "study.toml").write_text(common_keys + text)
        return "study/study.toml"

    return write_file


def test_run_equals_cv_and_flags_override_the_file(write_study):
    path = write_study(
        'model = ["prs", "grs"]\nout = "unused"\n[prs]\nthresholds = [0.5]\n[grs]\nvariants = "known.txt"'
    )
    assert run_cli(["run", path, "--out", "out", "--covar", "sex", "--set", "prs.thresholds=0.1,1"]) == 0
    settings = {"prs": {"thresholds": [0.1, 1]}, "grs": {"variants": "study/known.txt"}}
    options = {"pheno": DENSE.table, "trait": "y", "covar": "sex", "folds": DENSE.folds, "pcs": 2, "threads": 1}
    expected = ooc.cross_validate("study/data.bed", model="prs,grs", **options, **settings).metrics
    pd.testing.assert_frame_equal(pd.read_csv("out/metrics.tsv", sep="\t"), expected, atol=1e-6, check_dtype=False)
    assert "digest" in json.loads(Path("out/run.json").read_text())["inputs"]["pheno"]
    assert Path("out/report.html").exists()
    assert not Path("study/unused").exists()


def test_run_command_has_a_default_output_directory(write_study):
    assert run_cli(["run", write_study('model = "ancestry"')]) == 0
    assert Path("study-results/report.html").exists()


def test_run_resolves_numeric_file_names_against_the_study_file(write_study):
    Path("study/known.txt").rename("study/2015")
    ooc.run(write_study('model = "grs"\nout = "2024"\n[grs]\nvariants = "2015"'))
    assert Path("study/2024/metrics.tsv").exists()


@pytest.mark.parametrize("directory", ["out", "out/a"])
def test_run_refuses_to_overwrite_an_edited_figure_before_any_pass(write_study, directory, caplog):
    figure = Path(directory, "figures/01-y-accuracy.svg")
    figure.parent.mkdir(parents=True)
    figure.write_text("mine")
    with pytest.raises(ooc.InputError, match=figure.name):
        ooc.run(write_study('model = "ancestry"\n[experiments.a]'), out="out")
    assert "pass the filters" not in caplog.text


def test_read_study_splits_a_long_comma_separated_file_list(write_study):
    names = [f"chromosome{number}.vcf.gz" for number in range(1, 23)]
    keys = read_study(write_study(f'genotypes = "{",".join(names)}"', ""), {})
    assert keys["genotypes"] == [f"study/{name}" for name in names]


def test_study_docs_list_every_key():
    page = (Path(__file__).parents[2] / "docs/study-files.md").read_text()
    tables = [
        StudyOptions,
        CohortOptions,
        CustomModelOptions,
        ExperimentOptions,
        RefitTableOptions,
        Grs,
        PopulationOptions,
        AncestrySimulationOptions,
    ]
    keys = {field.name for table in tables for field in dataclasses.fields(table)}
    assert not [key for key in keys if not re.search(rf"`\[?{key}[`.\]]", page)]


def test_run_accepts_a_subset_of_the_traits(write_study):
    common_keys = COMMON_KEYS.replace('["y"]', '["y", "age", "disease"]')
    path = write_study('model = "ancestry"\nlog_transform = ["age"]\nprevalence = { disease = 0.1 }', common_keys)
    assert list(ooc.run(path, trait="y").metrics["trait"]) == ["y"]
    assert ooc.run(path, trait="disease").metrics["prevalence"].item() == 0.1


def test_dry_run_prints_an_estimate_and_writes_nothing(write_study, capsys):
    assert run_cli(["run", write_study('model = ["prs", "gblup"]'), "--dry-run", "--out", "out"]) == 0
    output_text = capsys.readouterr().out
    assert all(word in output_text for word in ["Principal components", "gblup", "passes", "seconds", "of memory"])
    assert [path.name for path in Path().iterdir()] == ["study"]
    assert ooc.run("study/study.toml", dry_run=True).stages.set_index("stage")["fits"]["prs"] == 4 + 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle = 'prs'", "Unknown option modle. Did you mean 'model'"),
        ("maf = 0.7", "maf = 0.7: expected a number from 0 to 0.5"),
        ("model = 'prs", r"study.toml is not valid TOML"),
        ("model = 'prss'", "Unknown model 'prss'. Did you mean 'prs'"),
        ("covar = 'agee'", "no column 'agee'. Did you mean 'age'"),
        ("[prs]\nthreshold = 1", "prs.threshold. Did you mean 'thresholds'"),
        ("[experiment.a]\ntest = 'b'", "Did you mean 'experiments'"),
        ("[models.a]\npredictor = 'prs'\nwihtout = 'grs'", "models.a.wihtout. Did you mean 'without'"),
        ("[models.a]\npredictor = 'prs'\nadd = ['group']", "give group=COLUMN"),
        ("[models.a]\npredictor = 'prs'\nadd = ['pcs:3']", "pcs:3 needs more than the 2 PCs"),
        ("[models.a]\nmembers = ['b']\n[models.b]\nmembers = ['a']", "leads back to"),
        (
            "model = 'grs'\n[grs.variants]\nother = 'known.txt'",
            "grs.variants is given by trait, for other, but not for y",
        ),
        ("[tables.a]\nmodels = ['prs vs pcs']", "tables.a.models has 'prs vs pcs'"),
        ("[tables.a]\nmodels = ['ancestry']", "ancestry has no score"),
        ("[tables.a]\ndesign = 'average'", "tables.a.design = 'average'.*Did you mean 'averaged'"),
        ("group = 'group'\nreference_group = 'nort'", "reference_group = 'nort'.*Did you mean 'north'"),
        ("log_transform = ['y']", "log_transform needs values above 0"),
        ("square = ['age']", "square has 'age', which is not a numeric covariate"),
        ("[cohorts.a]\nmaff = 0.1", "cohorts.a.maff. Did you mean 'maf'"),
        ("[cohorts.a]\n[cohorts.b]", "200 samples, such as 'i0', are in two of the cohorts"),
        ("[cohorts.north]\n[experiments.a]\ntest = 'nort'", "experiments.a.test has 'nort'.*Did you mean 'north'"),
        ("[experiments.'../a']", "names a directory"),
        ("keep = 'simulated:samples.1'", "genotypes names real genotypes, but these are still simulated: keep"),
    ],
)
def test_run_reports_an_invalid_study_before_writing(write_study, text, message):
    with pytest.raises(ooc.InputError, match=message):
        ooc.run(write_study(text), out="out")
    assert [path.name for path in Path().iterdir()] == ["study"]


def test_stand_in_table_applies_only_to_simulated_inputs(write_study):
    text = 'model = "prs"\n[stand_in]\nmodel = "ancestry"\n[simulate]\nsamples = 100\nvariants = 128'
    simulated = 'genotypes = "simulated:genotypes"\npheno = "simulated:pheno"\ntrait = "dense"\nfolds = 3\n'
    result = ooc.run(write_study(text, simulated), threads=1)
    assert list(result.metrics["model"]) == ["ancestry"]
    assert "stand-in" in result.notes[0]
    assert list(ooc.run(write_study(text)).metrics["model"]) == ["prs"]


def test_ancestry_simulation_needs_no_input_files(write_study):
    text = "[ancestry_simulation]\nsizes = [100, 200]\nvariants = 2500\nvalidation = 100\nreplicates = 2"
    assert run_cli(["run", write_study(text, ""), "--out", "out", "--threads", "1"]) == 0
    assert pd.read_csv("out/ancestry_simulation.tsv", sep="\t")["training_samples"].unique().tolist() == [100, 200]
    assert "<svg" in Path("out/report.html").read_text()
