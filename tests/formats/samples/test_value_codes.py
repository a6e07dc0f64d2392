"""Missing-value codes, category codings and case/control labels."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from ooc.errors import InputError
from ooc.formats.samples.sample_table import read_sample_table
from ooc.formats.samples.value_codes import compute_value_range, find_missing_codes, is_coding_changed


def build_table(cells, name="y"):
    frame = pd.DataFrame({"FID": "", "IID": [f"s{index}" for index in range(len(cells))], name: cells})
    return read_sample_table(frame, frame[["FID", "IID"]])


@pytest.mark.parametrize(
    ("ordinary_values", "codes"),
    [
        (range(5, 10), [-3, -1]),
        (range(5, 10), [-1]),
        (range(8), [-3, -3, -1]),
        (range(1, 24), [-1, -1, -1]),
        ([0, 1] * 10, [-1]),
        (range(1, 5), [-818, -121]),
        (np.linspace(0.2, 30, 50), [-10, -10, -10]),
        (range(150, 200), [-999, 999]),
        (range(150, 200), [777, 888, 999]),
        (range(150, 200), [998, 999]),
        (range(150, 200), [999.9]),
        (range(150, 200), [99999]),
        (range(150, 200), [0]),
        (range(18, 90), [-99]),
        (range(15, 60), [99, 99, 99]),
        (np.linspace(-3, 3, 50), [-99.9]),
        (range(150, 200), [-5, -4]),
        (range(150, 200), [-100]),
        (range(150, 200), [-9.99]),
        (range(150, 200), [5555]),
        (range(150, 200), [9.96921e36]),
        (range(5, 10), [-6, -6, -6]),
        (range(8), [-1] * 12),
        ([1, 2], [7, 9]),
        (range(1, 6), [9, 9, 9]),
    ],
)
def test_find_missing_codes_detects_conventional_codes(ordinary_values, codes):
    values = np.array([*list(ordinary_values) * 10, *codes, nan], float)
    assert find_missing_codes(values) == sorted(set(codes))


@pytest.mark.parametrize(
    "distinct_values",
    [
        [-1, 1],
        [-1, 0, 1],
        [-3, -1, 1, 3],
        range(-3, 4),
        range(-2, 11),
        range(-20, 5),
        range(10),
        range(60, 101),
        [0, 99],
        [0, 100, 120],
        [25, 50, 99],
        [95, 96, 97, 98, 99],
    ],
)
def test_find_missing_codes_accepts_scales(distinct_values):
    repeat_count = 2 if distinct_values == [25, 50, 99] else 10
    assert find_missing_codes(np.array(list(distinct_values) * repeat_count, float)) == []


def test_find_missing_codes_rarely_rejects_simulated_measurements():
    rng = np.random.default_rng(1)
    generators = [
        lambda size: rng.poisson(rng.uniform(0.3, 8), size),
        lambda size: rng.normal(0, rng.uniform(1, 40), size).round(),
        lambda size: rng.normal(0, 1, size).round(1),
        lambda size: rng.normal(rng.uniform(20, 120), 10, size).round(),
        lambda size: rng.lognormal(rng.uniform(0, 6), 1, size).round(),
        lambda size: rng.integers(40, 100, size),
    ]
    columns = [generate(size) for generate in generators for size in (30, 100, 3000) for _ in range(50)]
    assert sum(bool(find_missing_codes(column.astype(float))) for column in columns) <= 2


@pytest.mark.parametrize("code", [9999, 999, -1, -99, 0])
def test_read_numeric_covariate_judges_one_row_by_the_training_range(code):
    training_range = compute_value_range(np.array([151.3, nan, 188.2]))
    assert training_range == (151, 189)
    assert build_table([195]).read_numeric_covariate("y", training_range).tolist() == [195]
    with pytest.raises(InputError, match=f"y = {code}, which looks like a code.*training values"):
        build_table([code]).read_numeric_covariate("y", training_range)


@pytest.mark.parametrize(
    ("labels", "training_labels", "expected"),
    [
        ("0 1", "1 2", True),
        ("0", "1 2", True),
        ("1 2", "0 1", True),
        ("0 1 2", "1 2 3", True),
        ("F M", "1 2", True),
        ("1", "F M", True),
        ("2", "1 2", False),
        ("2 3", "1 2", False),
        ("0 1 2", "1 2", False),
        ("east", "north west", False),
    ],
)
def test_is_coding_changed(labels, training_labels, expected):
    assert is_coding_changed(labels.split(), training_labels.split()) == expected


@pytest.mark.parametrize(
    "labels",
    [
        "Controls,Cases",
        "CTRL,case",
        "healthy,Patients",
        "Control,T2D",
        "non-smoker,smoker",
        "Negative,Positive",
        "-,+",
    ],
)
def test_read_trait_accepts_case_labels(labels):
    control, case = labels.split(",")
    values, is_binary = build_table([case, control, "NA", case]).read_trait("y")
    assert is_binary
    assert_array_equal(values, [1, 0, nan, 1])


@pytest.mark.parametrize("labels", ["F,M", "resistant,susceptible", "control,unknown", "case,control,other"])
def test_read_trait_rejects_labels_without_a_clear_case(labels):
    with pytest.raises(InputError, match=r"which is the case|not a finite number"):
        build_table(labels.split(",") * 2).read_trait("y")


@pytest.mark.parametrize("placeholder", ["-", "--", "\N{EN DASH}", "?", "Missing", "#DIV/0!"])
def test_sample_table_reads_placeholders_as_missing(placeholder):
    assert_array_equal(build_table(["1.5", placeholder, "-2"]).read_trait("y")[0], [1.5, nan, -2])
    assert_array_equal(build_table(["1.5", placeholder, placeholder]).read_covariate("y"), [1.5, nan, nan])
    assert build_table(["a", placeholder, "b"]).read_covariate("y").codes.tolist() == [0, -1, 1]
    assert_array_equal(build_table(["case", placeholder, "control"]).read_trait("y")[0], [1, nan, 0])


@pytest.mark.parametrize("training_labels", [("1", "2"), ("0", "1")])
def test_is_coding_changed_detects_contrast_coding(training_labels):
    assert is_coding_changed(("-1", "1"), training_labels)
    assert not is_coding_changed(("-1", "1"), ("-1", "1"))


def test_read_numeric_covariate_refuses_another_unit_but_not_an_older_cohort():
    ages = np.arange(70, 95)
    assert_array_equal(build_table(ages, "age").read_numeric_covariate("age", (40, 69)), ages)
    with pytest.raises(InputError, match=r"age runs from 840 to 1128.*unit"):
        build_table(12 * ages, "age").read_numeric_covariate("age", (40, 69))


@pytest.mark.parametrize("names", [["V1", "V2"], ["U1_SUM", "U2_SUM"]])
def test_read_pcs_ignores_the_counts_and_phenotype_of_an_sscore(names):
    frame = pd.DataFrame({"FID": "", "IID": ["a", "b"], "PHENO1": [1, 2], "NMISS_ALLELE_CT": [98, 100]})
    frame[names] = [[0.1, -0.2], [-0.3, 0.4]]
    assert list(read_sample_table(frame, frame[["FID", "IID"]]).read_pcs()) == names
