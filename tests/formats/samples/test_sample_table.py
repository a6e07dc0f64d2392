"""Joining tables to samples, and reading their traits, covariates, labels and PCs."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from ooc.errors import InputError
from ooc.formats.samples.id_lists import read_sample_list, read_variant_list
from ooc.formats.samples.sample_table import read_sample_table
from ooc.formats.text import table_reader

SAMPLES = pd.DataFrame({"FID": ["f", "f", "g", "g"], "IID": ["012", "12", "c", "d"]})


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text to a file, with "; " as the line separator."""

    def write_file(text, name="t.txt"):
        (tmp_path / name).write_text(text.replace("; ", "\n") + "\n")
        return tmp_path / name

    return write_file


@pytest.fixture
def build_column_table(write_file):
    """Return a function that builds a table for `SAMPLES` whose column y has the given space-separated cells."""

    def build_column_table(cells):
        rows = (f"{iid} {cell}" for iid, cell in zip(SAMPLES["IID"], cells.split(), strict=True))
        return read_sample_table(write_file("IID y; " + "; ".join(rows)), SAMPLES)

    return build_column_table


def read_case(cases, case):
    samples = pd.read_csv(cases / "clean" / "cohort.fam", sep=r"\s+", header=None, dtype=str)
    return read_sample_table(cases / case / "pheno.tsv", samples.rename(columns={0: "FID", 1: "IID"}))


@pytest.mark.parametrize(
    "case", ["clean", "crlf", "pheno_plink_codes", "pheno_iid_only_shuffled", "pheno_sparse_trait"]
)
def test_read_sample_table_reads_each_case_like_the_clean_one(cases, case):
    table = read_case(cases, case)
    expected = pd.read_csv(cases / "clean" / "pheno.tsv", sep="\t")
    for trait, is_binary in (("height", False), ("disease", True)):
        assert_array_equal(table.read_trait(trait)[0], expected[trait])
        assert table.read_trait(trait)[1] == is_binary
    for covariate in ("sex", "age", "site"):
        assert list(table.read_covariate(covariate)) == list(expected[covariate])


def test_read_sample_table_rejects_conflicting_duplicate_rows(cases):
    with pytest.raises(InputError, match=r"lines 16 and 62.*S015"):
        read_case(cases, "pheno_duplicate_sample")


@pytest.mark.parametrize(
    "source",
    [
        "#fid Iid y; g c 3; f 012 1; h x text; g c 3.0",
        "y,Sample ID; 3,c; 1,012",
        "FID IID y; 0 c 3; 0 012 1",
        "tag y; c 3; 012 1",
        ",y; c,3; 012,1",
        '"y"; "c" 3; "012" 1',
        "g c 3; f 012 1",
        "c 3; 012 1",
        pd.DataFrame({"iid": ["c", "012"], "y": [3, 1]}),
        pd.DataFrame({"y": [3.0, 1.0]}, index=["c", "012"]),
        pd.DataFrame({"y": ["3", 1]}, index=[["g", "f"], ["c", "012"]]),
    ],
)
def test_read_sample_table_joins_every_id_layout(write_file, source):
    table = read_sample_table(write_file(source) if isinstance(source, str) else source, SAMPLES)
    (name,) = table.columns
    assert_array_equal(table.read_numbers(name), [1, nan, 3, nan])
    assert table.is_present.tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("text", "samples", "message"),
    [
        ("IID y; x 1", SAMPLES, "no sample in common.*'x'.*'012'"),
        ("FID IID y; c c 1", SAMPLES, "FID differs"),
        ("IID y; 0012 1", SAMPLES, "leading zeros"),
        ("IID y; c 1", SAMPLES.assign(IID=list("cxcy")), "several samples"),
        ("FID IID y; f c 1; g c 1", SAMPLES.assign(FID=""), "two families"),
        ("IID y; c 1; d tall", SAMPLES, "line 3: sample 'd'"),
        ("IID y1; c 1", SAMPLES, "Did you mean 'y1'"),
        ("IID y", SAMPLES, "no rows"),
    ],
)
def test_read_sample_table_rejects_invalid_tables(write_file, text, samples, message):
    with pytest.raises(InputError, match=message):
        read_sample_table(write_file(text), samples).read_numbers("y")


@pytest.mark.parametrize(
    ("cells", "kind", "expected", "expected_is_binary"),
    [
        ("0 1 NA 1", "auto", [0, 1, nan, 1], True),
        ("1 2 -9 2.0", "auto", [0, 1, nan, 1], True),
        ("1 2 0 2", "binary", [0, 1, nan, 1], True),
        ("control Case . case", "auto", [0, 1, nan, 1], True),
        ("1 2 0 2", "quantitative", [1, 2, 0, 2], False),
        ("-7.5 -9 0 2", "auto", [-7.5, nan, 0, 2], False),
    ],
)
def test_read_trait_infers_the_coding(build_column_table, cells, kind, expected, expected_is_binary):
    values, is_binary = build_column_table(cells).read_trait("y", kind)
    assert_array_equal(values, expected)
    assert is_binary == expected_is_binary


@pytest.mark.parametrize(
    ("cells", "kind", "message"),
    [
        ("0 1 2 1", "auto", "--trait-type"),
        ("0 1 3 1", "binary", "line 4"),
        ("-8.5 -9 0 2", "auto", "may mean missing"),
        ("NA NA . -9", "auto", "no genotyped sample"),
    ],
)
def test_read_trait_rejects_ambiguous_codings(build_column_table, cells, kind, message):
    with pytest.raises(InputError, match=message):
        build_column_table(cells).read_trait("y", kind)


def test_sample_table_reads_categorical_covariates_and_labels(build_column_table):
    assert list(build_column_table("b10 b9 -9 b9").read_covariate("y").codes) == [1, 0, -1, 0]
    assert list(build_column_table("10.0 9.0 NA 1.0").read_labels("y").categories) == ["1", "9", "10"]
    assert list(build_column_table("1E+01 9E+00 9 1").read_labels("y").codes) == [2, 1, 1, 0]
    assert list(build_column_table("caf\u00e9 cafe\u0301 a a").read_labels("y").codes) == [1, 1, 0, 0]
    for typo in ("40 41 4o 43", "40 unknown unknown 43"):
        with pytest.raises(InputError, match="not a finite number"):
            build_column_table(typo).read_covariate("y")
    frame = SAMPLES.assign(y=pd.Categorical([1, 2, 1, None]))
    assert list(read_sample_table(frame, SAMPLES).read_covariate("y").codes) == [0, 1, 0, -1]


def test_read_sample_table_rejects_an_unnamed_integer_index():
    with pytest.raises(InputError, match="no sample IDs"):
        read_sample_table(pd.DataFrame({"y": [1.5, 2.5]}, index=[3, 12]), SAMPLES)


def test_read_sample_table_loads_a_large_table_by_column(write_file, monkeypatch):
    monkeypatch.setattr(table_reader, "_MAX_SMALL_TABLE_BYTES", 0)
    table = read_sample_table(write_file("IID x y; c 1 2; d 3 4; d 3 5"), SAMPLES)
    assert_array_equal(table.read_numbers("x"), [nan, nan, 1, 3])
    with pytest.raises(InputError, match="twice"):
        table.read_numbers("y")


def test_read_sample_table_names_the_columns_of_headerless_plink_files(write_file):
    assert read_sample_table(write_file("f 12 0.1 0.2", "a.eigenvec"), SAMPLES).columns == ["PC1", "PC2"]
    assert read_sample_table(write_file("f 12 0 0 1 2.5", "a.fam"), SAMPLES).read_numbers("PHENO1")[1] == 2.5
    numbered = pd.DataFrame({"FID": "", "IID": ["1", "2", "3"]})
    assert_array_equal(read_sample_table(write_file("1 2; 2 1; 3 3"), numbered).read_numbers("PHENO1"), [2, 1, 3])


@pytest.mark.parametrize(
    "text", ["12; d", "#IID; 12; d; x", "f 12; g d", "FID,IID; f,12; g,d", "f 12 0 0 1 -9; g d 0 0 2 -9"]
)
def test_read_sample_list_accepts_every_layout(write_file, text):
    assert np.flatnonzero(read_sample_list(write_file(text), SAMPLES)).tolist() == [1, 3]


@pytest.mark.parametrize("text", ["a; c; .; x", "a c", "a b0; c", "SNP P; a 1; c 1", "1 a 0 5 A G; 1 c 0 6 A G"])
def test_read_variant_list_accepts_every_layout(write_file, text):
    variants = pd.DataFrame({"id": ["a", ".", "c", "d"]})
    assert read_variant_list(write_file(text), variants).tolist() == [True, False, True, False]


def test_list_readers_accept_empty_lists(write_file):
    assert not read_sample_list(write_file(""), SAMPLES).any()
    assert not read_sample_list(write_file("FID IID"), SAMPLES).any()
    assert not read_variant_list(write_file(""), pd.DataFrame({"id": ["a"]})).any()


def test_find_column_ignores_letter_case_unless_ambiguous(write_file):
    table = read_sample_table(write_file("IID HEIGHT bmi BMI; c 170.5 1 2"), SAMPLES)
    assert (table.read_trait("height")[0][2], table.read_covariate("BMI")[2]) == (170.5, 2)
    with pytest.raises(InputError, match="no column 'Bmi'"):
        table.read_numbers("Bmi")


def test_read_pcs_sorts_pcs_and_drops_other_columns(write_file):
    pcs = read_sample_table(write_file("IID SID PC10 PC2 PC1 note; c 1 0.3 0.2 0.1 checked"), SAMPLES).read_pcs()
    assert list(pcs.iloc[2].items()) == [("PC1", 0.1), ("PC2", 0.2), ("PC10", 0.3)]
    assert list(read_sample_table(write_file("IID C1 C2; c 0.1 0.2"), SAMPLES).read_pcs()) == ["C1", "C2"]


def test_read_covariate_rejects_an_empty_column(build_column_table):
    with pytest.raises(InputError, match="no genotyped sample has a value of y"):
        build_column_table("NA NA NA NA").read_covariate("y")


def build_twenty_row_table(cells, name="y"):
    """Build a table whose column `name` repeats the first two comma-separated `cells`, then lists them all."""
    cells = cells.split(",")
    frame = pd.DataFrame({"FID": "", "IID": [f"s{index}" for index in range(20)], name: (cells[:2] * 10 + cells)[-20:]})
    return read_sample_table(frame, frame[["FID", "IID"]])


@pytest.mark.parametrize("cells", ["170,180,-999", "170,180,-99", "40,70,999", "0,1,9", "1,2,99"])
def test_sample_table_rejects_missing_value_codes(cells):
    for read_column in (build_twenty_row_table(cells).read_trait, build_twenty_row_table(cells).read_covariate):
        with pytest.raises(InputError, match=rf"row 20.*= {cells.split(',')[2]}, which looks like a code"):
            read_column("y")


@pytest.mark.parametrize("cells", ["40,90,99", "0,1,2,9", "-200,50,-99"])
def test_read_trait_accepts_code_like_values_near_the_other_values(cells):
    assert build_twenty_row_table(cells).read_trait("y")[0][-1] == float(cells.split(",")[-1])


def test_read_covariate_treats_sex_0_as_missing_in_plink_coding():
    assert_array_equal(build_twenty_row_table("1,2,0", "Sex").read_covariate("Sex")[-3:], [1, 2, nan])
    assert_array_equal(build_twenty_row_table("0,1", "sex").read_covariate("sex")[-2:], [0, 1])
    assert build_twenty_row_table("1,2,0").read_covariate("y")[-1] == 0


@pytest.mark.parametrize("cells", ["N,Y,#NULL!", "F,T,NA"])
def test_read_trait_accepts_single_letter_case_labels(cells):
    assert_array_equal(build_twenty_row_table(cells).read_trait("y")[0][-3:], [0, 1, nan])


@pytest.mark.parametrize("typo", ["WEST", "west."])
def test_read_labels_rejects_variant_spellings_of_one_label(typo):
    with pytest.raises(InputError, match=f"has both (?=.*'west')(?=.*'{typo}')"):
        build_twenty_row_table(f"east,west,{typo}").read_labels("y")


def test_read_labels_merges_unicode_variants_but_not_signs():
    assert list(build_twenty_row_table("1,2,\N{FULLWIDTH DIGIT TWO}").read_labels("y").categories) == ["1", "2"]
    assert list(build_twenty_row_table("A+,A-").read_covariate("y").categories) == ["A+", "A-"]


@pytest.mark.parametrize("cells", ["1%,2%,3%,4%,5%", "60 kg,61 kg,62.5 kg,63 kg,64 kg"])
def test_read_covariate_rejects_numbers_with_a_unit(cells):
    with pytest.raises(InputError, match="numbers with a unit"):
        build_twenty_row_table(cells).read_covariate("y")


def test_join_rows_matches_fid_iid_sample_names(write_file):
    samples = pd.DataFrame({"FID": "", "IID": ["f_1", "g_1", "0_b"]})
    table = read_sample_table(write_file("FID IID y; g 1 5; 0 b 6; f 1 4"), samples)
    assert table.read_numbers("y").tolist() == [4, 5, 6]
    assert read_sample_list(write_file("FID IID; g 1"), samples).tolist() == [False, True, False]


def test_read_sample_table_selects_the_id_column_that_matches(write_file):
    assert_array_equal(
        read_sample_table(write_file("ID Sample y; 1 d 4; 2 c 3"), SAMPLES).read_numbers("y"), [nan, nan, 3, 4]
    )
    with pytest.raises(InputError, match="both ID and Sample"):
        read_sample_table(write_file("ID Sample y; c d 4; d c 3"), SAMPLES)


@pytest.mark.parametrize("written_id", ["1e+05", "100000.0"])
def test_read_sample_table_reports_ids_written_as_decimals(write_file, written_id):
    with pytest.raises(InputError, match="written as decimal numbers"):
        read_sample_table(write_file(f"IID y; {written_id} 1"), pd.DataFrame({"FID": "", "IID": ["100000"]}))
