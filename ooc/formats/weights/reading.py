"""External weights: PGS Catalog scoring files, GWAS results and plain lists."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.samples.sample_ids import normalize_column_name
from ooc.formats.text.cells import is_missing, match_pattern
from ooc.formats.text.delimited import open_text
from ooc.formats.text.table_reader import FrameTable, Table, TextTable
from ooc.formats.weights.columns import WeightColumns, open_weights, resolve_columns
from ooc.formats.weights.gwas_vcf import GwasVcfTable, is_vcf
from ooc.formats.weights.layouts import GWAS_SSF, UNSPECIFIED_FREQUENCY, find_columns
from ooc.formats.weights.statistics import read_effective_sample_size, read_statistics
from ooc.formats.weights.variant_ids import parse_locus_ids
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

COUNTED_ALLELE = "ALT"  # the effect allele of weights that name none: the one that a matrix without alleles counts
MAX_POSITION = (1 << 40) - 1
_MAX_MITOCHONDRIAL_POSITION = 17_000
_RATIO_TYPES = ("or", "hr", "oddsratio", "hazardratio", "orhr", "hmoddsratio")
_UNPLACED_CAUSE = "HLA allele, haplotype, interaction or no locus"

WeightScale = Literal["auto", "beta", "ratio"]


class Inheritance(IntEnum):
    """How copies of the effect allele count."""

    ADDITIVE = 0
    DOMINANT = 1  # once for one or two copies
    RECESSIVE = 2  # once for two copies


@dataclass(frozen=True)
class ExternalWeights:
    """One file's usable rows.

    `variants` has chrom, pos (0 if not given), id, effect and other ("." if not given), and the floats frequency
    (of the effect allele), log10_p, se, z and n (NaN if not given). Only where the file gives them, it also has ref
    (the reference genome's allele), alternate_id and inheritance (`Inheritance`).
    """

    name: str  # for messages
    build: str | None
    variants: pd.DataFrame
    score_names: list[str]  # a name for each column of `values`
    values: np.ndarray  # (variants, scores) float64, per copy of the effect allele
    headings: dict[str, str]  # of the columns effect, other and frequency, where the file has them
    may_count_other_allele: bool = False  # the header also fits a layout whose effect allele is `other`
    is_effect_inferred: bool = False  # `effect` was chosen from the genotypes, so the frequencies must confirm it
    unplaced_count: int = 0  # rows left out because they are not one variant at one locus
    has_z_weights: bool = False  # `values` are z-scores, not effects
    has_ratios: bool = False  # `values` are the logs of the file's odds or hazard ratios
    has_joint_effects: bool = False  # the header shows that `values` come from a model of many variants


class _RowFilter:
    """The mask of rows still in use, and the number skipped for each cause."""

    def __init__(self, table: Table, row_count: int) -> None:
        self._name = table.name
        self.is_used = np.ones(row_count, bool)
        self.skipped_counts: dict[str, int] = {}

    def skip_rows(self, cause: str, mask: np.ndarray) -> None:
        if count := int((mask & self.is_used).sum()):
            self.skipped_counts[cause] = self.skipped_counts.get(cause, 0) + count
            self.is_used[mask] = False

    def format_skipped(self) -> str:
        return "".join(f"; {count:,} rows skipped: {cause}" for cause, count in self.skipped_counts.items())

    def require_rows(self) -> None:
        if not self.is_used.any():
            raise InputError(f"{self._name} has no usable weights{self.format_skipped()}.")


def read_weights(
    source: str | Path | pd.DataFrame,
    *,
    scale: WeightScale = "auto",
    columns: Sequence[str] | None = None,
    effect_allele_column: str | None = None,
    autosomes: int | None = None,
    is_gwas: bool = False,
) -> ExternalWeights:
    """Read weights in any known layout.

    `scale` says whether the numbers are betas or ratios. `columns` and `effect_allele_column` override the layout's
    columns of weights and of effect alleles. Chromosome numbers up to `autosomes` are never read as MT.
    With `is_gwas`, z-scores may replace the weights, and `variants` gains the columns effective_n and is_p_zero.
    """
    table: Table = FrameTable(source, "weights") if isinstance(source, pd.DataFrame) else open_weights(source)
    metadata = _read_metadata(table) if isinstance(table, TextTable) else {}
    if is_vcf(table):
        table = GwasVcfTable(table, columns if is_gwas else None)
    assignment = resolve_columns(table, columns, effect_allele_column, allow_z_scores=is_gwas)
    roles = assignment.roles
    table.load_columns(assignment.indices)
    row_filter = _RowFilter(table, len(table.read_text(assignment.weights[0])))
    is_used = row_filter.is_used  # `skip_rows` updates it in place
    _check_declared_row_count(table, metadata, len(is_used))
    _check_single_score(table, roles)

    cells = _read_identifiers(table, assignment)
    _skip_failed_tests(table, roles, row_filter)
    row_filter.skip_rows(_UNPLACED_CAUSE, _find_unplaced_rows(table, assignment, cells))
    inheritance = _read_inheritance(table, assignment, is_used)
    values = np.empty((len(is_used), len(assignment.weights)), order="F")
    for score_index, index in enumerate(assignment.weights):
        values[:, score_index] = table.read_numbers(index, row_mask=is_used)
    row_filter.skip_rows("no weight", np.asarray(np.isnan(values).all(axis=1)))
    row_filter.skip_rows("no effect allele", is_missing(cells["effect"]))
    row_filter.require_rows()
    has_ratios = False
    for score_index, index in enumerate([] if assignment.has_z_weights else assignment.weights):
        if _are_ratios(table, index, values[:, score_index], is_used, scale, metadata):
            has_ratios = True
            values[is_used, score_index] = np.log(values[is_used, score_index])

    coordinates = _read_coordinates(table, assignment, is_used, metadata, autosomes)
    variants = pa.table(coordinates | cells).to_pandas(use_threads=False)
    variants["frequency"] = _read_frequency(table, assignment, cells, is_used)
    for name, statistic in read_statistics(table, roles, values[:, 0]).items():
        variants[name] = statistic
    if is_gwas:
        variants["effective_n"] = read_effective_sample_size(table, roles, len(is_used))
        variants["is_p_zero"] = table.parse_column(roles["p"]).values == 0 if "p" in roles else False
    if inheritance.any():
        variants["inheritance"] = inheritance
    if (is_missing_weight := np.isnan(values) & is_used[:, None]).any():
        logger.info(
            f"{table.name}: {is_missing_weight.sum():,} empty weights, beside other scores' weights, count as 0"
        )
        values[is_missing_weight] = 0

    label = metadata.get("pgs_id") or Path(table.name).name
    logger.log(
        logging.WARNING if _UNPLACED_CAUSE in row_filter.skipped_counts else logging.INFO,
        f"{table.name}: {is_used.sum():,} weights in {assignment.layout.name} format{row_filter.format_skipped()}",
    )
    counts = {"weights": int(is_used.sum()), **row_filter.skipped_counts}
    add_counts({f"{label}.{key}": count for key, count in counts.items()})
    logger.info(f"{table.name}: {assignment.format_roles(table)}")
    indices: dict[str, int] = {role: roles[role] for role in ("effect", "frequency") if role in roles}
    if "mean_count" in roles:
        indices.setdefault("frequency", roles["mean_count"])
    if assignment.other_alleles:
        indices["other"] = assignment.other_alleles[0]
    headings = {role: table.columns[index] for role, index in indices.items()}
    # A heading such as EA or A1FREQ shows that another program wrote the file.
    is_undecided = effect_allele_column is None and set(headings.values()) <= {"A1", "A2", "FRQ"}
    normalized_names = list(map(normalize_column_name, table.columns))
    build_key = "hmpos_build" if "author_pos" in assignment.layout.headings else "genome_build"
    return ExternalWeights(
        name=table.name,
        build=metadata.get(build_key) or metadata.get("genome_assembly"),
        variants=variants if is_used.all() else variants[is_used].reset_index(drop=True),
        score_names=[label] if values.shape[1] == 1 else [table.columns[index] for index in assignment.weights],
        values=values if is_used.all() else values[is_used],
        headings=headings,
        may_count_other_allele=assignment.layout.may_count_other_allele and is_undecided,
        unplaced_count=row_filter.skipped_counts.get(_UNPLACED_CAUSE, 0),
        has_z_weights=assignment.has_z_weights,
        has_ratios=has_ratios,
        has_joint_effects=not columns and bool(find_columns(normalized_names, assignment.layout.joint_markers.split())),
    )


def _read_metadata(table: TextTable) -> dict[str, str]:
    """Return the PGS Catalog's `#key=value` lines (keys in lower case), GWAS-VCF's count, and GWAS-SSF's YAML file."""
    key_value_matches = (
        re.match(r'"?#+\s*(\w+|Number of Variants)\s*=\s*(.*)', line) for line in table.dialect.preamble
    )
    metadata = {match[1].lower(): match[2].rstrip('\t,;" ') for match in key_value_matches if match}
    for line in table.dialect.preamble:
        if count := re.match(r"##SAMPLE=.*[<,]HarmonisedVariants=([0-9]{1,15})\b", line):
            metadata["harmonised_variants"] = count[1]
    for sidecar_path in (f"{table.name}-meta.yaml", f"{table.name}.gz-meta.yaml"):
        if Path(sidecar_path).is_file():
            metadata |= _read_yaml(sidecar_path)
            break
    return {key: value for key, value in metadata.items() if value not in ("", "NR")}


def _read_yaml(path: str) -> dict[str, str]:
    import yaml

    with open_text(path) as stream:
        try:
            fields = yaml.load(stream, yaml.BaseLoader)  # builds only text, lists and mappings
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} should hold lines such as 'genome_assembly: GRCh38'.")
    return {key: value for key, value in fields.items() if isinstance(value, str)}


def _check_declared_row_count(table: Table, metadata: dict[str, str], row_count: int) -> None:
    """Refuse a file that has fewer rows than its variants_number."""
    # bcftools keeps this count when it subsets a GWAS-VCF, so a shortfall does not prove truncation.
    harmonized_count = metadata.get("harmonised_variants", "")
    if harmonized_count.isdecimal() and int(harmonized_count) > row_count:
        logger.warning(
            f"{table.name} declares HarmonisedVariants={harmonized_count} but has {row_count:,} rows. "
            "Unless it is a subset, it is truncated."
        )
    # Format 1.0 of the PGS Catalog has the second key.
    declared_count = metadata.get("variants_number", metadata.get("number of variants", "")).replace(",", "")
    if not re.fullmatch("[0-9]{1,15}", declared_count) or int(declared_count) == row_count:
        return
    summary = f"{table.name} declares variants_number={declared_count} but has {row_count:,} rows"
    if int(declared_count) > row_count:
        raise InputError(
            f"{summary}, so it is truncated. Download it again or, if rows were removed on purpose, "
            "correct or delete that header line."
        )
    logger.warning(summary)


def _check_single_score(table: Table, roles: dict[str, int]) -> None:
    """Raise InputError if the rows of `table` belong to more than one PGS accession."""
    if "accession" in roles and len(scores := pc.unique(table.read_text(roles["accession"]))) > 1:
        raise InputError(
            f"{table.name} lists {len(scores):,} scores one below the other, such as {scores[0]} and {scores[1]}. "
            "Give each a file or a column of its own."
        )


def _skip_failed_tests(table: Table, roles: dict[str, int], row_filter: _RowFilter) -> None:
    """Skip the rows of GWAS output that are not a successful additive test."""
    if "test" in roles:
        row_filter.skip_rows("not the additive test", ~match_pattern(table.read_text(roles["test"]), "(?i)^ADD$"))
        if len(row_filter.is_used) and not row_filter.is_used.any():
            tests = ", ".join(pc.unique(table.read_text(roles["test"]))[:5].to_pylist())
            raise InputError(f"{table.name} has no row with TEST = ADD, only {tests}. Rerun the additive test.")
    if "error" in roles:
        row_filter.skip_rows("failed test", ~is_missing(table.read_text(roles["error"])))
    if "extra" in roles:
        row_filter.skip_rows("failed test", match_pattern(table.read_text(roles["extra"]), "TEST_FAIL"))


def _read_flag(table: Table, index: int) -> np.ndarray:
    """Return the Boolean column `index`, with a missing cell as false."""
    cells = table.read_text(index)
    return ~is_missing(cells) & ~match_pattern(cells, r"(?i)^(false|f|no|n|0|0\.0|nr)$")


def _is_multi_character(cells: pa.Array) -> np.ndarray:
    return pc.binary_length(cells).to_numpy() > 1


def _match_cells(cells: pa.Array, is_candidate: np.ndarray, pattern: str) -> np.ndarray:
    """Return the mask of `cells` that match `pattern`, searching only the mask `is_candidate` for speed."""
    mask = is_candidate.copy()
    mask[is_candidate] = match_pattern(cells.filter(is_candidate), pattern)
    return mask


def lacks_alleles(effect_alleles: pa.Array) -> bool:
    """Return whether every one of `effect_alleles` is the placeholder COUNTED_ALLELE."""
    return (
        bool(len(effect_alleles))
        and effect_alleles[0].as_py() == COUNTED_ALLELE
        and len(pc.unique(effect_alleles)) == 1
    )


def _find_unplaced_rows(table: Table, assignment: WeightColumns, cells: dict[str, pa.Array]) -> np.ndarray:
    """Return the mask of rows that do not describe one variant at one locus."""
    roles = assignment.roles
    is_unplaced = np.zeros(len(cells["id"]), bool)
    for role in roles.keys() & {"haplotype", "diplotype", "interaction"}:
        is_unplaced |= _read_flag(table, roles[role])
    if not assignment.layout.is_pgs_catalog or lacks_alleles(cells["effect"]):
        return is_unplaced
    is_unplaced |= _match_cells(cells["effect"], _is_multi_character(cells["effect"]), r"^HLA|^[^<].*[*:/;+_ ]")
    has_position = np.zeros(len(is_unplaced), bool)
    for role in roles.keys() & {"pos", "author_pos"}:
        positions = table.read_text(roles[role])
        is_plain = pc.ascii_is_decimal(pc.ascii_ltrim(positions, "0")).to_numpy(zero_copy_only=False)
        has_position |= is_plain | _match_cells(positions, ~is_plain, r"^[\d.,'eE+ ]*[1-9][\d.,'eE+ ]*$")
        if role == "pos":  # several positions, or a range
            is_unplaced |= _match_cells(positions, ~is_plain, r"\d\s*[-;/|_:]\s*\d")
    is_unplaced |= ~has_position & ~_match_cells(cells["effect"], ~has_position, r"^([ACGTN]+|.|[ID]\d+|<.*>)$")
    is_unplaced |= _match_cells(cells["id"], ~has_position, r"(?i)^(\.$|HLA)")
    return is_unplaced


def _read_inheritance(table: Table, assignment: WeightColumns, is_used: np.ndarray) -> np.ndarray:
    """Return the int8 `Inheritance` of each row. Refuse per-genotype weights in the rows `is_used`."""

    def reject_rows(mask: np.ndarray, cause: str) -> None:
        if (mask & is_used).any():
            raise InputError(f"{table.name}, {table.format_location(int((mask & is_used).argmax()))}: {cause}")

    headings = ", ".join(table.columns[index] for index in assignment.per_genotype_weights)
    for index in assignment.per_genotype_weights:
        reject_rows(
            ~is_missing(table.read_text(index)),
            f"weights that use {headings} are per genotype, not per copy of one allele, and cannot be scored "
            "additively. Use an additive version of the score.",
        )
    roles = assignment.roles
    is_dominant, is_recessive = (
        _read_flag(table, roles[role]) if role in roles else np.zeros(len(is_used), bool)
        for role in ("dominant", "recessive")
    )
    if "effect_type" in roles:
        types = table.read_text(roles["effect_type"])
        is_dominant |= match_pattern(types, "(?i)^(is_)?dominant$")
        is_recessive |= match_pattern(types, "(?i)^(is_)?recessive$")
        reject_rows(
            ~(is_dominant | is_recessive | is_missing(types) | match_pattern(types, "(?i)^additive$")),
            f"{table.columns[roles['effect_type']]} must be additive, dominant or recessive.",
        )
    reject_rows(is_dominant & is_recessive, "the weight is marked as both dominant and recessive. Correct one mark.")
    return np.select([is_dominant, is_recessive], [Inheritance.DOMINANT, Inheritance.RECESSIVE]).astype(np.int8)


def _are_ratios(
    table: Table, index: int, values: np.ndarray, is_used: np.ndarray, scale: WeightScale, metadata: dict[str, str]
) -> bool:
    """Return whether column `index`, parsed as `values`, holds ratios. Refuse it if `scale` cannot be inferred."""
    column = table.columns[index]
    observed_values = values[is_used & ~np.isnan(values)]
    is_ratio = scale == "ratio" or (scale == "auto" and normalize_column_name(column) in _RATIO_TYPES)
    # Integers, such as the 1s of an unweighted score, are not estimated ratios.
    if (
        scale == "auto"
        and not is_ratio
        and (observed_values > 0).all()
        and (observed_values % 1).any()
        and np.median(observed_values) > 0.75
    ):
        # Many files that declare OR hold its log, so the declaration alone is not sufficient.
        is_ratio = normalize_column_name(metadata.get("weight_type")) in _RATIO_TYPES
        if not is_ratio and len(observed_values) >= 3 and np.median(observed_values) < 1.5:
            raise InputError(
                f"{table.name}: {column} should hold betas, but every value is positive and they centre on "
                f"{np.median(observed_values):.2f}, like odds ratios. Pass --weight-scale ratio to use their natural "
                "log, or --weight-scale beta to use them as they stand."
            )
    if is_ratio and (is_invalid := is_used & (values <= 0)).any():
        raise InputError(
            f"{table.name}, {table.format_location(int(is_invalid.argmax()))}: {column} = {values[is_invalid][0]:g}, "
            "but a ratio is above 0. Correct it or, if the column holds log ratios, pass --weight-scale beta."
        )
    if is_ratio:
        logger.info(f"{table.name}: {column} holds ratios, so the weights are its natural log")
    return is_ratio


def _coalesce_cells(columns: Sequence[pa.Array], row_count: int) -> pa.Array:
    """Return, for each row, the first cell of `columns` that is not missing, or "."."""
    cells = pa.repeat(".", row_count)
    for column in reversed(columns):
        missing_mask = is_missing(column)
        cells = pc.if_else(missing_mask, cells, column) if missing_mask.any() else column
    return cells


def _read_identifiers(table: Table, assignment: WeightColumns) -> dict[str, pa.Array]:
    """Return the columns id, effect and other of `Weights.variants`, and ref and alternate_id where given."""
    roles = assignment.roles
    row_count = len(table.read_text(assignment.weights[0]))

    def read_alleles(index: int) -> pa.Array:
        return pc.ascii_upper(_coalesce_cells([table.read_text(index)], row_count))

    ids = [table.read_text(index) for index in assignment.ids]
    if ids and normalize_column_name(table.columns[assignment.ids[0]]) == "rsids":  # FinnGen lists synonyms
        ids[0] = pc.replace_substring_regex(ids[0], ",.*", "")
    ref = read_alleles(roles["ref"]) if "ref" in roles else None
    other_alleles = [read_alleles(index) for index in assignment.other_alleles]
    if "locus" in roles:
        locus = parse_locus_ids(table.read_text(roles["locus"]))
        ref = locus["ref"].combine_chunks()
        alt = locus["alt"].combine_chunks()
        effect = read_alleles(roles["effect"]) if "effect" in roles else alt
        other_alleles += [ref, alt]
    else:
        effect = read_alleles(roles["effect"]) if "effect" in roles else pa.repeat(".", row_count)
        if is_missing(effect).all():
            effect = pa.repeat(COUNTED_ALLELE, row_count).cast(effect.type)
    other = _coalesce_cells([pc.if_else(pc.equal(cells, effect), ".", cells) for cells in other_alleles], row_count)
    lists_several = _match_cells(other, _is_multi_character(other), "[,/]")
    other = pc.if_else(lists_several, ".", other)
    if "ref_role" in roles:  # GWAS-SSF says which of the two is the reference allele
        ref_role = table.read_text(roles["ref_role"])
        ref = pc.if_else(
            match_pattern(ref_role, "^EA$"), effect, pc.if_else(match_pattern(ref_role, "^OA$"), other, ".")
        )

    cells = {"id": _coalesce_cells(ids, row_count), "effect": effect, "other": other}
    if ref is not None:
        cells["ref"] = ref
    if len(ids) > 1:
        cells["alternate_id"] = _coalesce_cells(ids[::-1], row_count)
    return cells


def _read_coordinates(
    table: Table, assignment: WeightColumns, is_used: np.ndarray, metadata: dict[str, str], autosomes: int | None
) -> dict[str, pa.Array]:
    """Return the columns chrom ("0" if not given) and pos (1-based; 0 if not given)."""
    roles = assignment.roles
    chrom = _coalesce_cells([table.read_text(roles["chrom"])] if "chrom" in roles else [], len(is_used))
    pos = np.zeros(len(is_used), np.int64)
    if "chrom" in roles and "pos" in roles:
        raw_pos = np.nan_to_num(table.read_numbers(roles["pos"], is_integer=True, row_mask=is_used), nan=-9)
        if (is_invalid := is_used & ((raw_pos % 1 != 0) | (raw_pos > MAX_POSITION))).any():
            raise InputError(
                f"{table.name}, {table.format_location(int(is_invalid.argmax()))}: "
                f"the position {raw_pos[is_invalid][0]:g} is not a whole number of base pairs up to {MAX_POSITION:,}."
            )
        if metadata.get("coordinate_system") == "0-based":
            logger.info(f"{table.name} counts positions from 0, so 1 is added to each")
            raw_pos += 1
        pos = np.clip(raw_pos, 0, MAX_POSITION).astype(np.int64)
    encoded = pc.dictionary_encode(chrom)
    names = [re.sub(r"^(\d+)\.0$", r"\1", name) for name in encoded.dictionary.to_pylist()]
    if assignment.layout is GWAS_SSF and "25" in names and (autosomes or 0) < 25:
        # The standard's 25 is the human MT. To PLINK it is the pseudo-autosomal X, and in other species an autosome.
        last_position = pos[encoded.indices.to_numpy() == names.index("25")].max()
        has_higher_number = any(name.isdecimal() and int(name) > 25 for name in names)
        if last_position <= _MAX_MITOCHONDRIAL_POSITION and not has_higher_number:
            names[names.index("25")] = "MT"
    chrom = pa.array(["0" if name == "." else name for name in names]).take(encoded.indices)
    return {"chrom": chrom, "pos": pa.array(pos)}


def _read_frequency(
    table: Table, assignment: WeightColumns, cells: dict[str, pa.Array], is_used: np.ndarray
) -> np.ndarray:
    """Return the frequency of each row's effect allele, NaN where it is not known."""
    roles = assignment.roles
    unknown_frequency = np.full(len(is_used), np.nan)
    if "frequency" not in roles:
        mean_count = table.parse_column(roles["mean_count"]).values if "mean_count" in roles else unknown_frequency
        return np.where((mean_count >= 0) & (mean_count <= 2), mean_count / 2, np.nan)
    index = roles["frequency"]
    heading = table.columns[index]
    if not assignment.layout.defines_frequency and re.fullmatch(UNSPECIFIED_FREQUENCY, normalize_column_name(heading)):
        frequency = table.parse_column(index).values
        observed_values = frequency[is_used & ~np.isnan(frequency)]
        if len(observed_values) and observed_values.min() >= 0 and 0.5 < observed_values.max() <= 1:
            return frequency
        logger.info(f"{table.name}: {heading} is not used: it may be the minor allele's frequency, or none")
        return unknown_frequency

    is_given = ~match_pattern(table.read_text(index), "^NR$")
    if "frequency_allele" in roles:
        allele = pc.ascii_upper(table.read_text(roles["frequency_allele"]))
        is_effect, is_other = (
            pc.equal(allele, cells[role]).to_numpy(zero_copy_only=False) for role in ("effect", "other")
        )
        is_given &= is_effect | is_other
    frequency = table.read_numbers(index, row_mask=is_used & is_given)
    if (is_invalid := is_used & is_given & ((frequency < 0) | (frequency > 1))).any():
        raise InputError(
            f"{table.name}, {table.format_location(int(is_invalid.argmax()))}: "
            f"{heading} = {frequency[is_invalid][0]:g}, but a frequency lies between 0 and 1."
        )
    if "frequency_allele" in roles:
        return np.select([is_effect, is_other], [frequency, 1 - frequency], np.nan)
    return frequency
