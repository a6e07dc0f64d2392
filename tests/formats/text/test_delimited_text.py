"""Reading and writing delimited text: dialects, number formats and errors."""

import gzip
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ooc.errors import InputError
from ooc.formats.text import delimited
from ooc.formats.text.cells import parse_numbers
from ooc.formats.text.table_reader import TextTable
from ooc.formats.writers.tsv import prepend_sample_ids, write_table


def open_text_table(path):
    return TextTable(path, lambda cells: int("IID" in cells))


@pytest.fixture
def open_content(tmp_path):
    def open_content(text):
        (tmp_path / "t.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_text_table(tmp_path / "t.txt")

    return open_content


@pytest.mark.parametrize(
    "text",
    [
        "IID\ty\n007\t1.5\nb\t-2",
        "\ufeffIID,y\r\n007,1.5\r\nb,-2\r\n",
        "IID;y\r007;1,5\r;\rb;-2\r",
        'sep=,\n"IID", "y"\n"007", "1,5"\n"b", "-2"\n',
        "  IID    y\n  007  1,5 \n\n    b\t-2\n",
        "IID\ty\n007 1.5\nb -2\n",
        "IID y\n007\t1.5\nb\t-2\n",
        "My study, wave 2,\n,\nIID,y,\n007,1.5,\nb,-2,\n",
        "# a\n## b\nIID\ty\n007\t1.5\t\n# c\nIID\ty\nb\t-2\n",
        '"IID" "y"\n"1" "007" 1.5\n"2" "b" -2\n',
        'IID,y,note\n007,1.5,"two\nlines"\nb,\N{MINUS SIGN}2,5\'3"\n',
        gzip.compress(b"IID|y\n007|1.5\nb|-2\n"),
    ],
)
def test_text_table_reads_every_dialect(open_content, text):
    table = open_content(text)
    assert table.read_text("IID").to_pylist() == ["007", "b"]
    assert table.read_numbers("y").tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "empty"),
        ("title\n\nIID,y\na,1\n\nb,x\n", "line 6: y = 'x'"),
        ("IID,y\na,1\nb,inf\n", "line 3"),
        ("IID,y\na,1\nb,1,5\nc,2\n", "line 3: 3 cells"),
        ("IID y z\na 1 2\nb 1\nc 1 2\n", "line 3: 2 cells"),
        ('IID,y\na,1\n"b,2\nc,3\n', "line 3: a quote"),
        ("IID,y,y\na,1,2\n", "columns 2 and 3"),
        ("IID\ty\na\t1,234\n", "decimals or for thousands"),
        ("IID;y;z\na;1.234;0,5\n", "decimals or for thousands"),
        ("IID,y\na,1\n".encode("utf-16"), "UTF-8"),
        (gzip.compress(b"IID,y\n" + b"a,1\n" * 99)[:-9], "truncated"),
        pytest.param("IID,y\n" + "a" * (delimited.MAX_LINE_LENGTH + 1), "line 2: longer", id="long line"),
    ],
)
def test_text_table_errors_name_the_file_and_cause(open_content, text, message):
    with pytest.raises(InputError, match=f"t.txt.*{message}"):
        open_content(text).read_numbers("y")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "12.5", "1,234,567.5"], [1234, 12.5, 1234567.5]),
        (["1.234", "1.234,5"], [1234, 1234.5]),
        (["1 234,5", "+1,5E-3", "NA"], [1234.5, 0.0015, np.nan]),
    ],
)
def test_parse_numbers_infers_the_number_format(cells, expected):
    np.testing.assert_array_equal(parse_numbers(pa.array(cells)).values, expected)


@pytest.mark.parametrize("chunk_size", [7, 100, 1 << 20])
def test_write_table_round_trip_preserves_cells_and_line_numbers(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTER_COUNT", chunk_size)
    rng = np.random.default_rng(chunk_size)
    notes = rng.choice(["a b", "a\tb", "a\nb", '"a"', "é,;", "=1"], 300).tolist()
    values = rng.normal(size=300) * 10.0 ** rng.integers(-300, 300, 300)
    values[:4] = np.nan, 0, 1e-40, 123456789
    ids = [f"{number:04}" for number in range(300)]
    write_table(pd.DataFrame({"IID": ids, "note": notes, "y": values}), tmp_path / "t.tsv.gz")
    table = open_text_table(tmp_path / "t.tsv.gz")
    assert (table.read_text("IID").to_pylist(), table.read_text("note").to_pylist()) == (ids, notes)
    np.testing.assert_allclose(table.read_numbers("y"), values, rtol=5e-7)  # 7 digits
    assert table.line_numbers.tolist() == (2 + np.cumsum([0] + [1 + ("\n" in note) for note in notes[:-1]])).tolist()


def test_text_table_reads_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"IID y\na 1\n")
    os.close(write_descriptor)
    assert open_text_table(f"/dev/fd/{read_descriptor}").read_numbers("y").tolist() == [1]
    os.close(read_descriptor)


def test_write_table_formats_ids_and_missing_values(tmp_path):
    samples = pd.DataFrame({"FID": "", "IID": ["01", "b"]}, index=[5, 3])
    frame = pd.DataFrame({"p": [1e-200, np.nan], "n": pd.array([None, 2]), "c": pd.Categorical(["x", None])})
    write_table(prepend_sample_ids(samples, frame), tmp_path / "t")
    assert (tmp_path / "t").read_bytes() == b"FID\tIID\tp\tn\tc\n0\t01\t1e-200\tNA\tx\n0\tb\tNA\t2\tNA\n"
    assert list(prepend_sample_ids(samples, frame, plink=True))[:2] == ["#IID", "p"]
    assert list(prepend_sample_ids(samples.assign(FID="f"), frame, plink=True))[:2] == ["#FID", "IID"]


def test_write_table_escapes_formulas_reversibly(tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "+1+1", "-2|cmd!A0"]
    plain_cells = ["-", "-9", "-1e-05", "-A", "a=b", "'quoted"]
    frame = pd.DataFrame({"IID": formulas + plain_cells, "=y": pd.Categorical([None, *["-1-"] * 9])})
    write_table(frame, tmp_path / "t")
    written = pd.read_csv(tmp_path / "t", sep="\t")
    assert list(written) == ["IID", "'=y"]
    assert written["IID"].tolist() == [f"'{cell}" for cell in formulas] + plain_cells
    table = open_text_table(tmp_path / "t")
    assert (table.read_text("IID").to_pylist(), table.read_text("=y").to_pylist()[:2]) == (
        formulas + plain_cells,
        ["NA", "-1-"],
    )
    write_table(frame, tmp_path / "t", header=False)
    assert (tmp_path / "t").read_text().startswith("=1+1\tNA\n")
