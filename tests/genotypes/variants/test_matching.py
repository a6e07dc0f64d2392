import gzip

import numpy as np
import pandas as pd
import pytest

from ooc.errors import InputError
from ooc.formats.weights.reading import read_weights
from ooc.genotypes.variants.index import VariantIndex
from ooc.genotypes.variants.matching import match_variants

COMPLEMENT = str.maketrans("ACGT", "TGCA")


def parse_table(text, columns):
    """Parse `text`, with rows separated by ";" and cells by spaces."""
    return pd.DataFrame([row.split() for row in text.split(";")], columns=columns).astype({"pos": int})


def parse_variants(text):
    return parse_table(text, ["chrom", "pos", "id", "ref", "alt"])


def parse_query(text):
    return parse_table(text, ["chrom", "pos", "id", "effect", "other"])


def compute_scores(match, weights, frequency, alt):
    """Return dense scores from the ALT counts `alt` (variants, samples), with NaN for a missing call."""
    cohort_weights = match.compute_cohort_weights(weights, frequency)
    alt = alt[cohort_weights.variant_indices]
    return (
        cohort_weights.constant
        + np.nan_to_num(alt).T @ cohort_weights.per_alt
        + np.isnan(alt).T @ cohort_weights.if_missing
    )


def count_effect_copies(query, variants, alt):
    """Return the copies of each effect allele of `query` in one sample, whose ALT counts at `variants` are `alt`."""
    match = match_variants(parse_query(query), parse_variants(variants), min_matched=0)
    query_count = len(match.status)
    return compute_scores(match, np.eye(query_count), np.zeros(query_count), np.array(alt, float)[:, None])[0].tolist()


def get_statuses(query, variants):
    return match_variants(parse_query(query), parse_variants(variants), min_matched=0).to_table()["status"].tolist()


def find_case_file(cases, case, pattern):
    """Return the file that matches `pattern` in the input case `case`, or else in the clean case."""
    return next(iter(sorted((cases / case).glob(pattern))), None) or next((cases / "clean").glob(pattern))


def compute_effect_frequency(match, alt_frequency):
    terms = np.where(match.term_signs == 0, 0, match.term_signs * alt_frequency[match.term_variant_indices])
    return match.offset / 2 + np.bincount(match.term_query_indices, terms, len(match.status))


def score_case(cases, case, variants=None, alt=None):
    """Return the actual and the expected scores of the input case `case`."""
    ids = pd.read_csv(find_case_file(cases, case, "*.fam"), sep=r"\s+", header=None, dtype=str)[1]
    if variants is None:
        names = ["chrom", "id", "cm", "pos", "alt", "ref"]
        variants = pd.read_csv(find_case_file(cases, case, "*.bim"), sep=r"\s+", names=names, dtype={"chrom": str})
        packed = np.fromfile(find_case_file(cases, case, "*.bed"), np.uint8)[3:].reshape(len(variants), -1, 1)
        codes = (packed >> np.array([0, 2, 4, 6]) & 3).reshape(len(variants), -1)[:, : len(ids)]
        alt = np.array([2, np.nan, 1, 0])[codes]
    weights = read_weights(find_case_file(cases, case, "[ws][eu]*"))
    match = match_variants(weights.variants, variants, name=weights.name, build=weights.build)
    call_counts = np.maximum((~np.isnan(alt)).sum(axis=1), 1)
    cohort_frequency = compute_effect_frequency(match, np.nansum(alt, axis=1) / call_counts / 2)
    frequency = weights.variants["frequency"].fillna(pd.Series(cohort_frequency)).to_numpy()
    expected = pd.read_csv(find_case_file(cases, case, "expected_scores.tsv"), sep="\t", dtype={"IID": str})
    return compute_scores(match, weights.values[:, 0], frequency, alt), expected.set_index("IID")["score"][ids]


@pytest.mark.parametrize(
    "case",
    [
        "clean",
        "plink19_rewrite",
        "variant_ids_dot",
        "chr_spelling",
        "small_batch",
        "crlf",
        "weights_harmonized",
        "weights_strand_flip",
        "weights_palindromic",
        "sumstats_gwas_ssf",
        "sumstats_plink2_glm",
        "sumstats_regenie",
    ],
)
def test_match_variants_gives_the_expected_scores_of_each_case(cases, case):
    np.testing.assert_allclose(*score_case(cases, case), atol=1e-6)  # the files print 8 digits


def test_match_variants_scores_the_multiallelic_case(cases):
    rows = []
    alt = []
    with gzip.open(cases / "vcf_multiallelic" / "cohort.vcf.gz", "rt") as stream:
        for chrom, pos, name, ref, alts, *rest in (line.split() for line in stream if line[0] != "#"):
            calls = [call.split(":")[0].replace("|", "/").split("/") for call in rest[4:]]
            for number, allele in enumerate(alts.split(","), 1):
                rows.append((chrom, int(pos), name, ref, allele))
                alt.append([np.nan if "." in call else 2 * call.count(str(number)) / len(call) for call in calls])
    variants = pd.DataFrame(rows, columns=["chrom", "pos", "id", "ref", "alt"])
    np.testing.assert_allclose(*score_case(cases, "clean", variants, np.array(alt)), atol=1e-6)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("weights_wrong_build", "0 of 120.*GRCh37"),
        ("weights_or_as_beta", "like odds ratios"),
        ("weights_non_additive", "dosage_0_weight, dosage_1_weight, dosage_2_weight"),
    ],
)
def test_match_variants_rejects_invalid_cases(cases, case, message):
    with pytest.raises(InputError, match=f"weights.tsv.*{message}"):
        score_case(cases, case)


@pytest.mark.parametrize("with_other", [True, False])
@pytest.mark.parametrize("strand", ["same", "opposite", "mixed"])
def test_match_variants_counts_alleles_in_a_cohort_and_in_a_single_sample(strand, with_other):
    rng = np.random.default_rng(1)
    variant_count = 300
    sample_count = 4
    ref, alt = np.array([rng.choice(list("ACGT"), 2, replace=False) for _ in range(variant_count)]).T
    counts = rng.integers(0, 3, (variant_count, sample_count)).astype(float)
    counts[rng.random(counts.shape) < 0.1] = np.nan
    coordinates = {
        "chrom": rng.choice(["1", "2", "X"], variant_count),
        "pos": rng.permutation(variant_count) + 1,
        "id": ".",
    }
    is_effect_alt = rng.random(variant_count) < 0.5
    query = pd.DataFrame(
        {**coordinates, "effect": np.where(is_effect_alt, alt, ref), "other": np.where(is_effect_alt, ref, alt)}
    )
    is_palindromic = (query["effect"].str.translate(COMPLEMENT) == query["other"]).to_numpy()
    is_flipped = rng.random(variant_count) < {"same": 0, "opposite": 1, "mixed": 0.3}[strand]
    for column in ("effect", "other"):
        query[column] = query[column].mask(is_flipped, query[column].str.translate(COMPLEMENT))
    if not with_other:
        query["other"] = "."
    weights = rng.normal(size=variant_count)
    frequency = rng.random(variant_count)
    expected = np.where(np.isnan(counts), 2 * frequency[:, None], np.where(is_effect_alt[:, None], counts, 2 - counts))
    expected = (weights * ~(is_palindromic & (strand == "mixed"))) @ expected

    def match_and_score(ref, alt, counts):
        order = rng.permutation(variant_count)
        variants = pd.DataFrame({**coordinates, "ref": ref, "alt": alt}).iloc[order]
        match = match_variants(query, VariantIndex(variants), min_matched=0)
        assert match.strand == strand
        return compute_scores(match, weights, frequency, counts[order])

    np.testing.assert_allclose(match_and_score(ref, alt, counts), expected)
    if strand == "mixed" and not with_other:
        return  # one allele on each side cannot show which SNPs are A/T or C/G
    for sample_index, sample_counts in enumerate(counts.T):
        observed_ref = np.where(sample_counts < 2, ref, ".")
        observed_alt = np.where(sample_counts > 0, alt, "0")
        np.testing.assert_allclose(
            match_and_score(observed_ref, observed_alt, sample_counts[:, None]), expected[sample_index]
        )
        # PLINK 1.9 puts the only allele seen in the second column.
        rewritten = np.where(sample_counts == 2, alt, observed_ref), np.where(sample_counts == 2, "0", observed_alt)
        np.testing.assert_allclose(
            match_and_score(*rewritten, np.where(sample_counts == 2, 0, sample_counts)[:, None]), expected[sample_index]
        )


def test_match_variants_counts_each_allele_of_a_multiallelic_site():
    site = "1 5 . A C; 1 5 . A G; 1 5 . A G; 1 5 . AT A"  # with a repeated probe and a deletion
    query = "1 5 . A C; 1 5 . C A; 1 5 . G C; 1 5 . G .; 1 5 . A AT"
    assert count_effect_copies(query, site, [0, 1, 1, 2]) == [1, 0, 1, 1, 2]


def test_match_variants_finds_a_snp_padded_by_a_deletion():
    site = "1 5 . AT A; 1 5 . AT GT"
    assert count_effect_copies("1 5 . G A; 1 5 . GT AT; 1 5 . A AT; 1 5 . AT A", site, [0, 2]) == [2, 2, 0, 0]
    assert count_effect_copies("1 5 . GT AT; 1 5 . GC AT", "1 5 . A G", [1]) == [1, 0]


@pytest.mark.parametrize("unobserved_allele", ["<NON_REF>", "<*>"])
def test_match_variants_treats_an_unobserved_allele_as_a_wildcard(unobserved_allele):
    assert count_effect_copies("1 5 . A G; 1 5 . G A", f"1 5 . A {unobserved_allele}", [0]) == [2, 0]
    assert count_effect_copies("1 5 . A G; 1 5 . G A", f"1 5 . A G; 1 5 . A {unobserved_allele}", [1, 0]) == [1, 1]


def test_match_variants_groups_an_unmapped_multiallelic_site_by_id():
    assert count_effect_copies("0 0 a A C", "0 0 a A C; 0 0 a A G; 0 0 . A T", [0, 1, 2]) == [1]


def test_match_variants_treats_equal_ref_and_alt_as_a_constant():
    for alt_count in (0, 2):
        assert count_effect_copies("1 5 . G A; 1 5 . A G; 1 5 . G G", "1 5 . G G", [alt_count]) == [2, 0, 2]


def test_match_variants_distinguishes_insertions_deletions_and_repeated_probes():
    assert count_effect_copies("1 5 . AT A; 1 5 . A AT", "1 5 . AT A; 1 5 . A AT", [1, 2]) == [2, 1]
    assert count_effect_copies("1 5 b G A; 1 5 a G A", "1 5 a A G; 1 5 b A G", [1, 2]) == [2, 1]


def test_match_variants_uses_ids_if_either_side_is_unmapped():
    assert count_effect_copies("0 0 a G A; 1 7 b g a; 1 -9 c A G", "1 5 a A G; 0 0 b A G; 1 -9 c A G", [1, 2, 2]) == [
        1,
        2,
        0,
    ]


def test_match_variants_reports_the_status_of_every_unmatched_variant():
    variants = "1 1 a A G; 1 2 b A G; 1 3 c A T; 1 4 d A G; 1 5 d A G; 0 0 . A G"
    query = "1 1 . A G; 1 2 . T C; 1 3 . A T; 0 0 d A G; 1 9 . A G; 2 1 . A G; 1 1 . A C; 0 0 . A G"
    assert " ".join(get_statuses(query, variants)) == (
        "matched matched strand_ambiguous id_ambiguous not_found chromosome_absent alleles_differ not_found"
    )
    with pytest.raises(InputError, match=r"2 of 8.*lack \(2\)"):
        match_variants(parse_query(query), parse_variants(variants))


def test_match_variants_resolves_chromosome_aliases():
    assert count_effect_copies(
        "chrX 5 . G A; X 6 . G A; chrM 5 . G A", "23 5 . A G; 25 6 . A G; 26 5 . A G", [1, 2, 1]
    ) == [1, 2, 1]
    sheep = "23 5 . A G; X 5 . A G; 25 5 . A G"
    assert count_effect_copies("X 5 . A G; 23 5 . A G; 25 5 . A G", sheep, [0, 1, 2]) == [1, 2, 0]
    assert get_statuses("X 5 . A G", "23 5 . A G; 29 5 . A G") == ["chromosome_absent"]


def test_match_variants_uses_only_rsids_on_another_build():
    variants = "1 10 rs1 A G; 1 20 rs2 A G; 1 30 rs3 A G; 1 40 snp4 A G"
    query = "1 20 rs1 G A; 1 21 rs2 G A; 1 31 rs3 G A; 1 41 snp4 G A"
    assert count_effect_copies(query, variants, [1, 2, 1, 2]) == [1, 2, 1, 0]


def test_match_variants_matches_the_mouse_data_to_itself(mouse):
    names = ["chrom", "id", "cm", "pos", "alt", "ref"]
    variants = pd.read_csv(mouse / "mouse.bim", sep=r"\s+", names=names, dtype={"chrom": str})
    match = match_variants(variants.rename(columns={"alt": "effect", "ref": "other"}), variants)
    np.testing.assert_array_equal(match.variant_indices, np.arange(len(variants)))
    np.testing.assert_array_equal(match.is_swapped, variants["ref"] == variants["alt"])


def count_copies_or_status(query, variants, alt_copies):
    """Return the copies of each effect allele, and each status, for `query` rows that end with the reference allele."""
    query = parse_table(query, ["chrom", "pos", "id", "effect", "other", "ref"])
    match = match_variants(query, parse_variants(variants), min_matched=0)
    actual = compute_scores(match, np.eye(len(query)), np.zeros(len(query)), np.array(alt_copies, float)[:, None])[0]
    return [
        count if status == "matched" else status
        for count, status in zip(actual, match.to_table()["status"], strict=True)
    ]


@pytest.mark.parametrize(
    ("query", "variants", "alt_copies", "expected"),
    [
        ("1 5 . A AT A; 1 5 . A AT AT", "1 5 . A AT; 1 5 . AT A", [2, 1], [0, 1]),
        ("1 5 . GAA GA .; 1 4 . CG CGA .", "1 5 . GA G", [2], [0, 2]),
        ("1 5 . GA G G; 1 5 . G GA GA", "1 5 . GA G; 1 5 . GA GAA", [0, 2], [2, 0]),
        ("1 5 . I D .; 1 5 . D I3 .; 1 5 . D R .; 1 5 . I . .", "1 5 . ATT A; 1 5 . A C", [2, 0], [0, 2, 2, 0]),
        ("1 5 . AT A .; 1 5 . A AT .", "1 5 . D I", [2], [2, 0]),
        ("0 0 a - TT .; 0 0 a - G .", "1 5 a ATT A", [2], [2, "alleles_differ"]),
        ("1 5 . I D .; 1 5 a I D .", "1 5 a A AT; 1 5 b A ATT", [2, 0], ["indel_ambiguous", 2]),
        ("1 5 . I D .", "1 5 . A G", [1], ["alleles_differ"]),
        (
            "1 5 . C CT CT; 1 5 . CT C CT; 1 5 . C CT C; 1 5 . C CT .",
            "1 5 . C <NON_REF>",
            [0],
            [0, 2, 2, "reference_unknown"],
        ),
        ("1 5 . C CT CT", "1 5 . C .", [0], [0]),
        ("1 5 . CT C CT; 1 5 . C CT CT", "1 5 . C CT; 1 5 . C <*>", [2, 0], [2, 0]),
        ("1 5 . C A .; 1 5 . A C .", "1 5 . CT C; 1 5 . CT <*>", [1, 0], [2, 0]),
        ("0 0 chr1:5 G A .; 0 0 1-5-A-G A . .; 0 0 1:7 G A .", "1 5 rs1 A G; 1 9 1:7 A G", [2, 1], [2, 0, 1]),
    ],
)
def test_match_variants_resolves_other_spellings_of_a_variant(query, variants, alt_copies, expected):
    assert count_copies_or_status(query, variants, alt_copies) == expected


@pytest.mark.parametrize(
    ("snp_alleles", "indel_ref", "indels", "expected"),
    [
        (["G A ."], ".", "1 99 . A AT; 1 99 . AT A", 1),
        (["A G ."], ".", "1 99 . A AT; 1 99 . AT A", 0),
        (["A G .", "G A ."], ".", "1 99 . A AT; 1 99 . AT A", "indel_ambiguous"),
        (["A G A", "G A A"], "AT", "1 99 . A AT; 2 1 . A G", "alleles_differ"),
        (["A G A", "G A G"], "AT", "1 99 . A AT; 2 1 . A G", 0),
    ],
)
def test_match_variants_orients_indels_by_the_snps(snp_alleles, indel_ref, indels, expected):
    query = [f"1 {pos} . {snp_alleles[pos % len(snp_alleles)]}" for pos in range(1, 41)]
    variants = [f"1 {pos} . A G" for pos in range(1, 41)]
    actual = count_copies_or_status(
        ";".join([f"1 99 . A AT {indel_ref}", *query]), ";".join([indels, *variants]), [2] + [1] * 41
    )
    assert actual[0] == expected


def test_match_variants_ignores_ids_that_recur_by_chance_under_another_naming_scheme():
    variants = ";".join(f"1 {pos} 1:{pos + 38} A G" for pos in range(1, 41))
    assert set(get_statuses(";".join(f"1 {pos} 1:{pos} G A" for pos in range(1, 41)), variants)) == {"matched"}


def test_match_variants_excludes_a_single_conflicting_id():
    variants = "1 1 a A G; 1 2 b A G; 1 3 c A G"
    assert get_statuses("1 1 b G A; 1 3 c G A; 1 2 new G A", variants) == ["id_conflict", "matched", "matched"]


def test_match_variants_reuses_a_match_only_for_equal_variants():
    cohort = pd.DataFrame({"chrom": "1", "pos": [10, 20], "id": ["a", "b"], "ref": "A", "alt": "G"})
    index = VariantIndex(cohort)
    query = cohort.rename(columns={"alt": "effect", "ref": "other"})
    first = match_variants(query.assign(frequency=0.1), index)
    second = match_variants(query.assign(frequency=0.2), index)
    assert second.variant_indices is first.variant_indices
    assert second.query_variants["frequency"].tolist() == [0.2, 0.2]
    assert match_variants(query.assign(effect="A", other="G"), index).is_swapped.all()
    assert match_variants(query.assign(effect="A", other="G"), index, match_by="id").is_id_match.all()
