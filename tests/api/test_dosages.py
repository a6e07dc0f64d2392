"""Every command uses a VCF's dosages (DS) unrounded, and ignores its calls (GT)."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from tests.cohorts import simulate_cohort, standardize_copies
from tests.formats.genotypes.helpers import format_vcf
from tests.models.helpers import read_output_table

DENSE = simulate_cohort(80, 60, missing_rate=0, dosages=True)
Z = standardize_copies(DENSE.copies)
TRAIT_FLAGS = "--pheno p.tsv --trait y"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = [[f"0/1:{copies}" for copies in row] for row in DENSE.copies]
    Path("c.vcf").write_bytes(format_vcf([("1", "G", "GT:DS", row) for row in cells]))
    DENSE.table.assign(IID=[f"s{index}" for index in range(80)]).to_csv("p.tsv", sep="\t", index=False)


def run_command(command_line):
    assert run_cli([*command_line.split(), "--threads", "1"]) == 0


def test_qc_of_a_store_uses_dosages():
    run_command("convert c.vcf --out store")
    run_command("qc store --out o")
    np.testing.assert_allclose(
        read_output_table("o.variants.tsv")["alt_freq"], DENSE.copies.mean(axis=1) / 2, atol=1e-6
    )


def test_prune_uses_dosages():
    run_command("prune c.vcf --no-qc --r2 0.1 --out o")
    retained_indices = [int(name[1:]) - 1 for name in Path("o.prune.in").read_text().split()]
    assert 10 < len(retained_indices) < 60
    assert np.triu(np.corrcoef(DENSE.copies[retained_indices]) ** 2, 1).max() <= 0.1


def test_pca_uses_dosages():
    run_command("pca c.vcf --no-qc --no-prune --pcs 1 --out o")
    assert abs(read_output_table("o.eigenvec")["PC1"] @ np.linalg.svd(Z)[0][:, 0]) > 0.9999


def test_grm_uses_dosages():
    run_command("grm c.vcf --no-qc --out o")
    np.testing.assert_allclose(np.fromfile("o.grm.bin", "<f4"), (Z @ Z.T / 60)[np.tril_indices(80)], atol=1e-5)


def test_gwas_uses_dosages():
    run_command(f"gwas c.vcf --no-qc --pcs 0 {TRAIT_FLAGS} --out o")
    expected = [np.polyfit(row, DENSE.table["y"], 1)[0] for row in DENSE.copies]
    np.testing.assert_allclose(read_output_table("o.y.glm.linear")["BETA"], expected, atol=1e-5)


def test_fit_and_predict_use_dosages():
    run_command(f"fit c.vcf --no-qc {TRAIT_FLAGS} --model gblup --set gblup.h2=0.5 --pcs 0 --folds 3 --out m")
    run_command("predict m c.vcf --out o.tsv")
    kinship = Z @ Z.T / 60
    genetic = read_output_table("o.tsv")["genetic"]
    blup = kinship @ np.linalg.solve(kinship + np.eye(80), DENSE.table["y"] - DENSE.table["y"].mean())
    assert genetic.corr(pd.Series(blup)) > 0.9999
    np.testing.assert_allclose(
        genetic, ooc.load_model("m").weights[:, 0] @ (DENSE.copies.T - DENSE.copies.mean(axis=1)).T, atol=1e-5
    )
