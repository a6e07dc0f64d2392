"""The codings of DArTseq SNP reports, in which 1 is not the heterozygote."""

from dataclasses import replace

import numpy as np

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID, MAX_ALLELES, GenotypeFile, check_limit
from ooc.formats.genotypes.genotype_rows import to_dosages
from ooc.formats.genotypes.matrix.cell_scan import CellScan
from ooc.formats.genotypes.matrix.numeric_calls import open_numeric_matrix, parse_numeric_token
from ooc.formats.genotypes.matrix.preview import MatrixPreview
from ooc.formats.genotypes.matrix.reader import CallCodes, MatrixLabels
from ooc.formats.genotypes.read_hints import ReadHints


def is_snp_report(preview: MatrixPreview) -> bool:
    """Return whether `preview` is a DArT report of SNPs. A SilicoDArT report is an ordinary matrix of 0 and 1."""
    return {"AlleleID", "SNP"} <= set((preview.header or [])[: preview.label_count])


def open_snp_report(scan: CellScan, preview: MatrixPreview, labels: MatrixLabels, hints: ReadHints) -> GenotypeFile:
    """Open a report with one row per SNP (0 = REF, 1 = ALT, 2 = both), or with a row of presence for each allele."""
    assert preview.header is not None
    allele_ids, snps = (np.array(scan.labels[preview.header.index(name)], object) for name in ("AlleleID", "SNP"))
    markers = labels.markers.assign(id=allele_ids, snp=snps)
    alleles = markers.pop("snp").str.extract(r"([ACGT])>([ACGT])$").fillna(".")
    markers = markers.assign(ref=alleles[0], alt=alleles[1])
    is_reference_row = snps == ""
    if not is_reference_row.any():
        return open_numeric_matrix(scan, replace(labels, markers=markers), hints, recoding={1: 2, 2: 1})
    presence = np.array([parse_numeric_token(token) for token in scan.tokens])
    if len(snps) % 2 or (is_reference_row != (np.arange(len(snps)) % 2 == 0)).any() or (presence > 1).any():
        raise InputError(
            f"{scan.path}: a two-row DArT report needs a REF row and then a SNP row of 0, 1 or - for each marker."
        )
    check_limit(scan.path, len(presence), MAX_ALLELES, "distinct cells")
    allele_counts = np.add.outer(presence, presence)
    copies = DIPLOID * presence / np.where(allele_counts > 0, allele_counts, np.nan)
    markers = markers.iloc[1::2].reset_index(drop=True)
    # The one-row report names a SNP without the suffix that distinguishes its two rows here.
    markers["id"] = markers["id"].str.replace(r"(-\d+:[ACGT]>[ACGT])\1$", r"\1", regex=True)
    calls = CallCodes(scan.code_file, len(presence))
    dosage_tables = to_dosages(copies.reshape(1, -1), scan.path)
    return replace(labels, markers=markers).build_file(calls, dosage_tables, np.zeros(len(markers), np.int64), DIPLOID)
