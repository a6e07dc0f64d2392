"""Variant IDs that spell out a locus, such as 1:12345, chr1_12345_A_G or X:12345:A:AT."""

import pyarrow as pa
import pyarrow.compute as pc

_LOCUS = (
    r"(?i)^(?:(?P<named>[\w.]+):|(?P<numbered>(?:chr)?(?:\d{1,2}|XY?|Y|MT?))[-_])(?P<pos>[1-9]\d{0,11})"
    r"(?:[-:_](?P<ref>[ACGT]+)[-:_/>](?P<alt>[ACGT]+))?(?:[-:_].*)?$"
)


def parse_locus_ids(ids: pa.Array) -> pa.Table:
    """Return chrom, pos (int64), ref and alt for each of `ids`. What an ID does not give is "." (0 for pos).

    The order of the two alleles is REF, ALT only by convention.
    """
    named, numbered, pos, ref, alt = (
        pc.cast(group, pa.string()).fill_null("") for group in pc.extract_regex(ids, _LOCUS).flatten()
    )

    def fill_empty(cells: pa.Array, default: str) -> pa.Array:
        return pc.if_else(pc.equal(cells, ""), default, cells)

    chrom = fill_empty(pc.binary_join_element_wise(named, numbered, ""), ".")
    is_rsid = pc.match_substring_regex(chrom, r"^rs\d+$")  # IMPUTE writes rs123:10177:A:AC
    return pa.table(
        {
            "chrom": pc.if_else(is_rsid, ".", chrom),
            "pos": pc.cast(pc.if_else(is_rsid, "0", fill_empty(pos, "0")), pa.int64()),
            "ref": pc.ascii_upper(fill_empty(ref, ".")),
            "alt": pc.ascii_upper(fill_empty(alt, ".")),
        }
    )
