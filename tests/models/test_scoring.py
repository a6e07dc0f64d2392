"""`score` against dense float64 sums and plink2."""

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.engine.memory.budget import MemoryBudget
from ooc.genotypes.store import reading
from tests.cohorts import simulate_cohort
from tests.formats.genotypes.helpers import run_plink2
from tests.models.helpers import (
    build_weights_table,
    impute_missing,
    isolate_sample,
    read_output_table,
    recode_variants,
    select_subset,
)

DENSE = simulate_cohort(70, 700, missing_rate=0.05)
WEIGHTS = np.random.default_rng(1).normal(0, 0.1, (700, 100))
FREQUENCY = np.random.default_rng(2).uniform(0.1, 0.9, 700)
FLOAT32 = {"rtol": 0, "atol": 2e-5}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reading, "_TARGET_STRIPE_BYTES", 1)  # so that there are several stripes


def build_wide_table(score_count):
    scores = pd.DataFrame(WEIGHTS[:, :score_count], columns=[f"SCORE{index + 1}" for index in range(score_count)])
    return pd.DataFrame({"ID": DENSE.variants["id"], "A1": np.where(np.arange(700) % 3, "G", "A")}).join(scores)


@pytest.mark.parametrize("dosages", [False, True])
def test_score_shares_a_pass_among_files_that_impute_differently(dosages, monkeypatch):
    dense = simulate_cohort(70, 700, missing_rate=0.05, dosages=dosages)
    partial_frequency = np.where(np.arange(700) % 2, FREQUENCY, np.nan)
    files = [
        build_weights_table(dense, WEIGHTS[:, 0], allelefrequency_effect=FREQUENCY),
        build_weights_table(dense, WEIGHTS[:, 1])[100:400],
        build_weights_table(
            dense, WEIGHTS[:, 2], allelefrequency_effect=partial_frequency, effect_allele="A", other_allele="G"
        ),
    ]
    genotypes = recode_variants(dense).open()
    reads = []
    read_stripe = reading.StoreReader.read_stripe
    monkeypatch.setattr(
        reading.StoreReader, "read_stripe", lambda *arguments: reads.append(arguments[1]) or read_stripe(*arguments)
    )
    actual = ooc.score(genotypes, weights=files, threads=1).scores
    ref_copies = 2 - dense.copies
    expected = [
        WEIGHTS[:, 0] @ impute_missing(dense.copies, 2 * FREQUENCY),
        WEIGHTS[100:400, 1] @ impute_missing(dense.copies)[100:400],
        WEIGHTS[:, 2]
        @ impute_missing(
            ref_copies, np.where(np.isnan(partial_frequency), np.nanmean(ref_copies, axis=1), 2 * partial_frequency)
        ),
    ]
    np.testing.assert_allclose(actual.filter(like="SCORE").T, expected, **FLOAT32)
    assert len(reads) == len(set(reads)) > 1


@pytest.mark.parametrize("count", [1, 100])
def test_score_matches_plink2_in_every_column(program, count):
    DENSE.write_bed("c")
    build_wide_table(count).to_csv("w.tsv", sep="\t", index=False)
    assert run_cli(["score", "c", "--weights", "w.tsv", "--out", "actual", "--threads", "1"]) == 0
    columns = ["--score-col-nums", f"3-{count + 2}" if count > 1 else "3"]
    run_plink2(program, "--bfile", "c", "--score", "w.tsv", 1, 2, "header", "cols=+scoresums,-phenos", *columns)
    actual = read_output_table("actual.sscore")
    expected = read_output_table("plink2.sscore")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-5, atol=2e-5)  # it prints six digits


def test_score_splits_columns_that_exceed_the_memory_budget(monkeypatch):
    expected = ooc.score(DENSE.open(), weights=build_wide_table(31), threads=1).scores
    batch_slices = [slice(0, 16), slice(16, 32), slice(32, 33)]
    monkeypatch.setattr(MemoryBudget, "split_into_batches", lambda *_: batch_slices)
    pd.testing.assert_frame_equal(
        ooc.score(DENSE.open(), weights=build_wide_table(31), threads=2).scores, expected, atol=2e-5
    )


@pytest.mark.parametrize("unseen", [".", "0"])
def test_score_gives_a_single_sample_its_batch_score(unseen):
    weights = build_weights_table(DENSE, WEIGHTS[:, 0], allelefrequency_effect=FREQUENCY)
    batch = ooc.score(DENSE.open(), weights=weights).scores
    single = ooc.score(isolate_sample(recode_variants(DENSE), 5, unseen).write_bed("one"), weights=weights).scores
    np.testing.assert_allclose(single["SCORE1_SUM"], batch["SCORE1_SUM"][5], **FLOAT32)


def test_score_reports_the_status_of_each_variant():
    weights = build_weights_table(select_subset(DENSE, variants=slice(12)), WEIGHTS[:12, 0])
    weights.loc[0, ["effect_allele", "other_allele"]] = "A", "G"
    weights.loc[1, ["effect_allele", "other_allele"]] = "C", "T"
    weights.loc[2, "effect_allele"] = "AT"
    weights.loc[3, "chr_position"] = 1
    weights.loc[4, "chr_name"] = "9"
    weights.to_csv("w.tsv", sep="\t", index=False)
    assert run_cli(["score", DENSE.write_bed("c"), "--weights", "w.tsv", "--out", "o"]) == 0
    record = read_output_table("o.variants.tsv")
    counts = read_output_table("o.scores.tsv").iloc[0]
    assert record["status"][1:6].tolist() == ["matched", "alleles_differ", "not_found", "chromosome_absent", "matched"]
    assert record[["swapped", "flipped"]][:2].to_numpy().tolist() == [[1, 0], [0, 1]]
    assert counts[["wanted", "matched", "swapped", "flipped"]].tolist() == [12, 9, 1, 1]
    copies = impute_missing(DENSE.copies[:12])
    copies[0] = 2 - copies[0]
    copies[2:5] = 0
    np.testing.assert_allclose(read_output_table("o.sscore")["SCORE1_SUM"], WEIGHTS[:12, 0] @ copies, **FLOAT32)


def test_score_without_weights_converts_nothing(tmp_path, capsys):
    assert run_cli(["score", DENSE.write_bed("c"), "--out", "o"]) == 2
    assert "--weights" in capsys.readouterr().err
    assert not list(tmp_path.glob(".ooc*"))
