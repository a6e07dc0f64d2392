"""Assign the columns of a weights file to roles, and refuse a header in which two columns could play one role."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.samples.sample_ids import normalize_column_name
from ooc.formats.text.cells import MISSING_MARKERS, is_missing, parse_numbers
from ooc.formats.text.delimited import is_numeric_text
from ooc.formats.text.table_reader import Table, TextTable, open_table
from ooc.formats.weights.gwas_vcf import GwasVcfTable
from ooc.formats.weights.layouts import (
    ALT_HEADING,
    COMMON_HEADINGS,
    FREQUENCY_ALLELES,
    GWAS_VCF,
    LAYOUTS,
    PLAIN,
    REF_HEADING,
    WeightsLayout,
    find_columns,
    identify_layout,
)
from ooc.formats.weights.variant_ids import parse_locus_ids
from ooc.run_record import get_logger

logger = get_logger(__name__)

_KNOWN_HEADING = re.compile(
    "|".join(" ".join([*COMMON_HEADINGS.values(), *(layout.signature for layout in LAYOUTS)]).split())
)
_PER_GENOTYPE_WEIGHT = "dosage[012]weight"
_STATISTIC = re.compile(
    r"stat|chisq|info(score)?|r2|rsq|pip|cm|ma[fc]|raf|ac|cent(re|er)|mean|sd|var|direction|(maf|af|fre?q)(afr|amr|eas|eur|sas|all)"
)
# The words of a heading that mark an estimate of an effect, and those that mark a statistic about one.
_WEIGHT_WORDS = frozenset(
    {"beta", "effect", "weight", "weights", "logor", "post", "posterior", "postmean", "blup", "bj", "bc"}
    | {"ldpred", "lassosum", "prscs", "sbayesr", "sbayesrc", "prs", "pgs", "w", "shrunk", "shrunken"}
    | {"coef", "coefficient", "estimate", "effsize", "slope"}
)
_SCORE_WORDS = _WEIGHT_WORDS | {"score", "model"}
_STATISTIC_WORDS = frozenset(
    {"se", "sd", "stderr", "error", "var", "variance", "ci", "lower", "upper", "l", "u", "p", "pval", "pvalue", "z"}
    | {"allele", "freq", "frequency", "af", "type", "direction", "prob", "pip", "last", "n"}
)
_TEST_WORDS = frozenset({"se", "sebeta", "pval", "pvalue"})
_Z_SCORE_WORDS = frozenset({"z", "zscore", "zvalue", "zstat", "tvalue", "tstat"})
_P_VALUE_WORDS = frozenset({"p", "pval", "pvalue"})
# Headings that name an allele by its order in the file or genome, and so do not identify the effect allele.
_POSITIONAL_ALLELE = re.compile("a1|allele1|allele2|alt.*")
_ANNOTATION_ALLELE = re.compile(".*(minor|major|anc|derived|ref|alt|non|other|strand).*|aa|da|ma|(a|allele)[0-9ab]")
_COMPANION_ROLES = ("se", "z", "p", "minus_log10_p", "frequency", "n")
_GWAS_ROLES = frozenset({"se", "z", "p", "minus_log10_p", "test"})
_MULTI_COLUMN_ROLES = ("id", "effect", "other", "beta", "ratio")
_MAX_SEARCHED_COLUMNS = 100  # for alleles and inheritance under unknown headings
_MIN_SAMPLE_SIZE = 20
_MIN_Z_SCORE_RMS = 0.7  # null z-scores have 1, and weights far less


@dataclass(frozen=True)
class WeightColumns:
    """Column indices of a weights file."""

    layout: WeightsLayout
    roles: dict[str, int]  # for the roles that one column fills
    ids: list[int]  # best first
    other_alleles: list[int]  # in each row, the first that differs from the effect allele is the other allele
    weights: list[int]
    per_genotype_weights: list[int]
    has_z_weights: bool = False  # `weights` is the column of z-scores

    @property
    def indices(self) -> list[int]:
        return [*self.roles.values(), *self.ids, *self.other_alleles, *self.weights, *self.per_genotype_weights]

    def format_roles(self, table: Table) -> str:
        """Return the headings in use, by role, for the log."""
        labels = {"effect": "effect allele", "chrom": "chromosome", "pos": "position", "locus": "locus"}
        labels |= {"frequency": "frequency", "mean_count": "mean count", "se": "SE", "n": "n", "z": "z", "p": "p"}
        labels |= {"minus_log10_p": "-log10 p"}
        indices_by_label = {"weight": self.weights[:5], "other allele": self.other_alleles[:1], "ID": self.ids[:1]}
        indices_by_label |= {label: [self.roles[role]] for role, label in labels.items() if role in self.roles}
        descriptions = [
            f"{label} = {_join_headings(table, indices)}" for label, indices in indices_by_label.items() if indices
        ]
        return "; ".join(descriptions)


def _join_headings(table: Table, indices: Sequence[int], separator: str = ", ") -> str:
    return separator.join(table.columns[index] for index in indices)


def _format_column_list(table: Table) -> str:
    return f"Its columns are: {', '.join(table.columns[:20])}."


def _score_header(cells: list[str]) -> int:
    names = {normalize_column_name(cell) for cell in cells[:1000] if not cell.lstrip("-")[:1].isdecimal()}
    known_count = sum(bool(_KNOWN_HEADING.fullmatch(name)) for name in names)
    return known_count if known_count > 1 else 0


def open_weights(path: str | Path) -> TextTable:
    """Open the table at `path`. The columns of a file without a header are named from their content."""
    table = open_table(path, _score_header)
    if table.dialect.header is None:
        table.columns = _infer_headings(table)
        logger.info(f"{table.name} has no header: its columns are taken as {' '.join(table.columns)}")
    return table


def _infer_headings(table: TextTable) -> list[str]:
    """Return headings for the headerless layouts of plink2 --score and PRS-CS."""
    rows = [cells for cells in table.dialect.preview_rows if len(cells) == table.dialect.column_count]
    columns = list(zip(*rows, strict=True))
    while not any(columns[-1]):  # a separator ends each row
        columns.pop()

    def classify_column(column: Sequence[str]) -> str:
        column = [cell for cell in column if cell not in MISSING_MARKERS]
        if 2 * sum(map(is_numeric_text, column)) > len(column):
            return "number"
        allele_count = sum(bool(re.fullmatch("(?i)[ACGTBID]+", cell)) for cell in column)
        return "allele" if 2 * allele_count > len(column) else "text"

    column_types = list(map(classify_column, columns))
    padding = [""] * (table.dialect.column_count - len(columns))
    if column_types[-1] == "number" and (is_numeric_text(columns[-1][0]) or columns[-1][0] in MISSING_MARKERS):
        if len(column_types) == 3:
            return ["ID", "effect_allele", "weight", *padding]
        if column_types[1:] == ["allele", "allele", "number"]:
            return ["ID", "effect_allele", "other_allele", "weight", *padding]
        if column_types[1:] == ["text", "number", "allele", "allele", "number"]:
            return ["CHROM", "ID", "POS", "effect_allele", "other_allele", "weight", *padding]
    raise InputError(
        f"{table.name}, line {table.dialect.skipped_line_count + 1}: no header that says which column is which, in "
        f"{' '.join(rows[0])[:80]!r}. Name the columns rsID (or chr_name and chr_position), effect_allele, "
        "other_allele and effect_weight."
    )


def _preview_known_cells(table: Table, index: int) -> list[str]:
    """Return the non-missing cells among the first rows of column `index`, without a pass over a text file."""
    return [cell for cell in table.preview_cells(index) if cell not in MISSING_MARKERS]


def _preview_numbers(table: Table, index: int) -> np.ndarray:
    """Return the numbers among the first rows of column `index`."""
    values = parse_numbers(pa.array(_preview_known_cells(table, index), pa.string()), table.decimal_mark).values
    return values[~np.isnan(values)]


def _split_words(heading: str) -> set[str]:
    """Return the lower-case words of `heading`, split at punctuation, digits and camel case."""
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", heading) + re.findall("[A-Za-z]+", heading)
    return {word.lower() for word in words}


def _resembles_weights(table: Table, index: int) -> bool:
    """Return whether the heading and the first cells of column `index` are those of an effect estimate."""
    words = _split_words(table.columns[index])
    return bool(words & _WEIGHT_WORDS) and not words & _STATISTIC_WORDS and not _is_text(table, index)


def _is_text(table: Table, index: int) -> bool:
    cells = _preview_known_cells(table, index)
    return bool(cells) and not any(map(is_numeric_text, cells))


def _is_mostly_matching(table: Table, index: int, pattern: str) -> bool:
    """Return whether over half of the first cells of column `index` match the regular expression `pattern`."""
    cells = _preview_known_cells(table, index)
    return 2 * sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells)


def _has_loci(table: Table, index: int) -> bool:
    """Return whether over half of the first cells of column `index` spell a locus, such as 1:12345."""
    positions = parse_locus_ids(pa.array(_preview_known_cells(table, index), pa.string()))["pos"].to_numpy()
    return bool(2 * np.count_nonzero(positions) > len(positions))


def _are_identical(table: Table, indices: Sequence[int]) -> bool:
    """Return whether the columns `indices` hold the same text, ignoring case."""
    table.load_columns(indices)
    first_column, *other_columns = (pc.ascii_upper(table.read_text(index)) for index in indices)
    return all(first_column.equals(cells) for cells in other_columns)


class _ColumnResolver:
    """Assigns the columns of `table` to roles under its layout."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.names = [normalize_column_name(heading) for heading in table.columns]
        self.layout = GWAS_VCF if isinstance(table, GwasVcfTable) else identify_layout(table.columns, self.names)
        self.ignored = set(find_columns(self.names, self.layout.ignored.split()))
        roles = {*COMMON_HEADINGS, *self.layout.headings}
        self.candidates = {role: find_columns(self.names, self.layout.get_patterns(role)) for role in roles}
        genome_alleles = {
            "ref": find_columns(self.names, [REF_HEADING]),
            "alt": find_columns(self.names, [ALT_HEADING]),
        }
        if all(genome_alleles.values()) and not self.candidates["ref"]:
            self.candidates |= genome_alleles
        self.roles = {
            role: table.get_column_index(table.columns[indices[0]])  # refuses a repeated heading
            for role, indices in self.candidates.items()
            if indices and role not in _MULTI_COLUMN_ROLES
        }

    def resolve_alleles(self, effect_heading: str | None) -> list[int]:
        """Set the role `effect_indices`, and return the columns that may hold the other allele."""
        table = self.table
        other_indices = self.candidates["other"]
        excluded_indices = self.ignored.union(other_indices)
        common_indices = [
            index for index in find_columns(self.names, PLAIN.get_patterns("effect")) if index not in excluded_indices
        ]
        effect_indices = list(dict.fromkeys([*self.candidates["effect"][:1], *common_indices]))
        if effect_heading is not None:
            self.roles["effect"] = table.get_column_index(effect_heading)
        elif effect_indices:
            self._check_effect_allele_is_unique(effect_indices, other_indices)
            self.roles["effect"] = table.get_column_index(table.columns[effect_indices[0]])
        elif "locus" not in self.roles and not self._is_marker_list():
            raise InputError(
                f"{table.name} does not say which allele its weights count. Name that column with "
                f"--effect-allele-column. {_format_column_list(table)}"
            )
        fallback_indices = [self.roles[role] for role in ("ref", "alt", "hm_other") if role in self.roles]
        if effect_heading is None:
            effect_indices = []
            fallback_indices = [
                index for index in fallback_indices if not other_indices or index == self.roles.get("hm_other")
            ]
        indices = dict.fromkeys([*other_indices[:1], *effect_indices, *fallback_indices])
        return [index for index in indices if index != self.roles.get("effect")]

    def _is_marker_list(self) -> bool:
        """Return whether the table has IDs and no column that could hold alleles, as for a matrix without any."""
        has_alleles = any(self.candidates.get(role) for role in ("other", "ref", "alt"))
        return bool(self.candidates["id"]) and not has_alleles and not self._find_unassigned()

    def _check_effect_allele_is_unique(self, effect_indices: list[int], other_indices: list[int]) -> None:
        """Raise InputError if more than one column could be the effect allele."""
        table = self.table
        allele_names = [self.names[index] for index in (effect_indices[0], *other_indices[:1])]
        if other_indices and _POSITIONAL_ALLELE.fullmatch(allele_names[0]):
            effect_indices = effect_indices + [
                index
                for index in self._find_unassigned()
                if index not in effect_indices
                and not _ANNOTATION_ALLELE.fullmatch(self.names[index])
                and self._repeats_alleles(index, effect_indices[0], other_indices[0])
            ]
        if len(effect_indices) > 1 and not _are_identical(table, effect_indices):
            conflicting_indices = effect_indices
            reason = "they differ"
        elif self.layout is PLAIN and allele_names == ["allele1", "allele2"]:
            conflicting_indices = [effect_indices[0], other_indices[0]]
            reason = "programs differ (METAL counts the first, SAIGE the second)"
        else:
            return
        raise InputError(
            f"{table.name}: {_join_headings(table, conflicting_indices, ' and ')} could each be the effect allele, "
            f"and {reason}. Name the one that the weights count with --effect-allele-column."
        )

    def _find_unassigned(self) -> list[int]:
        """Return the text columns whose headings fit no role."""
        assigned_indices = self.ignored.union(*self.candidates.values())
        indices = range(min(len(self.names), _MAX_SEARCHED_COLUMNS))
        return [index for index in indices if index not in assigned_indices and _is_text(self.table, index)]

    def _repeats_alleles(self, index: int, effect_index: int, other_index: int) -> bool:
        """Return whether column `index` repeats one of the two allele columns in most of the first rows."""
        columns = [map(str.upper, self.table.preview_cells(column)) for column in (index, effect_index, other_index)]
        is_repeat = [cell in alleles for cell, *alleles in zip(*columns, strict=False)]
        return sum(is_repeat) > 0.9 * len(is_repeat)

    def resolve_inheritance(self) -> None:
        """Set the roles of unassigned columns that mark rows as dominant or recessive."""
        for index in self._find_unassigned():
            if self.names[index] in ("dominant", "recessive"):
                self.roles.setdefault(self.names[index], index)
            elif _is_mostly_matching(self.table, index, "(?i)additive|dominant|recessive"):
                self.roles.setdefault("effect_type", index)

    def resolve_ids(self) -> list[int]:
        """Return up to two ID columns: rsIDs under any heading first, row numbers last."""
        assigned_indices = set(self.roles.values()) - {self.roles.get("locus")}
        id_indices = [*self.candidates["hm_id"], *self.candidates["id"]]

        def has_rsids(index: int) -> bool:
            return _is_mostly_matching(self.table, index, r"rs\d.*")

        def has_row_numbers(index: int) -> bool:
            return all(map(str.isdecimal, _preview_known_cells(self.table, index)))

        if self.candidates["hm_id"]:
            return id_indices[:2]
        if not any(map(has_rsids, id_indices)):
            unassigned_indices = (index for index in range(len(self.names)) if index not in assigned_indices)
            id_indices += [index for index in unassigned_indices if has_rsids(index)][:1]
        ranked_indices = sorted(id_indices, key=lambda index: (not has_rsids(index), has_row_numbers(index)))
        if ranked_indices or self.roles.keys() >= {"chrom", "pos"}:
            return ranked_indices[:2]
        locus_indices = [index for index in range(len(self.names)) if _has_loci(self.table, index)]
        if len(locus_indices) != 1:
            raise InputError(
                f"{self.table.name} needs a column rsID, or both chr_name and chr_position. "
                f"{_format_column_list(self.table)}"
            )
        return locus_indices

    def resolve_weights(self, assigned_indices: set[int], allow_z_scores: bool) -> list[int]:
        """Return the layout's weight columns or, as in plink2 --score, all columns not in `assigned_indices`.

        With `allow_z_scores`, a GWAS without effect estimates gives its column of z-scores.
        """
        table = self.table
        if isinstance(table, GwasVcfTable):
            return table.weight_indices
        beta_indices = [index for index in self.candidates["beta"] if not self._has_sample_sizes(index)]
        sample_size_indices = [index for index in self.candidates["beta"] if index not in beta_indices]
        if sample_size_indices:
            self.roles.setdefault("n", sample_size_indices[0])
        if beta_indices and self.names[beta_indices[0]] == "effectweight":
            return [table.get_column_index(table.columns[beta_indices[0]])]
        ratio_indices = self.candidates["ratio"]
        known_indices = assigned_indices.union(self.ignored, *self.candidates.values())
        unassigned_indices = [index for index, name in enumerate(self.names) if name and index not in known_indices]
        has_test_statistics = self.roles.keys() & _GWAS_ROLES or any(
            _split_words(table.columns[index]) & _TEST_WORDS for index in unassigned_indices
        )
        if not (beta_indices or ratio_indices or sample_size_indices or has_test_statistics):
            return self._resolve_score_columns(unassigned_indices)

        # The GWAS Catalog has columns for both betas and ratios, and fills only one.
        if beta_indices and ratio_indices and not _preview_known_cells(table, beta_indices[0]):
            table.load_columns([*assigned_indices, beta_indices[0], ratio_indices[0]])
            beta_indices = beta_indices[1:] if is_missing(table.read_text(beta_indices[0])).all() else beta_indices
        beta_indices = beta_indices[:1] + [
            index for index in beta_indices[1:] if _preview_known_cells(table, index) and not _is_text(table, index)
        ]
        sample_size_indices += [index for index in unassigned_indices if self._has_sample_sizes(index)]
        estimate_indices = [
            index
            for index in unassigned_indices
            if index not in sample_size_indices and _resembles_weights(table, index)
        ]
        candidate_indices = (beta_indices or ratio_indices[:1]) + estimate_indices
        if not candidate_indices and allow_z_scores and "z" in self.roles:
            return [self.roles["z"]]
        if not candidate_indices:
            note = f"{_join_headings(table, sample_size_indices)} is a sample size, and " if sample_size_indices else ""
            raise InputError(
                f"{table.name} has no column of weights (effect_weight, BETA or OR): {note}a z-score or p-value "
                "alone is no weight. If a column holds weights, name it with --weight-columns. "
                f"{_format_column_list(table)}"
            )
        if len(candidate_indices) > 1 and not _are_identical(table, candidate_indices):
            raise InputError(
                f"{table.name}: {_join_headings(table, candidate_indices[:20], ' and ')} could each be the weights. "
                "Name the one to use, or several, with --weight-columns."
            )
        return candidate_indices[:1]

    def _has_sample_sizes(self, index: int) -> bool:
        """Return whether column `index` is a sample size under a heading such as METAL's Weight."""
        if "weight" not in self.names[index] or self.names[index] == "effectweight":
            return False
        values = _preview_numbers(self.table, index)
        is_meta_analysis = "z" in self.roles or "direction" in self.names
        return bool(len(values) and values.min() >= 1 and (is_meta_analysis or np.median(values) >= _MIN_SAMPLE_SIZE))

    def _resolve_score_columns(self, unassigned_indices: list[int]) -> list[int]:
        """Return the numeric columns among `unassigned_indices`. Refuse any that holds a statistic, not weights."""
        table = self.table
        score_indices = [index for index in unassigned_indices if not _is_text(table, index)]
        if "frequency" in self.roles and (_preview_numbers(table, self.roles["frequency"]) < 0).any():
            score_indices = sorted([*score_indices, self.roles["frequency"]])  # a score named AF
        if not score_indices:
            raise InputError(
                f"{table.name} has no column of weights (effect_weight, BETA or OR). {_format_column_list(table)}"
            )
        has_negative_weights = any((_preview_numbers(table, index) < 0).any() for index in score_indices)
        for index in score_indices:
            is_statistic = len(score_indices) > 1 and self._has_statistics(index, has_negative_weights)
            if is_statistic or _STATISTIC.fullmatch(self.names[index]) or self._has_test_results(index):
                raise InputError(
                    f"{table.name} has no column effect_weight, BETA or OR, and {table.columns[index]} does not look "
                    f"like weights. Name those that are with --weight-columns. {_format_column_list(table)}"
                )
        return score_indices

    def _has_test_results(self, index: int) -> bool:
        """Return whether both the heading and the first cells of column `index` are those of z-scores or p-values."""
        words = _split_words(self.table.columns[index]) | {self.names[index]}
        if not words & (_Z_SCORE_WORDS | _P_VALUE_WORDS) or words & _WEIGHT_WORDS:
            return False
        values = _preview_numbers(self.table, index)
        if not (values % 1).any():
            return False
        if words & _Z_SCORE_WORDS:
            return bool(np.sqrt(np.mean(values**2)) > _MIN_Z_SCORE_RMS)
        is_threshold = any(map(str.isdecimal, self.names[index]))  # a score such as P_0.05
        return bool(not is_threshold and values.min() > 0 and values.max() <= 1)

    def _has_statistics(self, index: int, has_negative_weights: bool) -> bool:
        """Return whether column `index` holds counts, or only positive values where other columns have both signs."""
        words = _split_words(self.table.columns[index])
        if words & _SCORE_WORDS and not words & _STATISTIC_WORDS:
            return False
        values = _preview_numbers(self.table, index)
        if not len(values) or values.min() < 0:
            return False
        if not (values % 1).any():  # an unweighted score has only 0, 1 and 2
            return bool(values.max() > 2)
        return bool(has_negative_weights and len(values) >= 10 and (values > 0).mean() > 0.9)

    def check_weight_heading(self, weight_index: int) -> None:
        """Refuse weights whose heading, such as beta_A2, names an allele column other than the effect allele's."""
        allele_name = re.sub("beta|effect|weight", "", self.names[weight_index])
        if not re.fullmatch("a[012]|allele[012]|ref|alt", allele_name) or allele_name not in self.names:
            return
        effect_index = self.roles.get("effect")
        indices = [effect_index, self.names.index(allele_name)] if effect_index is not None else []
        if indices and indices[0] != indices[1] and not _are_identical(self.table, indices):
            raise InputError(
                f"{self.table.name}: {_join_headings(self.table, indices, ' and ')} could each be the effect allele of "
                f"{self.table.columns[weight_index]}. Name the one that it counts with --effect-allele-column."
            )

    def resolve_companions(self, weight_index: int) -> None:
        """Use the statistics that share the prefix and suffix of the weights, such as se_EUR for beta_EUR."""
        prefix, is_beta, suffix = self.names[weight_index].partition("beta")
        if not is_beta or weight_index in self.candidates["beta"]:
            return
        for role in _COMPANION_ROLES:
            patterns = [f"{prefix}(?:{pattern}){suffix}" for pattern in self.layout.get_patterns(role)]
            if indices := find_columns(self.names, patterns):
                self.roles[role] = indices[0]
            elif role in ("se", "z") and self.candidates["beta"]:  # they describe the marginal effect
                self.roles.pop(role, None)

    def resolve_frequency_allele(self) -> None:
        """Set the role `frequency_allele` if the heading of the frequency names an allele column."""
        for pattern, allele_patterns in FREQUENCY_ALLELES.items():
            if "frequency" in self.roles and re.fullmatch(pattern, self.names[self.roles["frequency"]]):
                indices = find_columns(self.names, allele_patterns.split())
                if indices and indices[0] != self.roles.get("effect"):
                    self.roles["frequency_allele"] = indices[0]


def resolve_columns(
    table: Table, weight_headings: Sequence[str] | None, effect_heading: str | None, allow_z_scores: bool = False
) -> WeightColumns:
    """Assign the columns of `table`. `weight_headings` and `effect_heading`, if given, override the layout's.

    With `allow_z_scores`, z-scores are the weights of a table that has no effect estimates.
    """
    resolver = _ColumnResolver(table)
    other_allele_indices = resolver.resolve_alleles(effect_heading)
    id_indices = resolver.resolve_ids()
    resolver.resolve_inheritance()
    per_genotype_indices = find_columns(resolver.names, [_PER_GENOTYPE_WEIGHT])
    if weight_headings:
        weight_indices = [table.get_column_index(heading) for heading in weight_headings]
    elif per_genotype_indices and not resolver.candidates["beta"]:
        weight_indices = per_genotype_indices  # refused once the rows are read
    else:
        weight_indices = resolver.resolve_weights(
            {*resolver.roles.values(), *other_allele_indices, *id_indices, *per_genotype_indices}, allow_z_scores
        )
    if effect_heading is None:
        resolver.check_weight_heading(weight_indices[0])
    resolver.resolve_companions(weight_indices[0])
    resolver.resolve_frequency_allele()
    roles = {role: index for role, index in resolver.roles.items() if index not in weight_indices}
    has_z_weights = allow_z_scores and resolver.roles.get("z") == weight_indices[0]
    return WeightColumns(
        resolver.layout, roles, id_indices, other_allele_indices, weight_indices, per_genotype_indices, has_z_weights
    )
