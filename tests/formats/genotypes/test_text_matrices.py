"""Genotype matrices as other programs write them, against the array that they were written from."""

import gc
import gzip
import pickle
import subprocess

import numpy as np
import pandas as pd
import pytest

from ooc.errors import InputError
from ooc.formats.genotypes.arrays import open_array
from ooc.formats.genotypes.detect import open_genotype_files
from ooc.formats.genotypes.matrix import cell_scan
from ooc.formats.genotypes.read_hints import ExpectedIds, ReadHints
from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.encoding.packing import unpack_dosages

SAMPLE_IDS = [f"k{index:02}" for index in range(30)]
MARKER_IDS = [f"w{index}" for index in range(80)]
ALLELES = [("A", "G"), ("C", "T"), ("G", "T"), ("C", "A")] * 20  # REF, ALT
HAPMAP_HEADINGS = "rs# alleles chrom pos strand assembly# center protLSID assayLSID panelLSID QCcode".split()  # noqa: SIM905


def draw_copies(ploidy=2):
    """Return copies of ALT as a DataFrame (samples, markers), with NaN for missing calls."""
    rng = np.random.default_rng(1)
    copies = rng.binomial(ploidy, rng.uniform(0.15, 0.85, 80), (30, 80)).astype(float)
    copies[rng.random(copies.shape) < 0.03] = np.nan
    return pd.DataFrame(copies, SAMPLE_IDS, MARKER_IDS)


COPIES = draw_copies()
COUNTS = COPIES.astype("Int64")


def read_copies(file):
    """Return the copies (samples, variants) of `file`, read in two ranges by a pickled reader."""
    read_rows = pickle.loads(pickle.dumps(file.read_rows))
    chunks = [read_rows(0, 1), read_rows(1, len(file.variants))]
    dosages = np.vstack([unpack_dosages(rows, len(file.samples)) if rows.itemsize == 1 else rows for rows in chunks])
    return np.where(dosages == DOSAGE_MISSING, np.nan, dosages / DOSAGE_ONE * file.ploidy / 2).T


def open_text_file(directory, text, name="g.csv", **hints):
    (directory / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return open_genotype_files([str(directory / name)], hints=ReadHints(**hints))


def format_calls(separator="", missing="NN", copies=COPIES, ploidy=2):
    """Return `copies` as calls of named alleles."""
    calls = {
        marker: [
            missing if np.isnan(count) else separator.join(ref * int(ploidy - count) + alt * int(count))
            for count in copies[marker]
        ]
        for marker, (ref, alt) in zip(MARKER_IDS, ALLELES, strict=True)
    }
    return pd.DataFrame(calls, SAMPLE_IDS)


def format_hapmap(calls):
    rows = [
        [marker, "/".join(ALLELES[index]), 1, index + 1, "+", *["NA"] * 6, *calls[marker]]
        for index, marker in enumerate(MARKER_IDS)
    ]
    return pd.DataFrame(rows, columns=[*HAPMAP_HEADINGS, *SAMPLE_IDS]).to_csv(sep="\t", index=False)


def assert_counts_alt(file, expected=COPIES):
    """Assert that `file` has the genotypes `expected`, whichever allele it counts."""
    is_alt = (file.variants["alt"] == [alt for _, alt in ALLELES]).to_numpy()
    assert (file.variants["alt"][~is_alt] == np.array(ALLELES)[~is_alt, 0]).all()
    copies = read_copies(file)
    np.testing.assert_array_equal(np.where(is_alt, copies, file.ploidy - copies), expected)
    assert file.variants["id"].tolist() == MARKER_IDS
    assert file.samples["IID"].tolist() == SAMPLE_IDS


NUMERIC_FORMATTERS = {
    "pandas": lambda table: table.astype(float).to_csv(),
    "write_csv": lambda table: table.to_csv(na_rep="NA", quoting=2),
    "write_table": lambda table: table.to_csv(sep=" ", na_rep="NA", index_label=False, quoting=2),
    "row_numbers": lambda table: table.reset_index(names="accn").to_csv(),
    "rrblup": lambda table: (table - 1).to_csv(sep="\t", na_rep="NA", index_label="ID"),
    "minus_one_missing": lambda table: table.to_csv(na_rep="-1"),
    "nine_missing": lambda table: table.to_csv(sep=" ", na_rep="9", index_label="ID").replace(" ", "  "),
    "excel": lambda table: (
        "\ufeffTrial 7;;\r\n\r\n" + table.astype(float).to_csv(sep=";", decimal=",").replace("\n", ";\r\n") + ";;;\r\n"
    ),
    "vcf_calls": lambda table: table.astype(float).replace({0: "0/0", 1: "0|1", 2: "1/1"}).to_csv(na_rep="./."),
}


@pytest.mark.parametrize("has_marker_rows", [False, True])
@pytest.mark.parametrize("form", NUMERIC_FORMATTERS)
def test_open_genotype_files_reads_numeric_matrices_in_either_orientation(tmp_path, form, has_marker_rows):
    file = open_text_file(tmp_path, NUMERIC_FORMATTERS[form](COUNTS.T if has_marker_rows else COUNTS))
    assert file.samples["IID"].tolist() == SAMPLE_IDS
    assert file.variants["id"].tolist() == MARKER_IDS
    np.testing.assert_array_equal(read_copies(file), COPIES)


@pytest.mark.parametrize("has_marker_rows", [False, True])
def test_open_genotype_files_streams_dosages_through_a_temporary_file(tmp_path, monkeypatch, has_marker_rows):
    monkeypatch.setattr(cell_scan, "_CHUNK_CHARACTER_COUNT", 700)
    monkeypatch.setattr(cell_scan, "_TILE_BYTES", 1000)
    dosages = COPIES.copy()
    dosages.iloc[20:, 40:] *= np.random.default_rng(2).uniform(0.9, 1, (10, 40))
    dosages.iloc[-1, -1] = 2.5e-7
    text = (dosages.T if has_marker_rows else dosages).to_csv(float_format="%.8g")
    file = open_text_file(tmp_path, text, "g.csv.gz", temporary_directory=str(tmp_path / "cache"))
    np.testing.assert_allclose(read_copies(file), dosages, atol=1.4e-4)  # steps of 1/5000, then of 1/16384
    del file
    gc.collect()
    assert not list((tmp_path / "cache").iterdir())


def test_open_genotype_files_reads_workbooks_tassel_and_maps(tmp_path):
    COUNTS.to_excel(tmp_path / "g.xlsx")
    mapped = COUNTS.T.reset_index(names="marker")
    mapped.insert(1, "chrom", 1)
    mapped.insert(2, "position", np.arange(80) / 4)
    files = [
        open_genotype_files([str(tmp_path / "g.xlsx")]),
        open_text_file(tmp_path, "<Numeric>\n" + COUNTS.to_csv(sep="\t", na_rep="NA", index_label="<Marker>")),
        open_text_file(tmp_path, mapped.to_csv(index=False)),
    ]
    for file in files:
        np.testing.assert_array_equal(read_copies(file), COPIES)
    assert files[2].variants["pos"][:2].tolist() == [0, 250_000]


IUPAC_CODES = {"AG": "R", "CT": "Y", "GT": "K", "CA": "M"} | {base * 2: base for base in "ACGTN"}


@pytest.mark.parametrize(
    "text",
    [
        format_hapmap(format_calls()),
        format_hapmap(format_calls().replace(IUPAC_CODES)),
        format_hapmap(format_calls()).replace("A/G", "T/C").replace("C/T", "NA"),
        format_calls("/", "-/-").to_csv(),
        format_calls(missing="--").T.to_csv(sep="\t"),
    ],
    ids=["hapmap", "iupac", "other_strand", "sample_rows", "marker_rows"],
)
def test_open_genotype_files_counts_named_alleles(tmp_path, text):
    assert_counts_alt(open_text_file(tmp_path, text, "g.txt"))


def test_open_genotype_files_splits_hapmap_sites_and_reads_indels(tmp_path):
    rows = ["a A/G/T 1 1 A G W N", "b +/- 1 2 + - 0 N", "c C 1 3 C C - C"]
    file = open_text_file(tmp_path, "\n".join(["rs# alleles chrom pos s1 s2 s3 s4", *rows]))
    assert (file.variants["ref"] + file.variants["alt"]).tolist() == ["AG", "AT", "+-", "C."]
    expected = [[0, 2, 0, np.nan], [0, 0, 1, np.nan], [0, 2, 1, np.nan], [0, 0, np.nan, 0]]
    np.testing.assert_array_equal(read_copies(file).T, expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("plink1.9", "--recode tab"),
        ("plink1.9", "--recode compound-genotypes"),
        ("plink1.9", "--recode AD"),
        ("plink2", "--export A include-alt"),
        ("plink2", "--export Av"),
    ],
)
def test_open_genotype_files_reads_plink_exports(tmp_path, program, name, arguments):
    (tmp_path / "g.map").write_text("".join(f"1 {marker} 0 {index + 1}\n" for index, marker in enumerate(MARKER_IDS)))
    rows = [f"f {sample} 0 0 2 -9 {' '.join(calls)}\n" for sample, calls in format_calls(" ", "0 0").iterrows()]
    ped_file = open_text_file(tmp_path, "".join(rows), "g.ped")
    assert_counts_alt(ped_file)
    assert (ped_file.samples["sex"] == 2).all()
    command = [
        program(name),
        "--ped",
        "g.ped",
        "--map",
        "g.map",
        *arguments.split(),
        "--threads",
        "1",
        "--memory",
        "700",
    ]
    subprocess.run([*command, "--out", "out"], cwd=tmp_path, check=True, capture_output=True)
    (path,) = (path for path in tmp_path.glob("out.*") if path.suffix in (".ped", ".raw", ".traw"))
    assert_counts_alt(open_genotype_files([str(path)]))


@pytest.mark.parametrize("cell_format", ["{:.0f}", "{:.2f}"])
def test_open_genotype_files_reads_blupf90(tmp_path, cell_format):
    rows = [
        f"{7**index % 1009:>6} {''.join(map(cell_format.format, row))}\n"
        for index, row in enumerate(COPIES.fillna(5).to_numpy())
    ]
    file = open_text_file(tmp_path, "".join(rows), "snp.dat")
    assert file.samples["IID"][:3].tolist() == ["1", "7", "49"]
    np.testing.assert_array_equal(read_copies(file), COPIES)


@pytest.mark.parametrize("rows_per_marker", [1, 2])
def test_open_genotype_files_reads_dart_reports(tmp_path, rows_per_marker):
    lines = ["*,*,*,*,*," + ",".join(["plate1"] * 30), "AlleleID,CloneID,SNP,CallRate,RepAvg," + ",".join(SAMPLE_IDS)]
    for marker, (ref, alt) in zip(MARKER_IDS, ALLELES, strict=True):
        row_codings = [(f"5:{ref}>{alt}", "021")] if rows_per_marker == 1 else [("", "110"), (f"5:{ref}>{alt}", "011")]
        for snp, codes in row_codings:
            cells = ["-" if np.isnan(count) else codes[int(count)] for count in COPIES[marker]]
            lines.append(",".join([marker, "1001", snp, "0.97", "1", *cells]))
    assert_counts_alt(open_text_file(tmp_path, "\n".join(lines)))


def test_open_genotype_files_reads_polyploids(tmp_path):
    copies = draw_copies(4)
    for table in (copies, copies - 2, copies / 2 - 1):
        np.testing.assert_array_equal(read_copies(open_text_file(tmp_path, table.to_csv(), ploidy=4)), copies)
    assert_counts_alt(
        open_text_file(tmp_path, format_hapmap(format_calls(missing="NNNN", copies=copies, ploidy=4))), copies
    )
    with pytest.raises(InputError, match=r"a genotype is 4.*--ploidy 4"):
        open_text_file(tmp_path, copies.to_csv())
    with pytest.raises(InputError, match="no genotype above 2, but --ploidy 4"):
        open_text_file(tmp_path, COPIES.to_csv(), ploidy=4)


def test_open_genotype_files_resolves_an_ambiguous_orientation_by_heading_or_ids(tmp_path):
    table = pd.DataFrame(np.random.default_rng(3).binomial(2, 0.5, (30, 80)), SAMPLE_IDS, MARKER_IDS)
    with pytest.raises(InputError, match=r"orientation is ambiguous.*'sample' or 'marker'"):
        open_text_file(tmp_path, table.to_csv())
    assert len(open_text_file(tmp_path, table.to_csv(index_label="marker")).samples) == 80
    assert len(open_text_file(tmp_path, table.to_csv(index_label="Taxa")).samples) == 30
    assert (
        len(open_text_file(tmp_path, table.T.to_csv(), get_expected_ids=lambda: ExpectedIds(SAMPLE_IDS)).samples) == 30
    )


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ("z," + "0," * 78 + "1", "line 32: 79 genotype cells where 80"),
        ("z," + "0," * 80 + "1", "line 32: more than the 80"),
        ("z,0,het" + ",0" * 78, "line 32, column 3: 'het' is not a genotype"),
        ("z,0,165.1" + ",0" * 78, "line 32, column 3: '165.1' is not a genotype"),
        ("k00" + ",0" * 80, "samples 1 and 31 are both named 'k00'"),
    ],
)
def test_open_genotype_files_locates_a_bad_row(tmp_path, last_line, message):
    with pytest.raises(InputError, match=message):
        open_text_file(tmp_path, COUNTS.to_csv() + last_line)


def test_open_array_tells_centered_coding_from_missing_calls():
    for array in (COPIES.T - 1, COPIES.T.fillna(-1), COPIES.T.fillna(-1).to_numpy(np.int8), (COUNTS - 1).T):
        np.testing.assert_array_equal(read_copies(open_array(array)), COPIES)
    rare_counts = np.random.default_rng(4).choice([-1, 0, 1], (80, 30), p=[0.02, 0.9, 0.08])
    np.testing.assert_array_equal(
        read_copies(open_array(rare_counts)).T, np.where(rare_counts < 0, np.nan, rare_counts)
    )


def test_open_array_reads_mostly_heterozygous_centered_calls_without_missing_calls():
    hybrids = np.random.default_rng(4).choice([-1, 0, 1], (200, 100), p=[0.1, 0.8, 0.1])
    np.testing.assert_array_equal(read_copies(open_array(hybrids)).T, hybrids + 1)


def test_open_genotype_files_reads_haploid_codings(tmp_path):
    copies = draw_copies(1).rename_axis("sample")
    for table in (copies, copies.fillna(-1), 2 * copies - 1):
        np.testing.assert_array_equal(read_copies(open_text_file(tmp_path, table.to_csv(), ploidy=1)), copies)


def test_open_genotype_files_needs_the_ploidy_of_centered_polyploids(tmp_path):
    copies = draw_copies(4)
    text = (copies - 2).to_csv()
    with pytest.raises(InputError, match=r"both -1 and -2.*--ploidy N"):
        open_text_file(tmp_path, text)
    np.testing.assert_array_equal(read_copies(open_text_file(tmp_path, text, fallback_ploidy=4)), copies)


@pytest.mark.parametrize(
    ("heading", "values", "has_marker_rows"),
    [("MAF", [0.5, 0], True), ("p_alt", [0.31, 0.4], True), ("generation", [1, 2], False), ("bv", [-0.2, 1.4], False)],
)
def test_open_genotype_files_skips_a_leading_column_in_the_range_of_genotypes(
    tmp_path, heading, values, has_marker_rows
):
    table = COUNTS.T.copy() if has_marker_rows else COUNTS.copy()
    table.insert(0, heading, np.resize(values, len(table)))
    np.testing.assert_array_equal(read_copies(open_text_file(tmp_path, table.to_csv())), COPIES)


def test_open_genotype_files_reads_commas_when_every_id_has_a_semicolon(tmp_path):
    file = open_text_file(tmp_path, COUNTS.add_prefix("rs1;").T.to_csv())
    assert file.variants["id"][0] == "rs1;w0"
    np.testing.assert_array_equal(read_copies(file), COPIES)


def test_open_genotype_files_orients_calls_of_a_and_b_by_their_frequencies(tmp_path):
    calls = COPIES.replace({0: "AA", 1: "AB", 2: "BB"})
    for table in (calls, calls.T):
        assert open_text_file(tmp_path, table.to_csv()).samples["IID"].tolist() == SAMPLE_IDS
