"""Define the interface that every genotype format implements, and the limits on input size."""

from dataclasses import dataclass
from typing import BinaryIO, Protocol

import numpy as np
import pandas as pd

from ooc.errors import InputError

DIPLOID = 2
MAX_SAMPLES = 20_000_000
MAX_VARIANTS = 2_000_000_000
MAX_ALLELES = 255  # at one site, REF included
MAX_RECORD_BYTES = 1 << 30  # in a line of a VCF
MAX_TABLE_LINE_LENGTH = 1 << 26  # characters in a line of a .bim, .fam, .pvar, .psam or .sample file


class RowReader(Protocol):
    """Reads ranges of variants. It must be small, picklable and thread-safe."""

    def __call__(self, start: int, stop: int) -> np.ndarray:
        """Read the variants in range(start, stop), one row each, as copies of ALT.

        Hard calls are uint8 (variants, ceil(samples / 4)) in the encoding of .bed, with ALT as allele 1.
        If any value is fractional, the rows are uint16 (variants, samples), as in `kernels.encoding.dosages`.
        """
        ...


@dataclass(eq=False)
class GenotypeFile:
    """One or more opened and validated genotype files."""

    samples: pd.DataFrame  # FID (text; empty when the file has none), IID, sex (int8: 1, 2 or 0 for unknown)
    # chrom (text), pos (int64), id, ref, alt: a row for each ALT allele. A gVCF adds `end`: see `reference_blocks`.
    # Files that have them add `info` (imputation quality, NaN where not given) and `cm` (genetic map).
    variants: pd.DataFrame
    paths: tuple[str, ...]  # every file that was or will be read
    read_rows: RowReader
    ploidy: int = DIPLOID  # rows hold copies x 2 / ploidy, so that half their mean is the allele frequency
    is_partial: bool = False  # whether `variants` may lack those outside `ReadHints.scope`


def check_limit(source_location: str, count: int, limit: int, unit: str) -> None:
    """Raise InputError if `count` exceeds `limit`. `unit` is a plural noun, such as "samples"."""
    if count > limit:
        raise InputError(f"{source_location}: more than {limit:,} {unit}, which is the maximum that ooc reads.")


def read_into(file: BinaryIO, offset: int, array: np.ndarray) -> np.ndarray:
    """Fill the contiguous `array` from byte `offset` of `file` and return it. Raise EOFError on a short read."""
    file.seek(offset)
    if file.readinto(array) != array.nbytes:  # type: ignore[attr-defined]
        raise EOFError
    return array
