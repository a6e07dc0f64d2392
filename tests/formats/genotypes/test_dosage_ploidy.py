"""Test DS without GT against simulated alleles of known ploidy."""

import numpy as np
import pytest

from ooc.errors import InputError
from tests.formats.genotypes.helpers import (
    DOSAGE_RESOLUTION,
    assert_genotypes_equal,
    convert_to_bcf,
    format_vcf,
    open_files,
    read_copies,
)


def write_dosages(path, chroms, dosages):
    rows = zip(chroms, dosages, strict=True)
    records = [(chrom, "C", "DS", [f"{value:g}".replace("nan", ".") for value in row]) for chrom, row in rows]
    path.write_bytes(format_vcf(records))
    return path


def simulate_haplotypes(variant_count, sample_count):
    """Return two (variants, samples) arrays of imputed ALT probabilities, with a few missing."""
    rng = np.random.default_rng(0)
    shape = (2, variant_count, sample_count)
    has_alt = rng.random(shape) < rng.uniform(0.2, 0.8, (variant_count, 1))
    haplotypes = np.abs(has_alt - rng.choice([0, 0.125], shape))
    haplotypes[:, rng.random(shape[1:]) < 0.01] = np.nan
    return haplotypes


@pytest.mark.parametrize("convert", [lambda path: path, convert_to_bcf], ids=["vcf", "bcf"])
@pytest.mark.parametrize("male_count", [0, 1, 12, 30])
def test_double_haploid_dosages_excludes_the_pseudoautosomal_regions(tmp_path, convert, male_count):
    first, second = simulate_haplotypes(700, 30)
    first[[39, 680]] = second[[39, 680]] = 1  # homozygotes mark the boundaries exactly
    written = first + second
    expected = written.copy()
    hemizygous = np.s_[40:680, :male_count]
    written[hemizygous] = first[hemizygous]
    expected[hemizygous] = 2 * first[hemizygous]
    path = write_dosages(tmp_path / "a.vcf", ["1"] * 20 + ["X"] * 680, written)
    assert_genotypes_equal(open_files(convert(path)), expected, DOSAGE_RESOLUTION)


@pytest.mark.parametrize("chrom", ["X", "chrX", "23", "Z"])
def test_double_haploid_dosages_rejects_too_few_variants(tmp_path, chrom):
    path = write_dosages(tmp_path / "a.vcf", [chrom] * 2, [[2, 1, 0], [1, 0, 0]])
    with pytest.raises(InputError, match=f"ploidy of 1 samples on chromosome {chrom} is unknown, such as s1"):
        open_files(path)


@pytest.mark.parametrize(
    ("chrom", "written", "expected"),
    [
        ("X", [2, 1.5, 0], [2, 1.5, 0]),
        ("Y", [1, 0.25, np.nan], [2, 0.5, np.nan]),
        ("MT", [2, 1, 0], [2, 1, 0]),
        ("PAR1", [1, 1, 0], [1, 1, 0]),
        ("7", [1, 1, 0], [1, 1, 0]),
    ],
)
def test_double_haploid_dosages_accepts_one_variant_of_unambiguous_ploidy(tmp_path, chrom, written, expected):
    np.testing.assert_array_equal(
        read_copies(open_files(write_dosages(tmp_path / "a.vcf", [chrom], [written]))), [expected]
    )
