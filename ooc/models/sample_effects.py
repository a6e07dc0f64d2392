"""The part of a score that a pedigree or single-step model gives by sample ID."""

import msgspec
import numpy as np
import pandas as pd

from ooc.formats.samples.sample_ids import MISSING_FIDS


class SampleEffectsTerm(msgspec.Struct, frozen=True, eq=False):
    """A table with a row for each animal. Its values are on the scale of the predictor's own score."""

    fids: list[str]
    iids: list[str]
    values: np.ndarray  # the score of an animal without genotypes
    residual_values: np.ndarray  # added to the weights' score of an animal with genotypes
    reliabilities: np.ndarray
    genetic_variances: np.ndarray
    was_genotyped: np.ndarray  # in training
    factor: float  # after rescaling and stacking
    link_scale: float  # the factor that the predictor has alone
    is_leading: bool  # it has the largest weight in the stack, so it gives the reliabilities

    def __post_init__(self) -> None:
        arrays = self.values, self.residual_values, self.reliabilities, self.genetic_variances, self.was_genotyped
        if {array.shape for array in arrays} | {(len(self.fids),)} != {(len(self.iids),)}:
            raise ValueError("the columns of the table of samples differ in length")

    @property
    def samples(self) -> pd.DataFrame:
        return pd.DataFrame({"FID": self.fids, "IID": self.iids}, dtype="str")


def find_sample_rows(table: pd.DataFrame, samples: pd.DataFrame) -> np.ndarray:
    """Return the row of `table` for each of `samples`, or -1. Both have the columns FID and IID.

    An IID that is unique on both sides identifies a sample, since a pedigree seldom has the genotypes' family IDs.
    Otherwise the FID must agree too.
    """
    is_repeated = samples["IID"].duplicated(keep=False).to_numpy()
    repeated_iids = {*table.loc[table["IID"].duplicated(), "IID"], *samples.loc[is_repeated, "IID"]}

    def build_keys(frame: pd.DataFrame) -> pd.Series:
        fids = frame["FID"].where(frame["IID"].isin(repeated_iids) & ~frame["FID"].isin(MISSING_FIDS), "")
        return (fids + "\t" + frame["IID"]).reset_index(drop=True)

    table_keys = build_keys(table).drop_duplicates()
    return np.append(table_keys.index, -1)[pd.Index(table_keys).get_indexer(build_keys(samples))]
