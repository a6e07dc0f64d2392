"""The declarative table of known layouts of weights and GWAS files.

A pattern is a regular expression that must match a whole heading, in lower case and without punctuation. A role's
patterns are separated by spaces, in order of preference.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# The headings of each role in any layout that does not override it.
COMMON_HEADINGS = {
    "chrom": "chrname chromosome chrom chr chrid",
    "pos": "chrposition basepairlocation pos bp position ps basepair beg genpos",  # BOLT-LMM's GENPOS is in morgans
    "id": "rsid rsids id snp snpid markername markerid marker variantid variant rs predictor name snpname sid",
    "effect": (
        "effectallele ea (eff|effect|test|tested|coded|counted|assessed|inc|increasing|risk|scored?)al(l|lele)? "
        "alleleeffect a1 allele1 allele"
    ),
    "other": "otherallele noneffectallele noncodedallele decallele nea oa omitted ax a2 allele0 allele2 a0",
    "ref": "ref",
    "alt": "alt alt1",
    "beta": "effectweight beta weight b effect effectsize a1effect logor lnor logodds",
    "ratio": "oddsratio hazardratio or hr",
    "se": "standarderror se logorse stderr sebeta betase",
    "z": "z zscore zstat tstat zvalue",
    "n": "n obsct samplesize totalsamplesize ntotal totaln nmiss nsamples neff",
    "effective_n": "neff neffective effectiven effectivesamplesize",
    "half_effective_n": "neffhalf neffdiv2",
    "n_cases": "ncases? nca ncas numcases?",
    "n_controls": "ncontrols? nco ncon nctrl numcontrols?",
    "frequency": (
        "allelefrequencyeffect effectallelefreq(uency)? eaf a1fre?q af1 freq1 fre?qa1 afalt altfreqs? altaf "
        "afallele2 a2fre?q fre?q af frequency"
    ),
    "p": "pvalue p pval",
    "minus_log10_p": "neglog10p(val|value)? log10p mlogp",
    "test": "test",
    "error": "errcode",
    "extra": "extra",
    "effect_type": "effecttype",
    "accession": "accession",
    "dominant": "isdominant",
    "recessive": "isrecessive",
    "haplotype": "ishaplotype",
    "diplotype": "isdiplotype",
    "interaction": "isinteraction",
    "hm_id": "hmrsid",
    "hm_other": "hminferotherallele",
}

# For a frequency heading that names an allele, the headings of that allele's column.
FREQUENCY_ALLELES = {
    "a1fre?q|af1|freq1|fre?qa1": "a1 allele1",
    "afallele2|a2fre?q": "allele2 a2",
    "afalt|altfreqs?|altaf": "alt",
    "minoraf": "minorallele",
}
UNSPECIFIED_FREQUENCY = "fre?q|af|frequency"
# Only as a pair do these name the genome's alleles: alone, reference_allele is the effect allele in GWAMA output.
REF_HEADING = "ref(erence)?(allele)?"
ALT_HEADING = "alt(ernate|ernative)?(allele)?"


@dataclass(frozen=True)
class WeightsLayout:
    """One program's or standard's columns."""

    name: str
    signature: str  # patterns that must each match a heading
    headings: Mapping[str, str] = field(default_factory=dict)  # overrides of COMMON_HEADINGS; "" drops a role
    ignored: str = ""  # patterns of columns that resemble a weight or an effect allele but are neither
    leading: str = ""  # the exact first headings, where only their order identifies the layout
    excluded: str = ""  # patterns of columns that rule the layout out
    joint_markers: str = ""  # patterns of columns which show that the effects are joint, not those of a GWAS
    defines_frequency: bool = True  # whether a heading such as FRQ is known to refer to the effect allele
    is_pgs_catalog: bool = False
    may_count_other_allele: bool = False  # the header fits files of both conventions; the genotypes decide

    def get_patterns(self, role: str) -> list[str]:
        """Return the heading patterns of `role`, in order of preference."""
        return self.headings.get(role, COMMON_HEADINGS.get(role, "")).split()


_EFFECT_IS_ALT = {"effect": "alt", "other": "ref"}
_SAIGE_HEADINGS = "a[cf]allele2|tstat|vart(star)?|pvaluena|isspa(converge)?|missingrate|imputationinfo"
_METAL_HEADINGS = "effect|stderr|direction|freq1"

GWAS_SSF = WeightsLayout("GWAS-SSF", "chromosome basepairlocation effectallele", {"ref_role": "refallele"})
GWAS_VCF = WeightsLayout(
    "GWAS-VCF", "chrom ref alt", {**_EFFECT_IS_ALT, "z": "ez", "n": "ss", "n_cases": "nc", "minus_log10_p": "lp"}
)
PLAIN = WeightsLayout("plain", "", defines_frequency=False)

# The first layout whose signature fits is used, so specific layouts precede general ones.
LAYOUTS = (
    WeightsLayout(
        "harmonized PGS Catalog",
        "hmchr hmpos effectallele",
        {"chrom": "hmchr", "pos": "hmpos", "author_pos": "chrposition"},
        ignored="a1 allele1 riskallele",
        is_pgs_catalog=True,
    ),
    WeightsLayout("PGS Catalog", "effectallele effectweight.*", ignored="a1 allele1 riskallele", is_pgs_catalog=True),
    WeightsLayout(
        "harmonized GWAS Catalog",
        "hmchrom hmpos hmeffectallele",
        {
            "chrom": "hmchrom",
            "pos": "hmpos",
            "effect": "hmeffectallele",
            "other": "hmotherallele",
            "beta": "hmbeta",
            "ratio": "hmoddsratio",
            "frequency": "hmeffectallelefrequency",
            "z": "",
        },
        ignored="effectallele beta",
    ),
    GWAS_SSF,
    WeightsLayout("plink2 --glm", "chrom a1 test|obsct"),
    WeightsLayout("REGENIE", "genpos allele0 allele1 chrom", {"pos": "genpos"}),
    WeightsLayout("BOLT-LMM", "allele1 allele0 pboltlmm(inf)?", {"p": "pboltlmm pboltlmminf"}),
    WeightsLayout("GEMMA", "rs ps allele1 allele0", {"p": "pwald plrt pscore", "n": "nobs"}),
    WeightsLayout(
        "SAIGE",
        f"allele1 allele2 {_SAIGE_HEADINGS}",
        {"effect": "allele2", "other": "allele1", "z": ""},  # Tstat is a score statistic
        excluded=_METAL_HEADINGS,
    ),
    WeightsLayout(
        "METAL",
        f"allele1 allele2 markername|{_METAL_HEADINGS}",
        {"effect": "allele1", "other": "allele2"},
        excluded=_SAIGE_HEADINGS,
    ),
    WeightsLayout("daner", r"a1 a2 frqa\d+ frqu\d+", {"frequency": r"frqu\d+"}),
    WeightsLayout("fastGWA", "snp a1 a2 af1 beta"),
    WeightsLayout(
        "COJO joint",
        "refa bj",
        {"effect": "refa", "beta": "bj", "se": "bjse", "p": "pj"},
        ignored="b",
        joint_markers="bj",
    ),
    WeightsLayout("COJO", "snp a1 a2 freq b se"),
    WeightsLayout("GCTB", "a1 a1effect", joint_markers="pip varexplained lastsampleeff"),
    WeightsLayout(
        "LDAK",
        "predictor a1 a2",
        {"mean_count": "cent(re|er) a1mean", "se": "se sd", "p": "p waldp"},
        ignored=r"effectliability sampling\d+ jackknife.*",
    ),
    WeightsLayout("LDpred2", "a0 a1", defines_frequency=False),
    WeightsLayout(
        "MungeSumstats",
        "",
        leading="SNP CHR BP A1 A2",
        defines_frequency=False,
        may_count_other_allele=True,
    ),
    WeightsLayout(
        "Neale lab",
        "variant minorallele minoraf",
        {"locus": "variant", "effect": "alt", "frequency": "minoraf", "n": "ncompletesamples"},
    ),
    WeightsLayout("FinnGen", "ref alt sebeta|afalt|mlogp", _EFFECT_IS_ALT),
    WeightsLayout(
        "Pan-UKB",
        "ref alt beta(meta|metahq|afr|amr|csa|eas|eur|mid)",
        {**_EFFECT_IS_ALT, "frequency": "af afcontrols"},
    ),
)
# Used only where no heading names an effect allele.
ALT_EFFECT = WeightsLayout(
    "plain REF/ALT",
    f"{REF_HEADING} {ALT_HEADING} pos|bp|position|basepairlocation|se|stderr|standarderror|p|pval|pvalue",
    {"effect": ALT_HEADING, "other": REF_HEADING},
    defines_frequency=False,
)


def find_columns(names: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match any of `patterns`, in the order of `patterns`."""
    if not patterns:
        return []
    any_pattern = re.compile("|".join(patterns))
    matching = [index for index, name in enumerate(names) if any_pattern.fullmatch(name)]
    ordered = (index for pattern in patterns for index in matching if re.fullmatch(pattern, names[index]))
    return list(dict.fromkeys(ordered))


def identify_layout(headings: Sequence[str], names: Sequence[str]) -> WeightsLayout:
    """Return the layout of a header, given its raw `headings` and their normalized `names`."""

    def fits_header(layout: WeightsLayout) -> bool:
        leading = layout.leading.split()
        return (
            list(headings[: len(leading)]) == leading
            and all(find_columns(names, [pattern]) for pattern in layout.signature.split())
            and not find_columns(names, layout.excluded.split())
        )

    names_effect_allele = bool(find_columns(names, PLAIN.get_patterns("effect")))
    for layout in (*LAYOUTS, ALT_EFFECT):
        # A column such as EA beside REF and ALT names the effect allele; ALT is only the convention without one.
        if fits_header(layout) and not (names_effect_allele and layout.headings.get("effect") in ("alt", ALT_HEADING)):
            return layout
    return PLAIN
