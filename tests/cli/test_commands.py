"""End-to-end tests of the command line: output files, messages and exit statuses."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.commands import COMMANDS
from ooc.cli.main import run_cli
from ooc.cli.parser import parse_command_line
from ooc.engine.events import register_progress_callback
from tests.cohorts import simulate_cohort

CV_COMMAND = "cv c.bed --pheno c.pheno.tsv --trait y --model prs --pcs 2 --out results"


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulated_cohort = simulate_cohort(120, 100)
    simulated_cohort.write_bed("c")
    return simulated_cohort


def read_tsv(name):
    return pd.read_csv(name, sep="\t")


def test_cv_writes_its_files(capsys):
    assert run_cli([*CV_COMMAND.split(), "--covar", "sex,group", "--set", "prs.thresholds=0.01,1", "--seed", "7"]) == 0
    predictions = read_tsv("results/predictions.tsv")
    metrics = read_tsv("results/metrics.tsv")
    assert list(predictions) == ["FID", "IID", "trait", "fold", "observed", "baseline", "prs"]
    assert list(metrics)[:7] == ["trait", "model", "n", "r", "r_low", "r_high", "r2"]
    r = (predictions["observed"] - predictions["baseline"]).corr(predictions["prs"] - predictions["baseline"])
    assert metrics["r"][0] == pytest.approx(r, abs=1e-5)
    assert read_tsv("results/curves.tsv")["threshold"].tolist() == [0.01, 1]
    record = json.loads(Path("results/run.json").read_text())
    assert (record["seed"], record["counts"]["samples_after_qc"]) == (7, 120)
    assert set(record["inputs"]) == {"genotypes", "pheno"}
    assert "PCA" in record["timings"]
    assert "pass the filters" in Path("results/run.log").read_text()
    captured = capsys.readouterr()
    assert f"{r:.4f}" in captured.out
    assert "\x1b" not in captured.err


def test_convert_info_qc_prune_pca_and_gwas_write_consistent_files(cohort, capsys):
    for command in ["convert c --out store", "info store --verify", "qc store --out o", "prune store --out o"]:
        assert run_cli(command.split()) == 0
    assert "samples: 120" in capsys.readouterr().out
    assert run_cli(["pca", "store", "--pcs", "3", "--out", "o"]) == 0
    assert (
        run_cli(["gwas", "c", "--pheno", "c.pheno.tsv", "--trait", "y,age", "--pcs", "o.eigenvec", "--out", "o"]) == 0
    )
    assert list(read_tsv("o.eigenvec")) == ["#FID", "IID", "PC1", "PC2", "PC3"]
    assert np.loadtxt("o.eigenval").shape == (3,)
    assert read_tsv("o.loadings.tsv")["id"].tolist() == Path("o.prune.in").read_text().split()
    assert (
        read_tsv("o.age.glm.linear")["ID"].tolist()
        == read_tsv("o.variants.tsv")["id"].tolist()
        == cohort.variants["id"].tolist()
    )


def truncate_bed(cohort):
    Path("c.bed").write_bytes(Path("c.bed").read_bytes()[:-30])


def create_pheno_editor(transform):
    """Return a function that overwrites the phenotype file with `transform(table)`."""
    return lambda cohort: transform(cohort.table).to_csv("c.pheno.tsv", sep="\t", index=False)


@pytest.mark.parametrize(
    ("corrupt_input", "flags", "expected"),
    [
        (truncate_bed, "", ["c.bed", "2973", "3003"]),
        (None, "--trait why", ["c.pheno.tsv", "no column 'why'"]),
        (None, "--covar agee", ["c.pheno.tsv", "Did you mean 'age'"]),
        (None, "--covar y", ["both a trait and a covariate"]),
        (create_pheno_editor(lambda table: table.assign(IID="x" + table["IID"])), "", ["c.pheno.tsv", "xi0"]),
        (
            create_pheno_editor(lambda table: table.assign(y=table["y"].astype(str).mask(table.index == 4, "tall"))),
            "",
            ["line 6", "tall"],
        ),
        (create_pheno_editor(lambda table: table[:15]), "", ["15 samples", "too few"]),
        (create_pheno_editor(lambda table: table.assign(y=1.5)), "", ["same value"]),
        (None, "--folds 2", ["folds", "3 or more"]),
        (None, "--folds absent.tsv", ["absent.tsv"]),
        (None, "--model prs.adjusted", ["Did you mean 'prs.adj'"]),
        (None, "--set prs.threshold=1", ["Did you mean 'thresholds'"]),
        (None, "--maf 5", ["maf", "0.5"]),
        (None, "--memory 2", ["memory", "2GB"]),
        (None, "--thread 2", ["Did you mean '--threads'"]),
    ],
)
def test_cv_rejects_invalid_input_before_writing_anything(cohort, capsys, corrupt_input, flags, expected):
    if corrupt_input:
        corrupt_input(cohort)
    initial_paths = set(Path().iterdir())
    argv = [*CV_COMMAND.split(), *flags.split()]
    if flags.startswith("--trait"):
        argv.remove("--trait")
        argv.remove("y")
    assert run_cli(argv) == 2
    error = capsys.readouterr().err
    assert error.count("Error: ") == 1
    assert [phrase for phrase in expected if phrase not in error.partition("Error: ")[2]] == []
    assert set(Path().iterdir()) == initial_paths


def test_out_replaces_only_what_ooc_wrote(capsys):
    Path("results").mkdir()
    Path("results/notes.txt").write_text("user content")
    assert run_cli(CV_COMMAND.split()) == run_cli(CV_COMMAND.split()) == 0
    assert Path("results/notes.txt").read_text() == "user content"
    for name, command in [
        ("results/metrics.tsv", CV_COMMAND),
        ("o.eigenvec", "pca c --out o"),
        ("o", "convert c --out o"),
    ]:
        Path(name).write_text("user content")
        assert run_cli(command.split()) == 2
        assert name in capsys.readouterr().err
        assert Path(name).read_text() == "user content"
    assert run_cli(["convert", "c", "--out", "results"]) == 2


def test_cv_failure_preserves_earlier_results():
    assert run_cli(CV_COMMAND.split()) == 0
    expected = {path: path.read_bytes() for path in Path("results").glob("*.*") if path.is_file()}
    assert run_cli([*CV_COMMAND.split(), "--geno", "0", "--maf", "0.5"]) == 2
    assert {path: path.read_bytes() for path in expected} == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_help_of_every_command_lists_the_shared_flags(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli([name, "--help"])
    assert "--threads" in capsys.readouterr().out


def test_parse_command_line_joins_repeated_list_flags():
    options = parse_command_line([*CV_COMMAND.split(), "--covar", "sex", "--covar=age,group", "--model", "gblup"])[2]
    assert options["covar"] == "sex,age,group"
    assert options["model"] == "prs,gblup"


@pytest.mark.parametrize(
    "flags",
    [
        "--remove a --remove b",
        "--out other",
        "--no-qc --no-qc",
        "--set pcs=3",
        "--set gblup.h2=0.1 --set gblup.h2=0.2",
        "--window-kb 5 --set window-kb=6",
    ],
)
def test_parse_command_line_rejects_other_repeated_flags(flags):
    with pytest.raises(ooc.InputError, match="more than once"):
        parse_command_line([*CV_COMMAND.split(), *flags.split()])


def test_help_imports_nothing_heavy():
    code = "import sys, ooc.cli.main; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pandas", "numba", "dask", "zarr"} & set(modules)


def test_logging_respects_the_callers_level_and_repeats_no_line(caplog, capsys):
    caplog.handler.setLevel(0)
    ooc.qc("c.bed")
    assert not caplog.records
    with caplog.at_level("INFO"):
        ooc.qc("c.bed")
        assert caplog.messages.count("120 samples") == 1
        assert run_cli(["qc", "c.bed", "--out", "qc"]) == 0
        assert caplog.messages.count("120 samples") == capsys.readouterr().err.splitlines().count("120 samples") == 1


def test_prune_list_selects_the_same_variants_despite_missing_and_duplicate_ids(cohort):
    variants = cohort.variants.assign(id=np.where(cohort.variants.index % 2, ".", "rs1"))
    replace(cohort, variants=variants).write_bed(Path("unnamed"))
    retained_variants = ooc.prune("unnamed.bed", r2=0.02, out="o").variants
    assert 0 < len(retained_variants) < len(variants)
    pd.testing.assert_frame_equal(
        ooc.convert("unnamed.bed", extract="o.prune.in", out="s").genotypes.variants, retained_variants
    )


def test_cv_preserves_the_users_files_in_the_figures_directory(cohort):
    user_figure = Path("results/figures/2024-plot.svg")
    user_figure.parent.mkdir(parents=True)
    user_figure.write_text("user content")
    ooc.cross_validate("c.bed", pheno="c.pheno.tsv", trait="y", model="prs", out="results")
    assert user_figure.read_text() == "user content"


def test_run_record_has_the_digest_of_the_table_as_it_was_read(cohort):
    def overwrite_pheno(progress):
        Path("c.pheno.tsv").write_text("changed")

    options = {"pheno": "c.pheno.tsv", "trait": "y", "model": "prs"}
    expected = ooc.cross_validate("c.bed", **options).run["inputs"]
    with register_progress_callback(overwrite_pheno):
        assert ooc.cross_validate("c.bed", **options).run["inputs"] == expected


def test_checkpoints_survive_another_command_with_the_same_out(cohort, caplog):
    caplog.set_level("INFO", "ooc")
    for function in (ooc.pca, ooc.qc, ooc.pca):
        function("c.bed", out="o", save_every=0)
    assert "PCA: reusing" in caplog.text
