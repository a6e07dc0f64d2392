import dask.array as da
import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.genotypes.arrays import open_array
from tests.cohorts import simulate_cohort
from tests.formats.genotypes.helpers import (
    DOSAGE_RESOLUTION,
    assert_genotypes_equal,
    open_files,
    read_copies,
    simulate_calls,
)


def open_case(cases, tmp_path, name):
    """Copy the input case `name` to `tmp_path` and open it. A partial PLINK file set overlays the clean one."""
    case_paths = list((cases / name).glob("cohort*"))
    is_overlay = {path.suffix for path in case_paths} <= {".bed", ".bim", ".fam"} and name != "per_chromosome"
    base_paths = list((cases / "clean").glob("cohort*")) if is_overlay else []
    for path in [*base_paths, *case_paths]:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    return open_files(*tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    "bcf bgen_ref_first bgen_zstd_ref_last chr_spelling crlf per_chromosome pgen_zst plink19_rewrite "  # noqa: SIM905
    "psam_iid_only variant_ids_dot vcf_gz vcf_multiallelic".split(),
)
def test_open_genotype_files_reads_the_same_cohort_from_every_format(cases, tmp_path, name):
    clean = open_files(cases / "clean" / "cohort")
    file = open_case(cases, tmp_path, name)
    assert file.samples["IID"].equals(clean.samples["IID"])
    values = read_copies(file)
    chrom = chromosomes.canonicalize_chromosomes(file.variants["chrom"])
    weights = pd.read_csv(cases / "clean" / "weights.tsv", sep="\t", comment="#")
    effect_allele = weights.set_index("chr_position")["effect_allele"]
    for variant, expected in zip(clean.variants.itertuples(), read_copies(clean), strict=True):
        site = file.variants[(chrom == variant.chrom) & (file.variants["pos"] == variant.pos)]
        by_allele = dict(zip(site["alt"], values[site.index], strict=True))
        by_allele[site["ref"].iloc[0]] = 2 - values[site.index].sum(axis=0)
        if len(site) > 1 and effect_allele.get(variant.pos) == variant.ref:  # the other allele was split in two
            np.testing.assert_array_equal(by_allele[variant.ref], 2 - expected)
        else:
            np.testing.assert_array_equal(by_allele[variant.alt], expected)


def test_open_genotype_files_reads_equal_dosages_from_vcf_and_pgen(cases):
    expected = read_copies(open_files(cases / "pgen_dosage" / "cohort"))
    assert np.nansum(expected % 1) > 0
    assert_genotypes_equal(open_files(cases / "vcf_dosage" / "cohort"), expected)


def test_bed_reader_reports_actual_and_expected_size_when_truncated(cases, tmp_path):
    with pytest.raises(InputError, match="2500 bytes where 60 samples x 200 variants need 3003"):
        open_case(cases, tmp_path, "bed_truncated")


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ma.masked_invalid,
        lambda calls: np.nan_to_num(calls, nan=-9).astype(np.int8),
        lambda calls: da.from_array(calls, chunks=(17, 5)),
    ],
)
def test_open_array_packs_hard_calls(convert):
    calls = simulate_calls(1, 50, 11)
    file = open_array(convert(calls))
    assert file.read_rows(0, 50).dtype == np.uint8
    assert_genotypes_equal(file, calls)


def test_open_array_reads_label_tables_and_a_fraction_in_the_last_row():
    values = simulate_calls(2, 3, 140_001)
    values[2, -1] = 0.3
    variants = pd.DataFrame({"CHROM": [1, 1, 2], "pos": [5.0, 6.0, np.nan], "alt": list("CGT")})
    file = open_array(values, pd.DataFrame({"IID": range(140_001), "sex": 2}), variants)
    assert_genotypes_equal(file, values, DOSAGE_RESOLUTION)
    assert file.variants.iloc[2].tolist() == ["2", 0, ".", ".", "T"]
    assert file.samples.iloc[1].tolist() == ["", "1", 2]


def test_open_array_rejects_invalid_arrays():
    with pytest.raises(InputError, match="variants x samples"):
        open_array(np.zeros((2, 3)), samples=["a", "b"])
    with pytest.raises(InputError, match="must be numbers"):
        open_array(np.zeros(3))
    with pytest.raises(InputError, match="a genotype is 3"):
        open_array(np.full((2, 3), 3)).read_rows(0, 2)


def test_canonicalize_chromosomes_normalizes_aliases():
    names = pd.Series(["chr1", "01", "Chr10", "0", "23", "chrX", "chrM", "26", "PAR1", "25", "chr1a", "2L"])
    assert " ".join(chromosomes.canonicalize_chromosomes(names)) == "1 1 10 0 X X MT MT XY XY 1A 2L"


def test_is_autosome_depends_on_the_numbering():
    names = pd.Series(["0", "1A", "scaffold_99", "22", "23", "chrX", "Z", "PAR2", "Mt", "Pt", "ChrC"])
    assert chromosomes.is_autosome(names, False).tolist() == [True] * 5 + [False] * 6
    assert chromosomes.is_autosome(names, True).tolist() == [True] * 4 + [False] * 7
    assert chromosomes.is_autosome(names, False, autosomes=19).tolist() == [True] * 3 + [False] * 8
    assert chromosomes.is_autosome(names, True, autosomes=29).tolist() == [True] * 5 + [False] * 6
    assert chromosomes.may_be_human_numbering(names)
    assert not chromosomes.may_be_human_numbering(pd.Series(["23", "29"]))
    assert not chromosomes.may_be_human_numbering(pd.Series(["22", "X"]))


def test_cache_entry_in_a_shared_directory_is_private(tmp_path):
    cache = tmp_path / "shared"
    cache.mkdir()
    cache.chmod(0o755)
    ooc.info(simulate_cohort(20, 30).write_bed(tmp_path / "c"), cache=cache, threads=1)
    assert [path.stat().st_mode & 0o777 for path in cache.iterdir()] == [0o700]
