"""The shared cases of weights, tables and genotype formats, each of which must give its expected table or refusal."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

from ooc.cli.main import run_cli
from tests.conftest import SHARED_DIRECTORY

CASES_DIRECTORY = SHARED_DIRECTORY / "data" / "input_cases"


def list_cases():
    listings = [CASES_DIRECTORY / f"{name}.cases.tsv" for name in ("weights", "tables", "breeding")]
    tables = [pd.read_csv(path, sep="\t", dtype=str, quoting=3).fillna("") for path in listings if path.exists()]
    return [pytest.param(case, id=case.case) for table in tables for case in table.itertuples()] or [None]


def read_table(path):
    return pd.read_csv(path, sep="\t", dtype=str).rename(columns=lambda name: name.lstrip("#"))


def assert_has_expected_values(actual, expected):
    key = expected.columns[0]
    actual = actual.set_index(key).loc[expected[key]]
    for column in expected.columns[1:]:
        np.testing.assert_allclose(
            actual[column].astype(float), expected[column].astype(float), rtol=1e-3, atol=1e-4, err_msg=column
        )


@pytest.mark.parametrize("case", list_cases())
def test_command_gives_the_expected_table_or_refusal(case, cases, tmp_path, monkeypatch, capsys):
    for path in [*(cases / "clean").iterdir(), *(CASES_DIRECTORY / case.case).iterdir()]:
        shutil.copyfile(path, tmp_path / path.name)
    monkeypatch.chdir(tmp_path)
    *setup_commands, last_command = case.commands.split(" && ")
    for command in setup_commands:
        assert run_cli(shlex.split(command)) == 0
    capsys.readouterr()
    status = run_cli(shlex.split(last_command))
    error = " ".join(capsys.readouterr().err.partition("Error: ")[2].split())
    if status == 2 and case.refusal:
        assert re.search(case.refusal, error, re.IGNORECASE), error
    else:
        assert status == 0, error
        assert case.output, "only a refusal passes"
        assert_has_expected_values(read_table(case.output), read_table("expected.tsv"))
