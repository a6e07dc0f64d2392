"""Pedigree files as breeders save them."""

import numpy as np
import pandas as pd
import pytest

from ooc.errors import InputError
from ooc.formats.samples.pedigree_file import read_pedigree

EXPECTED = {"1": set(), "2": set(), "3": {"1", "2"}, "4": {"3"}, "5": {"4", "2"}}
FILES = {
    "header": "IID\tsire\tdam\n1\t0\t0\n2\t0\t0\n3\t1\t2\n4\t3\t0\n5\t4\t2\n",
    "no_header": "1 0 0\n2 0 0\n3 1 2\n4 3 0\n5 4 2\n",
    "offspring_first": "5 4 2\n4 3 NA\n3 1 2\n2 . .\n1 NA NA\n",
    "parents_without_rows": "3,1,2\n4,3,\n5,4,2\n",
    "blank_parents": "1,,\n2,,\n3,1,2\n4,3,\n5,4,2\n",
    "blank_parents_with_tabs": "1\t\t\n2\t\t\n3\t1\t2\n4\t\t3\n5\t4\t2\n",
    "other_columns": "Born;Mother;Father;Animal\r\n2001;2;1;3\r\n2002;-;3;4\r\n2003;2;4;5\r\n",
    "unknown_headings": "Tier Vater Mutter\n3 1 2\n4 3 0\n5 4 2\n",
    "unknown_animal_heading": "Entry Parent1 Parent2\n3 1 2\n4 3 0\n5 4 2\n",
    "pandas_floats": ",id,sire,dam\n0,3,1.0,2.0\n1,4,3.0,\n2,5,4.0,2.0\n",
    "r_row_names": '"id" "sire" "dam"\n"1" "3" "1" "2"\n"2" "4" "3" NA\n"3" "5" "4" "2"\n',
    "plink": "f 1 0 0 1 -9\nf 2 0 0 2 -9\nf 3 1 2 1 -9\nf 4 3 0 1 -9\nf 5 4 2 2 -9\n",
    "psam": "#FID\tIID\tPAT\tMAT\nf\t3\t1\t2\nf\t4\t3\t0\nf\t5\t4\t2\n",
    "birth_years": "1 0 0 1990\n2 0 0 1990\n3 1 2 1992\n4 3 0 1994\n5 4 2 1996\n",
    "duplicates": "3 1 2\n4 3 0\n3 1 2\n5 4 2\n5 2 4\n4 0 0\n0 0 0\n",
    "parent_groups": "1 -1 -2\n2 -1 -2\n3 1 2\n4 3 -2\n5 4 2\n",
}


def list_parents(pedigree):
    ids = pedigree.ids.to_pylist()
    assert (pedigree.parents < np.arange(len(ids))[:, None]).all()
    return {
        name: {ids[parent] for parent in row if parent >= 0} for name, row in zip(ids, pedigree.parents, strict=True)
    }


def read_text(tmp_path, text):
    path = tmp_path / "pedigree.txt"
    path.write_text(text)
    return read_pedigree(path)


@pytest.mark.parametrize("name", FILES)
def test_read_pedigree_reads_each_layout(tmp_path, name):
    assert list_parents(read_text(tmp_path, FILES[name])) == EXPECTED


def test_read_pedigree_reads_a_frame_with_missing_parents():
    frame = pd.DataFrame({"id": [3, 4, 5], "sire": [1, 3, 4], "dam": [2, None, 2]})
    assert list_parents(read_pedigree(frame)) == list_parents(read_pedigree(frame.set_index("id"))) == EXPECTED


def test_read_pedigree_keeps_ids_as_text_and_allows_selfing(tmp_path):
    pedigree = read_text(tmp_path, "012 0 0\n12 012 012\n")
    assert pedigree.ids.to_pylist() == ["012", "12"]
    assert pedigree.parents.tolist() == [[-1, -1], [0, 0]]


def test_read_pedigree_takes_zero_as_an_id_if_unknown_has_another_code(tmp_path):
    assert list_parents(read_text(tmp_path, "0 NA NA\n1 NA NA\n2 0 1\n"))["2"] == {"0", "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("z c 0\na c 0\nb a 0\nc 0 b\n", "loop: 'a' is its own ancestor .'a' -> 'c' -> 'b' -> 'a'"),
        ("a 0 0\nb b a\n", "'b' is its own ancestor"),
        (
            "c a b\nd a b\nc a e\n",
            "lines 1 and 3: animal 'c' is listed twice, with the parents 'a' x 'b' and 'a' x 'e'",
        ),
        ("a 0 0\n0 a b\n", "line 2: the animal's ID is '0'"),
        ("a 0 0\nb 8.4E+11 a\n", "line 2: the ID .* was rewritten by a spreadsheet"),
        ("a b\nc d\n", "2 columns, but a pedigree has three"),
        ("animal sire dam\n", "has no animals"),
    ],
)
def test_read_pedigree_names_the_cause_of_a_refusal(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text)
