"""Workbooks, Parquet, and damaged files."""

import gzip
import random
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from ooc.errors import InputError
from ooc.formats.samples.id_lists import read_removal_list, read_variant_list
from ooc.formats.samples.sample_table import read_sample_table

SAMPLES = pd.DataFrame({"FID": "", "IID": ["012", "12", "c", "d"]})
FRAME = pd.DataFrame({"IID": ["d", "12", "012"], "y": [1.234, nan, -2e-7], "site": ["a b", "x\ny", None]})


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    "write",
    [
        lambda path: FRAME.to_parquet(path),
        lambda path: FRAME.set_index("IID").to_parquet(path),
        lambda path: FRAME.set_index("IID").rename_axis(None).to_parquet(path),
        lambda path: FRAME.set_axis([7, 3, 5]).assign(nested=[[1], [], [2]]).to_parquet(path),
        lambda path: FRAME.to_excel(path, index=False),
        lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
    ],
)
def test_read_sample_table_reads_parquet_and_workbooks(tmp_path, write):
    write(tmp_path / "t.xlsx")  # the content decides the format
    table = read_sample_table(tmp_path / "t.xlsx", SAMPLES)
    assert_array_equal(table.read_trait("y")[0], [-2e-7, nan, nan, 1.234])
    assert table.read_covariate("site").codes.tolist() == [-1, 1, -1, 0]
    assert read_removal_list(tmp_path / "t.xlsx", SAMPLES).tolist() == [True, True, False, True]


def test_read_sample_table_keeps_parquet_categories_and_integer_ids(tmp_path):
    pd.DataFrame({"IID": [12.0], "batch": pd.Categorical(["3"])}).to_parquet(tmp_path / "t.parquet")
    assert read_sample_table(tmp_path / "t.parquet", SAMPLES).read_covariate("batch").codes.tolist() == [-1, 0, -1, -1]


def test_read_sample_table_selects_a_sheet_only_if_one_has_sample_ids(tmp_path):
    data = [["Wave 2"], [], ["IID", "y"], [12, 1.5], ["c", "tall"]]
    dictionary = [["column", "meaning"], ["IID", "sample"], ["y", "height"]]
    table = read_sample_table(write_workbook(tmp_path / "t.xlsx", {"notes": dictionary, "data": data}), SAMPLES)
    with pytest.raises(InputError, match="line 5: sample 'c'"):
        table.read_numbers("y")
    with pytest.raises(InputError, match=r"several sheets.*'2020', '2021'"):
        read_sample_table(write_workbook(tmp_path / "t.xlsx", {"2020": data, "2021": data}), SAMPLES)


def test_read_variant_list_reads_workbooks_and_parquet(tmp_path):
    pd.DataFrame({"SNP": ["b"]}).to_parquet(tmp_path / "t.parquet")
    for path in (tmp_path / "t.parquet", write_workbook(tmp_path / "t.xlsx", {"list": [["b"]]})):
        assert read_variant_list(path, pd.DataFrame({"id": ["a", "b"]})).tolist() == [False, True]


def test_read_sample_table_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "t.tsv").write_text("IID\ty\nc\t1.5\n")
    (tmp_path / "empty.txt").touch()
    assert read_sample_table("~/t.tsv", SAMPLES).read_numbers("y")[2] == 1.5
    assert not read_removal_list("~/empty.txt", SAMPLES).any()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_read_sample_table_rejects_other_encodings_with_a_conversion_hint(tmp_path, encoding):
    (tmp_path / "t.tsv").write_text("IID\tsite\nc\tZürich\n", encoding=encoding)
    with pytest.raises(InputError, match=r"t.tsv.*not UTF-8.*CSV UTF-8.*iconv"):
        read_sample_table(tmp_path / "t.tsv", SAMPLES)


@pytest.mark.parametrize(
    "text",
    [
        'IID\ty\tnote\n012\t1\t"\n12\t2\tx\nc\t3\t"\n',
        'IID,note,y\n012,",1\n12,",2\n',
        'IID,y,note\n012,1,"tall\n12,2,x\nc,3,6 ft 2"\n',
        'IID y note\n012 1 "\n12 2 "\n',
        'IID\n"012\n12\nc"\n',
    ],
)
def test_read_sample_table_rejects_quotes_that_enclose_rows(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(InputError, match=r"lines 2 and [34]: two quotes"):
        read_sample_table(tmp_path / "t.txt", SAMPLES)


def test_read_sample_table_holds_only_the_requested_columns_of_a_wide_table(tmp_path):
    frame = pd.DataFrame(np.arange(8000.0).reshape(4, -1)).add_prefix("y").assign(IID=SAMPLES["IID"])
    frame[["IID", *frame.columns[:-1]]].to_csv(tmp_path / "t.csv", index=False)
    table = read_sample_table(tmp_path / "t.csv", SAMPLES)
    assert table.read_numbers("y1999").tolist() == [1999, 3999, 5999, 7999]
    assert sorted(table._table.loaded_indices) == [0, 2000]


FUZZ_TEXTS = [
    b"FID\tIID\ty\tsite\n0\t012\t1.5\ta\n0\t12\t-9\tb\n0\tc\tNA\ta\n",
    b'title\n# note\n"ID";"y";"site"\n"012";1,5;"a;b"\n"c";2;"x\ny"\n',
    b"0 012 1 0.5\n0 12 2 1e3\n0 d 1 .\n",
    b'"y"\n"012" 1\n"c" 2\n',
    b"012\nc\n",
]
FUZZ_TOKENS = [
    *(bytes([byte]) for byte in b"\"\t\n\r ,;|#'-.09\0\xff\x0b\x1c"),
    *(b"IID", b"FID", b"NA", b"1e999", b"9e99", b"sep=,\n", b"\xef\xbb\xbf", "\u00b2\u0663\u2028".encode(), b"9" * 400),
]


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        stop = start + rng.choice([0, 0, 1, 1, 5, 20])
        content[start:stop] = rng.choice([b"", content[start:stop] * 2, *rng.choices(FUZZ_TOKENS, k=4)])
    return bytes(content[: rng.randrange(len(content) + 1)] if rng.random() < 0.1 else content)


def count_readable_columns(path):
    """Read `path` as each kind of table, and count its valid covariates. Only InputError is suppressed."""
    column_count = 0
    with suppress(InputError):
        read_removal_list(path, SAMPLES.assign(FID="f"))
    with suppress(InputError):
        read_variant_list(path, pd.DataFrame({"id": ["c"], "chrom": "1", "pos": 1, "ref": "A", "alt": "C"}))
    with suppress(InputError):
        table = read_sample_table(path, SAMPLES)
        for column in table.columns:
            with suppress(InputError):
                table.read_trait(column)
            with suppress(InputError):
                column_count += len(table.read_covariate(column)) == len(SAMPLES)
    return column_count


def test_table_readers_raise_only_input_errors_on_mutated_files(tmp_path):
    rng = random.Random(13)
    FRAME.to_excel(tmp_path / "t.xlsx", index=False)
    binary_files = [gzip.compress(FUZZ_TEXTS[0], mtime=0), FRAME.to_parquet(), (tmp_path / "t.xlsx").read_bytes()]
    readable_count = 0
    for content in FUZZ_TEXTS * 30 + binary_files * 8:
        (tmp_path / "mutated").write_bytes(mutate_bytes(content, rng))
        readable_count += count_readable_columns(tmp_path / "mutated") > 0
    assert readable_count > 20  # the mutations leave many files readable, so the later stages run too
