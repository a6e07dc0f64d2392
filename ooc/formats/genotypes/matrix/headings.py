"""The headings of the columns that label the rows of a genotype matrix."""

import re

from ooc.formats.samples.sample_ids import normalize_column_name

# By role, a pattern for the normalized heading. A role that starts with "other" is a known column that is not read.
_HEADING_PATTERNS = {
    "marker": r"rs|rsid|(snp|marker|variant|locus|probe|probeset)s?(id|name)?|alleleid",
    "chrom": r"chr(om|omosome)?(name)?|lg|linkagegroup",
    "pos": r"pos(ition)?(bp)?|bp|physicalposition",
    "alleles": r"alleles?",
    "counted": r"counted",
    "ref": r"ref|refallele|allelea|alleleref",
    "alt": r"alt|altallele|alleleb|allelealt",
    "other_marker": r"cm|poscm|positioncm|strand|assembly|center|(prot|assay|panel)(lsid)?|qccode"
    r"|qual|filter|info|format|maf|af|pic|d?r2|((minor|ref|alt)?allele)?freq(uency)?"
    r"|callrate|missing(rate|ness)?|het(erozygosity)?",
    "sample": r"iid|gid|taxa|taxon|(sample|animal|line|ind|indiv|individual|accession|clone|genotype"
    r"|entry|variety|cultivar|germplasm|hybrid|plant|tree|subject)s?(id|name)?",
    "fid": r"fid|fam(ily)?(id)?",
    "sex": r"sex",
    "other_sample": r"pat|mat|sire|dam|phenotype|(sub)?pop(ulation)?|group|breed|generation|cycle|batch|plate|trial",
    "id": r"id|name|rownames?",
    "row_name": r"|x|unnamed0|index",
}
_COMPILED_PATTERNS = {role: re.compile(pattern) for role, pattern in _HEADING_PATTERNS.items()}
MAP_ROLES = frozenset({"chrom", "pos", "alleles", "counted", "ref", "alt"})
PEDIGREE_ROLES = frozenset({"fid", "sex", "other_sample"})


def get_heading_role(heading: str) -> str | None:
    """Return the key of _HEADING_PATTERNS that `heading` matches, or None."""
    name = normalize_column_name(heading)
    return next((role for role, pattern in _COMPILED_PATTERNS.items() if pattern.fullmatch(name)), None)
