"""Detection of ID columns, and near matches in removal lists."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ooc.errors import InputError
from ooc.formats.samples.id_lists import read_removal_list
from ooc.formats.samples.sample_table import read_sample_table

SAMPLES = pd.DataFrame(
    [
        *[("F1", "S001"), ("F2", "S002"), ("F3", "S003"), ("F4", "0123"), ("F5", "100000")],
        *[("F6", "123456789012"), ("F7", "AB-12"), ("F8", "3-12"), ("F9", "1_12")],
    ],
    columns=["FID", "IID"],
)
NUMBERED_SAMPLES = pd.DataFrame({"FID": "0", "IID": [str(number) for number in range(1, 41)]})
ROW_NUMBERS = np.arange(1, 41)
SHUFFLED_IDS = np.random.default_rng(0).permutation(ROW_NUMBERS)


@pytest.fixture
def find_removed(tmp_path):
    def find_removed(text, samples=SAMPLES):
        (tmp_path / "remove.txt").write_text(text)
        return samples["IID"][read_removal_list(tmp_path / "remove.txt", samples)].tolist()

    return find_removed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("F1 S001\nS002 S002\n", "FID differs"),
        ("F1 S001\n0 S002\n", "FID differs"),
        ("F1 S001\nf2 S002\n", "FID differs"),
        ("S001\ns002\n", "letter case"),
        ("S001\n123\n", "leading zeros"),
        ("S001\nS2\n", "leading zeros"),
        ("S001\n100000.0\n", "decimal"),
        ("S001\n1e+05\n", "decimal"),
        ("S001\n123.0\n", "leading zeros"),
        ('IID\nS001\n"100,000"\n', "decimal"),
        ("S001\n1.23457E+11\n", "scientific notation"),
        ("S001\n12-Mar\n", "dates"),
        ("S001\nX100000\n", "prefix X"),
        ("IID,date\nS001,1\nS 002,2\n", "spaces"),
        ("S001\nS002\N{ZERO WIDTH SPACE}\n", "spaces"),
        ("S001\nab_12\n", "punctuation"),
        ("S001\n'0123\n", "punctuation"),
        ("S001\nF2_S002\n", "FID_IID"),
        ("S001\nS002_S002\n", "FID_IID"),
        ("F2\nF3\n", "only an FID"),
        ("FID,IID\nF1,S001\nF2,\n", "only an FID"),
        ("FID IID\nF1 S001\nS002 F2\n", "swapped"),
        ("S001\nF2 S002\nF3 S003\n", "outside its column"),
        ("S001 # withdrew\nS002\n", "outside its column"),
        ("IID\nS001\nS002, S003\n0123\n", "outside its column|cells"),
        ("S001\n100000 withdrew in May\nS003\n", "outside its column"),
        ("S001,S002,S003\n", "FID differs"),
        ("S001 S002 S003 S999\n", "outside its column|FID differs"),
        ("S001 withdrew\nS002 withdrew\nF99 S003\n", "outside its column"),
    ],
)
def test_read_removal_list_rejects_near_matches(find_removed, text, cause):
    with pytest.raises(InputError, match=cause):
        find_removed(text)


@pytest.mark.parametrize("text", ["F1_S001\nS002\n", "F1 S001\nF2 s002\n"])
def test_read_removal_list_rejects_near_matches_of_vcf_sample_names(find_removed, text):
    samples = pd.DataFrame({"FID": "", "IID": SAMPLES["FID"] + "_" + SAMPLES["IID"]})
    with pytest.raises(InputError, match="FID_IID"):
        find_removed(text, samples)


@pytest.mark.parametrize(
    "text",
    [
        "S001\nS999\n11_2\n1230\n",
        "F1 S001\nF2 S999\n",
        "S001\ns001\n",
        "Withdrawn by 1 May\nIID,reason\nS001,sibling of S002\n",
        "F1 S001 S002 S003 1 -9\nF1 S998 S002 S003 1 -9\n",
    ],
)
def test_read_removal_list_accepts_absent_samples(find_removed, text):
    assert find_removed(text) == ["S001"]


@pytest.mark.parametrize("iid", ["a", "a_1"])
def test_read_removal_list_rejects_an_id_that_has_replicates(find_removed, iid):
    samples = pd.DataFrame({"FID": "", "IID": [f"{iid}_blood", f"{iid}_saliva", "b"]})
    with pytest.raises(InputError, match="replicates"):
        find_removed(f"b\n{iid}\n", samples)


def test_read_removal_list_rejects_several_ids_on_one_line(find_removed):
    with pytest.raises(InputError, match="outside its column"):
        find_removed("3,17,21\n", NUMBERED_SAMPLES)


def test_read_removal_list_accepts_absent_families_when_iids_number_their_members(find_removed):
    samples = pd.DataFrame({"FID": list("aabbcc"), "IID": list("121212")})
    assert find_removed("a 2\nz 1\n", samples) == ["2"]
    with pytest.raises(InputError, match="spelled differently"):
        find_removed("a 2\nB 1\n", samples)


@pytest.mark.parametrize("names", [("ID", "Line"), ("ID", "Variety"), ("Plot", "Variety"), ("Tag", "sample")])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_read_sample_table_rejects_two_id_columns_that_join_differently(tmp_path, names, is_reversed):
    columns = (SHUFFLED_IDS, ROW_NUMBERS) if is_reversed else (ROW_NUMBERS, SHUFFLED_IDS)
    pd.DataFrame(dict(zip(names, columns, strict=True)) | {"y": 0.5}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=f"both {names[0]} and {names[1]}"):
        read_sample_table(tmp_path / "t.csv", NUMBERED_SAMPLES)


@pytest.mark.parametrize(
    "columns",
    [
        {"ID": ROW_NUMBERS, "IID": SHUFFLED_IDS},
        {"": ROW_NUMBERS, "ID": SHUFFLED_IDS},
        {"": ROW_NUMBERS, "Variety": SHUFFLED_IDS},
        {"ID": SHUFFLED_IDS, "Line": SHUFFLED_IDS},
        {"ID": SHUFFLED_IDS, "dam": ROW_NUMBERS, "age": 18 + ROW_NUMBERS % 15},
        {"ID": ROW_NUMBERS + 1000, "Line": SHUFFLED_IDS},
    ],
)
def test_read_sample_table_finds_the_only_id_column(tmp_path, columns):
    pd.DataFrame(columns | {"y": SHUFFLED_IDS + 0.5}).to_csv(tmp_path / "t.csv", index=False)
    assert_array_equal(read_sample_table(tmp_path / "t.csv", NUMBERED_SAMPLES).read_numbers("y"), ROW_NUMBERS + 0.5)


def test_read_sample_table_finds_text_ids_under_any_name(tmp_path):
    (tmp_path / "t.csv").write_text("ID,Cultivar,y\n1,S002,5\n2,S001,4\n")
    assert read_sample_table(tmp_path / "t.csv", SAMPLES).read_numbers("y")[:2].tolist() == [4, 5]
