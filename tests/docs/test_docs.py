"""The manual's commands run, or at least parse, and its links resolve."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ooc
from ooc.cli.commands import COMMANDS
from ooc.cli.parser import parse_command_line
from ooc.predictors import registry

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_command(arguments, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(arguments, cwd=directory, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_tutorial_scores_a_new_cohort(tmp_path):
    page = ROOT / "docs/tutorial.md"
    for block in extract_code_blocks(page, "sh"):
        run_command(["bash", "-ec", block], tmp_path)
    predictions = pd.read_csv(tmp_path / "new.tsv", sep="\t").merge(
        pd.read_csv(tmp_path / "everyone.pheno.tsv", sep="\t")
    )
    assert len(predictions) == 500
    assert predictions["genetic"].corr(predictions["true_mixed"]) > 0.5
    (script,) = extract_code_blocks(page, "python")
    assert len([line for line in script.splitlines() if line]) <= 10
    (tmp_path / "study.py").write_text(script)
    assert "genetic" in run_command([sys.executable, "study.py"], tmp_path)


@pytest.mark.slow
def test_coming_from_page_commands_run(tmp_path):
    ooc.simulate_cohort(samples=300, variants=1000, out=tmp_path / "c")
    traits = "--pheno c.pheno.tsv --trait mixed --covar sex,age"
    ooc.fit(tmp_path / "c.bed", pheno=tmp_path / "c.pheno.tsv", trait="mixed", model="prs", out=tmp_path / "model")
    names = {"GENO": "c.bed", "TRAITS": traits, "FILE": "c.mixed.weights.tsv", "MODEL": "model"}
    commands = set(re.findall(r"\| `(ooc [^`]+)` \|", (ROOT / "docs/coming-from.md").read_text()))
    assert len(commands) > 10
    for index, command in enumerate(sorted(commands)):
        run_command(
            [*re.sub("|".join(names), lambda name: names[name[0]], command).split(), "--out", f"out{index}"], tmp_path
        )


def test_architecture_example_predictor_predicts(monkeypatch):
    scope = {}
    exec(extract_code_blocks(ROOT / "docs/architecture.md", "python")[0], scope)
    monkeypatch.setattr(registry, "Powers", scope["Powers"], raising=False)
    monkeypatch.setitem(registry.PREDICTORS, "powers", "ooc.predictors.registry:Powers")
    cohort = ooc.simulate_cohort(samples=600, variants=1000)
    result = ooc.cross_validate(cohort.genotypes, pheno=cohort.table, trait="sparse", model="powers", pcs=0)
    assert result.metrics["r"].item() > 0.4


@parametrize_pages
def test_documented_commands_parse(page):
    for block in extract_code_blocks(page, "sh"):
        for line in re.findall(r"^ooc [^|&;>\n]*", block.replace("\\\n", " "), re.MULTILINE):
            arguments = shlex.split(line, comments=True)[1:]
            assert parse_command_line(arguments)[0] is COMMANDS[arguments[0]]


@parametrize_pages
def test_links_resolve(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_indexes_list_every_command_model_and_page():
    commands_page = (ROOT / "docs/commands.md").read_text()
    assert not [name for name in [*COMMANDS, *registry.PREDICTORS] if f"`{name}" not in commands_page]
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()]
