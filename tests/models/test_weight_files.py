"""`score` on each layout of weights file, and its refusals, against dense float64 sums."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.errors import InputError
from ooc.formats.weights.reading import read_weights
from ooc.genotypes.store import reading
from tests.cohorts import simulate_cohort
from tests.formats.genotypes.helpers import run_plink2
from tests.models.helpers import impute_missing, read_output_table

COHORT = simulate_cohort(40, 120, missing_rate=0.05)
RNG = np.random.default_rng(3)
EFFECT_IS_ALT = RNG.random(120) < 0.5
BETA = RNG.normal(0, 0.1, 120).round(4)
ALT_BETA = np.where(EFFECT_IS_ALT, BETA, -BETA)
ALT_FREQUENCY = np.nanmean(COHORT.copies, axis=1) / 2
FREQUENCY = np.where(EFFECT_IS_ALT, ALT_FREQUENCY, 1 - ALT_FREQUENCY)
EFFECT_COPIES = np.where(EFFECT_IS_ALT[:, None], COHORT.copies, 2 - COHORT.copies)
EXPECTED = BETA @ impute_missing(EFFECT_COPIES)
EXPECTED_FOR_ALT = ALT_BETA @ impute_missing(COHORT.copies)
FIELDS = COHORT.variants.assign(
    effect=np.where(EFFECT_IS_ALT, "G", "A"),
    other=np.where(EFFECT_IS_ALT, "A", "G"),
    beta=BETA,
    ratio=np.exp(BETA),
    alt_beta=ALT_BETA,
    noise=RNG.normal(0, 0.1, 120),
    frequency=FREQUENCY,
    alt_frequency=ALT_FREQUENCY,
    count=2 * FREQUENCY,
    minor=np.where(ALT_FREQUENCY < 0.5, "G", "A"),
    maf=np.minimum(FREQUENCY, 1 - FREQUENCY),
    number=np.arange(1, 121),
    shifted_pos=COHORT.variants["pos"] + 7,
    se=0.05,
    n=5000,
    p=0.5,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_weights(header, row_template, fields=FIELDS, preamble=""):
    rows = [row_template.format(**row) for row in fields.to_dict("records")]
    with open("weights.txt", "w") as file:  # noqa: PTH123
        file.write(preamble + "\n".join([header, *rows]).replace(" ", "\t") + "\n")
    return "weights.txt"


def compute_scores(path, dense=COHORT, **options):
    return ooc.score(dense.open(), weights=path, threads=1, **options).scores["SCORE1_SUM"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)  # the sums are float32


LAYOUTS = {
    "PGS Catalog": (
        "rsID chr_name chr_position effect_allele other_allele effect_weight OR allelefrequency_effect",
        "{id} {chrom} {pos} {effect} {other} {beta} 1.5 {frequency}",
    ),
    "GWAS-SSF": (
        "chromosome base_pair_location effect_allele other_allele odds_ratio standard_error effect_allele_frequency n",
        "{chrom} {pos} {effect} {other} {ratio} {se} {frequency} {n}",
    ),
    "harmonized GWAS Catalog": (
        "hm_rsid hm_chrom hm_pos hm_other_allele hm_effect_allele hm_beta hm_odds_ratio hm_effect_allele_frequency "
        "chromosome base_pair_location effect_allele other_allele beta standard_error",
        "{id} {chrom} {pos} {ref} {alt} {alt_beta} NA {alt_frequency} {chrom} 1 {effect} {other} {beta} {se}",
    ),
    "plink2 --glm": (
        "#CHROM POS ID REF ALT A1 OMITTED A1_FREQ TEST OBS_CT BETA SE T_STAT P ERRCODE",
        "{chrom} {pos} {id} {ref} {alt} {effect} {other} {frequency} ADD {n} {beta} {se} 1 {p} .",
    ),
    "REGENIE": (
        "CHROM GENPOS ID ALLELE0 ALLELE1 A1FREQ N TEST BETA SE CHISQ LOG10P EXTRA",
        "{chrom} {pos} {id} {other} {effect} {frequency} {n} ADD {beta} {se} 1 1 NA",
    ),
    "SAIGE": (
        "CHR POS MarkerID Allele1 Allele2 AC_Allele2 AF_Allele2 MissingRate BETA SE Tstat var p.value N_case N_ctrl",
        "{chrom} {pos} {id} {other} {effect} 9 {frequency} 0 {beta} {se} 3 2 {p} 1000 4000",
    ),
    "BOLT-LMM": (
        "SNP CHR BP GENPOS ALLELE1 ALLELE0 A1FREQ F_MISS BETA SE P_BOLT_LMM_INF P_BOLT_LMM",
        "{id} {chrom} {pos} 0.1 {effect} {other} {frequency} 0 {beta} {se} {p} {p}",
    ),
    "GEMMA": (
        "chr rs ps n_miss allele1 allele0 af beta se logl_H1 l_remle p_wald",
        "{chrom} {id} {pos} 0 {effect} {other} {frequency} {beta} {se} -9 1 {p}",
    ),
    "METAL": (
        "MarkerName Allele1 Allele2 Freq1 FreqSE Weight Effect StdErr P-value Direction",
        "chr{chrom}_{pos}_{ref}_{alt} {effect} {other} {frequency} 0.01 5000.00 {beta} {se} {p} +-+",
    ),
    "fastGWA": (
        "CHR SNP POS A1 A2 N AF1 BETA SE P",
        "{chrom} {id} {pos} {effect} {other} {n} {frequency} {beta} {se} {p}",
    ),
    "COJO": ("SNP A1 A2 freq b se p N", "{id} {effect} {other} {frequency} {beta} {se} {p} {n}"),
    "COJO joint": (
        "Chr SNP bp refA freq b se p n freq_geno bJ bJ_se pJ LD_r",
        "{chrom} {id} {pos} {effect} {frequency} {noise} 9 {p} {n} 0.5 {beta} {se} {p} 0",
    ),
    "GCTB": (
        "Index Name Chrom Position A1 A2 A1Frq A1Effect SE VarExplained PIP",
        "{number} {id} {chrom} {shifted_pos} {effect} {other} {frequency} {beta} {se} 0.1 0.5",
    ),
    "LDAK": (
        "Chromosome Predictor Basepair A1 A2 Wald_Stat Wald_P Effect SD Effect_Liability SD_Liability A1_Mean MAF",
        "{chrom} {id} {pos} {effect} {other} 1 {p} {beta} {se} {noise} 1 {count} {maf}",
    ),
    "LDpred2": (
        "chr pos a0 a1 freq beta beta_se n_eff",
        "{chrom} {pos} {other} {effect} {frequency} {beta} {se} {n}",
    ),
    "FinnGen": (
        "#chrom pos ref alt rsids nearest_genes pval mlogp beta sebeta af_alt af_alt_cases",
        "{chrom} {pos} {ref} {alt} {id},rs0 GENE {p} 1 {alt_beta} {se} {alt_frequency} 0.5",
    ),
    "Pan-UKB": (
        "chr pos ref alt af_cases_EUR af_controls_EUR beta_EUR se_EUR neglog10_pval_EUR low_confidence_EUR",
        "{chrom} {pos} {ref} {alt} 0.5 {alt_frequency} {alt_beta} {se} 1 false",
    ),
    "Neale lab": (
        "variant minor_allele minor_AF low_confidence_variant n_complete_samples AC ytx beta se tstat pval",
        "{chrom}:{pos}:{ref}:{alt} {minor} {maf} false {n} 9 9 {alt_beta} {se} 1 {p}",
    ),
    "daner": (
        "CHR SNP BP A1 A2 FRQ_A_2000 FRQ_U_3000 INFO OR SE P ngt Direction Nca Nco",
        "{chrom} {id} {pos} {effect} {other} 0.5 {frequency} 1 {ratio} {se} {p} 0 ++ 2000 3000",
    ),
    "MungeSumstats": (
        "SNP CHR BP A1 A2 FRQ BETA SE P N",
        "{id} {chrom} {pos} {ref} {alt} {alt_frequency} {alt_beta} {se} {p} {n}",
    ),
    "GWAS-VCF": (
        "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT height",
        "{chrom} {pos} {id} {ref} {alt} . PASS . SE:ES:AF:SS {se}:{alt_beta}:{alt_frequency}:{n}",
    ),
}
WITHOUT_SAMPLE_SIZE = ("PGS Catalog", "harmonized GWAS Catalog", "BOLT-LMM", "GEMMA", "GCTB", "LDAK", "FinnGen")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_score_reads_each_layout(layout, caplog):
    caplog.set_level(logging.INFO)
    header, row_template = LAYOUTS[layout]
    path = write_weights(header, row_template)
    counts_alt = "{alt_beta}" in row_template
    assert_close(compute_scores(path), EXPECTED_FOR_ALT if counts_alt else EXPECTED)
    assert f"in {layout} format" in caplog.text
    variants = read_weights(path).variants
    assert_close(variants["frequency"], ALT_FREQUENCY if counts_alt else FREQUENCY)
    assert_close(variants["se"], np.nan if layout == "PGS Catalog" else 0.05)
    assert_close(variants["n"], np.nan if layout in (*WITHOUT_SAMPLE_SIZE, "Pan-UKB") else 5000)


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("SNP CHR BP A1 A2 FRQ BETA SE P", "{id} {chrom} {pos} {effect} {other} {frequency} {beta} {se} {p}"),
        ("SNP A1 A2 FRQ BETA", "{id} {effect} {other} {maf} {beta}"),
        ("SNP A1 EA BETA", "{id} {effect} {effect} {beta}"),
        ("#ID A1 BETA REF ALT ALT_FREQS", "{id} {effect} {beta} {ref} {alt} {alt_frequency}"),
        ("CHR POS REF ALT EA BETA SE", "{chrom} {pos} {ref} {alt} {effect} {beta} {se}"),
        ("SNP A1 BETA SE PIP BETAlast", "{id} {effect} {beta} {se} 0.5 {noise}"),
        ("SNP A1 BETA OR beta_se beta_l95", "{id} {effect} {beta} {ratio} {se} {noise}"),
        ("SNP A1 weight Z", "{id} {effect} {beta} {noise}"),
        ("id dbSNP151 A1 gene mine", "{number} {id} {effect} GENE {beta}"),
        ("ID effect_allele PGS000018", "{chrom}:{pos}:{ref}:{alt} {effect} {beta}"),
        ("Predictor A1 A2 Centre Ensemble Sampling1", "{id} {effect} {other} NA {beta} {noise}"),
        ("chr pos a0 a1 beta_auto p", "{chrom} {pos} {other} {effect} {beta} {p}"),
    ],
)
def test_score_accepts_unambiguous_headers(header, row_template):
    scores = ooc.score(COHORT.open(), weights=write_weights(header, row_template), threads=1).scores
    assert_close(scores.filter(like="SCORE"), EXPECTED[:, None])


@pytest.mark.parametrize(
    ("header", "row_template", "message", "option", "value"),
    [
        ("SNP A1 A2 EA BETA", "{id} {alt} {ref} {effect} {beta}", "EA and A1", "effect_allele_column", "EA"),
        (
            "SNP A1 A2 A1FREQ tested_allele BETA",
            "{id} {alt} {ref} {alt_frequency} {effect} {beta}",
            "tested_allele and A1",
            "effect_allele_column",
            "tested_allele",
        ),
        (
            "SNP Allele1 Allele2 BETA SE",
            "{id} {other} {effect} {beta} {se}",
            "Allele1 and Allele2",
            "effect_allele_column",
            "Allele2",
        ),
        (
            "SNP A1 A2 EAF BETA",
            "{id} {other} {effect} {frequency} {beta}",
            "EAF contradict.*A1.*A2",
            "effect_allele_column",
            "A2",
        ),
        (
            "SNP CHR BP A1 A2 FRQ BETA",
            "{id} {chrom} {pos} {other} {effect} {frequency} {beta}",
            "FRQ contradict.*A1.*A2",
            "effect_allele_column",
            "A2",
        ),
        ("SNP A1 A2 beta_A2", "{id} {other} {effect} {beta}", "A1 and A2", "effect_allele_column", "A2"),
        ("SNP A1 b postMean", "{id} {effect} {noise} {beta}", "b and postMean", "weight_columns", "postMean"),
        ("SNP A1 BETA weight", "{id} {effect} {noise} {beta}", "BETA and weight", "weight_columns", "weight"),
        ("SNP A1 OR beta_inf", "{id} {effect} 1.1 {beta}", "OR and beta_inf", "weight_columns", "beta_inf"),
        ("SNP A1 avg mine", "{id} {effect} {count} {beta}", "avg does not look like", "weight_columns", "mine"),
        ("SNP A1 Weight P mine", "{id} {effect} {n} {p} {beta}", "Weight is a sample size", "weight_columns", "mine"),
    ],
)
def test_score_refuses_ambiguity_until_the_flag_resolves_it(header, row_template, message, option, value):
    path = write_weights(header, row_template)
    with pytest.raises(InputError, match=f"{message}.*{option}="):
        compute_scores(path)
    assert_close(compute_scores(path, **{option: value}), EXPECTED)


def test_score_refuses_munge_sumstats_columns_without_a_frequency():
    path = write_weights("SNP CHR BP A1 A2 BETA", "{id} {chrom} {pos} {ref} {alt} {alt_beta}")
    with pytest.raises(InputError, match=r"A1 and A2.*effect_allele_column="):
        compute_scores(path)
    assert_close(compute_scores(path, effect_allele_column="A2"), EXPECTED_FOR_ALT)


def test_read_weights_takes_the_statistics_of_the_chosen_population():
    path = write_weights(
        "chr pos ref alt af_AFR af_EUR beta_AFR beta_EUR se_AFR se_EUR",
        "{chrom} {pos} {ref} {alt} 0.5 {alt_frequency} {noise} {alt_beta} 9 {se}",
    )
    with pytest.raises(InputError, match="beta_AFR and beta_EUR"):
        read_weights(path)
    variants = read_weights(path, columns=["beta_EUR"]).variants
    assert_close(variants[["frequency", "se"]], FIELDS[["alt_frequency", "se"]])


@pytest.mark.parametrize("sample_count", [1, 40])
def test_frequency_check_separates_another_population_from_swapped_alleles(sample_count, monkeypatch):
    drifted = (FREQUENCY + np.random.default_rng(4).normal(0, 0.2, 120)).clip(0.01, 0.99)
    genotypes = COHORT.open().select(slice(sample_count))
    weights = FIELDS[["id", "beta"]].assign(A1=FIELDS["effect"], EAF=drifted)
    stripe_indices = []
    read_stripe = reading.StoreReader.read_stripe
    monkeypatch.setattr(
        reading.StoreReader, "read_stripe", lambda *args: stripe_indices.append(args[1]) or read_stripe(*args)
    )
    actual = ooc.score(genotypes, weights=weights, threads=1).scores["SCORE1_SUM"]
    assert_close(actual, BETA @ impute_missing(EFFECT_COPIES, 2 * drifted)[:, :sample_count])
    assert stripe_indices == [0]
    with pytest.raises(InputError, match="anticorrelated"):
        ooc.score(genotypes, weights=weights.assign(EAF=1 - FREQUENCY), threads=1)


def test_score_refuses_ids_that_contradict_positions_on_part_of_a_chromosome():
    fields = FIELDS.assign(pos=FIELDS["pos"].mask(FIELDS.index >= 110, FIELDS["pos"] - 10_000))
    path = write_weights("SNP CHR POS EA BETA", "{id} {chrom} {pos} {effect} {beta}", fields.drop(109))
    with pytest.raises(InputError, match=r"IDs contradict positions for 10 variants.*rs110.*rs109.*match_by=.id"):
        compute_scores(path)
    weights = np.delete(BETA, 109)
    assert_close(compute_scores(path, match_by="id"), weights @ np.delete(impute_missing(EFFECT_COPIES), 109, axis=0))
    alt_copies = impute_missing(COHORT.copies)[:119]
    copies = np.where(np.delete(EFFECT_IS_ALT, 109)[:, None], alt_copies, 2 - alt_copies)
    assert_close(compute_scores(path, match_by="position"), weights @ copies)


def test_score_uses_the_id_column_that_the_cohort_has():
    probes = replace(COHORT, variants=COHORT.variants.assign(id=[f"Affx{number}" for number in FIELDS["number"]]))
    path = write_weights("rsid SNPID A1 BETA", "{id} Affx{number} {effect} {beta}")
    assert_close(compute_scores(path, probes), EXPECTED)
    assert_close(compute_scores(path), EXPECTED)


def test_score_counts_a_repeated_variant_once_however_it_is_spelled():
    mirrored = FIELDS[:5].assign(effect=FIELDS["other"], other=FIELDS["effect"], beta=-FIELDS["beta"])
    repeats = [mirrored, FIELDS[5:10].assign(chrom="chr1", id="."), FIELDS[10:15].assign(chrom="NA", pos="NA")]
    fields = pd.concat([FIELDS, *repeats, FIELDS[15:16].assign(beta=9)])
    path = write_weights("SNP CHR POS EA OA BETA", "{id} {chrom} {pos} {effect} {other} {beta}", fields)
    result = ooc.score(COHORT.open(), weights=path, threads=1)
    assert_close(result.scores["SCORE1_SUM"], EXPECTED - BETA[15] * impute_missing(EFFECT_COPIES)[15])
    assert result.sources[["matched", "repeated", "weights_conflict"]].to_numpy().tolist() == [[119, 15, 2]]


def test_score_leaves_out_and_counts_pgs_catalog_rows_without_a_locus():
    unplaced = [
        ". 6 . HLA-DRB1*15:01 0.5 . .",
        "HLA-DQ2.5 6 . P 0.5 . .",
        "rs1;rs2 1 20000;30000 AG 0.5 TRUE .",
        "rs3 1 40000 e4/e4 . TRUE 0.7",
        "rs4_x_rs5 . . A_x_G 0.5 . .",
    ]
    header = "rsID chr_name chr_position effect_allele effect_weight is_haplotype dosage_2_weight"
    row_template = "{id} {chrom} {pos} {effect} {beta} FALSE ."
    path = write_weights("\n".join([header, *unplaced]), row_template, FIELDS[:6], "#variants_number=11\n")
    result = ooc.score(COHORT.open(), weights=path, threads=1)
    assert_close(result.scores["SCORE1_SUM"], BETA[:6] @ impute_missing(EFFECT_COPIES)[:6])
    assert result.sources["unplaced"].tolist() == [5]


def test_read_weights_refuses_fewer_rows_than_declared():
    with pytest.raises(InputError, match="variants_number=121 but has 120 rows"):
        read_weights(write_weights(*LAYOUTS["PGS Catalog"], preamble="#variants_number=121\n"))


@pytest.mark.parametrize("dosages", [False, True])
def test_score_counts_dominant_and_recessive_rows(dosages):
    dense = simulate_cohort(40, 120, missing_rate=0.05, dosages=dosages)
    kind = np.array(["additive", "dominant", "recessive"])[np.arange(120) % 3]
    fields = FIELDS.assign(kind=kind)
    path = write_weights("SNP EA EAF BETA effect_type", "{id} {effect} {frequency} {beta} {kind}", fields)
    copies = np.where(EFFECT_IS_ALT[:, None], dense.copies, 2 - dense.copies)
    expected = (BETA * (kind == "additive")) @ impute_missing(copies, 2 * FREQUENCY)
    expected += (BETA * (kind == "dominant")) @ impute_missing(np.minimum(copies, 1), 1 - (1 - FREQUENCY) ** 2)
    expected += (BETA * (kind == "recessive")) @ impute_missing(np.maximum(copies - 1, 0), FREQUENCY**2)
    assert_close(compute_scores(path, dense), expected)


@pytest.mark.parametrize("inheritance", ["dominant", "recessive"])
def test_score_agrees_with_plink2_on_non_additive_weights(program, inheritance):
    simulate_cohort(60, 120, missing_rate=0).write_bed("cohort")
    path = write_weights(f"rsID effect_allele effect_weight is_{inheritance}", "{id} {effect} {beta} True")
    run_plink2(program, "--bfile", "cohort", "--score", path, 1, 2, 3, "header", inheritance, "cols=+scoresums")
    assert_close(
        ooc.score("cohort.bed", weights=path).scores["SCORE1_SUM"], read_output_table("plink2.sscore")["SCORE1_SUM"]
    )


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_score_reads_spreadsheets_and_parquet(suffix):
    table = FIELDS[["id", "effect", "beta"]].rename(columns={"effect": "A1"})
    (table.to_excel if suffix == "xlsx" else table.to_parquet)(f"weights.{suffix}", index=False)
    assert_close(compute_scores(f"weights.{suffix}"), EXPECTED)


def test_read_weights_splits_the_alts_and_traits_of_a_gwas_vcf():
    header = "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT height bmi\n1 5 . A C,G . . . ES:SE 0.1,0.2:1,1 -0.3,.:1,1"
    weights = read_weights(write_weights(header, "1 9 . T C . . . LP:ES 1:0.4 .", FIELDS[:1], "##fileformat=VCFv4.2\n"))
    assert weights.score_names == ["height", "bmi"]
    assert weights.variants["effect"].tolist() == ["C", "G", "C"]
    assert weights.values.tolist() == [[0.1, -0.3], [0.2, 0], [0.4, 0]]


def test_read_weights_warns_of_a_gwas_vcf_with_fewer_records_than_declared(caplog):
    read_weights(write_weights(*LAYOUTS["GWAS-VCF"], preamble="##SAMPLE=<ID=height,HarmonisedVariants=500>\n"))
    assert "HarmonisedVariants=500 but has 120 rows" in caplog.text


def write_gvcf(sample):
    """Write one sample's calls, with a reference block over each range of homozygous reference sites."""
    lines = ["##fileformat=VCFv4.2", '##INFO=<ID=END,Number=1,Type=Integer,Description="End">']
    lines += ['##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">']
    lines += ["#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT one".replace(" ", "\t")]
    for chrom, sites in COHORT.variants.assign(copies=np.nan_to_num(COHORT.copies[:, sample])).groupby("chrom"):
        start = 1
        for site in sites[sites["copies"] > 0].itertuples():
            lines.append(f"{chrom}\t{start}\t.\tT\t<NON_REF>\t.\t.\tEND={site.pos - 1}\tGT\t0/0")
            lines.append(f"{chrom}\t{site.pos}\t.\tA\tG,<NON_REF>\t.\t.\t.\tGT\t{int(site.copies) - 1}/1")
            start = site.pos + 1
        lines.append(f"{chrom}\t{start}\t.\tT\t<NON_REF>\t.\t.\tEND=2000000\tGT\t0/0")
    with open("sample.g.vcf", "w") as file:  # noqa: PTH123
        file.write("\n".join(lines) + "\n")
    return "sample.g.vcf"


def test_score_counts_reference_blocks_where_the_reference_allele_is_known():
    gvcf = write_gvcf(0)
    alt_copies = np.nan_to_num(COHORT.copies[:, 0])
    scores = ooc.score(gvcf, weights=write_weights(*LAYOUTS["plink2 --glm"])).scores
    assert_close(scores["SCORE1_SUM"], BETA @ np.where(EFFECT_IS_ALT, alt_copies, 2 - alt_copies))
    assert scores["ALLELE_CT"].tolist() == [240]
    # The records show that EA is ALT.
    path = write_weights("CHR POS EA OA BETA", "{chrom} {pos} {alt} {ref} {alt_beta}")
    assert_close(ooc.score(gvcf, weights=path).scores["SCORE1_SUM"], ALT_BETA @ alt_copies)
    with pytest.raises(InputError, match="no column REF"):
        ooc.score(gvcf, weights=write_weights(*LAYOUTS["PGS Catalog"]), min_matched=1)
    with pytest.raises(InputError, match="120 of 120 matched variants fall in reference blocks"):
        ooc.score(gvcf, weights=write_weights(*LAYOUTS["FinnGen"], FIELDS.assign(pos=FIELDS["shifted_pos"])))


@pytest.mark.parametrize("command", ["cv", "fit"])
def test_weights_flags_configure_external(command, capsys):
    dense = simulate_cohort(120, 120)
    fields = FIELDS.assign(id=FIELDS["id"].mask(FIELDS.index >= 60, "absent"))
    path = write_weights("SNP A1 EA BETA", "{id} {alt} {effect} {beta}", fields)
    arguments = [command, dense.write_bed("cohort"), "--pheno", "cohort.pheno.tsv", "--trait", "y", "--pcs", "0"]
    arguments += ["--folds", "3", "--out", "result", "--weights", path, "--effect-allele-column", "EA"]
    assert run_cli([*arguments, "--model", "gblup"]) == 2
    assert "--model external" in capsys.readouterr().err
    assert run_cli([*arguments, "--model", "external"]) == 2
    assert "--min-matched" in capsys.readouterr().err
    assert run_cli([*arguments, "--model", "external", "--min-matched", "0.5"]) == 0


def test_fit_refuses_to_save_non_additive_weights():
    dense = simulate_cohort(120, 120)
    path = write_weights("rsID effect_allele effect_weight is_dominant", "{id} {effect} {beta} True")
    with pytest.raises(InputError, match="dominant or recessive"):
        ooc.fit(dense.open(), pheno=dense.table, trait="y", pcs=0, folds=3, model="external", weights=path)


@pytest.mark.parametrize(
    ("header", "row_template", "message"),
    [
        ("SNP A1 A2 RA BETA", "{id} {alt} {ref} {effect} {beta}", "A1 and RA could each"),
        ("SNP A1 A2 Effect.AL BETA", "{id} {alt} {ref} {effect} {beta}", "Effect.AL and A1 could each"),
        ("SNP Allele1 Allele2 Effect StdErr Tstat", "{id} {effect} {other} {beta} {se} 1", "Allele1 and Allele2"),
        ("SNP A1 BETA PRS_CS", "{id} {effect} {noise} {beta}", "BETA and PRS_CS could each"),
        ("SNP A1 TotalWeight Z", "{id} {effect} {n} {noise}", "TotalWeight is a sample size"),
        ("SNP A1 Z_meta", "{id} {effect} {count}", "Z_meta does not look like weights"),
        ("SNP A1 P_meta", "{id} {effect} {p}", "P_meta does not look like weights"),
    ],
)
def test_read_weights_refuses_ambiguous_columns_under_unknown_headings(header, row_template, message):
    with pytest.raises(InputError, match=message):
        read_weights(write_weights(header, row_template))


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("rsid reference alternate beta stderr", "{id} {ref} {alt} {alt_beta} {se}"),
        ("CHROM POS REF_ALLELE ALT_ALLELE ALT_EFFSIZE SE", "{chrom} {pos} {ref} {alt} {alt_beta} {se}"),
        ("cptid EA OA BETA", "{chrom}:{pos} {alt} {ref} {alt_beta}"),
        ("SNP A1 A2 ancestral Estimate SE", "{id} {alt} {ref} {effect} {alt_beta} {se}"),
        ("SNP A1 BMI_z", "{id} {alt} {alt_beta}"),
        ("SNP CHR BP A1 A2 BETA", "{id} {chrom} {pos} {alt} {ref} {alt_beta}"),
    ],
)
def test_score_accepts_other_headings_for_weights_of_alt(header, row_template):
    assert_close(compute_scores(write_weights(header, row_template)), EXPECTED_FOR_ALT)


@pytest.mark.parametrize(("heading", "cell"), [("model", "recessive"), ("recessive", "TRUE")])
def test_score_finds_inheritance_under_other_headings(heading, cell):
    path = write_weights(f"SNP EA EAF BETA {heading}", "{id} {effect} {frequency} {beta} " + cell)
    assert_close(compute_scores(path), BETA @ impute_missing(np.maximum(EFFECT_COPIES - 1, 0), FREQUENCY**2))


def test_score_refuses_munge_sumstats_columns_on_genotypes_that_lost_their_ref():
    is_swapped = np.arange(120) % 10 < 3  # PLINK 1.9 calls the major allele REF
    swapped = replace(
        COHORT,
        copies=np.where(is_swapped[:, None], 2 - COHORT.copies, COHORT.copies),
        variants=COHORT.variants.assign(ref=np.where(is_swapped, "G", "A"), alt=np.where(is_swapped, "A", "G")),
    )
    path = write_weights("SNP CHR BP A1 A2 BETA", "{id} {chrom} {pos} {ref} {alt} {alt_beta}")
    with pytest.raises(InputError, match=r"REF in 70%.*A1 and A2"):
        compute_scores(path, swapped)
    assert_close(compute_scores(path, swapped, effect_allele_column="A2"), EXPECTED_FOR_ALT)


def test_score_counts_a2_only_if_the_frequencies_confirm_it():
    fields = FIELDS.assign(frequency=np.random.default_rng(5).random(120))
    path = write_weights("SNP CHR BP A1 A2 FRQ BETA", "{id} {chrom} {pos} {ref} {alt} {frequency} {beta}", fields)
    with pytest.raises(InputError, match=r"FRQ does not confirm.*A1 and A2"):
        compute_scores(path)


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("rsID", "{chrom}:{pos}:{ref}:{alt}"),
        ("reference_allele alternate_allele", "{ref} {alt}"),
    ],
)
def test_score_takes_the_ref_of_reference_blocks_from_other_columns(header, row_template):
    path = write_weights(
        f"{header} chr_name chr_position effect_allele other_allele effect_weight",
        row_template + " {chrom} {pos} {effect} {other} {beta}",
    )
    alt_copies = np.nan_to_num(COHORT.copies[:, 0])
    scores = ooc.score(write_gvcf(0), weights=path, min_matched=1).scores
    assert_close(scores["SCORE1_SUM"], BETA @ np.where(EFFECT_IS_ALT, alt_copies, 2 - alt_copies))


@pytest.mark.parametrize("preamble", ["##variants_number=121\n", "# Number of Variants = 121\n"])
def test_read_weights_finds_other_spellings_of_the_declared_row_count(preamble):
    with pytest.raises(InputError, match="121 but has 120 rows"):
        read_weights(write_weights(*LAYOUTS["PGS Catalog"], preamble=preamble))
