"""Reading weights and GWAS results in each supported layout."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from ooc.errors import InputError
from ooc.formats.weights.reading import read_weights
from ooc.formats.writers.weight_export import write_pgs_catalog

PGS_HEADER = "rsID effect_allele effect_weight"
SSF_HEADER = "chromosome base_pair_location effect_allele other_allele beta standard_error p_value"
GLM_HEADER = "#CHROM POS ID REF ALT A1 TEST BETA"


@pytest.fixture
def parse_weights(tmp_path):
    """Return a function that reads weights from text with "; " between lines and a space between cells."""

    def parse_weights(text, **options):
        (tmp_path / "w.txt").write_text(text.replace("; ", "\n").replace(" ", "\t") + "\n")
        return read_weights(tmp_path / "w.txt", **options)

    return parse_weights


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        ("rs1 A 0.5", "0 0 rs1 A ."),
        ("rs1 a g 0.5", "0 0 rs1 A G"),
        ("1 rs1 7 A G 0.5", "1 7 rs1 A G"),
        ("SNP A1 mine; rs1 A 0,5", "0 0 rs1 A ."),
        (
            f"{GLM_HEADER}; 1 7 rs1 A G A ADD 0.5; 1 7 rs1 A G A age 9; {GLM_HEADER}; 1 8 rs2 A G A ADD NA",
            "1 7 rs1 A G",
        ),
        (f"{GLM_HEADER}; 1 7 rs1 A C,G G ADD 0.5", "1 7 rs1 G A"),
        ("CHR POS MarkerID Allele1 Allele2 AF_Allele2 BETA; 1 7 rs1 G A 0.1 0.5", "1 7 rs1 A G"),
        ("CHR POS MarkerID Allele1 Allele2 AC_Allele2 BETA; 1 7 rs1 G A 12 0.5", "1 7 rs1 A G"),
        ("SNP CHR BP GENPOS ALLELE1 ALLELE0 BETA; rs1 1 7 0.01 A G 0.5", "1 7 rs1 A G"),
        ("chr rs ps n_miss allele1 allele0 af beta; 1 rs1 7 0 A G 0.1 0.5", "1 7 rs1 A G"),
        ("chr pos a0 a1 beta; 1 7 G A 0.5", "1 7 . A G"),
        ("Predictor A1 A2 Centre Effect; rs1 A G 0.4 0.5", "0 0 rs1 A G"),
        ("SNP A1 ln(OR) P; rs1 A 0.5 0.1", "0 0 rs1 A ."),
        (f"{PGS_HEADER} effect_type accession; rs1 A 0.5 additive PGS1", "0 0 rs1 A ."),
        ("rs0 A NA ; rs1 A 0.5 ", "0 0 rs1 A ."),
        (f"{SSF_HEADER}; 25 7 A G 0.5 #NA #NA", "MT 7 . A G"),
        (
            f"{PGS_HEADER} chr_name chr_position hm_chr hm_pos hm_inferOtherAllele; rs1 A 0.5 1 7   C/G",
            "0 0 rs1 A .",
        ),
        (f"{PGS_HEADER} is_dominant; rs1 A 0.5 False", "0 0 rs1 A ."),
    ],
)
def test_read_weights_reads_every_layout(parse_weights, text, variant):
    weights = parse_weights(text)
    assert weights.variants.iloc[:, :5].astype(str).to_numpy().tolist() == [variant.split()]
    assert weights.values.tolist() == [[0.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID A1 OR; rs1 A 1.1; rs2 A 0", "line 3: OR = 0"),
        (f"{PGS_HEADER}; rs1 A big", "line 2: effect_weight = 'big'"),
        (f"{PGS_HEADER} is_recessive is_dominant; rs1 A 0.1 False True; rs2 A 0.1 TRUE TRUE", "line 3.*both dominant"),
        (f"{PGS_HEADER} allelefrequency_effect; rs1 A 0.1 35", "between 0 and 1"),
        (f"{SSF_HEADER.replace('beta', 'z-score')}; 1 7 A G 2 0.1 0.1", "z-score"),
        (f"{SSF_HEADER}; 1 7.5 A G 2 0.1 0.1", "whole number"),
        (f"{GLM_HEADER}; 1 7 rs1 A G A DOM 0.5", "only DOM"),
        ("ID REF ALT BETA; rs1 A G 0.5", "which allele"),
        ("rs1 A 0.1 0.2 0.3", "no header"),
        ("MarkerName Allele1 Allele2 Weight Zscore P-value; rs1 a g 5000.00 1.2 0.2", "z-score"),
        (f"{PGS_HEADER} effect_type; rs1 A 0.1 additive; rs2 A 0.1 overdominant", "line 3.*effect_type"),
        (f"{PGS_HEADER} accession; rs1 A 0.1 PGS1; rs2 A 0.1 PGS2", "2 scores one below the other"),
        ("SNP A1 MAF mine; rs1 A 0.3 0.5", "MAF does not look like weights"),
        ("SNP A1 pos_hg19 mine; rs1 A 7000 0.5", "pos_hg19 does not look like weights"),
        (PGS_HEADER, "no usable weights"),
    ],
)
def test_read_weights_rejects_invalid_files(parse_weights, text, message):
    with pytest.raises(InputError, match=f"w.txt.*{message}"):
        parse_weights(text)


def test_read_weights_applies_the_declared_scale(parse_weights):
    text = f"{PGS_HEADER}; rs1 A 1.1; rs2 A 0.9; rs3 A 1.2"
    values = np.array([[1.1], [0.9], [1.2]])
    np.testing.assert_allclose(parse_weights(text, scale="ratio").values, np.log(values))
    np.testing.assert_allclose(parse_weights(text, scale="beta").values, values)
    np.testing.assert_allclose(parse_weights(f"#weight_type=OR; {text}").values, np.log(values))
    assert parse_weights(f"#weight_type=OR; {PGS_HEADER}; rs1 A 0.1; rs2 A 0.2; rs3 A 0.3").values[0] == 0.1
    assert parse_weights(f"{PGS_HEADER}; rs1 A 1; rs2 A 1; rs3 A 1").values.sum() == 3
    np.testing.assert_allclose(
        parse_weights(f"#weight_type=OR; {PGS_HEADER}; rs1 A 2.5; rs2 A 1.5").values[:, 0], np.log([2.5, 1.5])
    )


def test_read_weights_uses_ratios_if_the_beta_column_is_empty(parse_weights):
    assert parse_weights(f"{SSF_HEADER} odds_ratio; 1 7 A G NA NA 0.1 2").values.tolist() == [[np.log(2)]]


def test_read_weights_preserves_p_values_that_underflow(parse_weights):
    weights = parse_weights(f"{SSF_HEADER}; 1 1 A G 0.1 0.1 0.01; 1 2 A G 0.1 0.1 2e-400; 1 3 A G -5 0.1 0")
    expected = [-2, np.log10(2) - 400, (np.log(2) + norm.logsf(50)) / np.log(10)]
    np.testing.assert_allclose(weights.variants["log10_p"], expected)


def test_read_weights_reads_the_metadata_sidecar_file(parse_weights, tmp_path):
    (tmp_path / "w.txt-meta.yaml").write_text("genome_assembly: GRCh37\ncoordinate_system: 0-based\n")
    weights = parse_weights(f"{SSF_HEADER}; 1 7 A G 0.1 0.1 0.01")
    assert (weights.build, weights.variants["pos"][0]) == ("GRCh37", 8)


def test_read_weights_reads_several_score_columns(parse_weights):
    text = "ID A1 one two; rs1 A 0.1 NA; rs2 C -0.3 0.4"
    assert (parse_weights(text).score_names, parse_weights(text).values.tolist()) == (
        ["one", "two"],
        [[0.1, 0], [-0.3, 0.4]],
    )
    assert parse_weights(text, columns=["two"]).values.tolist() == [[0.4]]


def test_read_weights_keeps_a_score_named_like_a_frequency(parse_weights):
    assert parse_weights("ID A1 CAD AF; rs1 A 0.1 0.2; rs2 C -0.3 -0.4").score_names == ["CAD", "AF"]


def test_write_pgs_catalog_round_trip(tmp_path):
    variants = pd.DataFrame(
        {"chrom": ["1", "1", "X"], "pos": [5, 5, -9], "id": [".", ".", "007"], "effect": "A", "other": "G"}
    ).assign(frequency=[0.25, 0.25, np.nan])
    path = tmp_path / "score.txt.gz"
    write_pgs_catalog(path, variants, np.array([1, 2, -1e-60]), name="a\nb", trait="height", build="GRCh38")
    weights = read_weights(path)
    assert weights.values.tolist() == [[3], [-1e-60]]
    assert weights.build == "GRCh38"
    assert {"#variants_number=2", "#pgs_name=a b"} <= set(gzip.decompress(path.read_bytes()).decode().splitlines())
    assert weights.variants[["pos", "id"]].to_numpy().tolist() == [[5, "."], [0, "007"]]
    np.testing.assert_array_equal(weights.variants["frequency"], [0.25, np.nan])
