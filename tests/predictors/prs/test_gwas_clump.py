"""Clumping of an external GWAS against plink's."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import ooc
from tests.external_gwas import OTHER_ROWS, compute_gwas, select_target, simulate_population
from tests.models.helpers import select_subset


@pytest.mark.parametrize("has_reference", [False, True])
def test_gwas_clump_saves_the_index_variants_of_plink_with_their_effects(program, tmp_path, has_reference):
    """plink's r2 is of estimated haplotypes. In inbred lines that is the r2 of genotypes."""
    population = select_subset(simulate_population(), slice(None))
    population.copies = 2.0 * (population.copies > np.median(population.copies, axis=1, keepdims=True).clip(0.5, 1.5))
    gwas = compute_gwas(population, OTHER_ROWS[200:])
    target = select_target(population)
    ld_cohort = select_subset(population, OTHER_ROWS[:200]) if has_reference else target
    ld_cohort.write_bed(tmp_path / "ld")
    gwas.rename(columns={"rsid": "SNP", "p_value": "P"}).to_csv(tmp_path / "p.tsv", sep="\t", index=False)
    flags = "--bfile ld --clump p.tsv --clump-p1 0.05 --clump-p2 1 --clump-r2 0.1 --clump-kb 250 --out c --threads 1"
    subprocess.run([program("plink1.9"), *flags.split()], cwd=tmp_path, check=True, capture_output=True)
    expected_ids = set(pd.read_csv(tmp_path / "c.clumped", sep=r"\s+")["SNP"])

    model = ooc.fit(
        target.open(),
        pheno=target.table,
        trait="y",
        pcs=0,
        model="clump",
        sumstats=gwas,
        ld_reference=tmp_path / "ld.bed" if has_reference else None,
        settings={"clump": {"r2": 0.1, "window_kb": 250, "thresholds": 0.05}},
        cache=tmp_path / "cache",
        threads=1,
    )
    assert set(model.variants["id"]) == expected_ids
    assert 10 < len(expected_ids) < (gwas["p_value"] <= 0.05).sum()
    ratios = model.weights[:, 0] / gwas.set_index("rsid")["beta"][model.variants["id"]]
    assert ratios.iloc[0] > 0
    np.testing.assert_allclose(ratios, ratios.iloc[0], rtol=1e-4)
