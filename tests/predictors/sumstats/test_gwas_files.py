"""Reading a GWAS and aligning it to variants."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ooc.errors import InputError
from ooc.formats.weights.gwas import read_gwas
from ooc.genotypes.variants.index import VariantIndex
from ooc.options.declare import parse_options
from ooc.options.scoring import WeightLayoutOptions
from ooc.options.sumstats import GwasSource, SumstatsOptions
from ooc.predictors.sumstats.alignment import align_gwas
from tests.gwas_cohorts import VARIANTS, simulate_study

GWAS = simulate_study().gwas
Z = (GWAS["beta"] / GWAS["standard_error"]).to_numpy()
FREQUENCY = GWAS["effect_allele_frequency"].to_numpy()
ALLELES = pd.DataFrame({"SNP": GWAS["rsid"], "A1": "G", "A2": "A"})
P_VALUES = 2 * stats.norm.sf(np.abs(Z))
LOG_ODDS_ERRORS = (4 / (3000 * 2 * FREQUENCY * (1 - FREQUENCY))) ** 0.5  # of an effective sample size of 3,000
ODDS_RATIOS = ALLELES.assign(OR=np.exp(Z * LOG_ODDS_ERRORS), SE=LOG_ODDS_ERRORS)
METAL = pd.DataFrame({"MarkerName": GWAS["rsid"], "Allele1": "a", "Allele2": "g", "Weight": 5000.0, "Zscore": -Z})


def read_aligned(tmp_path, table, sample_size=None, variants=VARIANTS, frequency=FREQUENCY):
    table.to_csv(tmp_path / "gwas.tsv", sep="\t", index=False)
    file = read_gwas(GwasSource(str(tmp_path / "gwas.tsv"), None, sample_size))
    return align_gwas(file, VariantIndex(variants), frequency)


@pytest.mark.parametrize(
    ("table", "expected_size"),
    [
        pytest.param(GWAS, 5000, id="gwas-ssf"),
        pytest.param(ALLELES.assign(Z=Z, N=5000), 5000, id="ldsc"),
        pytest.param(METAL, 5000, id="metal"),
        pytest.param(ALLELES.assign(BETA=GWAS["beta"], P=P_VALUES, N=5000), 5000, id="no-se"),
        pytest.param(ALLELES.assign(BETA=GWAS["beta"], SE=1.0, P=P_VALUES, N=5000), 5000, id="wrong-se"),
        pytest.param(ODDS_RATIOS.assign(N=4000, N_CASES=1000, N_CONTROLS=3000), 3000, id="cases-and-controls"),
        pytest.param(ODDS_RATIOS.assign(N=4000, Neff_half=1500), 3000, id="half-effective-n"),
        pytest.param(ODDS_RATIOS.assign(FRQ_A_1000=FREQUENCY, FRQ_U_3000=FREQUENCY), 3000, id="daner"),
        pytest.param(ODDS_RATIOS.assign(N=4000), 3000, id="total-n"),
        pytest.param(ODDS_RATIOS, 3000, id="no-n"),
        pytest.param(ALLELES.assign(BETA=Z * LOG_ODDS_ERRORS * 500, SE=LOG_ODDS_ERRORS * 500), 1e5, id="raw-units"),
    ],
)
def test_align_gwas_gives_z_and_effective_n_for_each_layout(tmp_path, table, expected_size):
    aligned = read_aligned(tmp_path, table)
    np.testing.assert_allclose(aligned.z, Z, rtol=1e-6)
    np.testing.assert_allclose(aligned.sample_sizes, expected_size, rtol=1e-6)


@pytest.mark.parametrize("decimal_count", [4, 30])
def test_align_gwas_recovers_z_where_the_only_statistic_is_a_p_value_of_zero(tmp_path, decimal_count):
    p_values = P_VALUES.round(decimal_count)
    is_zero = p_values == 0
    assert is_zero.any()
    aligned = read_aligned(tmp_path, ALLELES.assign(BETA=GWAS["beta"], P=p_values, N=5000))
    np.testing.assert_allclose(aligned.z[is_zero], Z[is_zero], rtol=0.1)


def test_align_gwas_refines_rounded_odds_ratios_with_the_p_values(tmp_path):
    aligned = read_aligned(tmp_path, ODDS_RATIOS.round({"OR": 2, "SE": 2}).assign(P=P_VALUES))
    is_signed = ODDS_RATIOS["OR"].round(2) != 1
    np.testing.assert_allclose(aligned.z[is_signed], Z[is_signed], rtol=1e-6)


def test_align_gwas_orients_minor_allele_frequencies(tmp_path):
    minor_frequency = np.minimum(FREQUENCY, 1 - FREQUENCY)
    is_major = np.arange(len(GWAS)) % 2 == 0
    frequency = np.where(is_major, 1 - minor_frequency, minor_frequency)
    aligned = read_aligned(tmp_path, GWAS.assign(effect_allele_frequency=minor_frequency), frequency=frequency)
    np.testing.assert_allclose(aligned.frequency, frequency)


def test_align_gwas_converts_standardized_effects_to_effects_per_copy(tmp_path):
    aligned = read_aligned(tmp_path, ALLELES.assign(BETA=Z / 5000**0.5, SE=5000**-0.5))
    np.testing.assert_allclose(aligned.standard_errors, (2 * FREQUENCY * (1 - FREQUENCY) * 5000) ** -0.5)
    np.testing.assert_allclose(aligned.sample_sizes, 5000)


def test_align_gwas_ignores_the_missing_count_of_gemma(tmp_path):
    table = pd.DataFrame({"chr": VARIANTS["chrom"], "rs": GWAS["rsid"], "ps": VARIANTS["pos"], "n_miss": 3})
    table = table.assign(allele1="G", allele0="A", af=FREQUENCY, beta=Z * LOG_ODDS_ERRORS, se=LOG_ODDS_ERRORS)
    np.testing.assert_allclose(read_aligned(tmp_path, table).sample_sizes, 750)


def test_read_gwas_selects_one_trait_of_a_gwas_vcf_with_its_case_count(tmp_path):
    path = tmp_path / "gwas.vcf"
    path.write_text(
        "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\theight\tasthma\n"
        "1\t100\trs1\tA\tG\t.\tPASS\t.\tES:SE:SS:NC\t0.5:0.1:900:.\t-0.2:0.1:4000:1000\n"
    )
    file = read_gwas(GwasSource(str(path), None, None, WeightLayoutOptions(weight_columns=["asthma"])))
    assert file.variants.loc[0, ["z", "n"]].tolist() == pytest.approx([-2, 3000])


@pytest.mark.parametrize("table", [GWAS, ODDS_RATIOS], ids=["betas", "odds-ratios"])
def test_align_gwas_scales_sample_sizes_to_the_given_n(tmp_path, table):
    aligned = read_aligned(tmp_path, table.assign(n=np.resize([100, 50], len(GWAS))), sample_size=8000)
    assert aligned.sample_sizes[:2].tolist() == [8000, 4000]


def test_align_gwas_accepts_an_array_with_few_of_its_variants_and_swapped_alleles(tmp_path):
    variants = VARIANTS[::20].assign(ref="G", alt="A").reset_index(drop=True)
    aligned = read_aligned(tmp_path, GWAS, variants=variants, frequency=1 - FREQUENCY[::20])
    np.testing.assert_allclose(aligned.z, -Z[::20], rtol=1e-6)
    np.testing.assert_allclose(aligned.frequency, 1 - FREQUENCY[::20])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ALLELES.assign(BETA=GWAS["beta"]), "not a GWAS"),
        (ALLELES.assign(A1Effect=GWAS["beta"], SE=GWAS["standard_error"], PIP=0.1), "holds joint effects"),
        (ALLELES.assign(Z=np.abs(Z), N=5000), "no z-score is negative"),
        (GWAS.drop(columns="rsid").assign(base_pair_location=VARIANTS["pos"] + 7), "on one build"),
        (GWAS.assign(effect_allele="A", other_allele="G"), "were swapped"),
        (GWAS[FREQUENCY < 0.5].assign(effect_allele="A", other_allele="G"), "were swapped"),
    ],
)
def test_align_gwas_refuses_unusable_files(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        read_aligned(tmp_path, table)


def test_list_gwas_sources_pairs_references_and_sample_sizes():
    def list_sources(**options):
        return [source[:3] for source in parse_options(SumstatsOptions, options).list_gwas_sources()]

    assert list_sources(sumstats="a,b,c", ld_reference="eur,eur,eas", sumstats_n="50") == [
        ("a", ("eur",), 50),
        ("b", ("eur",), 50),
        ("c", ("eas",), 50),
    ]
    assert list_sources(sumstats="a", ld_reference="chr1,chr2") == [("a", ("chr1", "chr2"), None)]
    with pytest.raises(InputError, match="2 values for the 3 files"):
        list_sources(sumstats="a,b,c", sumstats_n="50,60")
