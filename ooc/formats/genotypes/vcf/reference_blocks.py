"""gVCF reference blocks: records that give one call for every position from POS to END.

A variant table that has any gains the int64 column `end`: the last position of the block (1-based, inclusive) in
a block's row, and 0 in every other row. The row keeps its symbolic ALT, so a homozygous reference call is 0 copies.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

UNOBSERVED_ALLELES = ("<NON_REF>", "<*>", "<X>")
# Illumina's callers write blocks with no ALT. Without END, such a record is an ordinary monomorphic site.
BLOCK_ALTS = frozenset({*UNOBSERVED_ALLELES, ".", ""})


def parse_info_ends(info: pa.Array) -> np.ndarray:
    """Return the int64 END of each INFO string in `info`, or 0 where there is none."""
    matches = pc.extract_regex(info, r"(?:^|;)END=(?P<end>\d{1,18})(?:;|$)")
    return pc.struct_field(matches, "end").cast(pa.int64()).fill_null(0).to_numpy()


def resolve_block_ends(sites: pa.Table) -> pa.Table:
    """Replace the optional `end` column of `sites` (INFO/END, or 0 or null without one) by that of reference blocks.

    END is ignored at other sites, such as structural variants. The result has no `end` if no site is a block.
    """
    declared_ends = np.zeros(len(sites), np.int64)
    if "end" in sites.column_names:
        declared_ends = sites["end"].fill_null(0).to_numpy()
        sites = sites.drop_columns("end")
    is_block = pc.is_in(sites["alt"], pa.array(UNOBSERVED_ALLELES)).to_numpy()
    if declared_ends.any():
        is_block = is_block | ((declared_ends > 0) & pc.is_in(sites["alt"], pa.array(list(BLOCK_ALTS))).to_numpy())
    if not is_block.any():
        return sites
    ref_ends = sites["pos"].to_numpy() + pc.utf8_length(sites["ref"]).to_numpy() - 1
    ends = np.where(declared_ends > 0, declared_ends, ref_ends)
    return sites.append_column("end", pa.array(np.where(is_block, ends, 0)))
