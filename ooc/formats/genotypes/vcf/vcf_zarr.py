"""Read VCF Zarr, as bio2zarr and sgkit write it, from a directory, a zip archive or an fsspec URL."""

import zipfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import zarr
from zarr.storage import ZipStore

from ooc.errors import InputError
from ooc.formats import chromosomes
from ooc.formats.genotypes.genotype_file import DIPLOID, MAX_SAMPLES, MAX_VARIANTS, GenotypeFile, check_limit
from ooc.formats.genotypes.genotype_rows import ChunkCachingReader, stack_rows
from ooc.formats.genotypes.metadata import build_sample_table, build_site_table, build_variant_table
from ooc.formats.genotypes.read_hints import NO_HINTS, ReadHints
from ooc.formats.genotypes.vcf import sites
from ooc.formats.genotypes.vcf.dosage_ploidy import double_haploid_dosages
from ooc.formats.genotypes.vcf.polyploid import compute_expected_copies, decode_polyploid_site, resolve_ploidy
from ooc.formats.read_errors import translate_read_errors
from ooc.kernels.encoding.vcf_records import ABSENT_ALLELE
from ooc.run_record import get_logger

logger = get_logger(__name__)

_GT_ARRAY = "call_genotype"
_GT_MASK_ARRAY = "call_genotype_mask"
_FIELD_BY_ARRAY = {"call_DS": "DS", "call_dosage": "DS", "call_HDS": "HDS", "call_GP": "GP", _GT_ARRAY: "GT"}
_SITES_PER_TABLE = 1 << 18  # held as Python strings at a time
_INTEGER_SENTINELS = (-1, -2)  # missing, and padding
_INCOMPLETE_MESSAGE = "The store is incomplete: copy or convert it again."


class _DirectoryZipStore(ZipStore):
    """Lists a prefix as a directory. ZipStore lists `call_genotype_mask` under `call_genotype`, which zarr rejects."""

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return super().list_prefix(f"{prefix.rstrip('/')}/" if prefix else "")


@contextmanager
def _open_group(path: str) -> Iterator[Any]:
    """Open the root group of the store at `path`. A failure, also while reading, becomes an InputError."""
    try:
        with translate_read_errors(path), ExitStack() as stack:
            store: str | ZipStore = path
            group_path = ""
            if path.lower().endswith(".zip") and Path(path).is_file():
                with zipfile.ZipFile(path) as archive:  # `zip -r` puts the store in a directory of the archive
                    prefixes = (name.partition("sample_id/")[0] for name in archive.namelist() if "sample_id/" in name)
                    group_path = min(prefixes, key=len, default="")
                store = stack.enter_context(_DirectoryZipStore(path, mode="r"))
            try:
                group = zarr.open_group(store, mode="r", path=group_path)
            except (ImportError, ValueError) as error:
                raise InputError(f"{path} cannot be opened as a Zarr store: {error}") from error
            yield group
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or damaged: {error}.") from error


@dataclass(frozen=True)
class _ZarrReader:
    """A `RowReader` that holds the URL rather than the store, so that each worker resolves its own credentials."""

    path: str
    gt_array_name: str | None
    dosage_array_name: str | None
    sample_count: int
    site_offsets: np.ndarray  # the index of each site's first variant, then the variant count
    may_be_haploid: np.ndarray  # bool (sites,)
    sparse_arrays: frozenset[str]  # the names of the arrays with absent chunks
    ploidy: int

    def __call__(self, start: int, stop: int) -> np.ndarray:
        site_start = int(np.searchsorted(self.site_offsets, start, side="right")) - 1
        site_stop = int(np.searchsorted(self.site_offsets, stop))
        with _open_group(self.path) as group:
            dosages = self._read_sites(group, site_start, site_stop)
        rows = dosages[start - self.site_offsets[site_start] :][: stop - start]
        return stack_rows([rows], stop - start, self.sample_count)

    def _read_sites(self, group: Any, site_start: int, site_stop: int) -> np.ndarray:
        """Return the uint16 dosages (variants, samples) of the sites in range(site_start, site_stop)."""
        row_offsets = self.site_offsets[site_start : site_stop + 1] - self.site_offsets[site_start]
        dosages = np.empty((row_offsets[-1], self.sample_count), np.uint16)
        arrays: list[Any] = [name and group[name] for name in (self.gt_array_name, self.dosage_array_name)]
        field = _FIELD_BY_ARRAY[self.dosage_array_name] if self.dosage_array_name else "DS"
        chunk_width = max(array.chunks[1] for array in arrays if array is not None)
        for first_sample_index in range(0, self.sample_count, chunk_width):
            region = np.s_[site_start:site_stop, first_sample_index : first_sample_index + chunk_width]
            calls, dosage_values = (None if array is None else self._read_tile(array, region) for array in arrays)
            if self.sparse_arrays:
                self._check_zero_tiles(group, region, calls, dosage_values)
            for site_index in range(site_stop - site_start):
                target = dosages[
                    row_offsets[site_index] : row_offsets[site_index + 1],
                    first_sample_index : first_sample_index + chunk_width,
                ]
                site_dosages = np.empty(target.shape, np.uint16)
                source_location = f"{self.path}, variant {site_start + site_index + 1}"
                alleles, values = (None if tile is None else tile[site_index] for tile in (calls, dosage_values))
                if self.ploidy > DIPLOID or (self.ploidy == 1 and alleles is None and field == "DS"):
                    copies = None if values is None else compute_expected_copies(field, values, self.ploidy)
                    decode_polyploid_site(source_location, alleles, copies, self.ploidy, target)
                    continue
                may_be_haploid = bool(self.may_be_haploid[site_start + site_index])
                sites.decode_site(
                    source_location,
                    alleles,
                    values if field == "DS" else None,
                    may_be_haploid,
                    site_dosages,
                    first_sample_index,
                )
                if values is not None and field != "DS":
                    sites.decode_probabilities(source_location, field, values, alleles is not None, site_dosages)
                target[:] = site_dosages
        return dosages

    def _read_tile(self, array: Any, region: tuple[slice, slice]) -> np.ndarray:
        """Return `region` of `array` as (sites, samples, values), with NaN for a missing dosage."""
        try:
            tile = np.atleast_3d(array[region])
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"{self.path}: a chunk of {array.basename} cannot be read: {error}") from error
        if array.basename == "call_dosage":
            return np.where(tile < 0, np.float32("nan"), tile)
        if array.basename == self.dosage_array_name and tile.dtype.kind == "i":
            return np.where(np.isin(tile, _INTEGER_SENTINELS), np.float32("nan"), tile)
        return tile

    def _check_zero_tiles(
        self, group: Any, region: tuple[slice, slice], calls: np.ndarray | None, dosage_values: np.ndarray | None
    ) -> None:
        """Raise InputError if `region` reads as zeros from an absent chunk, but another array shows nonzero values."""
        if calls is None:
            return
        if (
            dosage_values is not None
            and self.dosage_array_name in self.sparse_arrays
            and (calls > 0).any()
            and not np.count_nonzero(dosage_values)
        ):
            array_name = self.dosage_array_name
        elif (
            _GT_ARRAY in self.sparse_arrays
            and not calls.any()
            and _GT_MASK_ARRAY in group
            and group[_GT_MASK_ARRAY][region].any()
        ):
            array_name = _GT_ARRAY
        else:
            return
        raise InputError(
            f"{self.path}: a chunk of {array_name} at variant {region[0].start + 1} is absent. {_INCOMPLETE_MESSAGE}"
        )


def _decode_strings(values: Any) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in np.asarray(values).tolist()]


def _check_chunks(path: str, array: Any, may_omit_zeros: bool) -> bool:
    """Return whether `array` lacks chunks. Raise InputError if its writer would not have omitted any.

    Writers omit a chunk that holds only the fill value, which zarr then returns. bio2zarr declares no fill value but
    still omits chunks of zeros, which `may_omit_zeros` allows.
    """
    absent_count = array.nchunks - array.nchunks_initialized
    if absent_count <= 0:
        return False
    message = f"{path}: {absent_count} of the {array.nchunks} chunks of {array.basename} are absent"
    if array.fill_value is None and not may_omit_zeros:
        raise InputError(f"{message}. {_INCOMPLETE_MESSAGE}")
    fill_value = 0 if array.fill_value is None else array.fill_value
    logger.warning(f"{message} and read as {fill_value}. Writers omit such chunks, but so does an incomplete copy.")
    return True


def _read_variants(path: str, group: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the variant table of `group`, and the number of ALT alleles at each site."""
    contig_ids = group["contig_id"][:] if "contig_id" in group else group.attrs["contigs"]
    contigs = np.array(_decode_strings(contig_ids), object)
    id_array = group.get("variant_id")
    site_tables = []
    for site_start in range(0, group["variant_position"].shape[0], _SITES_PER_TABLE):
        site_slice = slice(site_start, site_start + _SITES_PER_TABLE)
        ref, *alt_columns = map(_decode_strings, group["variant_allele"][site_slice].T)
        alts = [",".join(filter(None, alleles)) for _, *alleles in zip(ref, *alt_columns, strict=True)]
        variant_ids = (
            ["."] * len(ref) if id_array is None else [name or "." for name in _decode_strings(id_array[site_slice])]
        )
        chrom = contigs[group["variant_contig"][site_slice]]
        ends = group["variant_END"][site_slice].clip(0) if "variant_END" in group else None
        positions = group["variant_position"][site_slice].astype(np.int64)
        site_tables.append(build_site_table(chrom, positions, variant_ids, ref, alts, ends))
    return build_variant_table(path, site_tables)


def open_file(path: str, *, hints: ReadHints = NO_HINTS) -> GenotypeFile:
    """Open the VCF Zarr store at `path`, and validate the shapes and the completeness of its arrays."""
    with _open_group(path) as group:
        may_omit_zeros = "vcf_zarr_version" in group.attrs or str(group.attrs.get("source")).startswith("bio2zarr")
        gt_array_name = _GT_ARRAY if _GT_ARRAY in group else None
        array_by_field = {field: name for name, field in reversed(_FIELD_BY_ARRAY.items()) if name in group}
        dosage_array_name = array_by_field.get(sites.select_dosage_field(array_by_field))
        try:
            arrays = [group[name] for name in (gt_array_name, dosage_array_name) if name] or [group[_GT_ARRAY]]
            check_limit(path, arrays[0].shape[0], MAX_VARIANTS, "variants")
            check_limit(path, arrays[0].shape[1], MAX_SAMPLES, "samples")
            for name in ("sample_id", "variant_allele"):  # no sample lacks an ID, and no site a REF
                if group[name].nchunks_initialized < group[name].cdata_shape[0]:
                    raise InputError(f"{path}: chunks of {name} are absent. {_INCOMPLETE_MESSAGE}")
            _check_chunks(path, group["variant_position"], may_omit_zeros)
            fid, sex = (
                _decode_strings(group[name][:]) if name in group else None
                for name in ("sample_family_id", "sample_sex")
            )
            samples = build_sample_table(path, _decode_strings(group["sample_id"][:]), fid, sex)
            variants, alt_counts = _read_variants(path, group)
        except KeyError as error:
            raise InputError(f"{path} is not a VCF Zarr store of genotypes: it has no {error}.") from error
        for array in arrays:
            if array.shape[:2] != (len(alt_counts), len(samples)):
                raise InputError(
                    f"{path}: {array.basename} has the shape {array.shape}, "
                    f"but there are {len(alt_counts)} variants and {len(samples)} samples."
                )
        sparse_arrays = frozenset(array.basename for array in arrays if _check_chunks(path, array, may_omit_zeros))
        allele_counts = np.empty(0, np.int64)
        if gt_array_name and np.prod(arrays[0].shape[2:]) > DIPLOID:
            allele_counts = (arrays[0][0] != ABSENT_ALLELE).sum(axis=1)
    ploidy = resolve_ploidy(path, allele_counts, hints.ploidy, dosage_array_name is not None)
    if dosage_array_name:
        logger.info("%s: using the dosages in %s", path, dosage_array_name)
    site_offsets = np.append(0, alt_counts.cumsum())
    may_be_haploid = chromosomes.may_be_haploid(variants["chrom"].iloc[site_offsets[:-1]])
    reader = _ZarrReader(
        path, gt_array_name, dosage_array_name, len(samples), site_offsets, may_be_haploid, sparse_arrays, ploidy
    )
    caching_reader = ChunkCachingReader(reader, len(variants), len(samples), arrays[0].chunks[0])
    file = GenotypeFile(samples, variants, (path,), caching_reader, ploidy)
    if ploidy == DIPLOID and gt_array_name is None and dosage_array_name and _FIELD_BY_ARRAY[dosage_array_name] == "DS":
        return double_haploid_dosages(file, variants["chrom"].unique())
    return file
