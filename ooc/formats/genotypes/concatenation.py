"""Concatenate files that hold different variants of the same samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.genotypes.genotype_file import GenotypeFile, RowReader
from ooc.formats.genotypes.genotype_rows import iterate_variant_ranges, read_selected_rows, stack_rows
from ooc.kernels.encoding.packing import unpack_dosages
from ooc.run_record import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class _ConcatenatedReader:
    """A `RowReader` over the variants of `readers`, one after another."""

    readers: tuple[RowReader, ...]
    sample_orders: tuple[np.ndarray | None, ...]  # for each file, the result of `_find_sample_order`
    variant_offsets: np.ndarray  # the index of each file's first variant, then the variant count
    sample_count: int

    def __call__(self, start: int, stop: int) -> np.ndarray:
        return self.read_variants(np.arange(start, stop))

    def read_variants(self, variant_indices: np.ndarray) -> np.ndarray:
        """Read the rows of the ascending `variant_indices`."""
        file_index = np.searchsorted(self.variant_offsets[1:-1], variant_indices[0], side="right")
        file_start, file_stop = self.variant_offsets[file_index : file_index + 2].tolist()
        if variant_indices[-1] < file_stop and self.sample_orders[file_index] is None:
            return read_selected_rows(self.readers[file_index], variant_indices - file_start, self.sample_count)
        return stack_rows(self._iterate_chunks(variant_indices), len(variant_indices), self.sample_count)

    def _iterate_chunks(self, variant_indices: np.ndarray) -> Iterator[np.ndarray]:
        indices_by_file = np.split(variant_indices, np.searchsorted(variant_indices, self.variant_offsets[1:-1]))
        for file_index, (read_rows, sample_order) in enumerate(zip(self.readers, self.sample_orders, strict=True)):
            if not len(indices := indices_by_file[file_index]):
                continue
            rows = read_selected_rows(read_rows, indices - self.variant_offsets[file_index], self.sample_count)
            if sample_order is None:
                yield rows
                continue
            for range_start, range_stop in iterate_variant_ranges(0, len(rows), self.sample_count):
                chunk = rows[range_start:range_stop]
                if chunk.dtype == np.uint8:
                    chunk = unpack_dosages(chunk, self.sample_count)
                yield chunk.take(sample_order, axis=1)


def _find_sample_order(first_file: GenotypeFile, other_file: GenotypeFile) -> np.ndarray | None:
    """Return the index in `other_file` of each sample of `first_file`, or None if the order is the same."""
    both_have_fid = all((~file.samples["FID"].isin(["", "0"])).any() for file in (first_file, other_file))
    first_ids, other_ids = (
        pd.Index(file.samples["FID"] + " " + file.samples["IID"] if both_have_fid else file.samples["IID"])
        for file in (first_file, other_file)
    )
    if first_ids.equals(other_ids):
        return None
    file_descriptions = f"{first_file.paths[0]} ({len(first_ids)} samples) and {other_file.paths[0]} ({len(other_ids)})"
    unmatched_ids = first_ids.symmetric_difference(other_ids)
    if len(unmatched_ids):
        raise InputError(
            f"{file_descriptions} must hold the same samples, but {len(unmatched_ids)} are in only one of them, "
            f"such as {unmatched_ids[0]!r}. Several files are read as more variants, not as more samples."
        )
    if not (first_ids.is_unique and other_ids.is_unique):
        raise InputError(f"{file_descriptions} cannot be matched: one has no family IDs, and IIDs repeat in the other.")
    logger.info("%s has the samples in another order; they are matched by ID", other_file.paths[0])
    return other_ids.get_indexer(first_ids)


def _check_no_overlap(files: Sequence[GenotypeFile], variants: pd.DataFrame, variant_offsets: np.ndarray) -> None:
    """Raise InputError if a variant is in two of `files`: it would count twice in every score."""
    variants = variants.drop(columns=["info", "cm"], errors="ignore")
    keys = variants.assign(
        chrom=chromosomes.canonicalize_chromosomes(variants["chrom"]),
        file=np.repeat(np.arange(len(files)), np.diff(variant_offsets)),
    )
    is_split_chromosome = keys.groupby("chrom")["file"].transform("nunique") > 1
    keys = keys[is_split_chromosome]
    is_ref_first = keys["ref"] < keys["alt"]
    keys = keys.assign(
        ref=keys["ref"].where(is_ref_first, keys["alt"]),
        alt=keys["alt"].where(is_ref_first, keys["ref"]),
        id=keys["id"].where(keys["pos"] <= 0, ""),  # without a position, only the ID identifies a variant
    )
    keys = keys[keys["id"] != "."].drop_duplicates()
    duplicates = keys[keys.duplicated(list(variants.columns), keep=False)].sort_values(list(keys.columns))
    if len(duplicates):
        first_path, second_path = (files[index].paths[0] for index in duplicates["file"].iloc[:2])
        variant = variants.loc[duplicates.index[0]]
        raise InputError(
            f"{first_path} and {second_path} both hold the variant {variant['id']} "
            f"at {variant['chrom']}:{variant['pos']}. Give each variant in one file only."
        )


def concatenate_files(files: Sequence[GenotypeFile]) -> GenotypeFile:
    """Concatenate `files` in chromosome order, so that the result does not depend on the order of the arguments."""
    files = sorted(
        files,
        key=lambda file: (
            chromosomes.get_chromosome_sort_key(file.variants["chrom"].iloc[0]),
            file.variants["pos"].iloc[0],
        ),
    )
    sample_orders = (None, *(_find_sample_order(files[0], other_file) for other_file in files[1:]))
    samples = files[0].samples.copy()
    for other_file, sample_order in zip(files[1:], sample_orders[1:], strict=True):
        other_samples = (
            other_file.samples if sample_order is None else other_file.samples.iloc[sample_order].reset_index(drop=True)
        )
        samples["sex"] = samples["sex"].where(samples["sex"] != 0, other_samples["sex"])
        samples["FID"] = samples["FID"].where(samples["FID"] != "", other_samples["FID"])
    variants = pd.concat([file.variants for file in files], ignore_index=True)
    if "end" in variants:
        variants["end"] = variants["end"].fillna(0).astype(np.int64)
    if "cm" in variants and variants["cm"].isna().any():  # only some files have a genetic map
        variants = variants.drop(columns="cm")
    variant_offsets = np.cumsum([0, *(len(file.variants) for file in files)])
    _check_no_overlap(files, variants, variant_offsets)
    paths = tuple(dict.fromkeys(path for file in files for path in file.paths))
    return GenotypeFile(
        samples,
        variants,
        paths,
        _ConcatenatedReader(tuple(file.read_rows for file in files), sample_orders, variant_offsets, len(samples)),
        is_partial=any(file.is_partial for file in files),
    )
